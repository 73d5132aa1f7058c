from collections.abc import Callable, Sequence

from torch import Tensor

from onepass._arguments import check_tensor
from onepass._native import ops
from onepass.isp._arguments import as_view

Index = int | Tensor
"""-1 skips the stages."""

_TENSOR_NAMES = "rgb", "exposure", "vignetting", "color", "crf"


def placement(camera: Index, frame: Index) -> tuple[Tensor | None, Tensor | None, int, int]:
    """As the operators take them. A schema has no unions, so an index is a tensor and a number."""
    if isinstance(camera, int) and isinstance(frame, int):
        return None, None, camera, frame
    cameras, camera = (None, camera) if isinstance(camera, int) else (camera, -1)
    frames, frame = (None, frame) if isinstance(frame, int) else (frame, -1)
    return cameras, frames, camera, frame


def _run_stages(
    op: str,
    operator: Callable[..., Tensor],
    tensors: Sequence[Tensor],
    camera_idx: Index | None,
    frame_idx: Index | None,
    pixel_coords: Tensor | None,
    resolution: Sequence[int] | None,
) -> Tensor:
    # A small step is bound by the host, so the names are looked at only for an error.
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            for name, given in zip(_TENSOR_NAMES, tensors, strict=True):
                check_tensor(op, name, given)
    camera, frame, sensor = as_view(op, camera_idx, frame_idx, pixel_coords, resolution)
    return operator(*tensors, pixel_coords, *placement(camera, frame), sensor)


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
    tensors = rgb, exposure, vignetting, color, crf
    return _run_stages(
        "isp.apply", ops.isp_apply.default, tensors, camera_idx, frame_idx, pixel_coords, resolution
    )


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
    tensors = rgb, exposure, vignetting, color, crf
    return _run_stages(
        "isp.invert",
        ops.isp_invert.default,
        tensors,
        camera_idx,
        frame_idx,
        pixel_coords,
        resolution,
    )
