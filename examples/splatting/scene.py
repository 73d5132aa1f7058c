"""Reads a COLMAP scene into pinhole views, whose photos stay bytes."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import onepass
from examples.splatting.colmap_model import read_model
from examples.splatting.photos import Lens, at_size_of, read_photo
from examples.splatting.settings import InputError, Settings

# In sizes of the scene. Further out, float32 rounds away the last steps that the means take.
_FAR_FROM_THE_ORIGIN = 10


@dataclass(frozen=True)
class View:
    name: str
    photo: Tensor
    """[H, W, 3] uint8, undistorted."""
    world_to_camera: Tensor
    lens: Lens
    camera: int
    frame: int | None
    """Its row in the camera model's tables. A held-out view has none."""
    prior: Tensor
    """[1]: the exposure that its EXIF records, in stops from the scene's mean."""
    mask: Tensor | None = None
    """[H, W] bool: the pixels that count, unless all do."""


@dataclass(frozen=True)
class Scene:
    training: list[View]
    held_out: list[View]
    camera_names: list[str]
    points: Tensor
    colors: Tensor
    radius: float
    """How far the cameras spread, which sets the learning rate and the sizes of Gaussians."""
    fingerprint: str
    """Tells a checkpoint's scene from any other, wherever its folder has moved."""
    model_name: str = "sparse/0"
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)
    """The place in COLMAP's coordinates that the points and the poses are measured from."""


def _held_out(cameras: list[int], every: int) -> set[int]:
    """Every so many photos, but never a camera's last: it would have nothing to learn from."""
    held: set[int] = set()
    for index in range(0, len(cameras), every) if every else ():
        if cameras.count(cameras[index]) - sum(cameras[i] == cameras[index] for i in held) > 1:
            held.add(index)
    return held


def read_scene(folder: Path, settings: Settings, model_name: str | None = None) -> Scene:
    model_name, model = read_model(folder, model_name)
    try:
        images = sorted((model.images[i] for i in model.reg_image_ids()), key=lambda i: i.name)
    except UnicodeDecodeError as error:
        raise InputError(f"The name {error.object!r} in the COLMAP model is not UTF-8") from error
    camera_ids = sorted({image.camera_id for image in images})
    cameras = [camera_ids.index(image.camera_id) for image in images]
    names = [image.name.replace("\\", "/") for image in images]  # as COLMAP on Windows may write
    paths = [folder / "images" / name for name in names]
    lenses = [
        Lens(
            at_size_of(paths[cameras.index(camera)], model.cameras[i]),
            settings.downscale,
            settings.device,
        )
        for camera, i in enumerate(camera_ids)
    ]
    poses = np.stack([np.vstack([i.cam_from_world().matrix(), [0, 0, 0, 1]]) for i in images])
    points = [model.points3D[i] for i in sorted(model.points3D)]
    positions = np.stack([point.xyz for point in points])

    digest = hashlib.sha256(repr((names, cameras)).encode() + poses.tobytes() + positions.tobytes())
    for camera_id in camera_ids:
        digest.update(model.cameras[camera_id].params.tobytes())
    photos = []
    with tqdm(paths, "Reading", unit="photo", delay=1) as progress:
        for path, camera in zip(progress, cameras, strict=True):
            photos.append(read_photo(path, lenses[camera]))
            digest.update(path.read_bytes())
    exposures = zip(*(photo.exposure for photo in photos), strict=True)
    priors = onepass.isp.exif_exposures(*exposures).to(settings.device)

    centres = np.linalg.inv(poses)[:, :3, 3]
    middle = centres.mean(0)
    spread = np.linalg.norm(centres - middle, axis=1).max()
    depth = np.median(np.linalg.norm(positions - middle, axis=1))
    radius = float(max(1.1 * spread, 0.1 * depth))  # photos from a tripod have no spread
    is_far = np.linalg.norm(middle) > _FAR_FROM_THE_ORIGIN * max(radius, depth)
    origin = middle if is_far else np.zeros(3)
    poses[:, :3, 3] += poses[:, :3, :3] @ origin

    held = _held_out(cameras, settings.hold_out_every)
    training: list[View] = []
    held_out: list[View] = []
    for i, (camera, (pixels, mask, _)) in enumerate(zip(cameras, photos, strict=True)):
        views, frame = (held_out, None) if i in held else (training, len(training))
        pose = torch.tensor(poses[i], dtype=torch.float32, device=settings.device)
        views.append(View(names[i], pixels, pose, lenses[camera], camera, frame, priors[[i]], mask))

    return Scene(
        training,
        held_out,
        [f"camera_{i}" for i in camera_ids],
        torch.tensor(positions - origin, dtype=torch.float32, device=settings.device),
        torch.tensor(np.stack([point.color for point in points]), device=settings.device) / 255,
        radius,
        digest.hexdigest(),
        model_name,
        tuple(origin.tolist()),
    )
