"""Puts the controllers' predictions where the camera model expects a frame's values."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from onepass.isp._apply import Index
from onepass.isp._controller import layer_tensors, predict_for_each


def _on_host(name: str, index: Index, count: int, counted: str) -> int | Tensor:
    """A checked number, unless that would mean waiting for the GPU or there are several."""
    if isinstance(index, Tensor):
        if not index.is_cpu or index.numel() != 1 or index.is_floating_point():
            return index
        index = int(index)
    if index is not None and not -1 <= index < count:
        raise IndexError(
            f"onepass.isp.PPISP: {name} is {index}, but there are {count} {counted}; "
            "expected an index below that, or None or -1 to skip"
        )
    return -1 if index is None else index


def _as_batch(rgb: Tensor, resolution: Sequence[int] | None) -> Tensor:
    if rgb.dim() == 4:
        return rgb
    if resolution is not None and rgb.shape[:-1].numel() == resolution[0] * resolution[1]:
        return rgb.reshape(1, resolution[1], resolution[0], -1)
    if rgb.dim() != 3:
        raise ValueError(
            f"onepass.isp.PPISP: rgb has shape {list(rgb.shape)} and resolution is {resolution}, "
            "but the controller needs an image, or all of its rays row by row"
        )
    return rgb[None]


def _as_vector(frame: int | Tensor, images: Tensor) -> Tensor:
    if not isinstance(frame, Tensor):
        return torch.full((1,), frame, device=images.device)
    fits = frame.numel() in (1, len(images)) and frame.device == images.device
    if frame.is_floating_point() or not fits:
        raise ValueError(
            f"onepass.isp.PPISP: frame_idx is {list(frame.shape)} of {frame.dtype} on "
            f"{frame.device}, expected one integer or [{len(images)}], on {images.device} like rgb"
        )
    return frame.reshape(-1).long()


def controller_weights(controllers: nn.ModuleList, camera_idx: Index) -> tuple[list[Tensor], Index]:
    """Those of the one camera, or of all for an index that stays a tensor; and that index."""
    camera = _on_host("camera_idx", camera_idx, len(controllers), "cameras")
    if isinstance(camera, Tensor):
        return layer_tensors(controllers), camera
    return ([] if camera == -1 else layer_tensors([controllers[camera]])), camera


def predicted_frames(
    controllers: nn.ModuleList,
    exposure: Tensor,
    color: Tensor,
    rgb: Tensor,
    resolution: Sequence[int] | None,
    camera_idx: Index,
    frame_idx: Index,
    prior: Tensor | None,
) -> tuple[Tensor, Tensor, Index]:
    """The exposure and colour tables to use, and each image's row of them."""
    camera = _on_host("camera_idx", camera_idx, len(controllers), "cameras")
    frame = _on_host("frame_idx", frame_idx, len(exposure), "frames")
    if not isinstance(camera, Tensor) and camera == -1:
        return exposure, color, frame
    images = _as_batch(rgb, resolution)
    if not isinstance(camera, Tensor):
        exposure, color = controllers[camera](images, prior)
        return (
            exposure,
            color,
            0 if len(images) == 1 else torch.arange(len(images), device=rgb.device),
        )

    # Any of these may have no camera and so keep its frame's values, which follow the predictions.
    exposures, colors = predict_for_each(controllers, images, camera, prior)
    count, frames = len(images), _as_vector(frame, images)
    kept = torch.where(frames < 0, frames, frames + count)
    rows = torch.where(camera.reshape(-1) == -1, kept, torch.arange(count, device=rgb.device))
    return torch.cat([exposures, exposure]), torch.cat([colors, color]), rows
