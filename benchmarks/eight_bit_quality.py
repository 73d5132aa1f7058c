"""Fine-tunes a Llama-like model with 8-bit state, and with torch's AdamW in float32.

Each run multiplies in bfloat16, clips to 1, warms up for a tenth of its steps and then decays to
zero. Runs with one seed see the same batches. The weights that a run ends with are scored in
float32, on text that none has seen.
"""

# transformers is optional, so its types are not known.
# ruff: noqa: ANN401

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import onepass
from benchmarks.harness import markdown

BASELINE = "float32"
FORMATS: dict[str, dict[str, Any]] = {
    "8-bit state, 24-bit weights": {"state_bits": 8, "weight_bits": 24},
    "8-bit state, bfloat16 weights": {"state_bits": 8},
}
_EAGER_STEPS = 2


class Setting(NamedTuple):
    seed: int
    rate: float
    format: str


def load_model(name: str, device: torch.device) -> Any:
    """With torch's own RMSNorm, which takes one kernel in place of seven."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if model.config.model_type != "llama":
        raise ValueError(f"{name} is of type {model.config.model_type}, expected llama")
    for path, module in list(model.named_modules()):
        if type(module).__name__ == "LlamaRMSNorm":
            norm = nn.RMSNorm(module.weight.shape, module.variance_epsilon)
            norm.weight = module.weight
            model.set_submodule(path, norm)
    return model.to(device)


def windows_of(text: Path, model: str, length: int) -> Tensor:
    """Rows of `length` tokens and the one that follows them, in a fixed random order."""
    whole = text.read_text(encoding="utf-8")
    pieces = [whole[start : start + 2**16] for start in range(0, len(whole), 2**16)]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    tokens = torch.tensor([*itertools.chain(*tokenizer(pieces, verbose=False)["input_ids"])])
    rows = tokens[: len(tokens) - len(tokens) % (length + 1)].view(-1, length + 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def loss_of(model: Any, rows: Tensor, angles: tuple[Tensor, Tensor]) -> Tensor:
    """Calls the layers itself, since the model's forward may wait for the GPU to make a mask."""
    hidden = model.model.embed_tokens(rows[:, :-1])
    for layer in model.model.layers:
        hidden = layer(hidden, attention_mask=None, position_embeddings=angles)
    logits = model.lm_head(model.model.norm(hidden))
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


def angles_for(model: Any, length: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    like = torch.empty(0, dtype=dtype, device=model.device)
    cosines, sines = model.model.rotary_emb(like, torch.arange(length, device=model.device)[None])
    return cosines, sines


@torch.no_grad()
def held_out_loss(model: Any, rows: Tensor) -> float:
    angles = angles_for(model, rows.shape[1] - 1, torch.float32)
    return float(
        sum(loss_of(model, part, angles) * len(part) for part in rows.split(16)) / len(rows)
    )


class Run:
    """Its batch and rate follow from a count on the device, so that a graph can replay a step."""

    def __init__(self, start: Any, setting: Setting, rows: Tensor, steps: int, batch: int) -> None:
        device = self._device = rows.device
        is_baseline = setting.format == BASELINE
        self.model = copy.deepcopy(start).to(torch.float32 if is_baseline else torch.bfloat16)
        self._angles = angles_for(start, rows.shape[1] - 1, torch.bfloat16)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(setting.seed))
        self._batches = rows[order[: steps * batch].to(device)].view(steps, batch, -1)
        numbers, warmup = torch.arange(steps, device=device), max(steps // 10, 1)
        shares = torch.minimum((numbers + 1) / warmup, (steps - numbers) / (steps - warmup + 1))
        self._rates, self._rate = setting.rate * shares, torch.zeros((), device=device)
        self._count = torch.zeros(1, dtype=torch.int64, device=device)

        weights = self.model.parameters()
        self._optimizer: torch.optim.Optimizer
        if is_baseline:
            self._optimizer = torch.optim.AdamW(
                weights, self._rate, fused=True, capturable=device.type == "cuda"
            )
        else:
            self._optimizer = onepass.optim.AdamW(
                weights, self._rate, max_grad_norm=1, seed=setting.seed, **FORMATS[setting.format]
            )
        self._is_baseline = is_baseline

    def step(self) -> None:
        self._rate.copy_(self._rates.index_select(0, self._count)[0])
        rows = self._batches.index_select(0, self._count)[0]
        with torch.autocast(self._device.type, torch.bfloat16, self._is_baseline, False):
            loss = loss_of(self.model, rows, self._angles)
        loss.backward()
        if self._is_baseline:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._count += 1


def train(runs: Sequence[Run], steps: int, device: torch.device) -> None:
    if device.type != "cuda" or steps <= _EAGER_STEPS:
        for run, _ in itertools.product(runs, range(steps)):
            run.step()
        return
    # One run's kernels are too small to fill a GPU, so each has a stream of its own.
    torch.cuda.synchronize()
    replays = [(torch.cuda.Stream(), torch.cuda.CUDAGraph()) for _ in runs]
    for run, (stream, graph) in zip(runs, replays, strict=True):
        with torch.cuda.stream(stream):
            for _ in range(_EAGER_STEPS):
                run.step()
        with torch.cuda.graph(graph, stream=stream):
            run.step()
    for _, (stream, graph) in itertools.product(range(steps - _EAGER_STEPS), replays):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()


def as_table(losses: dict[Setting, float]) -> str:
    by_seed: dict[tuple[float, str], list[float]] = {}
    for setting, loss in losses.items():
        by_seed.setdefault((setting.rate, setting.format), []).append(loss)
    lines = [["Rate", "Weights and state", "Each seed", "Mean", "Over float32"]]
    for (rate, format), own in by_seed.items():
        mean, baseline = statistics.mean(own), statistics.mean(by_seed[rate, BASELINE])
        each = ", ".join(f"{loss:.4f}" for loss in own)
        lines.append([f"{rate:g}", format, each, f"{mean:.4f}", f"{mean / baseline - 1:+.2%}"])
    return markdown(lines)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.eight_bit_quality", description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a text file, long enough that no run sees a token twice")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=int, default=1000)
    add("--batch", type=int, default=4)
    add("--length", type=int, default=256)
    add("--held-out", type=int, default=256, help="rows of that length")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--rates", type=float, nargs="+", default=[1e-5, 3e-4])
    add("--at-once", type=int, default=6, help="runs that share the GPU")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser, began = _parser(), time.monotonic()
    args = parser.parse_args(arguments)
    device = torch.device(args.device)
    rows = windows_of(args.text, args.model, args.length).to(device)
    if len(rows) < (needed := args.held_out + args.steps * args.batch):
        parser.error(f"{args.text} fills {len(rows)} rows of tokens, expected at least {needed}")
    held_out, rows = rows[: args.held_out], rows[args.held_out :]
    start = load_model(args.model, device)
    scorer = copy.deepcopy(start)
    print(f"Held-out loss before training: {held_out_loss(start, held_out):.4f}", flush=True)

    choices = itertools.product(args.seeds, args.rates, [BASELINE, *FORMATS])
    settings, losses = [Setting(*choice) for choice in choices], {}
    for first in range(0, len(settings), args.at_once):
        runs = {
            setting: Run(start, setting, rows, args.steps, args.batch)
            for setting in settings[first : first + args.at_once]
        }
        train(list(runs.values()), args.steps, device)
        for setting in list(runs):
            scorer.load_state_dict(runs.pop(setting).model.state_dict())
            losses[setting] = held_out_loss(scorer, held_out)
            seconds = time.monotonic() - began
            print(f"{seconds:4.0f} s  {setting}: {losses[setting]:.4f}", flush=True)
    print(as_table(losses))


if __name__ == "__main__":
    main()
