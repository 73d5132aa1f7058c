"""Packs the compiled libraries and the Python package into a wheel, and has auditwheel check it."""

import shutil
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from scripts.wheels.libraries import KERNELS, layer_build
from scripts.wheels.matrix import PLATFORM, tag_of
from scripts.wheels.workspace import DIST, FOLDER, TOOLS, run

# torch brings these, and onepass must share its copies: they hold the threads and the GPU's state.
_FROM_TORCH = "libc10*.so", "libtorch*.so", "libgomp.so.1", "libcudart.so.*", "libcublasLt.so.*"


def _add_python_package(scratch: Path, python: str) -> Path:
    """The unpacked wheel as pyproject.toml describes it, with nothing compiled in it yet."""
    tag = tag_of(python)
    run(
        *(TOOLS / "python", "-m", "build", "--quiet", "--wheel", "--outdir", scratch),
        *("--no-isolation", "--skip-dependency-check", "-Cwheel.cmake=false"),
        *("-Cwheel.platlib=true", f"-Cwheel.tags={tag}-{tag}-linux_x86_64"),
        ONEPASS_FOR_MANY_TORCHES="1",
    )
    (bare,) = scratch.glob("*.whl")
    with zipfile.ZipFile(bare) as archive:
        archive.extractall(scratch / "contents")
    bare.unlink()
    return scratch / "contents"


def _finish(library: Path, *search_path: str) -> None:
    """Also replaces the search path that the compiler wrote, which names this machine's folders."""
    run("x86_64-conda-linux-gnu-strip", "--strip-unneeded", library)
    run("patchelf", "--set-rpath", ":".join(search_path), library)


def _add_libraries(package: Path, python: str, all_series: Sequence[str]) -> None:
    run("cmake", "--install", KERNELS, "--prefix", package)
    # For a C++ program that does not load torch, and so has not loaded CUDA's libraries either.
    _finish(package / "lib/libonepass_kernels.so", "$ORIGIN/../../nvidia/cu13/lib")
    module = f"_C.cpython-{tag_of(python).removeprefix('cp')}-x86_64-linux-gnu.so"
    for series in all_series:
        built, layer = layer_build(series) / "layer", package / f"lib/torch-{series}"
        layer.mkdir()
        shutil.copy(built / "_build_info.py", layer)
        for name in module, "libonepass_torch.so":
            shutil.copy(built / name, layer)
            _finish(layer / name, "$ORIGIN", "$ORIGIN/..", "$ORIGIN/../../../nvidia/cu13/lib")


def _audit(wheel: Path, folder: Path) -> Path:
    """auditwheel gives the wheel its tag, or fails if a library needs a newer system than that."""
    exclusions = (f"--exclude={name}" for name in _FROM_TORCH)
    run(
        "auditwheel",
        "repair",
        f"--plat={PLATFORM}",
        "--only-plat",
        *exclusions,
        "-w",
        folder,
        wheel,
    )
    (audited,) = folder.glob("*.whl")
    with zipfile.ZipFile(audited) as archive:
        if copies := [name for name in archive.namelist() if ".libs/lib" in name]:
            sys.exit(f"auditwheel copied this machine's libraries into the wheel: {copies}")
    return audited


def pack(python: str, all_series: Sequence[str]) -> Path:
    with tempfile.TemporaryDirectory(dir=FOLDER) as name:
        scratch = Path(name)
        contents = _add_python_package(scratch, python)
        _add_libraries(contents / "onepass", python, all_series)
        run("wheel", "pack", contents, "--dest-dir", scratch)
        (wheel,) = scratch.glob("*.whl")
        audited = _audit(wheel, scratch / "audited")
        DIST.mkdir(exist_ok=True)
        return Path(shutil.move(audited, DIST / audited.name))
