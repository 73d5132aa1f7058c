"""The installed package as others meet it: its command, its metadata and its CMake targets."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

import onepass
from onepass import _self_check
from onepass._layers import matching_layer

ROOT = Path(__file__).parents[2]
SERIES = ".".join(torch.__version__.split(".")[:2])


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def cmake(*arguments, **options):
    return run(sys.executable, "-m", "cmake", *arguments, **options)


def linked_into(folder, package):
    """With this and `build_in`, a compiler cache sees the same paths in each run."""
    (folder / "onepass").symlink_to(package)
    return folder / "onepass"


def build_in(folder):
    settings = os.environ | {"CCACHE_BASEDIR": str(folder)}
    result = cmake("--build", folder / "build", "--parallel", "2", env=settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder / "build"


def test_the_command_prints_the_build_and_checks_each_device(tmp_path):
    result = run(sys.executable, "-m", "onepass", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Built for torch {SERIES}" in result.stdout
    devices = 1 + torch.cuda.device_count()
    assert result.stdout.count("  ok  ") == devices * len(_self_check.CHECKS)


def test_the_command_fails_for_a_wrong_result(monkeypatch, capsys):
    right = onepass.losses.cross_entropy
    monkeypatch.setattr(onepass.losses, "cross_entropy", lambda *tensors: 1.01 * right(*tensors))
    monkeypatch.setattr(sys, "argv", ["onepass"])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_module("onepass", run_name="__main__")
    assert "FAILED  cross-entropy" in capsys.readouterr().out


def test_it_requires_the_torch_that_it_was_built_for():
    (requirement,) = (line for line in metadata.requires("onepass") if line.startswith("torch"))
    is_for_many = matching_layer(Path(onepass.__file__).parent) is not None
    assert requirement.startswith("torch>=2.5" if is_for_many else f"torch=={SERIES}.")


def test_which_torch_a_wheel_requires():
    requirement_for = runpy.run_path(ROOT / "cmake/torch_requirement.py")["requirement_for"]
    assert requirement_for("2.9.1+cu128") == "torch==2.9.*"
    assert requirement_for("2.10.0") == "torch==2.10.*"
    assert requirement_for("2.12.0.dev20260101") == "torch==2.12.0.dev20260101"
    assert requirement_for("2.12.0a0+git1234") == "torch==2.12.0a0+git1234"
    with pytest.raises(SystemExit, match=r"will not replace torch 2\.4\.1"):
        requirement_for("2.4.1")


def public_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield from public_names(value) if type(value) is type(module) else [name]


def test_every_public_name_is_in_the_manual():
    manual = " ".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in public_names(onepass) if not re.search(rf"\b{name}\b", manual)] == []


@pytest.fixture(scope="module")
def prefix_path():
    return run(sys.executable, "-m", "onepass", "--cmake-prefix-path").stdout.strip()


@pytest.fixture(scope="module")
def example(tmp_path_factory, prefix_path):
    folder = shutil.copytree(ROOT / "examples/libtorch", tmp_path_factory.mktemp("own") / "source")
    package, _, others = prefix_path.partition(";")
    prefixes = f"{linked_into(folder, package)};{others}"
    result = cmake("-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefixes}")
    assert result.returncode == 0, result.stdout + result.stderr
    return build_in(folder)


def test_a_project_of_its_own_trains_a_camera_with_libtorch(example, device):
    result = run(example / "train_camera", device)
    assert result.returncode == 0, result.stdout + result.stderr
    assert float(re.search(r"within (\S+) stops", result.stdout)[1]) < 0.01


def test_the_kernels_need_no_torch(example):
    assert run(example / "without_torch").stdout == "0.2 0.4 0.6\n"
    libraries = [
        line.split()[0] for line in run("ldd", example / "without_torch").stdout.splitlines()
    ]
    assert "libonepass_kernels.so" in libraries
    assert not [name for name in libraries if "torch" in name or "c10" in name]


def configure(folder, prefixes, *lines):
    start = "cmake_minimum_required(VERSION 3.25)", "project(own LANGUAGES CXX)"
    (folder / "CMakeLists.txt").write_text("\n".join([*start, *lines]))
    return cmake("-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefixes}")


def test_each_installed_header_of_the_kernels_compiles_alone(prefix_path, tmp_path):
    package = linked_into(tmp_path, prefix_path.partition(";")[0])
    headers = [
        path for path in package.glob("include/onepass/*/*.h") if path.parent.name != "torch"
    ]
    assert headers
    for header in headers:
        source = tmp_path / f"{header.parent.name}_{header.stem}.cpp"
        source.write_text(f'#include "{header.relative_to(tmp_path)}"\n')
    result = configure(
        tmp_path,
        package,
        "find_package(onepass REQUIRED COMPONENTS kernels)",
        f"add_library(own OBJECT {' '.join(source.name for source in tmp_path.glob('*.cpp'))})",
        "target_link_libraries(own PRIVATE onepass::kernels)",
    )
    assert result.returncode == 0, result.stderr
    build_in(tmp_path)


def test_cmake_refuses_another_torch(prefix_path, tmp_path):
    other = tmp_path / "torch"
    for name, text in {
        "lib/libtorch_cpu.so": "",
        "share/cmake/Torch/TorchConfigVersion.cmake": 'set(PACKAGE_VERSION "1.13.1")\n',
    }.items():
        (other / name).parent.mkdir(parents=True)
        (other / name).write_text(text)
    result = configure(tmp_path, f"{other};{prefix_path}", "find_package(onepass REQUIRED)")
    assert result.returncode != 0
    assert re.search(
        rf"built for torch [\d., ]*{SERIES}[\d., ]* but .* has torch 1.13",
        " ".join(result.stderr.split()),
    )
