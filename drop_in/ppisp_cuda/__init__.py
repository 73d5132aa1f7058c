"""The two kernels of NVIDIA's ppisp 1.1.2, for programs that write their own autograd function."""

import torch
from torch import Tensor

from onepass._native import ops
from ppisp import _pixels_and_coords, ppisp_apply

__all__ = ["ppisp_backward", "ppisp_forward"]

ppisp_forward = torch.no_grad()(ppisp_apply)


@torch.no_grad()
def ppisp_backward(
    exposure_params: Tensor,
    vignetting_params: Tensor,
    color_params: Tensor,
    crf_params: Tensor,
    rgb_in: Tensor,
    rgb_out: Tensor,
    pixel_coords: Tensor | None,
    v_rgb_out: Tensor,
    resolution_w: int,
    resolution_h: int,
    camera_idx: int,
    frame_idx: int,
) -> tuple[Tensor, ...]:
    """The gradients of the four tables, then that of `rgb_in`. `rgb_out` is not needed."""
    rgb, coords = _pixels_and_coords(rgb_in, pixel_coords, resolution_w, resolution_h)
    tables = exposure_params, vignetting_params, color_params, crf_params
    options = coords, None, None, camera_idx, frame_idx, (resolution_w, resolution_h)
    grad_rgb, *grad_tables = ops.isp_apply_backward.default(
        v_rgb_out.reshape(rgb.shape), (True, True), rgb, *tables, *options
    )
    return *grad_tables, grad_rgb.view(rgb_in.shape)
