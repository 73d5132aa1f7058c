"""Compiles a wheel's libraries. With Ninja and ccache, a run goes on where the last one stopped."""

import os
from collections.abc import Sequence
from pathlib import Path

from scripts.wheels.matrix import SERIES, tag_of
from scripts.wheels.workspace import CHECKOUT, FOLDER, TOOLS, run

KERNELS = FOLDER / "kernels"


def layer_build(series: str) -> Path:
    return FOLDER / f"layer-{series}"


def _cmake(*arguments: str | Path, **variables: str) -> None:
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache = Path(os.environ.get("ONEPASS_CACHE") or Path(user_cache, "onepass"))
    run(
        *("bash", "-c", 'source scripts/use_ccache.sh && exec cmake "$@"', "cmake", *arguments),
        CCACHE_DIR=str(cache / "wheel-ccache"),  # apart, so that wheels evict nothing of CI's
        CCACHE_COMPILERCHECK="content",  # each checkout installs a compiler of its own
        **variables,
    )


def _configure(build: Path, *settings: str, **variables: str) -> None:
    _cmake(
        *(
            "-S",
            CHECKOUT,
            "-B",
            build,
            "-G",
            "Ninja",
            "--log-level=NOTICE",
            "-DCMAKE_INSTALL_MESSAGE=NEVER",
        ),
        *("--toolchain", CHECKOUT / "cmake/manylinux.cmake"),
        f"-DONEPASS_WHEEL_FOLDER={FOLDER}",
        f"-DPython_EXECUTABLE={TOOLS / 'python'}",
        *("-Wno-unused-cli", "-DONEPASS_TOOL=OFF", "-DCMAKE_INSTALL_LIBDIR=lib", *settings),
        **variables,
    )


def build_kernels(architectures: Sequence[str], jobs: int) -> None:
    (nvcc,) = TOOLS.parent.glob("lib/python*/site-packages/nvidia/*/bin/nvcc")
    settings = "-DONEPASS_KERNELS=ON", "-DONEPASS_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}"
    _configure(KERNELS, *settings, TORCH_CUDA_ARCH_LIST=" ".join(architectures))
    _cmake("--build", KERNELS, f"--parallel={jobs}")


def build_layer(series: str, torch: Path, pythons: Sequence[str], jobs: int) -> None:
    build = layer_build(series)
    all_pythons = ";".join(SERIES[series])
    _configure(build, f"-DONEPASS_WHEEL_TORCH={torch}", f"-DONEPASS_WHEEL_PYTHONS={all_pythons}")
    modules = (f"module_{tag_of(python).removeprefix('cp')}" for python in pythons)
    _cmake("--build", build, f"--parallel={jobs}", "--target", *modules)
