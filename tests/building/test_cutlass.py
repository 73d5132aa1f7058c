"""How the build finds CUTLASS's headers, and what it says without them."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "cmake"


def decide(folder, architectures="75-real;90", **settings):
    """The exit code and the message, on a machine with no wheel of CUTLASS."""
    script = folder / "decide.cmake"
    script.write_text(
        "cmake_minimum_required(VERSION 3.25)\n"
        f'include("{FOLDER}/wheel_folder.cmake")\ninclude("{FOLDER}/cutlass.cmake")\n'
    )
    settings["CMAKE_CUDA_ARCHITECTURES"] = architectures
    definitions = (f"-D{name}={value}" for name, value in settings.items())
    command = [sys.executable, "-m", "cmake", *definitions, "-P", script]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode, " ".join(result.stderr.split())


@pytest.fixture
def headers(tmp_path):
    (tmp_path / "include/cutlass").mkdir(parents=True)
    (tmp_path / "include/cutlass/cutlass.h").touch()
    return tmp_path / "include"


@pytest.mark.parametrize("architectures", ["90", "90-real", "75-real;90a-real;120"])
def test_it_takes_a_folder_that_is_named(architectures, headers, tmp_path):
    assert decide(tmp_path, architectures, ONEPASS_CUTLASS_INCLUDE_DIR=headers) == (0, "")


def test_without_them_it_goes_on_and_says_so(tmp_path):
    code, message = decide(tmp_path)
    assert code == 0
    assert "without the fused head, because CUTLASS's headers were not found" in message


def test_a_build_for_other_gpus_leaves_the_fused_head_out(headers, tmp_path):
    code, message = decide(tmp_path, "80;89-real", ONEPASS_CUTLASS_INCLUDE_DIR=headers)
    assert code == 0
    assert "not for Hopper" in message


def test_a_wrong_folder_stops_the_build(headers, tmp_path):
    code, message = decide(tmp_path, ONEPASS_CUTLASS_INCLUDE_DIR=headers.parent)
    assert code == 1
    assert "expected the folder that holds cutlass/cutlass.h" in message
