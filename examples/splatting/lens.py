"""Maps any of COLMAP's lenses to one that gsplat draws: a pinhole, or an equidistant fisheye."""

import copy
import functools
import math
from typing import Literal

import numpy as np
import pycolmap
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from examples.splatting.image_circle import Circle
from examples.splatting.settings import InputError

Array = NDArray[np.float64]

_SSIM_WINDOW = 11
_ALSO_FISHEYES = "EUCM", "FOV"
# gsplat drops a Gaussian whose centre is past 90°, though it may reach well inside. It also sorts
# by depth along the axis, which says ever less about what hides what.
_WIDEST = math.radians(87)
_WIDEST_IN_COLMAP = math.radians(89.9)
# Distortion is smooth, so this many samples a side keep it to about 1e-5 of the photo's width.
_KNOTS = 129


def _grid(columns: Array, rows: Array) -> Array:
    return np.stack(np.meshgrid(columns, rows), axis=-1)


def _through_pinhole(camera: pycolmap.Camera, matrix: Array, pixels: Array) -> Array:
    """Where the photo shows each of the ideal image's [N, 2] pixels."""
    slopes = (pixels - matrix[:2, 2]) / matrix.diagonal()[:2]
    return np.asarray(camera.img_from_cam(np.column_stack([slopes, np.ones(len(slopes))])))


def _through_fisheye(camera: pycolmap.Camera, matrix: Array, pixels: Array) -> Array:
    """Past what COLMAP projects, it runs on outwards, so that the knots there are of use."""
    places = (pixels - matrix[:2, 2]) / matrix.diagonal()[:2]
    angles = np.linalg.norm(places, axis=1, keepdims=True).clip(min=1e-9)
    held = angles.clip(max=_WIDEST_IN_COLMAP)
    seen = camera.img_from_cam(np.hstack([places / angles * np.sin(held), np.cos(held)]))
    return np.asarray(matrix[:2, 2] + (seen - matrix[:2, 2]) * angles / held)


def _is_in_photo(camera: pycolmap.Camera, seen: Array) -> NDArray[np.bool_]:
    return np.asarray(((seen >= 0) & (seen <= (camera.width, camera.height))).all(-1))


def _pinhole_inside(camera: pycolmap.Camera) -> Array | None:
    """Zooming in until the rim has photo behind it spares every step a mask."""
    matrix: Array = camera.calibration_matrix()
    columns, rows = np.arange(camera.width) + 0.5, np.arange(camera.height) + 0.5
    sides = _grid(columns, rows[[0, -1]]), _grid(columns[[0, -1]], rows)
    rim = np.concatenate([side.reshape(-1, 2) for side in sides])
    for _ in range(500):
        if _is_in_photo(camera, _through_pinhole(camera, matrix, rim)).all():
            return matrix
        matrix[[0, 1], [0, 1]] *= 1.002
    return None


def _fisheye_around(camera: pycolmap.Camera) -> tuple[Array | None, float]:
    """Zooms out until all of the photo fits, and finds the widest angle that is of use."""
    matrix: Array = camera.calibration_matrix()
    centre, size = matrix[:2, 2], np.array([camera.width, camera.height])
    angles, turns = np.linspace(0, _WIDEST, 88), np.linspace(0, 2 * np.pi, 120, endpoint=False)
    directions = np.column_stack([np.cos(turns), np.sin(turns)])
    offsets = angles[:, None, None] * directions * matrix.diagonal()[:2]
    seen = _through_fisheye(camera, matrix, centre + offsets.reshape(-1, 2)).reshape(offsets.shape)
    # Beyond the angles that it was fitted to, a polynomial may turn back into the photo.
    grows = np.diff(np.linalg.norm(seen - centre, axis=-1), axis=0) > 0
    rings = 1 + np.cumprod(grows.all(1)).sum()
    if rings == 1 or not ((centre > 0) & (centre < size)).all():
        return None, 0
    shown = offsets[:rings][_is_in_photo(camera, seen[:rings])]
    matrix[[0, 1], [0, 1]] /= max(1, (shown / (size - centre)).max(), (-shown / centre).max())
    return matrix, angles[rings - 1]


@functools.lru_cache(maxsize=8)
def _between(knots: Tensor, width: int, height: int) -> Tensor:
    """Kept only for a few lenses: with one for each photo, this would outweigh the photos."""
    planes = knots.permute(2, 0, 1)[None]
    planes = F.interpolate(planes, (height, width), mode="bilinear", align_corners=True)
    return planes[0].permute(1, 2, 0).contiguous()


class Lens:
    """The ideal camera that stands in for a COLMAP camera, with as many pixels."""

    def __init__(
        self, camera: pycolmap.Camera, downscale: int, device: str, as_pinhole: bool = False
    ) -> None:
        label = f"Camera {camera.camera_id} ({camera.model_name})"
        if not camera.is_perspective():
            raise InputError(f"{label} has no pinhole view. Cut its photos into perspective ones.")
        self.stored_size: tuple[int, int] = camera.width, camera.height
        self.size = width, height = camera.width // downscale, camera.height // downscale
        if min(self.size) < _SSIM_WINDOW:
            raise InputError(
                f"{label} is {width}x{height} at --downscale {downscale}, "
                f"and SSIM needs {_SSIM_WINDOW} pixels a side"
            )
        camera = copy.copy(camera)
        camera.rescale(width, height)
        is_wide = camera.is_perspective_fisheye() or camera.model_name in _ALSO_FISHEYES
        is_fisheye = is_wide and not as_pinhole
        self.model: Literal["pinhole", "fisheye"] = "fisheye" if is_fisheye else "pinhole"
        matrix, widest = _fisheye_around(camera) if is_fisheye else (_pinhole_inside(camera), 0)
        if matrix is None:
            raise InputError(f"{label} cannot be undistorted: {camera.params_to_string()}")
        self.matrix = torch.tensor(matrix, dtype=torch.float32, device=device)

        self._knots: Tensor | None = None
        if is_wide or not camera.is_undistorted():
            knots = _grid(*(np.linspace(0.5, side - 0.5, min(side, _KNOTS)) for side in self.size))
            through = _through_fisheye if is_fisheye else _through_pinhole
            seen = through(camera, matrix, knots.reshape(-1, 2)).reshape(knots.shape)
            self._knots = torch.tensor(seen, dtype=torch.float32, device=device)
        self.mask = self._shown_within(widest) if is_fisheye else None
        """[H, W] bool: the pixels that have photo behind them and can be drawn, unless all do."""

    @property
    def pixel_coords(self) -> Tensor | None:
        """[H, W, 2]: where each pixel lies on the sensor, which is where vignetting belongs."""
        return None if self._knots is None else _between(self._knots, *self.size)

    def project(self, local: Tensor) -> Tensor:
        """The [N, 2] pixels of [N, 3] points in the camera's frame. NaN for those behind it."""
        across, depths = local[:, :2], local[:, 2:].where(local[:, 2:] > 0, math.nan)
        places = across / depths
        if self.model == "fisheye":
            places = F.normalize(across) * torch.atan2(across.norm(dim=1, keepdim=True), depths)
        return places * self.matrix.diagonal()[:2] + self.matrix[:2, 2]

    def _shown_within(self, angle: float) -> Tensor:
        coords = self.pixel_coords
        assert coords is not None
        x, y = (
            (torch.arange(side, device=coords.device) + 0.5 - row[2]) / row[axis]
            for axis, (side, row) in enumerate(zip(self.size, self.matrix, strict=False))
        )
        is_in_photo = ((coords >= 0) & (coords <= coords.new_tensor(self.size))).all(-1)
        return is_in_photo.logical_and(x.hypot(y[:, None]) <= angle)

    def keep_within(self, circle: Circle) -> None:
        coords, width = self.pixel_coords, self.size[0]
        assert coords is not None
        assert self.mask is not None
        distances = (coords[..., 0] - circle.x * width).hypot(coords[..., 1] - circle.y * width)
        self.mask &= distances <= circle.radius * width - 1.5  # resampling smears the surround

    def _sample(self, planes: Tensor, coords: Tensor, mode: str) -> Tensor:
        grid = 2 * coords / coords.new_tensor(self.size) - 1
        return F.grid_sample(planes[None].float(), grid[None], mode, "border", False)[0]

    def undistort(self, photo: Tensor) -> Tensor:
        if (coords := self.pixel_coords) is None:
            return photo
        planes = self._sample(photo.permute(2, 0, 1), coords, "bicubic")
        planes = planes if self.mask is None else planes * self.mask
        return planes.permute(1, 2, 0).round().clamp(0, 255).byte().contiguous()

    def undistort_mask(self, mask: Tensor) -> Tensor:
        """Keeps the pixels that `undistort` makes from kept pixels alone."""
        if (coords := self.pixel_coords) is None:
            return mask
        hidden = F.max_pool2d((~mask)[None].float(), 3, 1, 1)  # bicubic reaches one pixel further
        return self._sample(hidden, coords, "bilinear")[0] == 0
