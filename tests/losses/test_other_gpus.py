"""What the losses do for GPUs that the tests do not run on."""

import os
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import plain_torch
from onepass import losses
from support import TOLERANCE, as_float64, assert_near, run_python

ROOT = Path(__file__).parents[2]
SOURCES = Path(__file__).with_name("other_gpus")


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_no_architecture_calls_into_the_driver(tmp_path):
    """A driver sets memory aside for a kernel that needs a `__cuda_syscall` routine."""
    flags = "-std=c++20", "--expt-relaxed-constexpr", f"-I{ROOT}/cuda"
    ptx, cubin = tmp_path / "transfers.ptx", tmp_path / "transfers.cubin"
    output_of("nvcc", *flags, "-arch=sm_90", "-ptx", SOURCES / "cluster_transfers.cu", "-o", ptx)
    numbers = re.findall(r"sm_(\d+)", output_of("nvcc", "--list-gpu-code"))
    with_clusters = [number for number in numbers if int(number) >= 90]
    assert with_clusters
    for number in with_clusters:
        output_of("nvcc", f"-arch=sm_{number}", "-cubin", ptx, "-o", cubin)
        assert not re.findall(rb"__cuda_syscall\w*", cubin.read_bytes()), f"sm_{number}"


def test_that_kernel_has_every_instruction_that_could():
    risky = re.compile(r'"[^"\n]*(\.async\.bulk|\b(st|red)\.async|shared::cluster)')
    users = [path.name for path in (ROOT / "cuda").rglob("*.cu*") if risky.search(path.read_text())]
    assert users == ["cluster.cuh"]


def check_half_products(device):
    """Every kind of product: with a bias, scaled, added to, transposed and of an odd width."""
    for dtype, cap, reduction in (
        (torch.bfloat16, None, "mean"),
        (torch.bfloat16, 2_600_000, "mean"),
        (torch.bfloat16, 400_000, "mean"),
        (torch.bfloat16, None, "none"),
        (torch.float16, None, "mean"),
    ):
        leaves = torch.randn(5, 400, 48), torch.randn(1003, 48) / 7, torch.randn(1003)
        leaves = [leaf.to(device, dtype).requires_grad_() for leaf in leaves]
        target = torch.randint(1003, (5, 400))

        def step(function, hidden, head, bias, target=target, reduction=reduction):
            loss = function(
                hidden, head, target.to(head.device), linear_bias=bias, reduction=reduction
            )
            return loss, *torch.autograd.grad(37 * loss.sum(), (hidden, head, bias))

        actual = step(partial(losses.linear_cross_entropy, max_workspace_bytes=cap), *leaves)
        expected = step(plain_torch.linear_cross_entropy, *map(as_float64, leaves))
        for result, wanted in zip(actual, expected, strict=True):
            assert_near(result, wanted, 1.5 * TOLERANCE[dtype])


class HalfPrecision(TorchDispatchMode):
    """Asks a CPU for half-precision products, for which it has no kernel either."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        names = [argument.name for argument in func._schema.arguments]
        if func.namespace == "onepass" and "precision" in names:
            self.was_used, args = True, list(args)
            args[names.index("precision")] = args[0].dtype
        return func(*args, **(kwargs or {}))


def test_half_products_can_go_through_float32():
    with HalfPrecision() as mode:
        check_half_products("cpu")
    assert mode.was_used


@pytest.mark.gpu
def test_they_do_when_cublas_offers_no_algorithm(tmp_path):
    library = tmp_path / "no_half_products.so"
    output_of(
        "c++",
        "-std=c++17",
        "-shared",
        "-fPIC",
        SOURCES / "no_half_products.cpp",
        "-o",
        library,
        "-ldl",
    )
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {library}".strip()
    result = run_python(
        f"""
import ctypes, sys
sys.path += {[str(ROOT), str(ROOT / "tests/helpers")]}
from tests.losses import test_other_gpus
test_other_gpus.check_half_products("cuda")
assert ctypes.CDLL("{library}").count_refusals() > 0
""",
        env=os.environ | {"LD_PRELOAD": preloaded},
    )
    assert result.returncode == 0, result.stderr
