"""Installs the compilers, Pythons and torches that wheels are built with, each only once."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from scripts.wheels.matrix import SERIES, tag_of
from scripts.wheels.workspace import FOLDER, TOOLS, run

# nvcc is that of the oldest series, since CUDA's libraries run what an older nvcc has compiled.
_TOOLS = (
    "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl,cublas]==13.0.2",
    "auditwheel==6.8.2",
    "build==1.6.1",
    "cmake==4.5.2",
    "ninja==1.13.2",
    "nlohmann-json==3.12.0",
    "patchelf==0.19.3.0",
    "pybind11==3.1.0",
    "scikit-build-core==1.2.1",
    "uv==0.14.0",
    "wheel==0.48.0",
)
_CUTLASS = "nvidia-cutlass==4.2.0.0"
# Fixed, because nvcc's path holds it, and with another path everything would compile again.
_TOOLS_PYTHON = "3.11"


def _fill(folder: Path, *commands: Sequence[str | Path]) -> None:
    """Runs the commands that make a folder, unless the same ones have run to their end before."""
    record = folder / "filled-by"
    wanted = "\n".join(" ".join(map(str, command)) for command in commands)
    if record.exists() and record.read_text() == wanted:
        return
    print(f"Installing {folder.name}")
    if folder.exists():
        shutil.rmtree(folder)
    for command in commands:
        run(*command)
    record.write_text(wanted)


def _from_conda_forge(name: str, *arguments: str) -> Path:
    if not shutil.which("micromamba"):
        sys.exit("Wheels need micromamba on PATH, to install their compiler and Pythons with.")
    folder = FOLDER / name
    create = "micromamba", "create", "--quiet", "--yes", "--prefix", folder
    _fill(folder, (*create, "--override-channels", "--channel", "conda-forge", *arguments))
    return folder


def install_tools() -> None:
    install = TOOLS / "pip", "install", "--quiet"
    _fill(
        TOOLS.parent,
        (install_python(_TOOLS_PYTHON), "-m", "venv", TOOLS.parent),
        (*install, *_TOOLS),
        (*install, "--no-deps", _CUTLASS),
    )


def install_compiler() -> None:
    """Into the folders that cmake/manylinux.cmake names."""
    _from_conda_forge("compiler", "gxx_linux-64=12.4", "sysroot_linux-64=2.28", "ccache")
    _from_conda_forge("old-runtime", "--no-deps", "libstdcxx-ng=8.5.0")


def install_python(version: str) -> Path:
    """Its interpreter. The tag rules out the build that has no GIL."""
    packages = f"python={version}", f"python_abi={version}=*_{tag_of(version)}"
    return _from_conda_forge(f"python-{version}", *packages) / "bin/python"


def install_torch(series: str) -> Path:
    """The folder of a series' first release, whose symbols the later ones all have.

    Its headers, and the symbols of its libraries, are the same for every Python.
    """
    folder = FOLDER / f"torch-{series}"
    install = "uv", "pip", "install", "--quiet", "--no-deps", "--python", TOOLS / "python"
    machine = "--python-version", SERIES[series][0], "--python-platform", "x86_64-manylinux_2_28"
    _fill(folder, (*install, *machine, "--target", folder, f"torch=={series}.0"))
    return folder / "torch"
