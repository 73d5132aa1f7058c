"""Writes as many photos as are wanted, with the texture of a few real ones."""

import functools
import math
import random
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

VIEW = 800, 600  # large enough for the full number of features
FRAME = 320, 240
_TILE = 320, 240  # from one view to the next, which makes 60% overlap
_SOURCES = 40
_CORNER = 0.6  # the share of light that reaches a photo's corners


class _Ground:
    """Each tile blends two random crops, so that no place looks like another."""

    def __init__(self, photos: Path) -> None:
        files = sorted(photos.iterdir())
        self._sources = [
            Image.open(file).convert("RGB") for file in files[:: math.ceil(len(files) / _SOURCES)]
        ]
        self.tile = functools.lru_cache(maxsize=1024)(self._tile)

    def _crop(self, draw: random.Random) -> Image.Image:
        source = draw.choice(self._sources)
        width, height = (draw.uniform(0.4, 0.8) * side for side in source.size)
        left, top = draw.uniform(0, source.width - width), draw.uniform(0, source.height - height)
        crop = source.resize(
            _TILE, Image.Resampling.BILINEAR, (left, top, left + width, top + height)
        )
        return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if draw.random() < 0.5 else crop

    def _tile(self, column: int, row: int) -> NDArray[np.uint8]:
        draw = random.Random(f"{column} {row}")
        return np.asarray(Image.blend(self._crop(draw), self._crop(draw), 0.5))


@functools.cache
def _falloff(width: int, height: int) -> NDArray[np.float32]:
    x, y = np.meshgrid(np.arange(width) - width / 2, np.arange(height) - height / 2)
    light = 1 - (1 - _CORNER) * 4 * (x**2 + y**2) / (width**2 + height**2)
    return np.dstack([light ** (1 / 2.2)] * 3).astype(np.float32)


def _save(view: NDArray[np.uint8], stops: float, path: Path) -> None:
    """`stops` is at most 0, so nothing clips."""
    photo = view * _falloff(view.shape[1], view.shape[0])
    photo *= 2 ** (stops / 2.2)
    Image.fromarray(photo.astype(np.uint8)).save(path, quality=90)


def write_survey(photos: Path, count: int, folder: Path) -> None:
    """Strips flown back and forth, so that every other one is upside down."""
    ground, draw = _Ground(photos), random.Random(0)
    columns = math.isqrt(count)
    for index in range(count):
        row, step = divmod(index, columns)
        column = columns - 1 - step if row % 2 else step
        tiles = np.vstack(
            [np.hstack([ground.tile(column + x, row + y) for x in range(3)]) for y in range(3)]
        )
        left, top = (
            draw.randrange(3 * tile - side) for tile, side in zip(_TILE, VIEW, strict=True)
        )
        view = tiles[top : top + VIEW[1], left : left + VIEW[0]]
        _save(
            view[::-1, ::-1] if row % 2 else view, draw.uniform(-1.5, 0), folder / f"{index:05}.jpg"
        )


def write_time_lapse(photos: Path, count: int, folder: Path) -> None:
    """It flickers, and darkens by two stops."""
    view, draw = (
        np.asarray(Image.open(min(photos.iterdir())).convert("RGB").resize(FRAME)),
        random.Random(0),
    )
    for index in range(count):
        _save(view, draw.uniform(-0.3, 0) - 2 * index / count, folder / f"{index:05}.jpg")
