"""What the losses do for GPUs that the tests do not run on."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from support import run_python
from tests.losses.half_products import check_half_products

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
    # A `hopper` folder is compiled for that architecture alone.
    paths = [path for path in (ROOT / "cuda").rglob("*.cu*") if path.parent.name != "hopper"]
    users = [path.name for path in paths if risky.search(path.read_text())]
    assert users == ["cluster.cuh"]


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
from tests.losses.half_products import check_half_products
check_half_products("cuda")
assert ctypes.CDLL("{library}").count_refusals() > 0
""",
        env=os.environ | {"LD_PRELOAD": preloaded},
    )
    assert result.returncode == 0, result.stderr
