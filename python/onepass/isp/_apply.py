from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from onepass._arguments import check_tensor
from onepass._native import call_directly, ops
from onepass.isp._arguments import as_index, as_resolution

Index = int | Tensor
"""-1 skips the stages."""


def placement(camera: Index, frame: Index) -> tuple[Tensor | None, Tensor | None, int, int]:
    """As the operators take them. A schema has no unions, so an index is a tensor and a number."""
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
    for name, tensor in zip(
        ("rgb", "exposure", "vignetting", "color", "crf"), tensors, strict=True
    ):
        check_tensor(op, name, tensor)
    rows = placement(as_index(op, "camera_idx", camera_idx), as_index(op, "frame_idx", frame_idx))
    sensor = as_resolution(op, pixel_coords, resolution)
    return operator(*tensors, pixel_coords, *rows, sensor, False)


_apply_operator = partial(call_directly, "isp_apply")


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
        "isp.apply", _apply_operator, tensors, camera_idx, frame_idx, pixel_coords, resolution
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
