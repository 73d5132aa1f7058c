"""What the build says where nvcc is missing or does not fit torch."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "cmake/cuda.cmake"


def write_nvcc(folder, version):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda tools, release {version}, V1'\n")
    (folder / "nvcc").chmod(0o755)
    return folder / "nvcc"


def python_with_toolkit(folder, version, lacks=None):
    """An interpreter whose only packages are NVIDIA's, of that version."""
    write_nvcc(folder / "nvidia/bin", version)
    for part in "cccl", "crt", "cublasLt.h", "cuda_runtime.h", "../nvvm/bin":
        if part != lacks:
            (folder / "nvidia/include" / part).mkdir(parents=True)
    (folder / "nvidia_cuda_nvcc-1.dist-info").mkdir()
    (folder / "nvidia_cuda_nvcc-1.dist-info/RECORD").write_text("nvidia/bin/nvcc,,\n")
    (folder / "python").write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" "{sys.executable}" -S "$@"\n')
    (folder / "python").chmod(0o755)
    return folder / "python"


def decide(folder, nvcc_version, torch_cuda, setting="AUTO", python=""):
    """The exit code and the message, on a machine whose only toolkit is `nvcc_version`."""
    facts = {
        "Python_EXECUTABLE": python,
        "ONEPASS_NVCC": write_nvcc(folder, nvcc_version) if nvcc_version else "OFF",
        "ONEPASS_CUDA": setting,
        "ONEPASS_TORCH": "ON",
        "TORCH_CUDA_VERSION": torch_cuda,
    }
    definitions = (f"-D{name}={value}" for name, value in facts.items())
    command = [sys.executable, "-m", "cmake", *definitions, "-P", SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode, " ".join(result.stderr.split())


@pytest.mark.parametrize(("setting", "expected_code"), [("AUTO", 0), ("ON", 1)])
def test_without_nvcc_it_names_the_toolkit_to_install(setting, expected_code, tmp_path):
    code, message = decide(tmp_path, None, "12.8", setting)
    assert code == expected_code
    assert "nvcc was not found. Install a CUDA 12 toolkit" in message


@pytest.mark.parametrize(
    ("nvcc", "torch_cuda", "advice"),
    [
        ("12.4", "13.0", "Point CUDA_HOME at a CUDA 13 toolkit, install a torch for CUDA 12"),
        ("13.0", "12.8", "Point CUDA_HOME at a CUDA 12 toolkit, install a torch for CUDA 13"),
        ("12.0", "12.1", "need CUDA 12.1 or newer"),
        ("unknown", "13.0", "nvcc does not print its version"),
    ],
)
def test_an_nvcc_that_does_not_fit_stops_the_build(nvcc, torch_cuda, advice, tmp_path):
    code, message = decide(tmp_path, nvcc, torch_cuda)
    assert code == 1
    assert advice in message
    assert "ONEPASS_CUDA=OFF" in message


@pytest.mark.parametrize(
    ("system", "torch_cuda", "is_used"),
    [(None, "13.0", True), ("12.4", "13.0", True), ("13.1", "13.0", False), (None, "12.8", False)],
)
def test_pips_nvcc_is_used_if_only_it_fits(system, torch_cuda, is_used, tmp_path):
    python = python_with_toolkit(tmp_path, "13.0")
    _, message = decide(tmp_path, system, torch_cuda, python=python)
    assert (f"using {tmp_path}/nvidia/bin/nvcc, because no CUDA 13" in message) == is_used


def test_a_part_of_pips_toolkit_gets_the_command_for_the_rest(tmp_path):
    python = python_with_toolkit(tmp_path, "13.0", lacks="cccl")
    code, message = decide(tmp_path, None, "13.0", python=python)
    assert code == 0
    assert "pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl]==13.0.*'" in message
