"""The interface of NVIDIA's ppisp 1.1.2, running on onepass."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from onepass import isp
from onepass._arguments import as_integer, check_optional_tensor, check_tensor
from onepass.isp import PPISPConfig
from onepass.isp._controller import Controller
from onepass.isp._prediction import Views

__all__ = ["DEFAULT_PPISP_CONFIG", "PPISP", "PPISPConfig", "ppisp_apply"]
__version__ = "1.1.2+onepass"

DEFAULT_PPISP_CONFIG = PPISPConfig()
NUM_VIGNETTING_ALPHA_TERMS = 3
VIGNETTING_PARAMS_PER_CHANNEL = 5
COLOR_PARAMS_PER_FRAME = 8
CRF_PARAMS_PER_CHANNEL = 4


class PPISP(isp.PPISP):
    """`onepass.isp.PPISP`, but it chooses the controller as NVIDIA's does.

    Like NVIDIA's, it takes any float type and returns float32.
    """

    @property
    def controller_is_ready(self) -> bool:
        """Whether the controllers supply exposure and colour. With no scheduler, they do."""
        return self._is_controller_phase()

    def _is_controller_phase(self) -> bool:
        if self._ppisp_scheduler is None:
            return self.config.controller_activation_ratio < 1 and self._has_controllers()
        return super()._is_controller_phase()

    def _predicted_views(self, rgb: Tensor, sensor: Sequence[int], frame: int | Tensor) -> Views:
        return "all" if self._is_controller_phase() else "none"

    def _is_training_mode(self) -> bool:
        return True

    def _tables_to_regularize(self) -> Sequence[Tensor]:
        """With no scheduler, NVIDIA's regulariser has gradients until the first image."""
        return self._tables() if self._ppisp_scheduler is None else super()._tables_to_regularize()

    @staticmethod
    def _new_controller(device: torch.device | str) -> Controller:
        """From one seed, it starts with the weights of NVIDIA's."""
        return Controller(device)

    @cached_property
    def _frame_cameras(self) -> dict[int, int]:
        """Trainers tell the report only how many frames each camera has, not which."""
        return {}

    def forward(
        self,
        rgb: Tensor,
        pixel_coords: Tensor | None = None,
        resolution: Sequence[int] | None = None,
        camera_idx: int | Tensor | None = None,
        frame_idx: int | Tensor | None = None,
        exposure_prior: float | Tensor | None = None,
    ) -> Tensor:
        check_tensor("isp.PPISP", "rgb", rgb)
        if isinstance(pixel_coords, Tensor):
            pixel_coords = _beside(rgb, pixel_coords)
        if rgb.dtype != torch.float32:
            rgb = rgb.float()
        photo = super().forward(
            rgb, pixel_coords, resolution, camera_idx, frame_idx, exposure_prior
        )
        # A compiler would make a new graph for each frame that it had to note.
        is_noted = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if is_noted and type(frame_idx) is int and type(camera_idx) is int:
            self._frame_cameras[frame_idx] = camera_idx
        return photo


def _beside(rgb: Tensor, pixel_coords: Tensor) -> Tensor:
    """NVIDIA's pairs pixels with coordinates by count alone, and gives those no gradient."""
    if pixel_coords.requires_grad:
        pixel_coords = pixel_coords.detach()
    pixels = rgb.shape[:-1]
    if pixel_coords.dim() > 1 and pixel_coords.shape[:-1].numel() == pixels.numel():
        return pixel_coords.reshape(*pixels, pixel_coords.shape[-1])
    return pixel_coords


def ppisp_apply(
    exposure_params: Tensor,
    vignetting_params: Tensor,
    color_params: Tensor,
    crf_params: Tensor,
    rgb_in: Tensor,
    pixel_coords: Tensor | None,
    resolution_w: int,
    resolution_h: int,
    camera_idx: int | Tensor | None = None,
    frame_idx: int | Tensor | None = None,
) -> Tensor:
    """The camera model on pixels of any shape, in float32.

    With no `pixel_coords` they are a whole image, row by row.
    """
    op, tables = "isp.apply", (exposure_params, vignetting_params, color_params, crf_params)
    for stage, table in zip(("exposure", "vignetting", "color", "crf"), tables, strict=True):
        check_tensor(op, f"{stage}_params", table)
    check_tensor(op, "rgb_in", rgb_in)
    check_optional_tensor(op, "pixel_coords", pixel_coords)
    resolution_w = as_integer(op, "resolution_w", resolution_w)
    resolution_h = as_integer(op, "resolution_h", resolution_h)
    rgb, coords = _pixels_and_coords(rgb_in.float(), pixel_coords, resolution_w, resolution_h)
    photo = isp.apply(
        rgb,
        *(table.float() for table in tables),
        camera_idx=camera_idx,
        frame_idx=frame_idx,
        pixel_coords=coords,
        resolution=(resolution_w, resolution_h),
    )
    return photo.view(rgb_in.shape)


def _pixels_and_coords(
    rgb: Tensor, pixel_coords: Tensor | None, width: int, height: int
) -> tuple[Tensor, Tensor | None]:
    if pixel_coords is not None:
        rays = rgb.reshape(-1, rgb.shape[-1])
        return rays, _beside(rays, pixel_coords)
    if rgb.shape[:-1].numel() != width * height:
        raise ValueError(
            f"rgb_in has shape {list(rgb.shape)}, "
            f"expected {width} x {height} pixels or pixel_coords"
        )
    return rgb.reshape(height, width, -1), None
