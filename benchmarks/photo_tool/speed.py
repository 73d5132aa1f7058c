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
ROUNDS = 15


def _tiled(photo: Image.Image) -> Image.Image:
    sheet = Image.new("RGB", SIZE)
    for top in range(0, SIZE[1], photo.height):
        for left in range(0, SIZE[0], photo.width):
            sheet.paste(photo, (left, top))
    return sheet


# Codecs are fastest on a smooth picture, which makes it the harder case.
CONTENTS = {"tiled": _tiled, "enlarged": lambda photo: photo.resize(SIZE)}


def _as_a_trainers(calibration: Path, work: Path) -> Path:
    """With a vignetting for each channel, which takes more arithmetic."""
    document = json.loads(calibration.read_text("utf-8"))
    for camera in document["cameras"].values():
        camera["vignetting"][1][2] *= 1.05
    (work / "trained.json").write_text(json.dumps(document))
    return work / "trained.json"


def measure(content: str, photos: Path, calibration: Path, work: Path) -> list[float]:
    """The median seconds a photo: for the floor, the calibration, and one like a trainer's."""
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
    commands: list[list[str | Path]] = [[BUILD / "copy_photos", output, *files]]
    for file in calibration, _as_a_trainers(calibration, work):
        commands.append([TOOL, "correct", large, "--output", output, "--calibration", file])
    times: list[list[float]] = [[] for _ in commands]
    for _ in range(ROUNDS):
        for command, seconds in zip(commands, times, strict=True):
            for old in output.iterdir():
                old.unlink()
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            seconds.append((time.perf_counter() - start) / len(files))
    return [statistics.median(seconds) for seconds in times]
