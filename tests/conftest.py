"""Fixtures for every folder. torch is imported late, since the photo tool's tests need none."""

import fcntl
import gc
import os
import sys
from pathlib import Path

import pytest

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GIB = 2**30

# These caches of torch.compile know an operator by its name alone, and so would hide a change in
# its backward. The cache of compiled C++ goes by the generated source, and stays on.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"

pytest.register_assert_rewrite("tests.isp.camera_row", "tests.losses.heads")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the imported modules and the list of tests out of Python's search for garbage.

    A leak check makes several such searches, which would otherwise be most of its time.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()
        gc.collect()
        gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not cuda().is_available():
        pytest.skip("needs a CUDA GPU")
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)


def cuda():
    import torch

    return torch.cuda


@pytest.fixture(autouse=True)
def huge_tests_run_alone(request, tmp_path_factory):
    """Other workers wait meanwhile, so that a huge test has the memory and the cores."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        yield
        return
    shared = tmp_path_factory.getbasetemp().parent
    is_huge = request.node.get_closest_marker("huge")
    with (shared / "running").open("w") as running:
        # A huge test keeps the gate shut while it waits, or it might never get its turn.
        with (shared / "gate").open("w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            fcntl.flock(running, fcntl.LOCK_EX if is_huge else fcntl.LOCK_SH)
        yield
        fcntl.flock(running, fcntl.LOCK_UN)  # a forked child may still have the file open


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["float32", "bfloat16", "float16"], ids="torch.{}".format)
def dtype(request):
    import torch

    return getattr(torch, request.param)


def free_bytes(device):
    if device == "cuda":
        cuda().empty_cache()
        return cuda().mem_get_info()[0]
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) * 1024


@pytest.fixture
def require_memory(device):
    def require(gib):
        if free_bytes(device) < gib * GIB:
            pytest.skip(f"needs {gib} GiB free on {device}")

    yield require
    if device == "cuda":
        cuda().empty_cache()
