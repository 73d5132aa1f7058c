"""Wall time of steps so small that the host, not the GPU, sets their pace."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.harness import markdown, wall_seconds

NAME = "module wall 960x540"
YARDSTICK = "x * 2"


@dataclass(frozen=True)
class HostTiming:
    case: str
    contender: str
    wall_seconds: float
    over_yardstick: float


def _step(
    function: Callable[[Tensor], Tensor], leaves: list[Tensor], upstream: Tensor, clears: bool
) -> None:
    if clears:
        for leaf in leaves:
            leaf.grad = None
    function(leaves[0]).backward(upstream)


def measure_module(device: torch.device, rounds: int = 21, calls: int = 50) -> list[HostTiming]:
    """The host's speed drifts, so the contenders take turns and ratios are taken within a round."""
    rgb = torch.rand(540, 960, 3, device=device, requires_grad=True)
    upstream = torch.rand_like(rgb)
    functions: dict[str, tuple[Callable[[Tensor], Tensor], list[Tensor]]] = {
        YARDSTICK: (lambda x: x * 2, [rgb])
    }
    for name, make in peers.modules(device).items():
        module = make(1, 100).to(device)
        module.create_schedulers(module.create_optimizers(), 30000)
        tables = module.parameters(recurse=False)
        functions[name] = partial(module, camera_idx=0, frame_idx=7), [rgb, *tables]

    timings = []
    for case, clears in (NAME, True), (f"{NAME}, gradients accumulate", False):
        steps = {name: partial(_step, *own, upstream, clears) for name, own in functions.items()}
        table = [
            {name: wall_seconds(step, calls, device) for name, step in steps.items()}
            for _ in range(rounds)
        ]
        for name in steps:
            seconds = statistics.median(row[name] for row in table)
            ratio = statistics.median(row[name] / row[YARDSTICK] for row in table)
            timings.append(HostTiming(case, name, seconds, ratio))
    return timings


def as_table(timings: list[HostTiming]) -> str:
    rows = [
        [row.case, row.contender, f"{row.wall_seconds * 1e6:,.0f}", f"{row.over_yardstick:.2f}"]
        for row in timings
    ]
    return markdown([["Work", "Contender", "Wall, µs", f"Over {YARDSTICK}"], *rows])
