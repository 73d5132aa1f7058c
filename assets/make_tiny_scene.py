"""Ray-traces `assets/tiny_scene`: balls on a patterned floor, seen by two imperfect cameras."""

import argparse
import json
import math
import random
from pathlib import Path

import torch
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from assets.camera_changes import expose, falloff

# Width, height, focal length, radial distortion, and the share of light in the corners.
CAMERAS = [(64, 48, 64.0, 0.0, 0.55), (60, 40, 62.0, 0.15, 0.7)]
# Position on the floor, radius and colour.
BALLS = [
    (0.55, 0.1, 0.42, (0.5, 0.07, 0.05)),
    (-0.45, 0.5, 0.34, (0.06, 0.16, 0.5)),
    (-0.3, -0.6, 0.3, (0.5, 0.42, 0.08)),
]
PHOTOS = 24
POINTS_PER_PHOTO = 20
_SAMPLES = 4  # along each side of a pixel


def _vector(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _trace(eye: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
    """Where each unit ray ends, and the linear light from there."""
    distance = -eye[2] / rays[..., 2]
    x, y, _ = (eye + distance[..., None] * rays).unbind(-1)
    tiles = torch.sigmoid(5 * torch.sin(3.5 * x) * torch.sin(3.5 * y))[..., None]
    light = _vector(0.08, 0.17, 0.1).lerp(_vector(0.42, 0.4, 0.36), tiles)
    for left, ahead, radius, color in BALLS:
        offset = eye - _vector(left, ahead, radius)
        along = rays @ offset
        hit = -along - (along**2 - offset @ offset + radius**2).sqrt()  # NaN for a miss
        normals = (offset + hit[..., None] * rays) / radius
        shade = 0.6 + 0.4 * normals @ normalize(_vector(1, -1, 2), dim=0)
        light = torch.where((hit < distance)[..., None], shade[..., None] * _vector(*color), light)
        distance = torch.where(hit < distance, hit, distance)
    return eye + distance[..., None] * rays, light


def _rays(pixels: Tensor, size: tuple[int, int], focal: float, distortion: float) -> Tensor:
    """Inverts COLMAP's SIMPLE_RADIAL model by iteration."""
    bent = straight = (pixels - _vector(*size) / 2) / focal
    for _ in range(20):
        straight = bent / (1 + distortion * straight.square().sum(-1, keepdim=True))
    return normalize(torch.nn.functional.pad(straight, (0, 1), value=1), dim=-1)


def _line(*fields: object) -> str:
    return " ".join(f"{x:.6f}" if isinstance(x, float) else str(x) for x in fields) + "\n"


def make(folder: Path) -> None:
    draw = random.Random(0).uniform
    model = folder / "sparse" / "0"
    model.mkdir(parents=True, exist_ok=True)
    (folder / "images").mkdir(exist_ok=True)
    images: list[str] = []
    points: list[str] = []
    truth = {}
    for index in range(PHOTOS):
        camera = index % 3 // 2
        width, height, focal, distortion, corner = CAMERAS[camera]
        turn, tilt = 2 * math.pi * index / PHOTOS, draw(0.45, 0.7)
        back = _vector(
            math.cos(turn) * math.sin(tilt), math.sin(turn) * math.sin(tilt), math.cos(tilt)
        )
        eye = 3.2 * back + _vector(draw(-0.4, 0.4), draw(-0.4, 0.4), 0)
        right = _vector(-math.sin(turn), math.cos(turn), 0)
        rotation = torch.stack([right, torch.linalg.cross(-back, right), -back])

        sides = (
            (torch.arange(side * _SAMPLES).double() + 0.5) / _SAMPLES for side in (width, height)
        )
        pixels = torch.stack(torch.meshgrid(*sides, indexing="xy"), dim=-1)
        hits, light = _trace(eye, _rays(pixels, (width, height), focal, distortion) @ rotation)
        light = light * falloff(pixels, (width, height), corner)[..., None]
        light = avg_pool2d(light.permute(2, 0, 1), _SAMPLES).permute(1, 2, 0)

        name = f"view_{index:02}.png"
        truth[name] = {"stops": draw(-1, 0.8), "red": draw(-0.2, 0.2), "blue": draw(-0.2, 0.2)}
        photo = expose(light, **truth[name])
        exif = Image.Exif()
        exif[ExifTags.IFD.Exif] = {
            ExifTags.Base.ExposureTime: 2 ** truth[name]["stops"] / 100,
            ExifTags.Base.ISOSpeedRatings: 100,
            ExifTags.Base.FNumber: 4.0,
        }
        Image.fromarray(photo.numpy()).save(folder / "images" / name, exif=exif)

        x, y, z, w = Rotation.from_matrix(rotation.numpy()).as_quat(canonical=True)
        shift = (-rotation @ eye).tolist()
        images.append(_line(index + 1, w, x, y, z, *shift, camera + 1, name) + "\n")
        for _ in range(POINTS_PER_PHOTO):
            row, column = int(draw(0, height)), int(draw(0, width))
            place = hits[row * _SAMPLES, column * _SAMPLES].tolist()
            points.append(_line(len(points) + 1, *place, *photo[row, column].tolist(), 0))

    cameras = [
        _line(index + 1, "SIMPLE_RADIAL", width, height, focal, width / 2, height / 2, distortion)
        for index, (width, height, focal, distortion, _) in enumerate(CAMERAS)
    ]
    for name, lines in ("cameras", cameras), ("images", images), ("points3D", points):
        (model / f"{name}.txt").write_text("".join(lines))
    (folder / "truth.json").write_text(json.dumps(truth, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m assets.make_tiny_scene", description=__doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path(__file__).parent / "tiny_scene"
    )
    make(parser.parse_args().folder)
