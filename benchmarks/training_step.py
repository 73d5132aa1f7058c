"""A whole training step of a transformers model, with and without onepass.

The contenders share one model and one optimiser state, and take turns as for the linear loss.
"""

# transformers is optional, so its types are not known.
# ruff: noqa: ANN401

import importlib.util
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import onepass
from benchmarks.harness import OURS, markdown, wall_seconds
from benchmarks.linear_loss import LEAN, LEAN_BYTES
from benchmarks.peers import LIGER_TUNING
from onepass.integrations.transformers import patch, unpatch

NAME = "training step, Llama-3.2-1B"
IS_AVAILABLE = importlib.util.find_spec("transformers") is not None
STOCK = "stock"
LLAMA = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
_ROUNDS, _STEPS_A_TURN = 5, 2


@dataclass(frozen=True)
class StepMeasurement:
    contender: str
    wall_seconds: float
    speed_up: float
    peak_bytes: int
    """Of everything, with the weights and the optimiser's state."""
    loss: float
    error: float
    """Of the head's gradient, relative to the stock one in norm."""


def _liger_patch(model: Any, **options: object) -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(rope=False, rms_norm=False, swiglu=False, model=model)
    model.forward = partial(model.forward, **options)


def _contenders() -> dict[str, tuple[Callable[[Any], object], bool]]:
    """How each changes the model, and whether it has onepass's optimiser."""
    known: dict[str, tuple[Callable[[Any], object], bool]] = {
        STOCK: (unpatch, False),
        OURS: (patch, True),
        LEAN: (partial(patch, max_workspace_bytes=LEAN_BYTES), True),
        f"{OURS}, patch alone": (patch, False),
    }
    if importlib.util.find_spec("liger_kernel"):
        known["Liger, loss only"] = _liger_patch, False
        known["Liger, loss only, tuned"] = partial(_liger_patch, **LIGER_TUNING), False
    return known


class _Training:
    def __init__(
        self, device: torch.device, config: Mapping[str, Any], shape: Sequence[int]
    ) -> None:
        import transformers

        with device:
            self.model = transformers.AutoModelForCausalLM.from_config(
                transformers.LlamaConfig(**config), dtype=torch.bfloat16
            ).train()
        self.tokens = torch.randint(config["vocab_size"], tuple(shape), device=device)
        self.weights = list(self.model.parameters())
        self.theirs = torch.optim.AdamW(self.weights, 1e-5, fused=True)
        self.ours = onepass.optim.AdamW(self.weights, 1e-5, max_grad_norm=1)
        self.ours.state = self.theirs.state

    def choose(self, change: Callable[[Any], object]) -> None:
        vars(unpatch(self.model)).pop("forward", None)  # Liger's has no other way out
        change(self.model)

    def backward(self) -> Tensor:
        self.model.zero_grad()
        loss: Tensor = self.model(self.tokens, labels=self.tokens, use_cache=False).loss
        loss.backward()
        return loss

    def step(self, has_our_optimizer: bool) -> None:
        self.backward()
        if has_our_optimizer:
            self.ours.step()
        else:
            torch.nn.utils.clip_grad_norm_(self.weights, 1, foreach=True)
            self.theirs.step()


def measure(device: torch.device, wanted_peers: re.Pattern[str]) -> list[StepMeasurement]:
    torch.manual_seed(0)
    training = _Training(device, LLAMA, (4, 2048))
    chosen = {
        name: contender
        for name, contender in _contenders().items()
        if name in (STOCK, OURS) or wanted_peers.search(name)
    }
    checks, expected = {}, None
    for name, (change, _) in chosen.items():
        training.choose(change)
        loss, gradient = training.backward().item(), training.model.lm_head.weight.grad.float()
        expected = gradient if expected is None else expected
        checks[name] = loss, float((gradient - expected).norm() / expected.norm())
    del gradient, expected
    training.step(False)

    table: list[dict[str, float]] = [{} for _ in range(_ROUNDS)]
    peaks, names = {}, list(chosen)
    for row in table:
        for name in [names[index] for index in torch.randperm(len(names))]:
            change, has_our_optimizer = chosen[name]
            training.choose(change)
            torch.cuda.reset_peak_memory_stats()
            row[name] = wall_seconds(
                partial(training.step, has_our_optimizer), _STEPS_A_TURN, device
            )
            peaks[name] = torch.cuda.max_memory_allocated()
    return [
        StepMeasurement(
            name,
            statistics.median(row[name] for row in table),
            statistics.median(row[STOCK] / row[name] for row in table),
            peaks[name],
            *checks[name],
        )
        for name in names
    ]


def as_table(measurements: Sequence[StepMeasurement]) -> str:
    header = "Work|Contender|Wall, ms|Speed-up|Peak, GiB|Loss|Error"
    rows = [
        [
            NAME,
            row.contender,
            f"{row.wall_seconds * 1e3:.1f}",
            f"{row.speed_up:.3f}",
            f"{row.peak_bytes / 2**30:.2f}",
            f"{row.loss:.5f}",
            f"{row.error:.1e}",
        ]
        for row in measurements
    ]
    return markdown([header.split("|"), *rows])
