"""Predicts a novel view's exposure and colour as a camera's own light meter would."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from onepass._arguments import as_integer, as_number, check_tensor, wrong_type
from onepass.isp._apply import apply
from onepass.isp._module import PPISP

_OP = "isp.LightMeter"
# So coarse that a novel view's blur does not change a reading.
_ZONES = 12, 16
_DARKEST = 1e-3
_PENALTIES = torch.logspace(-3, 3, 13, dtype=torch.float64)


def _readings(rgb: Tensor, stops: float) -> Tensor:
    """All in stops: EXIF's, the mean light, and from that the middle's, the dark and the bright."""
    check_tensor(_OP, "rgb", rgb)
    if rgb.dim() != 3 or rgb.shape[2] < 3 or not rgb.numel() or not rgb.is_floating_point():
        raise ValueError(
            f"onepass.{_OP}: a render is {list(rgb.shape)} of {rgb.dtype}, "
            "expected [H, W, 3 or more] of floats"
        )
    planes = rgb.detach()[..., :3].permute(2, 0, 1).float()
    zones = adaptive_avg_pool2d(planes, _ZONES).cpu().double().clamp(min=_DARKEST)
    if not zones.isfinite().all():
        raise ValueError(f"onepass.{_OP}: a render has values that are not finite")
    rows, columns = (slice(side // 4, side - side // 4) for side in _ZONES)
    extremes = zones.flatten(1).quantile(zones.new_tensor([0.1, 0.9]), dim=1)
    levels = torch.stack(
        [zones.mean((1, 2)), zones[:, rows, columns].mean((1, 2)), *extremes]
    ).log2()
    levels[1:] -= levels[0]
    red, green, blue = levels.T
    return torch.cat([zones.new_tensor([stops]), levels.mean(1), red - green, blue - green])


class _Regression(NamedTuple):
    lowest: Tensor
    highest: Tensor
    weights: Tensor
    offset: Tensor

    def predict(self, readings: Tensor) -> Tensor:
        """Held to the range that was seen, since a render with holes can read as anything."""
        return readings.clamp(self.lowest, self.highest) @ self.weights + self.offset


def _regress(readings: Tensor, values: Tensor) -> _Regression:
    """Ridge regression. Each value takes the penalty that best predicts a frame left out."""
    centred, targets = readings - readings.mean(0), values - values.mean(0)
    penalties = _PENALTIES[:, None, None] * torch.eye(readings.shape[1])
    solvers = torch.linalg.solve(centred.T @ centred + penalties, centred.T[None])
    weights = solvers @ targets
    leverages = (centred * solvers.mT).sum(2, keepdim=True) + 1 / len(readings)
    errors = ((targets - centred @ weights) / (1 - leverages).clamp(min=1e-9)).square().sum(1)
    best = weights.take_along_dim(errors.argmin(0)[None, None], dim=0)[0]
    return _Regression(*readings.aminmax(dim=0), best, values.mean(0) - readings.mean(0) @ best)


def _as_stops(name: str, value: object) -> float:
    stops = as_number(_OP, name, value)
    if not math.isfinite(stops):
        raise ValueError(f"onepass.{_OP}: {name} is {stops}, expected it finite")
    return stops


def _for_each_frame(name: str, values: object, frames: int) -> list[object]:
    if values is None:
        return [0] * frames
    if not isinstance(values, Iterable):
        raise wrong_type(_OP, name, values, "a value for each frame")
    if len(listed := list(values)) != frames:
        raise ValueError(f"onepass.{_OP}: {name} has {len(listed)} values for {frames} frames")
    return listed


class LightMeter:
    """Takes the controllers' place for novel views, so the scene can train to the last step.

    For each camera it learns how the frames' exposure and colour follow from a few readings of
    their renders. It is made in one pass, so make it anew when the scene or the module has changed.

    Args:
        module: The trained camera model.
        renders: The scene from each training view, before the camera, as [H, W, 3] and in the order
            of `frame_idx`. A generator will do.
        frame_cameras: Each frame's camera. It is needed if there are several.
        exposure_priors: The stops that each frame's EXIF records. They are the base that the meter
            corrects.
    """

    def __init__(
        self,
        module: PPISP,
        renders: Iterable[Tensor],
        *,
        frame_cameras: Iterable[int] | None = None,
        exposure_priors: Iterable[float | Tensor] | None = None,
    ) -> None:
        if not isinstance(module, PPISP):
            raise wrong_type(_OP, "module", module, "an onepass.isp.PPISP")
        if frame_cameras is None and module.num_cameras > 1:
            raise ValueError(
                f"onepass.{_OP}: there are {module.num_cameras} cameras; pass frame_cameras"
            )
        frames = module.num_frames
        given = _for_each_frame("frame_cameras", frame_cameras, frames)
        cameras = torch.tensor([as_integer(_OP, "frame_cameras", own) for own in given])
        if ((cameras < 0) | (cameras >= module.num_cameras)).any():
            raise IndexError(
                f"onepass.{_OP}: frame_cameras names a camera outside 0 to {module.num_cameras - 1}"
            )
        given = _for_each_frame("exposure_priors", exposure_priors, frames)
        priors = [_as_stops("exposure_priors", own) for own in given]
        with torch.no_grad():
            rows = [_readings(render, 0) for render in renders]
        if len(rows) != frames or not rows:
            raise ValueError(
                f"onepass.{_OP}: there are {len(rows)} renders for {frames} frames, "
                "expected one for each, and at least one"
            )
        readings = torch.stack(rows)
        readings[:, 0] = readings.new_tensor(priors)

        exposure, self._vignetting, color, self._crf = (
            table.detach().clone() for table in module._tables()
        )
        values = torch.cat([exposure[:, None], color], dim=1).cpu().double()
        values[:, 0] -= readings[:, 0]
        self._regressions = {
            camera: _regress(readings[cameras == camera], values[cameras == camera])
            for camera in cameras.unique().tolist()
        }
        self._usual_stops = {
            camera: float(readings[cameras == camera, 0].mean()) for camera in self._regressions
        }

    def predict(
        self, rgb: Tensor, camera_idx: int = 0, exposure_prior: float | Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The exposure as [1] and the colour as [1, 8], on the module's device.

        With no `exposure_prior`, it takes the mean of the camera's frames.
        """
        camera = as_integer(_OP, "camera_idx", camera_idx)
        if camera not in self._regressions:
            raise IndexError(f"onepass.{_OP}: camera_idx is {camera}, which took no frame")
        given = self._usual_stops[camera] if exposure_prior is None else exposure_prior
        stops = _as_stops("exposure_prior", given)
        values = self._regressions[camera].predict(_readings(rgb, stops)).to(self._crf)
        return values[:1] + stops, values[None, 1:]

    def __call__(
        self,
        rgb: Tensor,
        *,
        camera_idx: int = 0,
        exposure_prior: float | Tensor | None = None,
        pixel_coords: Tensor | None = None,
        resolution: Sequence[int] | None = None,
    ) -> Tensor:
        """The photo that the camera would have taken of a render [H, W, 3]."""
        exposure, color = self.predict(rgb, camera_idx, exposure_prior)
        return apply(
            rgb,
            exposure,
            self._vignetting,
            color,
            self._crf,
            camera_idx=camera_idx,
            frame_idx=0,
            pixel_coords=pixel_coords,
            resolution=resolution,
        )
