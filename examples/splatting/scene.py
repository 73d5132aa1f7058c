"""Reads a COLMAP scene into undistorted views, whose photos stay bytes."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import onepass
from examples.splatting.cameras import Shot, group_by_camera, split
from examples.splatting.colmap_model import read_model
from examples.splatting.image_circle import find_image_circle
from examples.splatting.lens import Lens
from examples.splatting.photos import Photo, at_size_of, read_photo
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
    """Its camera in the camera model. The views of one camera may each have their own lens."""
    frame: int | None
    """Its row in the camera model's tables. A held-out view has none."""
    prior: Tensor
    """[1]: the exposure that its EXIF records, in stops from the scene's mean."""
    mask: Tensor | None = None
    """[H, W] bool: the pixels that count, unless all do."""
    points: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    """The rows of the scene's points that COLMAP found in the photo. They stay on the CPU."""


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
    as_in_0_1: bool = False
    """For a run that onepass 0.1 began: COLMAP's cameras, pinhole lenses and a plain start."""


def _held_out(cameras: list[int], every: int) -> set[int]:
    """Every so many photos, but never a camera's last: it would have nothing to learn from."""
    held, left = set(), Counter(cameras)
    for index in range(0, len(cameras), every) if every else ():
        if left[cameras[index]] > 1:
            left[cameras[index]] -= 1
            held.add(index)
    return held


def _named(groups: list[list[Shot]]) -> dict[str, list[int]]:
    """The photos of each camera, which is named after the first of its COLMAP cameras."""
    firsts = ((min(s.colmap_camera for s in shots), [s.number for s in shots]) for shots in groups)
    return {f"camera_{first}": numbers for first, numbers in sorted(firsts)}


def _leave_out_the_surround(paths: list[Path], lenses: list[Lens]) -> None:
    """For the photos of one camera, with the lens of each."""
    fisheyes = {lens for lens in lenses if lens.model == "fisheye"}
    if fisheyes and (circle := find_image_circle(paths, *lenses[0].stored_size)):
        for lens in fisheyes:
            lens.keep_within(circle)


def _mask_of(photo: Photo, lens: Lens, path: Path) -> Tensor | None:
    mask = lens.mask if photo.mask is None else photo.mask
    if photo.mask is not None and lens.mask is not None:
        mask = photo.mask.logical_and_(lens.mask)
    if mask is not None and not mask.any():
        raise InputError(f"The photo {path} is transparent all over its lens's view")
    return mask


def read_scene(
    folder: Path, settings: Settings, model_name: str | None = None, as_in_0_1: bool = False
) -> Scene:
    model_name, model = read_model(folder, model_name)
    try:
        images = sorted((model.images[i] for i in model.reg_image_ids()), key=lambda i: i.name)
    except UnicodeDecodeError as error:
        raise InputError(f"The name {error.object!r} in the COLMAP model is not UTF-8") from error
    names = [image.name.replace("\\", "/") for image in images]  # as COLMAP on Windows may write
    paths = [folder / "images" / name for name in names]
    ids = [image.camera_id for image in images]
    places = {camera_id: place for place, camera_id in enumerate(sorted(set(ids)))}
    poses = np.stack([np.vstack([i.cam_from_world().matrix(), [0, 0, 0, 1]]) for i in images])
    point_ids = np.array(sorted(model.points3D))
    points = [model.points3D[i] for i in point_ids]
    positions = np.stack([point.xyz for point in points])

    listing = repr((names, [places[i] for i in ids])).encode()
    digest = hashlib.sha256(listing + poses.tobytes() + positions.tobytes())
    for camera_id in places:
        digest.update(model.cameras[camera_id].params.tobytes())
    lenses: dict[int, Lens] = {}
    photos: list[Photo] = []
    shots: list[Shot] = []
    with tqdm(paths, "Reading", unit="photo", delay=1) as progress:
        for path, i in zip(progress, ids, strict=True):
            if i not in lenses:
                scaled = at_size_of(path, model.cameras[i])
                lenses[i] = Lens(scaled, settings.downscale, settings.device, as_pinhole=as_in_0_1)
            photos.append(photo := read_photo(path, lenses[i]))
            shots.append(Shot(len(shots), i, lenses[i].stored_size, path.parent, photo.equipment))
            digest.update(path.read_bytes())
    exposures = zip(*(photo.exposure for photo in photos), strict=True)
    priors = onepass.isp.exif_exposures(*exposures).to(settings.device)

    groups = _named(split(shots, ids) if as_in_0_1 else group_by_camera(shots))
    cameras = [0] * len(shots)
    for camera, numbers in enumerate(groups.values()):
        _leave_out_the_surround([paths[i] for i in numbers], [lenses[ids[i]] for i in numbers])
        for i in numbers:
            cameras[i] = camera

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
    for i, (camera, photo) in enumerate(zip(cameras, photos, strict=True)):
        views, frame = (held_out, None) if i in held else (training, len(training))
        pose = torch.tensor(poses[i], dtype=torch.float32, device=settings.device)
        lens = lenses[ids[i]]
        mask = _mask_of(photo, lens, paths[i])
        shown = [seen.point3D_id for seen in images[i].get_observation_points2D()]
        rows = torch.from_numpy(np.intersect1d(point_ids, shown, return_indices=True)[1])
        views.append(
            View(names[i], photo.pixels, pose, lens, camera, frame, priors[[i]], mask, rows)
        )

    return Scene(
        training,
        held_out,
        list(groups),
        torch.tensor(positions - origin, dtype=torch.float32, device=settings.device),
        torch.tensor(np.stack([point.color for point in points]), device=settings.device) / 255,
        radius,
        digest.hexdigest(),
        model_name,
        tuple(origin.tolist()),
        as_in_0_1,
    )
