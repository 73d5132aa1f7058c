"""Finds a scene's COLMAP model, and checks that training can start from it."""

from pathlib import Path

import pycolmap

from examples.splatting.settings import InputError


def _read(place: Path) -> pycolmap.Reconstruction:
    try:
        return pycolmap.Reconstruction(place)
    except (ValueError, IndexError, RuntimeError, MemoryError) as error:
        raise InputError(f"Cannot read the COLMAP model in {place}: {error}") from error


def read_model(folder: Path, wanted: str | None) -> tuple[str, pycolmap.Reconstruction]:
    """A model's name, such as "sparse/0", and the model: `wanted` if it is there, or the largest.

    Where COLMAP cannot join all of the photos, it writes several models, in no order of size.
    """
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}")
    found = {path.parent.name for path in folder.glob("sparse/*/cameras.*")}
    names = [f"sparse/{name}" for name in sorted(filter(str.isdecimal, found), key=int)]
    names = names or ["sparse"] * any(folder.glob("sparse/cameras.*"))
    if not names:
        raise InputError(
            f"{folder} has no COLMAP model: no cameras.bin or .txt in sparse/0 or sparse"
        )
    models = ((name, _read(folder / name)) for name in ([wanted] if wanted in names else names))
    name, model = max(models, key=lambda named: named[1].num_reg_images())
    if model.num_reg_images() == 0:
        raise InputError(f"The COLMAP model in {folder / name} has no registered images")
    if model.num_points3D() < 4:
        raise InputError(
            f"The COLMAP model in {folder / name} has {model.num_points3D()} points, and training "
            "starts from at least 4. `colmap point_triangulator` adds them to known poses."
        )
    return name, model
