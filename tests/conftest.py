"""Fixtures for every folder. torch is imported late, since the photo tool's tests need none."""

import sys
from pathlib import Path

import pytest

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GIB = 2**30


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not cuda().is_available():
        pytest.skip("needs a CUDA GPU")
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)


def cuda():
    import torch

    return torch.cuda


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
