"""Where a COLMAP model's photos show its points, and how far they disagree there."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pycolmap
from numpy.typing import NDArray
from PIL import Image

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class View:
    name: str
    focal_length: float
    ids: NDArray[np.int64]
    pixels: Floats
    points: Floats

    def half(self, parity: int) -> "View":
        """Every contender fits on the even ids, and is judged on the odd."""
        kept = self.ids % 2 == parity
        return View(
            self.name, self.focal_length, self.ids[kept], self.pixels[kept], self.points[kept]
        )


def read_views(model: Path) -> list[View]:
    reconstruction = pycolmap.Reconstruction(model)
    views = []
    for image in sorted(reconstruction.images.values(), key=lambda image: image.name):
        seen = [point for point in image.points2D if point.has_point3D()]
        ids = [point.point3D_id for point in seen]
        places = np.array([reconstruction.points3D[i].xyz for i in ids])
        pixels = np.array([point.xy for point in seen])
        views.append(
            View(image.name, image.camera.mean_focal_length(), np.array(ids), pixels, places)
        )
    return views


def spread(views: list[View], folder: Path) -> float:
    """The RMS difference of a point's 5x5 patches from their mean, over that between points."""
    held_out = [view.half(1) for view in views]
    patches = []
    for view in held_out:
        photo = np.asarray(Image.open(folder / view.name).convert("RGB"))
        for x, y in view.pixels.astype(int):
            patches.append(photo[max(y - 2, 0) : y + 3, max(x - 2, 0) : x + 3].mean((0, 1)))
    colors, ids = np.array(patches), np.concatenate([view.ids for view in held_out])
    tracks = [colors[ids == i] for i in np.unique(ids) if (ids == i).sum() > 1]
    means = np.array([track.mean(0) for track in tracks])
    errors = np.concatenate([track - mean for track, mean in zip(tracks, means, strict=True)])
    return float(np.sqrt(np.mean(errors**2) / means.var(0).mean()))


def newly_clipped(views: list[View], photos: Path, folder: Path) -> float:
    """In the worst photo, the share of pixels whose strongest channel newly reaches 254."""

    def share(name: str) -> float:
        before, after = (
            np.asarray(Image.open(own / name).convert("RGB")) for own in (photos, folder)
        )
        return float(((after.max(-1) >= 254) & (before.max(-1) < 254)).mean())

    return max(share(view.name) for view in views)
