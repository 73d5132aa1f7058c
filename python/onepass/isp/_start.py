"""Fits the camera model to the training photos before any Gaussian is trained.

From a start at zero, the scene takes up much of the photos' differences before the camera can.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.nn.utils.rnn import pad_sequence

from onepass._arguments import check_tensor, wrong_type
from onepass._native import ops
from onepass.isp._apply import apply, invert
from onepass.isp._module import LINEAR_RESPONSE, PPISP
from onepass.isp._sightings import Sightings

_OP = "isp.fit_start"
_GAMMA = 2.2
_STEPS, _RATE = 500, 0.03
_ALL_SIGHTINGS, _FEWEST_IN_A_PHOTO, _MOST_IN_A_PHOTO = 250_000, 200, 1000
# Errors beyond this count linearly, so highlights and wrong matches pull little.
_SMALL_ERROR = 0.01
# They hold what the photos leave open, such as a photo that overlaps no other.
_PULL_TO_EXIF, _PULL_TO_NEUTRAL = 3e-3, 1e-3


def _check(module: PPISP, frames: Sequence[Sightings], colors: Tensor) -> None:
    if not isinstance(module, PPISP):
        raise wrong_type(_OP, "module", module, "an onepass.isp.PPISP")
    if not isinstance(frames, Sequence) or not all(isinstance(own, Sightings) for own in frames):
        raise wrong_type(_OP, "frames", frames, "a list of Sightings")
    if len(frames) != module.num_frames or not frames:
        raise ValueError(
            f"onepass.{_OP}: there are {len(frames)} Sightings for {module.num_frames} frames, "
            "expected one for each, and at least one"
        )
    check_tensor(_OP, "colors", colors)
    if colors.shape[1:] != (3,) or not ((colors >= 0) & (colors <= 1)).all():
        raise ValueError(
            f"onepass.{_OP}: colors is {list(colors.shape)}, expected [points, 3] from 0 to 1"
        )
    for frame, own in enumerate(frames):
        if not 0 <= own.camera < module.num_cameras:
            raise IndexError(
                f"onepass.{_OP}: frame {frame} has camera_idx {own.camera}, "
                f"but there are {module.num_cameras} cameras"
            )
        if ((own.points < 0) | (own.points >= len(colors))).any():
            raise IndexError(
                f"onepass.{_OP}: frame {frame} shows a point that is no row of the "
                f"{len(colors)} colors"
            )


class _Batch:
    """Each frame's sightings as an image one pixel high, padded to the longest."""

    def __init__(self, frames: Sequence[Sightings], device: torch.device) -> None:
        most = min(max(_ALL_SIGHTINGS // len(frames), _FEWEST_IN_A_PHOTO), _MOST_IN_A_PHOTO)
        # All photos prefer the same points, which a hash scatters over the scene.
        chosen = [(own.points * 2654435761 % 2**32).argsort(stable=True)[:most] for own in frames]

        def padded(parts: list[Tensor]) -> Tensor:
            kept = [part[own] for part, own in zip(parts, chosen, strict=True)]
            return pad_sequence(kept, batch_first=True)[:, None].to(device)

        self.seen_points, self.rows = padded([own.points for own in frames]).unique(
            return_inverse=True
        )
        self.colors = padded([own.colors for own in frames])
        self.weights = padded([torch.ones_like(own.colors[:, :1]) for own in frames])
        self._places = padded([own.places for own in frames])
        self._cameras = torch.tensor([own.camera for own in frames], device=device)
        self._frames = torch.arange(len(frames), device=device)

    def develop(self, log_light: Tensor, tables: Sequence[Tensor]) -> Tensor:
        """Unlike indexing, `embedding` has a gradient that repeats bit for bit."""
        return apply(
            embedding(self.rows, log_light.exp()),
            *tables,
            camera_idx=self._cameras,
            frame_idx=self._frames,
            pixel_coords=self._places,
            resolution=(1, 1),
        )

    def totals(self, values: Tensor) -> Tensor:
        """Weighted sums over each point's sightings, on the CPU for the same reason."""
        terms = (self.weights * values).flatten(0, 2).cpu()
        sums = terms.new_zeros(len(self.seen_points), terms.shape[1])
        return sums.index_add_(0, self.rows.flatten().cpu(), terms).to(values.device)


def _fit(module: PPISP, batch: _Batch, tables: Sequence[Tensor], log_light: Tensor) -> None:
    exposure, _, color, _ = tables
    recorded, scale = exposure.detach().clone(), batch.weights / (3 * batch.weights.sum())
    optimizer = torch.optim.Adam([log_light, *tables])
    for step in range(_STEPS):
        optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 - 2 * step / _STEPS)
        errors = batch.develop(log_light, tables) - batch.colors
        loss = ((errors.square() + _SMALL_ERROR**2).sqrt() * scale).sum()
        loss += ops.isp_regularizer.default(*tables, module._regularizer_weights())
        loss += _PULL_TO_EXIF * (exposure - recorded).square().mean()
        loss += _PULL_TO_NEUTRAL * color.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def fit_start(module: PPISP, frames: Sequence[Sightings], colors: Tensor) -> Tensor:
    """Sets the module's four tables so that the photos agree about each point's light.

    The fit starts from EXIF's exposures and a gamma of 2.2, and keeps those wherever the photos
    show no points. It replaces whatever the tables held, frozen or not.

    Args:
        module: The camera model, before its training.
        frames: What each training photo shows, in the order of `frame_idx`.
        colors: [points, 3], from 0 to 1: the colours that the Gaussians would otherwise start with.

    Returns:
        Those colours as light, from before the camera. Start the Gaussians with these instead.
    """
    _check(module, frames, colors)
    exposure, vignetting, color, crf = tables = [torch.zeros_like(own) for own in module._tables()]
    exposure += exposure.new_tensor([own.stops for own in frames])
    exposure -= exposure.mean()
    crf += crf.new_tensor(LINEAR_RESPONSE)
    crf[..., 2] = math.log(math.expm1(1 / _GAMMA - 0.1))

    batch = _Batch(frames, exposure.device)
    counts = batch.totals(batch.weights)
    guesses = _GAMMA * batch.colors.clamp(min=0.01).log() - math.log(2) * exposure.view(-1, 1, 1, 1)
    log_light = batch.totals(guesses) / counts.clamp(min=1)
    if (counts > 1).any():
        with torch.enable_grad():
            leaves = [table.requires_grad_() for table in tables]
            _fit(module, batch, leaves, log_light.requires_grad_())

    for own, fitted in zip(module._tables(), tables, strict=True):
        own.copy_(fitted)
    # A point that no photo placed is taken to be in the middle of an average one.
    camera = int(torch.tensor([own.camera for own in frames]).mode().values)
    given = colors.to(exposure)
    light = invert(
        given[None], exposure, torch.zeros_like(vignetting), color, crf, camera_idx=camera
    )[0]
    light[batch.seen_points] = torch.where(counts > 0, log_light.exp(), light[batch.seen_points])
    return light.to(colors.device)
