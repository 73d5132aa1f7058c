"""Fine-tunes a causal language model on a file of text or records. Under torchrun it uses FSDP2."""

import argparse
import math
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import torch

from examples.finetune.ranks import exit_if_one_of_several
from examples.finetune.settings import (
    BLOCK_LENGTH,
    FORMATS,
    HELD_OUT_MOST,
    HELD_OUT_ONE_IN,
    InputError,
    Settings,
)
from onepass import _build_info

_LORA_RATE = 3e-4


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.finetune", description=__doc__)
    add = parser.add_argument
    add(
        "data",
        type=Path,
        nargs="?",
        help="text, JSON, CSV or Parquet (default: Python's reference)",
    )
    add("--format", choices=list(FORMATS), help="of the data (default: by its ending)")
    add("--model", default=Settings.model, help="a name or a folder (default: %(default)s)")
    add("--teacher", help="a model with the same tokenizer, to imitate in place of the data")
    add("--output", type=Path, default=Path("output/finetune"), help="default: %(default)s")
    duration = parser.add_mutually_exclusive_group()
    duration.add_argument("--epochs", type=int, help="passes over the data (default: 1)")
    duration.add_argument("--steps", type=int, help="train for this many steps instead")
    share = f"1 in {HELD_OUT_ONE_IN}, at most {HELD_OUT_MOST}"
    add("--held-out", type=int, metavar="COUNT", help=f"examples to test on (default: {share})")
    add("--batch", type=int, default=Settings.batch, help="examples in a forward, on each rank")
    add("--accumulate", type=int, default=Settings.accumulate, help="forwards in a step")
    lengths = f"all that the model takes, or {BLOCK_LENGTH} for plain text"
    add("--length", type=int, help=f"most tokens in an example (default: {lengths})")
    add("--lr", type=float, help=f"peak rate (default: {Settings.lr}, or {_LORA_RATE} with LoRA)")
    add("--lora", type=int, default=0, metavar="RANK", help="train adapters, not all weights")
    add("--weights", choices=["float32", "bfloat16"], default=Settings.weights)
    add("--state-bits", type=int, choices=[8], help="keep the optimiser's moments in a byte each")
    add("--weight-bits", type=int, choices=[24], help="add a byte to each bfloat16 weight")
    add("--seed", type=int, default=Settings.seed)
    add("--gradient-checkpointing", action="store_true", help="trade time for memory")
    add("--compare", action="store_true", help="also train without onepass, and plot both losses")
    add("--device", choices=["cpu", "cuda"], help="default: the GPU, where there is one")
    add("--save-every", type=int, default=200, help="steps between checkpoints")
    add("--restart", action="store_true", help="delete its own checkpoints, and start anew")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(arguments)
    if args.format and args.data is None:
        parser.error("--format needs a data file")
    if args.weight_bits and (args.weights != "bfloat16" or args.lora):
        parser.error("--weight-bits needs --weights bfloat16, and no --lora: adapters are float32")
    least = {"steps": 1, "batch": 1, "accumulate": 1, "length": 2, "lora": 0, "seed": 0}
    for name, low in (least | {"epochs": 1, "held_out": 0, "save_every": 1}).items():
        if (value := getattr(args, name)) is not None and not low <= value < 2**31:
            parser.error(f"--{name.replace('_', '-')} is {value}, expected {low} to 2^31")
    if args.lr is None:
        args.lr = _LORA_RATE if args.lora else Settings.lr
    if not 0 < args.lr < math.inf:
        parser.error(f"--lr is {args.lr}, expected a finite number above 0")
    no_gpu = _build_info.CPU_ONLY_REASON if torch.cuda.is_available() else "torch finds none"
    if args.device == "cuda" and no_gpu:
        parser.error(f"--device cuda cannot use a GPU, because {no_gpu}")
    for option in "model", "teacher":
        if (name := getattr(args, option)) and (folder := Path(name).expanduser()).exists():
            setattr(args, option, str(folder.resolve()))

    names = {field.name for field in fields(Settings)}
    settings = Settings(**{name: value for name, value in vars(args).items() if name in names})
    try:
        from examples.finetune.run import Run

        output, device = args.output.expanduser(), args.device or ("cpu" if no_gpu else "cuda")
        run = Run(settings, output, args.save_every, args.restart, args.gradient_checkpointing)
        run.start(args.data and args.data.expanduser(), args.format, device, args.compare)
    except ModuleNotFoundError as error:
        sys.exit(f"The example needs {error.name}: pip install -r requirements-finetune.txt")
    except (InputError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(
            "Interrupted. The same command, without --restart, resumes from the last checkpoint."
        )


if __name__ == "__main__":
    main()
    exit_if_one_of_several()
