from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict

from torch import Tensor

from onepass._native import ops

Padding = Literal["same", "valid"]


class LossOptions(TypedDict, total=False):
    """The keywords of `PPISP.loss`, for type checkers."""

    camera_idx: int | Tensor | None
    frame_idx: int | Tensor | None
    pixel_coords: Tensor | None
    resolution: Sequence[int] | None
    exposure_prior: Tensor | None
    ssim_weight: float
    mask: Tensor | None
    padding: Padding


class LossDetails(NamedTuple):
    """What `PPISP.loss` hands back for logging: float32, with no gradients."""

    image: Tensor
    l1: Tensor
    ssim: Tensor
    regularization: Tensor


def photometric_loss(
    pred: Tensor,
    target: Tensor,
    *,
    ssim_weight: float = 0.2,
    mask: Tensor | None = None,
    padding: Padding = "valid",
) -> Tensor:
    """(1 - ssim_weight) * L1 + ssim_weight * (1 - SSIM), the usual loss of Gaussian splatting.

    Args:
        pred: [..., H, W, 3], with white at 1.
        target: The same, or uint8 with white at 255. It gets no gradient.
        ssim_weight: From 0 to 1.
        mask: [..., H, W] of bool. Pixels where it is False are left out of L1, and are black in
            both images for SSIM.
        padding: "valid" averages the 11x11 windows that fit. "same" centres one on every pixel,
            with zeros beyond the image.

    Returns:
        A float32 scalar: the mean over the whole batch.
    """
    if ssim_weight is None:
        raise TypeError("onepass.isp.photometric_loss: ssim_weight is None, expected 0 to 1")
    loss: Tensor = ops.isp_photometric.default(pred, target, mask, ssim_weight, padding)[0]
    return loss


def ssim(
    pred: Tensor, target: Tensor, *, mask: Tensor | None = None, padding: Padding = "valid"
) -> Tensor:
    """The mean structural similarity. The arguments are those of `photometric_loss`."""
    similarity: Tensor = ops.isp_photometric.default(pred, target, mask, None, padding)[0]
    return similarity
