"""What the build says where nvcc is missing or does not fit torch."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "cmake/cuda.cmake"


def decide(folder, nvcc_version, torch_cuda, setting="AUTO"):
    """The exit code and the message, on a machine whose only toolkit is `nvcc_version`."""
    if nvcc_version:
        (folder / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda tools, release {nvcc_version}, V1'\n")
        (folder / "nvcc").chmod(0o755)
    facts = {
        "ONEPASS_NVCC": folder / "nvcc" if nvcc_version else "OFF",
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
    ],
)
def test_an_nvcc_that_does_not_fit_stops_the_build(nvcc, torch_cuda, advice, tmp_path):
    code, message = decide(tmp_path, nvcc, torch_cuda)
    assert code == 1
    assert advice in message
    assert "ONEPASS_CUDA=OFF" in message
