"""Checks and times the contenders of a case, beside the time that its bytes take to copy."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

Step = Callable[..., Sequence[Tensor]]

OURS = "onepass"
EAGER = "torch eager"
COMPILED = "torch.compile"

# Inputs and results rotate through this much memory, several times any cache.
_ROTATION_BYTES = 2**29
_MOST_TURNS = 64  # for work too small to be bound by memory


@dataclass(frozen=True)
class Case:
    name: str
    pass_bytes: int
    """The size of the data, which one pass reads or writes once."""
    floor_passes: float
    """The fewest passes that can do the work."""
    make_inputs: Callable[[], Sequence[Any]]
    reference: Step
    tolerance: float
    """For each result's relative error in norm."""
    contenders: dict[str, Step]


@dataclass(frozen=True)
class Timing:
    seconds: float
    """On a GPU the sum over kernels, copies and memsets; on a CPU the wall time."""
    wall_seconds: float
    launches: float | None


@dataclass(frozen=True)
class Measurement:
    case: str
    contender: str
    timing: Timing
    passes: float
    over_floor: float
    error: float
    is_right: bool


def wall_seconds(call: Callable[[], object], count: int, device: torch.device) -> float:
    """Each call's share of `count` queued back to back."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def median_wall_seconds(call: Callable[[], object], device: torch.device, budget: float) -> float:
    """Over five rounds that take about `budget` seconds in all, after a call to warm up."""
    call()
    count = min(max(round(budget / 5 / wall_seconds(call, 1, device)), 1), 20)
    return statistics.median(wall_seconds(call, count, device) for _ in range(5))


def time_calls(call: Callable[[], object], device: torch.device, budget: float) -> Timing:
    wall = median_wall_seconds(call, device, budget)
    if device.type != "cuda":
        return Timing(wall, wall, None)
    count = min(max(round(budget / wall), 2), 20)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        wall_seconds(call, count, device)
    kernels = [event for event in trace.events() if event.device_type.name == "CUDA"]
    microseconds = sum(event.device_time for event in kernels)
    return Timing(microseconds * 1e-6 / count, wall, len(kernels) / count)


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written, per second."""
    source = torch.rand(2**29 if device.type == "cuda" else 2**26, device=device)
    target = source.clone()
    return 2 * source.nbytes / time_calls(lambda: target.copy_(source), device, 0.2).seconds


def _largest_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = [
        torch.linalg.vector_norm(result - wanted, dtype=torch.float64)
        / torch.linalg.vector_norm(wanted, dtype=torch.float64)
        for result, wanted in zip(results, expected, strict=True)
    ]
    return torch.stack(errors).max().item()


def measure(
    case: Case, contender: str, device: torch.device, bandwidth: float, budget: float = 0.5
) -> Measurement:
    step = case.contenders[contender]
    floor_bytes = case.pass_bytes * case.floor_passes
    torch.manual_seed(0)
    rotation = [
        case.make_inputs()
        for _ in range(min(math.ceil(_ROTATION_BYTES / floor_bytes), _MOST_TURNS))
    ]
    # The reference goes first, because some contenders overwrite their inputs.
    expected = case.reference(*rotation[0])
    error = _largest_error(step(*rotation[0]), expected)
    del expected

    # Holding results makes them rotate too, or the allocator would hand back a cached buffer.
    results: list[object] = [None] * len(rotation)
    turn = 0

    def call() -> None:
        nonlocal turn
        turn = (turn + 1) % len(rotation)
        results[turn] = None
        results[turn] = step(*rotation[turn])

    for _ in rotation:
        call()
    timing = time_calls(call, device, budget)
    passes = timing.seconds * bandwidth / case.pass_bytes
    over_floor = passes / case.floor_passes
    return Measurement(
        case.name, contender, timing, passes, over_floor, error, error <= case.tolerance
    )


def as_table(measurements: Sequence[Measurement]) -> str:
    ours = {row.case: row.timing.seconds for row in measurements if row.contender == OURS}
    header = "Work|Contender|Time, µs|Wall, µs|Launches|Passes|Over floor|Over onepass|Error"
    lines = [header.split("|")] + [
        [
            row.case,
            row.contender,
            f"{row.timing.seconds * 1e6:,.1f}",
            f"{row.timing.wall_seconds * 1e6:,.0f}",
            "" if row.timing.launches is None else f"{row.timing.launches:.0f}",
            f"{row.passes:.2f}",
            f"{row.over_floor:.2f}",
            f"{row.timing.seconds / ours[row.case]:.2f}",
            f"{row.error:.0e}" + ("" if row.is_right else " WRONG"),
        ]
        for row in measurements
    ]
    return markdown(lines)


def markdown(lines: list[list[str]]) -> str:
    """A table, padded so that it reads in a terminal too."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
