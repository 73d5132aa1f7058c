"""How soon `patch_trainer` pays for its compilation, in TRL's SFTTrainer on real conversations.

Both runs use TRL's defaults, in a new process whose compiler starts with empty caches.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.harness import OURS, markdown
from benchmarks.training_step import LLAMA, TRL, random_llama, train_by_the_clock
from onepass.integrations.transformers import patch_trainer


class Run(NamedTuple):
    elapsed: list[float]
    """Seconds from the start of training to the end of each step."""
    peak_bytes: int
    mean_loss: float


def run(args: argparse.Namespace, is_patched: bool, config: Mapping[str, Any] = LLAMA) -> Run:
    trl, device = import_module("trl"), torch.device(args.device)
    with tempfile.TemporaryDirectory() as folder:
        records = import_module("datasets").Dataset.from_json(str(args.records), cache_dir=folder)
        trainer = trl.SFTTrainer(
            random_llama(config, device),
            trl.SFTConfig(
                folder,
                max_steps=args.steps,
                save_strategy="no",
                disable_tqdm=True,
                use_cpu=device.type == "cpu",
            ),
            train_dataset=records,
            processing_class=import_module("transformers").AutoTokenizer.from_pretrained(
                args.tokenizer
            ),
        )
        if is_patched:
            patch_trainer(trainer, strict=True)
        began, *ends = train_by_the_clock(trainer)
    return Run(
        [end - began for end in ends],
        torch.cuda.max_memory_allocated() if device.type == "cuda" else 0,
        trainer.state.log_history[-1]["train_loss"],
    )


def ahead_from(stock: Run, patched: Run) -> int | None:
    """The step from which the patched run stays ahead, if it ends ahead."""
    pairs = enumerate(zip(stock.elapsed, patched.elapsed, strict=True), 1)
    last_behind = max((step for step, (theirs, ours) in pairs if ours >= theirs), default=0)
    return last_behind + 1 if last_behind < len(stock.elapsed) else None


def as_table(stock: Run, patched: Run) -> str:
    header = "Contender|All steps, s|Median step, ms|Slowest steps, s|Peak, GiB|Mean loss"
    lines = [header.split("|")]
    for name, own in (TRL, stock), (OURS, patched):
        steps = sorted(end - start for start, end in pairwise([0, *own.elapsed]))
        lines.append(
            [
                name,
                f"{own.elapsed[-1]:.1f}",
                f"{statistics.median(steps) * 1e3:.1f}",
                ", ".join(f"{seconds:.1f}" for seconds in steps[:-5:-1]),
                f"{own.peak_bytes / 2**30:.2f}",
                f"{own.mean_loss:.4f}",
            ]
        )
    step = ahead_from(stock, patched)
    verdict = "is not ahead at the end" if step is None else f"is ahead from step {step}"
    return f"{markdown(lines)}\n{OURS} {verdict}."


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.conversations", description=__doc__)
    add = parser.add_argument
    add("records", type=Path, help='JSON Lines, each with "messages"')
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=int, default=500)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    args, runs = parser().parse_args(arguments), []
    for is_patched in False, True:
        with (
            tempfile.TemporaryDirectory() as caches,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=caches)
            runs.append(pool.submit(run, args, is_patched).result())
    print(as_table(*runs))


if __name__ == "__main__":
    main()
