"""Runs onepass-isp on a generated set, and lays the photos over one another before and after."""

import itertools
import json
import subprocess
from pathlib import Path

import numpy as np
from PIL import Image

_ROOT = Path(__file__).parents[2]
TOOL = _ROOT / "build/tool/onepass-isp"
PHOTO_SET = _ROOT / "assets/photo_set"


def _mosaic(folder: Path) -> tuple[Image.Image, float]:
    """The photos in their places, and the RMS difference where two overlap, out of 255."""
    truth = json.loads((PHOTO_SET / "truth.json").read_text())
    photos = {tuple(truth[name]["place"]): Image.open(folder / name) for name in truth}
    width, height = np.max([np.add(place, photo.size) for place, photo in photos.items()], axis=0)
    mosaic = Image.new("RGB", (width, height))
    layers = np.full((len(photos), height, width, 3), np.nan)
    for layer, ((left, top), photo) in zip(layers, photos.items(), strict=True):
        mosaic.paste(photo, (left, top))
        layer[top : top + photo.height, left : left + photo.width] = photo
    squares = [(first - second) ** 2 for first, second in itertools.combinations(layers, 2)]
    return mosaic, float(np.sqrt(np.nanmean(squares)))


def correct_photos(folder: Path, picture: Path) -> tuple[float, float]:
    """Returns how far overlapping photos differ, before and after."""
    command = [TOOL, "correct", PHOTO_SET / "images", "--output", folder.absolute()]
    summary = subprocess.check_output(list(map(str, command)), text=True, errors="replace")
    print(summary.partition("The report is ")[0], end="")  # the demo moves it, and then names it
    (first, before), (second, after) = _mosaic(PHOTO_SET / "images"), _mosaic(folder)
    Image.fromarray(np.hstack([np.asarray(first), np.asarray(second)])).save(picture)
    return before, after
