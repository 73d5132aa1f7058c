"""Which of NVIDIA's packages a build asks pip for."""

import runpy
from pathlib import Path

import pytest

PROVIDER = runpy.run_path(Path(__file__).parents[2] / "cmake/torch_requirement.py")
cuda_requirements = PROVIDER["cuda_requirements"]
CUTLASS = "nvidia-cutlass==4.2.0.0"
TOOLKIT = "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart,cublas]==13.2.*"


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    monkeypatch.delenv("ONEPASS_CUDA", raising=False)
    monkeypatch.delenv("ONEPASS_CUTLASS_INCLUDE_DIR", raising=False)


@pytest.mark.parametrize(
    ("torch_cuda", "system_cuda", "expected"),
    [
        ("13.2", None, [TOOLKIT, CUTLASS]),
        ("13.2", 12, [TOOLKIT, CUTLASS]),
        ("13.2", 13, [CUTLASS]),
        ("12.8", None, []),
        ("", None, []),
    ],
)
def test_nvcc_is_fetched_if_the_system_has_none_that_fits(torch_cuda, system_cuda, expected):
    assert cuda_requirements({"cuda": torch_cuda, "is_hidden": True}, system_cuda) == expected


def test_a_torch_that_is_fetched_chooses_the_version():
    assert cuda_requirements(None, None) == ["cuda-toolkit[nvcc,nvvm,crt,cccl]", CUTLASS]


def test_a_build_without_isolation_needs_no_network():
    assert cuda_requirements({"cuda": "13.2", "is_hidden": False}, None) == []


def test_a_build_for_the_cpu_fetches_nothing(monkeypatch):
    monkeypatch.setenv("ONEPASS_CUDA", "OFF")
    assert cuda_requirements({"cuda": "13.2", "is_hidden": True}, None) == []
