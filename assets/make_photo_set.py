"""Makes `assets/photo_set`: overlapping photos of a pebble beach, from an imperfect camera."""

from __future__ import annotations

import argparse
import itertools
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFilter

from assets.camera_changes import GAMMA, expose, falloff

# torch is imported where it is used, since most of the photo tool's tests need only the layout.
if TYPE_CHECKING:
    from torch import Tensor

SIZE = WIDTH, HEIGHT = 360, 240
CORNER = 0.55  # the share of light that reaches a photo's corners
_POINT_SPACING = 20
_FOCAL_LENGTH = 400

Place = tuple[int, int]


def beach(width: int, height: int, seed: int = 0) -> Tensor:
    """Linear light, dim enough not to clip at one stop over."""
    import torch

    draw = random.Random(seed).uniform
    picture = Image.new("RGB", (2 * width, 2 * height), (130, 120, 100))
    pen = ImageDraw.Draw(picture)
    for _ in range(width * height // 160):
        x, y, across = draw(0, 2 * width), draw(0, 2 * height), draw(2, 5.5) ** 2
        down, grey = across * draw(0.6, 1.4), draw(60, 150)
        color = tuple(round(grey * draw(0.85, 1.15)) for _ in range(3))
        pen.ellipse((x - across, y - down, x + across, y + down), color)
    picture = picture.filter(ImageFilter.GaussianBlur(1)).reduce(2)
    return (torch.from_numpy(np.array(picture)) / 255) ** GAMMA


def places_on_grid(columns: int, rows: int) -> list[Place]:
    """Each photo's top left corner on the beach. Neighbours share half."""
    return [(x * WIDTH // 2, y * HEIGHT // 2) for y in range(rows) for x in range(columns)]


def lit_through_lens(light: Tensor, place: Place, corner: float = CORNER) -> Tensor:
    import torch

    left, top = place
    sides = (torch.arange(side) + 0.5 for side in SIZE)
    pixels = torch.stack(torch.meshgrid(*sides, indexing="xy"), dim=-1)
    return light[top : top + HEIGHT, left : left + WIDTH] * falloff(pixels, SIZE, corner)[..., None]


def exif_of(stops: float) -> Image.Exif:
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.ExposureTime: 2**stops / 100,
        ExifTags.Base.ISOSpeedRatings: 100,
        ExifTags.Base.FNumber: 4.0,
    }
    return exif


def write_model(folder: Path, places: dict[str, Place], cameras: Sequence[int]) -> None:
    """COLMAP's text files, for cameras that look straight down on a lattice of points."""
    tracks: dict[Place, list[tuple[int, int]]] = {}
    ids: dict[Place, int] = {}
    images = [f"# Number of images: {len(places)}"]
    half = _POINT_SPACING // 2
    for image, ((name, (left, top)), camera) in enumerate(
        zip(places.items(), cameras, strict=True), 1
    ):
        features = []
        lattice = itertools.product(*(range(half, side, _POINT_SPACING) for side in SIZE))
        for index, (x, y) in enumerate(lattice):
            tracks.setdefault((left + x, top + y), []).append((image, index))
            features.append(f"{x} {y} {ids.setdefault((left + x, top + y), len(ids) + 1)}")
        shift = f"{-left - WIDTH // 2} {-top - HEIGHT // 2} {_FOCAL_LENGTH}"
        images += f"{image} 1 0 0 0 {shift} {camera} {name}", " ".join(features)
    points = [f"# Number of points: {len(tracks)}"] + [
        f"{ids[x, y]} {x} {y} 0 128 128 128 0 " + " ".join(f"{a} {b}" for a, b in track)
        for (x, y), track in tracks.items()
    ]
    lens = f"SIMPLE_PINHOLE {WIDTH} {HEIGHT} {_FOCAL_LENGTH} {WIDTH // 2} {HEIGHT // 2}"
    lenses = [f"{camera} {lens}" for camera in sorted(set(cameras))]
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in ("cameras", lenses), ("images", images), ("points3D", points):
        (folder / f"{name}.txt").write_text("\n".join(lines) + "\n", "utf-8", "surrogateescape")


def make(folder: Path) -> None:
    draw = random.Random(1).uniform
    places = {f"beach_{index}.jpg": place for index, place in enumerate(places_on_grid(3, 3))}
    light = beach(2 * WIDTH, 2 * HEIGHT)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    truth = {}
    for name, place in places.items():
        change = {"stops": draw(-1, 0.8), "red": draw(-0.2, 0.2), "blue": draw(-0.2, 0.2)}
        photo = Image.fromarray(expose(lit_through_lens(light, place), **change).numpy())
        photo.save(folder / "images" / name, quality=90, exif=exif_of(change["stops"]))
        truth[name] = {**change, "place": place}
    write_model(folder / "sparse" / "0", places, [1] * len(places))
    (folder / "truth.json").write_text(json.dumps(truth, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m assets.make_photo_set", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "photo_set")
    make(parser.parse_args().folder)
