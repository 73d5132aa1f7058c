"""Applies a calibration to 24-megapixel JPEGs, beside decoding and encoding them alone."""

import json
import statistics
import subprocess
import time
from pathlib import Path

from PIL import Image

from benchmarks.photo_tool import BUILD, TOOL

SIZE = 6000, 4000
PHOTOS = 8
ROUNDS = 7


def _tiled(photo: Image.Image) -> Image.Image:
    sheet = Image.new("RGB", SIZE)
    for top in range(0, SIZE[1], photo.height):
        for left in range(0, SIZE[0], photo.width):
            sheet.paste(photo, (left, top))
    return sheet


# Codecs are fastest on a smooth picture, which makes it the harder case.
CONTENTS = {"tiled": _tiled, "enlarged": lambda photo: photo.resize(SIZE)}


def measure(content: str, photos: Path, calibration: Path, work: Path) -> tuple[float, float]:
    """The median seconds a photo, for the tool and for the floor."""
    subprocess.run(
        ["cmake", "--build", BUILD, "--target", "copy_photos"], check=True, capture_output=True
    )
    large, output = work / content, work / "output"
    large.mkdir()
    output.mkdir(exist_ok=True)
    fitted = json.loads(calibration.read_text("utf-8"))
    for name in list(fitted["images"])[:PHOTOS]:
        CONTENTS[content](Image.open(photos / name)).save(large / Path(name).name, quality=92)
    files = sorted(large.iterdir())
    commands: list[list[str | Path]] = [
        [TOOL, "correct", large, "--output", output, "--calibration", calibration],
        [BUILD / "copy_photos", output, *files],
    ]
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for command, seconds in zip(commands, times, strict=True):
            for old in output.iterdir():
                old.unlink()
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            seconds.append((time.perf_counter() - start) / len(files))
    return statistics.median(times[0]), statistics.median(times[1])
