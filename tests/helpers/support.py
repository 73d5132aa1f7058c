"""Helpers that several test files use."""

import math
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import onepass

GOLDEN = Path(__file__).parents[1] / "golden"

# Relative error in norm: float32 arithmetic, or one rounding to the stored type.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 4e-3, torch.float16: 5e-4}

REGULARIZER_WEIGHTS = 0.9, 0.3, 0.5, 0.2, 7.0, 0.4


def assert_near(actual, expected, tolerance=None):
    """Relative error in norm, and for each element against the largest, so none can hide."""
    assert actual.shape == expected.shape
    tolerance = tolerance or TOLERANCE[actual.dtype]
    expected = expected.detach().double().cpu()
    error = actual.detach().double().cpu() - expected
    for order, allowed in ((2, tolerance), (math.inf, 4 * tolerance)) if error.numel() else ():
        size, scale = error.norm(order), expected.norm(order)
        assert size <= allowed * scale, f"{list(error.shape)}: {size / scale:.2e} > {allowed}"


def product_tolerance(operand, result):
    """A GPU's half-precision products round the logits and their gradient, as torch's do."""
    is_rounded = operand.is_cuda and operand.dtype != torch.float32
    return 1.5 * TOLERANCE[operand.dtype] if is_rounded else TOLERANCE[result.dtype]


def as_float64(tensor):
    """A new leaf on the CPU with the same values, for the reference."""
    tensor = tensor.detach().cpu()
    return tensor.double().requires_grad_() if tensor.is_floating_point() else tensor


def camera_tables(device, frames=4, cameras=2):
    """Exposure, vignetting, colour and response, well away from their starting values."""
    vignetting = 0.05 * torch.randn(cameras, 3, 5)
    vignetting[..., 2] -= 0.5
    tables = 0.3 * torch.randn(frames), vignetting, 0.5 * torch.randn(frames, 8)
    tables += (0.3 + 0.3 * torch.randn(cameras, 3, 4),)
    return [table.to(device).requires_grad_() for table in tables]


def controller_parameters(device):
    controller = as_trained(onepass.isp.PPISP(1, 1, device="cpu")).controllers[0]
    # Larger than they start, so that the image matters as much as the biases.
    return [(2 * tensor.detach()).to(device).requires_grad_() for tensor in controller.parameters()]


def as_trained(module):
    """Gives its controllers' heads the biases that show that they have trained."""
    for controller in module.controllers:
        for head in controller.exposure_head, controller.color_head:
            torch.nn.init.uniform_(head.bias, -0.09, 0.09)
    return module


def unsettled(module):
    """Moves a module's tables well away from their starting values."""
    tables = camera_tables("cpu", module.num_frames, module.num_cameras)
    with torch.no_grad():
        for parameter, table in zip(module.parameters(recurse=False), tables, strict=True):
            parameter.copy_(table)
    return module


def golden_module(prefix, device="cpu"):
    with np.load(GOLDEN / "ppisp_module.npz") as arrays:
        keys = [key for key in arrays if key.startswith(prefix)]
        return {key.removeprefix(prefix): torch.from_numpy(arrays[key]).to(device) for key in keys}


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def radiance(*shape, device, dtype=torch.float32):
    """Mid-tones. Near black and white the response's slope is too steep to compare gradients."""
    return (0.2 + 0.3 * torch.rand(shape)).to(device, dtype).requires_grad_()


def misaligned(tensor):
    return tensor.new_full([tensor.numel() + 1], 99)[1:].view(tensor.shape).copy_(tensor)


def reversed_dims(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def cropped(tensor):
    larger = tensor.new_full([size + 3 for size in tensor.shape], 99)
    return larger[tuple(slice(1, size + 1) for size in tensor.shape)].copy_(tensor)


def every_other(tensor):
    return tensor.new_full((*tensor.shape, 2), 99)[..., 0].copy_(tensor)


LAYOUTS = [misaligned, reversed_dims, cropped, every_other]


def pool_bytes(pool):
    segments = torch.cuda.memory_snapshot()
    return sum(segment["total_size"] for segment in segments if segment["segment_pool_id"] == pool)


def in_own_process(function, *arguments):
    """Keeps the GPU's profiler and the leak tests apart.

    Once that profiler has run in a process, NVIDIA's CUPTI may keep memory at every kernel launch.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False, **options
    )
