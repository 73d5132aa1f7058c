"""What the demo writes into its folder."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from examples.demo.recover_camera import is_side_by_side
from examples.outputs import Outputs

PICTURE, MOSAICS, CORRECTED = "camera.png", "photo_set.png", "photo_set"
_PHOTOS = f"{CORRECTED}/beach_?.jpg"


def _unrecorded(folder: Path) -> Iterator[Path]:
    """The picture is known by its caption, and the photos by the tool's mark."""
    if is_side_by_side(folder / PICTURE):
        yield folder / PICTURE
        photos = [path for path in folder.glob(_PHOTOS) if b"onepass-isp" in path.read_bytes()]
        yield from [*photos, folder / MOSAICS] if photos else []


def outputs_in(folder: Path) -> Outputs:
    return Outputs(folder, "demo", [PICTURE, MOSAICS, _PHOTOS], partial(_unrecorded, folder))
