"""Wall time of steps so small that the host, not the GPU, sets their pace."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks import optimizers, peers
from benchmarks.harness import OURS, markdown, median_wall_seconds, wall_seconds
from benchmarks.loss_cases import FRAME, PostRender, post_render_modules, render_and_photo
from onepass.isp import PPISP

NAME = "module wall 960x540"
STEP_NAME = "post-render wall 1920x1080"
LORA_NAME = "clip + AdamW wall, 448 LoRA tensors"
YARDSTICK = "x * 2"
_ROUNDS = 21
_TURN_SECONDS = 0.1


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


def _take_turns(
    case: str,
    steps: Mapping[str, Callable[[], object]],
    yardstick: str,
    device: torch.device,
    calls: Mapping[str, int],
) -> list[HostTiming]:
    """The host's speed drifts, so ratios are taken within a round."""
    table = [
        {name: wall_seconds(step, calls[name], device) for name, step in steps.items()}
        for _ in range(_ROUNDS)
    ]
    return [
        HostTiming(
            case,
            name,
            statistics.median(row[name] for row in table),
            statistics.median(row[name] / row[yardstick] for row in table),
        )
        for name in steps
    ]


def measure_module(device: torch.device) -> list[HostTiming]:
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
        timings += _take_turns(case, steps, YARDSTICK, device, dict.fromkeys(steps, 50))
    return timings


def _as_graph(step: PostRender, render: Tensor, photo: Tensor) -> Callable[[], None]:
    frame = torch.tensor(FRAME, device=render.device)
    render, graph = render.detach().requires_grad_(), torch.cuda.CUDAGraph()
    step(render, photo, frame)
    with torch.cuda.graph(graph):
        step(render, photo, frame)

    def replay(inputs: object = (step, render, frame)) -> None:
        """The graph reads these, but does not keep them alive."""
        graph.replay()

    return replay


def measure_post_render(device: torch.device) -> list[HostTiming]:
    images, timings = render_and_photo(device, 1920, 1080), []
    for case, distils in (STEP_NAME, False), (f"{STEP_NAME}, controller phase", True):
        steps: dict[str, Callable[[], object]] = {
            name: partial(PostRender(kind, device, distils), *images)
            for name, kind in post_render_modules(device).items()
        }
        captured = PostRender(PPISP, device, distils, capturable=True)
        steps[f"{OURS}, CUDA graph"] = _as_graph(captured, *images)
        # Turns are equally long, because the first steps of each pay for waking the host's cores.
        calls = {
            name: math.ceil(_TURN_SECONDS / median_wall_seconds(step, device, _TURN_SECONDS))
            for name, step in steps.items()
        }
        timings += _take_turns(case, steps, OURS, device, calls)
    return timings


def measure_lora(device: torch.device) -> list[HostTiming]:
    timings = []
    for dtype in torch.float32, torch.bfloat16:
        steps = {
            name: make(optimizers.weights_with_gradients(optimizers.lora_sizes(), device, dtype))
            for name, make in optimizers.makers(dtype).items()
        }
        for step in steps.values():
            step()
        case = f"{LORA_NAME}, {str(dtype).removeprefix('torch.')}"
        timings += _take_turns(case, steps, OURS, device, dict.fromkeys(steps, 10))
    return timings


WORK = {NAME: measure_module, STEP_NAME: measure_post_render, LORA_NAME: measure_lora}


def as_table(timings: list[HostTiming]) -> str:
    rows = [
        [row.case, row.contender, f"{row.wall_seconds * 1e6:,.0f}", f"{row.over_yardstick:.2f}"]
        for row in timings
    ]
    return markdown([["Work", "Contender", "Wall, µs", "Over the first"], *rows])
