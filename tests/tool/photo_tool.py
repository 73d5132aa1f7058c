"""Runs onepass-isp, and makes scenes and calibrations for it."""

import json
import math
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from assets import make_photo_set
from assets.camera_changes import expose
from examples.demo import correct_photos

TOOL = Path(os.environ.get("ONEPASS_TOOL", correct_photos.TOOL))
needs_tool = pytest.mark.skipif(not TOOL.exists(), reason="needs `make tool`")

FAILED, BAD_ARGUMENTS, SOME_SKIPPED = 1, 2, 3
DIMMED = 0.5 ** (1 / 2.2)  # what a stop less does to a photo's values
XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description rdf:about="Drone" xmlns:drone="http://example.org/drone/"'
    b' drone:Yaw="+12.5"/>'
    b"</rdf:RDF></x:xmpmeta>"
)


def reader(name):
    return pytest.importorskip(name, reason="needs `make readers-environment`")


def real_data(name):
    if not os.environ.get("ONEPASS_DATA"):
        pytest.skip(f"needs ONEPASS_DATA, the folder that holds {name}")
    return Path(os.environ["ONEPASS_DATA"], name)


def run_plainly(*arguments, **options):
    command = [TOOL, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", **options)


def run(*arguments, code=0, **options):
    """The summary that --json prints."""
    result = run_plainly(*arguments, "--json", **options)
    assert result.returncode == code, result.stderr
    return json.loads(result.stdout)


def error_of(*arguments):
    return run(*arguments, code=FAILED)["error"]


def pixels(path):
    with Image.open(path) as photo:
        return np.asarray(photo).astype(float)


def rms(difference):
    return np.sqrt(np.mean(np.square(difference)))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write_calibration(path, images, falloff=0.0, exponent=1 / 2.2):
    """`images` gives each name's exposure and colour, where they are not zero."""
    curve = [math.log(math.expm1(value)) for value in (0.7, 0.7, exponent - 0.1)] + [0]
    camera = {"vignetting": [[0, 0, falloff, 0, 0]] * 3, "crf": [curve] * 3}
    neutral = {"camera": "only", "exposure": 0, "color": [0] * 8}
    document = {
        "format": "onepass-calibration",
        "version": 1,
        "cameras": {"only": camera},
        "images": {name: neutral | changes for name, changes in images.items()},
    }
    path.write_text(json.dumps(document, indent=1))
    return path


def correct(photos, folder, names, falloff=0.0, code=0, options=(), **frame):
    """Writes them to `folder`/out, with `frame`'s exposure and colour taken away."""
    images = dict.fromkeys(names, frame) | {"neutral": {}}
    calibration = write_calibration(folder / "c.json", images, falloff)
    options = "--calibration", calibration, "--reference", "neutral", *options
    return run("correct", photos, "-o", folder / "out", *options, code=code)


def correct_one(photo, **changes):
    assert correct(photo, photo.parent, [photo.name], **changes)["notices"] == []
    return photo.parent / "out" / photo.name


def linear_of(encoded):
    """The sRGB curve's inverse, for values from 0 to 1."""
    return np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)


def read_exr(path):
    return reader("OpenEXR").File(str(path)).channels()["RGB"].pixels


class Beach:
    """Photos of one generated beach, in `folder`/images, and their model in `folder`/sparse/0."""

    def __init__(self, folder, places, *, drift=1.0, corners=None, has_exif=True, names=None):
        """`corners` has each photo's share of light in its corners, and so tells its camera."""
        self.photos, self.model = folder / "images", folder / "sparse/0"
        names = names or [f"{index:02}.png" for index in range(len(places))]
        corners = corners or [make_photo_set.CORNER] * len(places)
        self.places = dict(zip(names, places, strict=True))
        self.light = make_photo_set.beach(*np.max(places, axis=0) + make_photo_set.SIZE)
        self.stops = {}
        draw = random.Random(2).uniform
        for (name, place), corner in zip(self.places.items(), corners, strict=True):
            stops, red, blue = (drift * draw(-most, most) for most in (0.8, 0.2, 0.2))
            lit = make_photo_set.lit_through_lens(self.light, place, corner)
            (self.photos / name).parent.mkdir(parents=True, exist_ok=True)
            exif = make_photo_set.exif_of(stops) if has_exif else Image.Exif()
            photo = Image.fromarray(expose(lit, stops, red, blue).numpy())
            photo.save(self.photos / name, exif=exif, quality=95, compress_level=1)
            # The camera model's colour stage keeps the sum of the channels.
            self.stops[name] = stops + math.log2((2**red + 1 + 2**blue) / 3)
        cameras = [1 + sorted(set(corners)).index(corner) for corner in corners]
        make_photo_set.write_model(self.model, self.places, cameras)

    def mismatch(self, folder):
        """The largest RMS difference where two photos overlap, out of 255."""
        photos = [(np.array(place), pixels(folder / name)) for name, place in self.places.items()]
        differences = []
        for index, (place, photo) in enumerate(photos):
            for other_place, other in photos[:index]:
                first = np.maximum(place, other_place)
                width, height = np.minimum(place, other_place) + make_photo_set.SIZE - first
                if width > 0 and height > 0:
                    (x, y), (u, v) = first - place, first - other_place
                    here, there = photo[y:, x:][:height, :width], other[v:, u:][:height, :width]
                    differences.append(rms(here - there))
        return max(differences)
