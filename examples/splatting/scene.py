"""Reads a COLMAP scene into pinhole views, whose photos stay bytes."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pycolmap
import torch
from torch import Tensor
from tqdm import tqdm

import onepass
from examples.splatting.photos import Lens, read_photo
from examples.splatting.settings import InputError, Settings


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


def _read_model(folder: Path) -> pycolmap.Reconstruction:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}")
    models = [
        path.parent for at in ("sparse/0", "sparse") for path in folder.glob(f"{at}/cameras.*")
    ]
    if not models:
        raise InputError(
            f"{folder} has no COLMAP model: no cameras.bin or .txt in sparse/0 or sparse"
        )
    try:
        model = pycolmap.Reconstruction(models[0])
    except (ValueError, IndexError, RuntimeError, MemoryError) as error:
        raise InputError(f"Cannot read the COLMAP model in {models[0]}: {error}") from error
    if model.num_reg_images() == 0:
        raise InputError(f"The COLMAP model in {models[0]} has no registered images")
    if model.num_points3D() < 4:
        raise InputError(
            f"The COLMAP model in {models[0]} has {model.num_points3D()} points, and training "
            "starts from at least 4. `colmap point_triangulator` adds them to known poses."
        )
    return model


def _held_out(cameras: list[int], every: int) -> set[int]:
    """Every so many photos, but never a camera's last: it would have nothing to learn from."""
    held: set[int] = set()
    for index in range(0, len(cameras), every) if every else ():
        if cameras.count(cameras[index]) - sum(cameras[i] == cameras[index] for i in held) > 1:
            held.add(index)
    return held


def read_scene(folder: Path, settings: Settings) -> Scene:
    model = _read_model(folder)
    try:
        images = sorted((model.images[i] for i in model.reg_image_ids()), key=lambda i: i.name)
    except UnicodeDecodeError as error:
        raise InputError(f"The name {error.object!r} in the COLMAP model is not UTF-8") from error
    camera_ids = sorted({image.camera_id for image in images})
    lenses = [Lens(model.cameras[i], settings.downscale, settings.device) for i in camera_ids]
    cameras = [camera_ids.index(image.camera_id) for image in images]
    names = [image.name.replace("\\", "/") for image in images]  # as COLMAP on Windows may write
    poses = np.stack([np.vstack([i.cam_from_world().matrix(), [0, 0, 0, 1]]) for i in images])
    points = [model.points3D[i] for i in sorted(model.points3D)]
    positions = np.stack([point.xyz for point in points])

    digest = hashlib.sha256(repr((names, cameras)).encode() + poses.tobytes() + positions.tobytes())
    for camera_id in camera_ids:
        digest.update(model.cameras[camera_id].params.tobytes())
    photos, exposures = [], []
    with tqdm(names, "Reading", unit="photo", delay=1) as progress:
        for name, camera in zip(progress, cameras, strict=True):
            photo, exposure = read_photo(folder / "images" / name, lenses[camera])
            digest.update((folder / "images" / name).read_bytes())
            photos.append(photo)
            exposures.append(exposure)
    priors = onepass.isp.exif_exposures(*zip(*exposures, strict=True)).to(settings.device)

    held = _held_out(cameras, settings.hold_out_every)
    training: list[View] = []
    held_out: list[View] = []
    for i, camera in enumerate(cameras):
        views, frame = (held_out, None) if i in held else (training, len(training))
        pose = torch.tensor(poses[i], dtype=torch.float32, device=settings.device)
        views.append(View(names[i], photos[i], pose, lenses[camera], camera, frame, priors[[i]]))

    centres = np.linalg.inv(poses)[:, :3, 3]
    spread = np.linalg.norm(centres - centres.mean(0), axis=1).max()
    depth = np.median(np.linalg.norm(positions - centres.mean(0), axis=1))
    return Scene(
        training,
        held_out,
        [f"camera_{i}" for i in camera_ids],
        torch.tensor(positions, dtype=torch.float32, device=settings.device),
        torch.tensor(np.stack([point.color for point in points]), device=settings.device) / 255,
        float(max(1.1 * spread, 0.1 * depth)),  # photos from a tripod have no spread
        digest.hexdigest(),
    )
