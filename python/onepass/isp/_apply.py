from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from onepass._native import call_directly, ops

Index = int | Tensor | None


apply_operator = partial(call_directly, "isp_apply")


def run_stages(
    operator: Callable[..., Tensor],
    rgb: Tensor,
    tables: Sequence[Tensor],
    camera_idx: Index,
    frame_idx: Index,
    pixel_coords: Tensor | None,
    resolution: Sequence[int] | None,
    neutral_frame: bool = False,
) -> Tensor:
    where = placement(camera_idx, frame_idx, resolution)
    return operator(rgb, *tables, pixel_coords, *where, neutral_frame)


def placement(
    camera_idx: Index, frame_idx: Index, resolution: Sequence[int] | None
) -> tuple[object, ...]:
    """As the operators take them. A schema has no unions, so an index is a tensor and a number."""
    cameras = frames = None
    if type(camera_idx) is not int:
        cameras, camera_idx = _tensor_and_number(camera_idx)
    if type(frame_idx) is not int:
        frames, frame_idx = _tensor_and_number(frame_idx)
    return cameras, frames, camera_idx, frame_idx, () if resolution is None else tuple(resolution)


def _tensor_and_number(index: Index) -> tuple[Tensor | None, int]:
    if isinstance(index, Tensor):
        return index, -1
    return None, -1 if index is None else index


def apply(
    rgb: Tensor,
    exposure: Tensor,
    vignetting: Tensor,
    color: Tensor,
    crf: Tensor,
    *,
    camera_idx: int | Tensor | None = None,
    frame_idx: int | Tensor | None = None,
    pixel_coords: Tensor | None = None,
    resolution: Sequence[int] | None = None,
) -> Tensor:
    """Turns linear radiance into the photo that a camera would have taken.

    Args:
        rgb: An image [H, W, C], a batch [B, H, W, C] or rays [N, C]. Channels after the first
            three pass through.
        exposure: [frames], in stops.
        vignetting: [cameras, 3, 5]: each channel's centre and three coefficients.
        color: [frames, 8]: chromaticity offsets.
        crf: [cameras, 3, 4]: each channel's raw toe, shoulder, gamma and centre.
        camera_idx: The row of `vignetting` and `crf`, or a tensor with one for each image.
            None or -1 skips those two stages.
        frame_idx: Likewise for `exposure` and `color`.
        pixel_coords: Each pixel's (x, y) on the sensor. The default is its own centre.
        resolution: The sensor's (width, height). The default is the image's.

    Returns:
        A contiguous tensor with the shape and dtype of `rgb`.
    """
    tables = exposure, vignetting, color, crf
    return run_stages(apply_operator, rgb, tables, camera_idx, frame_idx, pixel_coords, resolution)


def invert(
    rgb: Tensor,
    exposure: Tensor,
    vignetting: Tensor,
    color: Tensor,
    crf: Tensor,
    *,
    camera_idx: int | Tensor | None = None,
    frame_idx: int | Tensor | None = None,
    pixel_coords: Tensor | None = None,
    resolution: Sequence[int] | None = None,
) -> Tensor:
    """Turns a photo back into linear radiance. It undoes `apply`, and has the same arguments.

    A channel that the camera clipped comes back as the value at which clipping starts.
    """
    tables = exposure, vignetting, color, crf
    return run_stages(
        ops.isp_invert.default, rgb, tables, camera_idx, frame_idx, pixel_coords, resolution
    )
