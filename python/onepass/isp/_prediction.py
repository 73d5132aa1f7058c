"""Puts the controllers' predictions where the camera model expects a frame's values."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from onepass._native import ops
from onepass.isp._apply import Index
from onepass.isp._controller import layer_tensors

Views = Literal["all", "novel", "none"]
"""Whose exposure and colour are predicted. A novel view is an image with a camera and no frame,
and gets zeros from a controller that has not trained."""


def is_on_host(index: Index) -> bool:
    """Whether reading it neither waits for a GPU nor splits a compiled graph."""
    return not isinstance(index, Tensor) or (index.is_cpu and not is_compiling())


def has_novel_view(frame: Index) -> bool:
    return bool((frame == -1).any()) if isinstance(frame, Tensor) else frame == -1


def _is_all_rays(rgb: Tensor, resolution: Sequence[int]) -> bool:
    return len(resolution) == 2 and rgb.shape[:-1].numel() == resolution[0] * resolution[1]


def is_whole_image(rgb: Tensor, resolution: Sequence[int]) -> bool:
    """Whether a controller can read it."""
    if rgb.dim() != 4 and _is_all_rays(rgb, resolution):
        return resolution[0] >= 3 and resolution[1] >= 3
    return rgb.dim() in (3, 4) and rgb.shape[-3] >= 3 and rgb.shape[-2] >= 3


def _as_batch(rgb: Tensor, resolution: Sequence[int]) -> Tensor:
    if rgb.dim() == 4:
        return rgb
    if _is_all_rays(rgb, resolution):
        return rgb.reshape(1, resolution[1], resolution[0], -1)
    if rgb.dim() != 3:
        raise ValueError(
            f"onepass.isp.PPISP: rgb has shape {list(rgb.shape)} and resolution is "
            f"{resolution or None}, but the controller needs an image, "
            "or all of its rays row by row"
        )
    return rgb[None]


def _checked(name: str, index: Index, count: int, counted: str) -> Index:
    """Checks an index on the host, and makes a number of a single one."""
    if not isinstance(index, Tensor):
        numbers = [index]
    elif index.is_floating_point() or index.dtype == torch.bool:
        raise TypeError(f"onepass.isp.PPISP: {name} has dtype {index.dtype}, expected integers")
    elif is_on_host(index):
        numbers = index.flatten().tolist()
    else:
        return index
    for number in numbers:
        if not -1 <= number < count:
            raise IndexError(
                f"onepass.isp.PPISP: {name} is {number}, but there are {count} {counted}; "
                "expected an index below that, or None or -1 to skip"
            )
    return numbers[0] if len(numbers) == 1 else index


def _as_vector(name: str, index: Index, images: Tensor) -> Tensor:
    if not isinstance(index, Tensor):
        return torch.full((1,), index, device=images.device)
    is_placed = index.device == images.device or (index.is_cpu and index.numel() == 1)
    if index.numel() not in (1, len(images)) or not is_placed:
        raise ValueError(
            f"onepass.isp.PPISP: {name} is {list(index.shape)} of {index.dtype} on "
            f"{index.device}, expected one integer or [{len(images)}], on {images.device} like rgb"
        )
    return index.reshape(-1).to(images.device, torch.int64)


def controller_weights(controllers: nn.ModuleList, camera: Index) -> tuple[list[Tensor], Index]:
    """Those of the one camera, or of all for an index that stays a tensor; and that index."""
    camera = _checked("camera_idx", camera, len(controllers), "cameras")
    if isinstance(camera, Tensor):
        return layer_tensors(controllers), camera
    return ([] if camera == -1 else layer_tensors([controllers[camera]])), camera


def predicted_frames(
    controllers: nn.ModuleList,
    views: Views,
    exposure: Tensor,
    color: Tensor,
    rgb: Tensor,
    resolution: Sequence[int],
    camera: Index,
    frame: Index,
    prior: Tensor | None,
) -> tuple[Tensor, Tensor, Index]:
    """The exposure and colour tables to use, and each image's row of them."""
    weights, camera = controller_weights(controllers, camera)
    frame = _checked("frame_idx", frame, len(exposure), "frames")
    if not weights:
        return exposure, color, frame
    images = _as_batch(rgb, resolution)
    cameras = camera if isinstance(camera, Tensor) else None
    exposures, colors, _ = ops.isp_controller.default(
        images, prior, weights, cameras, 0, views == "novel"
    )
    count = images.shape[0]
    # Outside the controllers' training the frames' tables get a gradient, if only of zeros.
    needs_frames = views == "novel" and (isinstance(frame, Tensor) or torch.is_grad_enabled())
    if cameras is None and not needs_frames:
        return exposures, colors, 0 if count == 1 else torch.arange(count, device=rgb.device)

    # Any of these may keep its frame's values, whose rows follow the predictions.
    frames = _as_vector("frame_idx", frame, images)
    keeps_frame = _as_vector("camera_idx", camera, images) == -1
    if views == "novel":
        keeps_frame = keeps_frame | (frames != -1)
    kept = torch.where(frames < 0, frames, frames + count)
    rows = torch.where(keeps_frame, kept, torch.arange(count, device=rgb.device))
    return torch.cat([exposures, exposure]), torch.cat([colors, color]), rows
