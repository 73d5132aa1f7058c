"""Writes each fuzzer's first inputs into FOLDER/<format>. They are small, so that it runs fast."""

import json
import struct
import sys
from pathlib import Path

GOLDEN = Path(__file__).parents[1] / "golden"
SEPARATOR = b"<file>"  # as in colmap_input.h

POSE = 1, 0, 0, 0, 0, 0, 4
NO_POINT = -1
FEATURES = {"a.jpg": [(1.5, 2, 7), (3, 4, NO_POINT)], "left/é b.png": [(5, 6, 7)], "c.jpg": []}


def words(*values):
    return " ".join(map(str, values))


def text_model():
    cameras = ["# Number of cameras: 1", "1 SIMPLE_PINHOLE 64 48 60 32 24"]
    images = [f"# Number of images: {len(FEATURES)}"]
    for image, (name, features) in enumerate(FEATURES.items(), 1):
        images += words(image, *POSE, 1, name), words(*(words(*each) for each in features))
    points = ["# Number of points: 1", "7 0 0 0 128 128 128 0.5 1 0 2 0"]
    return SEPARATOR.join("\n".join([*lines, ""]).encode() for lines in (cameras, images, points))


def binary_model():
    cameras = struct.pack("<Q2I2Q3d", 1, 1, 0, 64, 48, 60, 32, 24)
    images = struct.pack("<Q", len(FEATURES))
    for image, (name, features) in enumerate(FEATURES.items(), 1):
        images += struct.pack("<I7dI", image, *POSE, 1) + name.encode() + b"\0"
        images += struct.pack("<Q", len(features))
        images += b"".join(struct.pack("<2dq", *each) for each in features)
    points = struct.pack("<2Q3d3BdQ4I", 1, 7, 0, 0, 0, 128, 128, 128, 0.5, 2, 1, 0, 2, 0)
    return SEPARATOR.join([cameras, images, points])


def compact(name):
    document = json.loads((GOLDEN / name).read_text(), parse_float=lambda x: round(float(x), 1))
    return json.dumps(document, separators=(",", ":")).encode()


if __name__ == "__main__":
    for name, seed in {
        "calibration": compact("calibration_v1.json"),
        "colmap_binary": binary_model(),
        "colmap_text": text_model(),
        "ppisp": compact("ppisp_params.json"),
    }.items():
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "seed").write_bytes(seed)
        if name == "calibration":
            (folder / "seed_utf16").write_bytes(seed.decode().encode("utf-16"))
