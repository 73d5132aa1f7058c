"""The colours that one photo shows at the points of a sparse reconstruction."""

import math

import torch
from torch import Tensor

from onepass._arguments import as_integer, as_number, check_tensor

_OP = "isp.Sightings"
_SAMPLES = 7  # along each side of a patch
_PATCH_SHARE = 1 / 150  # of the photo's longer side
# Beyond these, part of a patch has probably clipped.
_DARKEST, _LIGHTEST = 0.02, 0.97


def _check(name: str, tensor: Tensor, is_right: bool, expected: str) -> None:
    if not is_right:
        raise ValueError(
            f"onepass.{_OP}: {name} is {list(tensor.shape)} of {tensor.dtype}, expected {expected}"
        )


class Sightings:
    """What `fit_start` needs of one training photo. It keeps no reference to the photo.

    A point is left out if its patch crosses the photo's edge or the mask's, or is nearly black or
    white, or if its position is NaN.

    Args:
        photo: [H, W, 3], as `uint8` or from 0 to 1.
        points: [K] integers: the points that it shows, as rows of the scene's points.
        positions: [K, 2]: each one's (x, y) in `photo`, whose first pixel's centre is (0.5, 0.5).
        camera_idx: The camera that took it.
        exposure_prior: The stops that its EXIF records, as from `exif_exposures`.
        pixel_coords: [H, W, 2], for an undistorted photo: where each pixel lay on a sensor of the
            photo's size.
        mask: [H, W] bool: the pixels that count.
    """

    def __init__(
        self,
        photo: Tensor,
        points: Tensor,
        positions: Tensor,
        *,
        camera_idx: int = 0,
        exposure_prior: float | Tensor = 0.0,
        pixel_coords: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> None:
        for name, tensor in ("photo", photo), ("points", points), ("positions", positions):
            check_tensor(_OP, name, tensor)
        is_known = photo.is_floating_point() or photo.dtype == torch.uint8
        _check("photo", photo, photo.shape[2:] == (3,) and is_known, "[H, W, 3] of uint8 or floats")
        are_rows = points.dim() == 1 and points.dtype in (torch.int32, torch.int64)
        _check("points", points, are_rows, "[K] of int32 or int64")
        _check("positions", positions, positions.shape == (len(points), 2), f"[{len(points)}, 2]")
        height, width, _ = photo.shape
        if pixel_coords is not None:
            shape = height, width, 2
            _check("pixel_coords", pixel_coords, pixel_coords.shape == shape, f"{list(shape)}")
        if mask is not None:
            is_mask = mask.shape == (height, width) and mask.dtype == torch.bool
            _check("mask", mask, is_mask, f"[{height}, {width}] of bool")
        self.camera = as_integer(_OP, "camera_idx", camera_idx)
        self.stops = as_number(_OP, "exposure_prior", exposure_prior)
        if not math.isfinite(self.stops):
            raise ValueError(f"onepass.{_OP}: exposure_prior is {self.stops}, expected it finite")

        # A mean over a patch changes little when a pose is slightly off.
        positions = positions.detach().to(photo.device, torch.float32)
        size, radius = positions.new_tensor([width, height]), max(width, height) * _PATCH_SHARE / 2
        is_inside = ((positions >= radius) & (positions < size - radius - 0.5)).all(1)
        points, positions = points.to(photo.device)[is_inside], positions[is_inside]
        offsets = torch.linspace(-radius, radius, _SAMPLES, device=photo.device)
        columns, rows = (positions[..., None] + offsets).long().unbind(1)
        patches = rows[:, :, None], columns[:, None]
        colors = photo.detach()[patches].float().mean((1, 2))
        colors /= 255 if photo.dtype == torch.uint8 else 1
        is_kept = (colors.amax(1) > _DARKEST) & (colors.amax(1) < _LIGHTEST)
        if mask is not None:
            is_kept &= mask[patches].flatten(1).all(1)
        if pixel_coords is not None:
            positions = pixel_coords.detach()[patches].float().mean((1, 2))

        self.points, self.colors = points[is_kept].long(), colors[is_kept]
        # On a sensor one unit wide and high, so that cameras of any size share one batch.
        self.places = ((positions - size / 2) / size.max() + 0.5)[is_kept]
