"""Times each operator beside plain torch, and checks that repeating it leaves nothing behind."""

from functools import partial

import torch

import onepass
from benchmarks import cases
from benchmarks.harness import EAGER, OURS, Case, median_wall_seconds


def _cases(device: torch.device) -> list[Case]:
    is_gpu = device.type == "cuda"
    sizes = cases.llama_sizes(4, 8000, 2048 if is_gpu else 512)
    return [
        cases.camera(device, *((1920, 1080) if is_gpu else (640, 360))),
        cases.cross_entropy(device, 2048 if is_gpu else 256, 32_000),
        cases.norm(device, sizes, torch.float32),
        cases.scale(device, sizes, torch.float32),
    ]


def compare_speed(device: torch.device) -> bool:
    """Prints a table, and returns whether memory stayed level."""
    print(f"{'':34}{'onepass':>12}{'plain torch':>14}{'speed-up':>10}{'growth per call':>18}")
    is_level = True
    for case in _cases(device):
        inputs = case.make_inputs()
        steps = [partial(case.contenders[name], *inputs) for name in (OURS, EAGER)]
        ours, plain = (1e3 * median_wall_seconds(step, device, 0.3) for step in steps)
        report = onepass.memory.leak_check(steps[0], calls=3)
        growth = report.device_bytes_per_call + report.host_bytes_per_call
        is_level &= not report.leaked
        print(
            f"{case.name:34}{ours:9.2f} ms{plain:11.2f} ms{plain / ours:9.1f}x{growth:12.0f} bytes"
        )
    return is_level
