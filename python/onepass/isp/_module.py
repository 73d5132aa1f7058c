import dataclasses
import math
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeVar, get_args, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from typing_extensions import Unpack

from onepass._files import PathLike
from onepass._native import _C, call_directly, ops
from onepass.isp import _calibration
from onepass.isp._adam import Adam
from onepass.isp._apply import apply_operator, placement, run_stages
from onepass.isp._config import PPISPConfig
from onepass.isp._controller import Controller
from onepass.isp._distributed import attach, is_distributed
from onepass.isp._photometric import LossDetails, LossOptions, Padding
from onepass.isp._prediction import controller_weights, predicted_frames
from onepass.isp._schedule import DeviceSchedule, host_schedule

Stage = Literal["exposure", "vignetting", "color", "crf"]
_STAGES = get_args(Stage)
_Self = TypeVar("_Self", bound="PPISP")

# The raw toe, shoulder, gamma and centre of a straight line.
LINEAR_RESPONSE = (*(math.log(math.expm1(1 - least)) for least in (0.3, 0.3, 0.1)), 0.0)


class PPISP(nn.Module):
    """The camera model's parameters for a scene, and a controller for each camera.

    It has the arguments, phases and checkpoints of NVIDIA's `ppisp.PPISP`. By default it is
    created on the GPU, where there is one.
    """

    def __init__(
        self,
        num_cameras: int,
        num_frames: int,
        config: PPISPConfig | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if num_cameras < 0 or num_frames < 0:
            raise ValueError(
                f"num_cameras is {num_cameras} and num_frames {num_frames}, expected 0 or more"
            )
        self.config = config = PPISPConfig() if config is None else config
        if config.use_controller and config.controller_activation_ratio >= 1:
            warnings.warn(
                f"controller_activation_ratio is {config.controller_activation_ratio}, so the "
                "controller will never train, and novel views get zero exposure and colour",
                stacklevel=2,
            )
        if device is None:
            device = "cuda" if torch.cuda.is_available() and _C.has_cuda_kernels() else "cpu"
        zeros = partial(torch.zeros, dtype=torch.float32, device=device)
        self.exposure_params = nn.Parameter(zeros(num_frames))
        self.vignetting_params = nn.Parameter(zeros(num_cameras, 3, 5))
        self.color_params = nn.Parameter(zeros(num_frames, 8))
        self.crf_params = nn.Parameter(
            zeros(()).new_tensor(LINEAR_RESPONSE).repeat(num_cameras, 3, 1)
        )
        count = num_cameras if config.use_controller else 0
        self.controllers = nn.ModuleList(Controller(device) for _ in range(count))
        # Trainers read these two by name.
        self._ppisp_scheduler: lr_scheduler.LRScheduler | None = None
        self._controller_activation_step = -1
        self._paused_stages: set[Stage] = set()

    @classmethod
    def from_state_dict(
        cls: type[_Self],
        state_dict: Mapping[str, Tensor],
        config: PPISPConfig | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> _Self:
        """A module of the checkpoint's size, with its values.

        With `use_controller=False` the checkpoint's controllers are left out, which is how to
        render from one saved before they trained.
        """
        config = PPISPConfig() if config is None else config
        tables = {key: state_dict[key] for key in state_dict if not key.startswith("controllers.")}
        if len(tables) == len(state_dict) and config.use_controller:
            config = dataclasses.replace(config, use_controller=False)
        cameras, frames = len(state_dict["crf_params"]), len(state_dict["exposure_params"])
        module = cls(cameras, frames, config, device=device)
        module.load_state_dict(state_dict if config.use_controller else tables)
        return module

    @property
    def num_cameras(self) -> int:
        return len(self.crf_params)

    @property
    def num_frames(self) -> int:
        return len(self.exposure_params)

    @property
    def controller_is_ready(self) -> bool:
        """Whether the controllers supply exposure and colour. With no scheduler, they do."""
        config, scheduler = self.config, self._ppisp_scheduler
        return (
            config.use_controller
            and config.controller_activation_ratio < 1
            and (scheduler is None or 0 <= self._controller_activation_step <= scheduler.last_epoch)
            and len(self.controllers) > 0
        )

    @property
    def is_distilling(self) -> bool:
        """Whether only the controllers train. The scene gets no gradient, so stop densifying it."""
        return self.controller_is_ready and self.config.controller_distillation

    def forward(
        self,
        rgb: Tensor,
        pixel_coords: Tensor | None = None,
        resolution: Sequence[int] | None = None,
        camera_idx: int | Tensor | None = None,
        frame_idx: int | Tensor | None = None,
        exposure_prior: Tensor | None = None,
    ) -> Tensor:
        """Turns radiance into a photo. The arguments are those of `onepass.isp.apply`.

        A camera with no frame is a novel view. `exposure_prior`, one value or one for each image,
        is an input of the controller.
        """
        rgb, (exposure, vignetting, color, crf), is_ready = self._enter_phase(rgb)
        if is_ready:
            exposure, color, frame_idx = predicted_frames(
                self.controllers,
                exposure,
                color,
                rgb,
                resolution,
                camera_idx,
                frame_idx,
                exposure_prior,
            )
        tables = exposure, vignetting, color, crf
        return run_stages(
            apply_operator,
            rgb,
            tables,
            camera_idx,
            frame_idx,
            pixel_coords,
            resolution,
            neutral_frame=True,
        )

    @overload
    def loss(
        self,
        rgb: Tensor,
        target: Tensor,
        *,
        return_details: Literal[False] = False,
        **options: Unpack[LossOptions],
    ) -> Tensor: ...

    @overload
    def loss(
        self,
        rgb: Tensor,
        target: Tensor,
        *,
        return_details: Literal[True],
        **options: Unpack[LossOptions],
    ) -> tuple[Tensor, LossDetails]: ...

    def loss(
        self,
        rgb: Tensor,
        target: Tensor,
        *,
        camera_idx: int | Tensor | None = None,
        frame_idx: int | Tensor | None = None,
        pixel_coords: Tensor | None = None,
        resolution: Sequence[int] | None = None,
        exposure_prior: Tensor | None = None,
        ssim_weight: float = 0.2,
        mask: Tensor | None = None,
        padding: Padding = "valid",
        return_details: bool = False,
    ) -> Tensor | tuple[Tensor, LossDetails]:
        """`photometric_loss(self(rgb, ...), target, ...) + self.get_regularization_loss()`, fused.

        With `return_details` it also returns the corrected image and the three terms, detached.
        """
        rgb, tables, is_ready = self._enter_phase(rgb)
        # Against any other target, these are more likely channels first than depth or alpha.
        if rgb.dim() > 0 and rgb.shape[-1] > 3 and target.shape[-1:] == (3,):
            rgb = rgb[..., :3]
        weights: list[Tensor] = []
        if is_ready:
            weights, camera_idx = controller_weights(self.controllers, camera_idx)
        loss, terms, image, *_ = call_directly(
            "isp_camera_loss",
            rgb,
            *tables,
            pixel_coords,
            *placement(camera_idx, frame_idx, resolution),
            weights,
            exposure_prior,
            target,
            mask,
            ssim_weight,
            padding,
            self._regularizer_weights(),
            False,
        )
        return (loss, LossDetails(image, *terms.unbind())) if return_details else loss

    def get_regularization_loss(self) -> Tensor:
        loss: Tensor = ops.isp_regularizer.default(*self._tables(), self._regularizer_weights())
        return loss

    def create_optimizers(self) -> list[Optimizer]:
        """Adam for the four tables and, with controllers, a second for them."""
        config = self.config
        optimizers: list[Optimizer] = [
            Adam(self._tables(), config.ppisp_lr, config.ppisp_betas, config.ppisp_eps)
        ]
        if config.use_controller and len(self.controllers) > 0:
            weights = self.controllers.parameters()
            adam = Adam(
                weights, config.controller_lr, config.controller_betas, config.controller_eps
            )
            adam._is_idle = partial(_has_idle_controllers, weakref.ref(self))
            optimizers.append(adam)
        return optimizers

    def create_schedulers(
        self,
        optimizers: Sequence[Optimizer],
        max_optimization_iters: int,
        *,
        capturable: bool = False,
    ) -> list[lr_scheduler.LRScheduler]:
        """One scheduler, for the tables. Its step count also tells when the controller is ready.

        A `capturable` one keeps that count and the rate on the device, for CUDA graphs.
        """
        make = DeviceSchedule if capturable else host_schedule
        self._ppisp_scheduler = make(optimizers[0], self.config)
        self._controller_activation_step = int(
            self.config.controller_activation_ratio * max_optimization_iters
        )
        self._resume_tables()
        return [self._ppisp_scheduler]

    def freeze(self, *stages: Stage) -> None:
        """Keeps the tables of these stages as they are. The stages still run."""
        self._set_trained(stages, False)

    def unfreeze(self, *stages: Stage) -> None:
        self._set_trained(stages, True)

    def set_exposures(self, stops: Tensor | Sequence[float | None]) -> None:
        """Starts each frame's exposure at its stops, as from `exif_exposures`, less their mean.

        A frame whose value is None or NaN starts at 0.
        """
        numbers = [math.nan if value is None else float(value) for value in stops]
        if len(numbers) != self.num_frames:
            raise ValueError(f"stops has {len(numbers)} values, expected {self.num_frames} frames'")
        for frame, number in enumerate(numbers):
            if math.isinf(number):
                raise ValueError(f"stops[{frame}] is {number}, expected a finite number or None")
        values = torch.tensor(numbers, dtype=torch.float64)
        with torch.no_grad():
            self.exposure_params.copy_((values - values.nanmean()).nan_to_num())

    def save_calibration(
        self,
        path: PathLike,
        image_names: Iterable[PathLike],
        *,
        camera_names: Iterable[str] | None = None,
        frame_cameras: Iterable[int] | None = None,
    ) -> None:
        """Writes the four tables as a calibration file, atomically.

        With several cameras, `frame_cameras` gives the index of each frame's.
        """
        _calibration.save(self._tables(), path, image_names, camera_names, frame_cameras)

    def load_calibration(
        self,
        path: PathLike,
        image_names: Iterable[PathLike] | None = None,
        *,
        camera_names: Iterable[str] | None = None,
        frame_cameras: Iterable[int] | None = None,
        strict: bool = True,
    ) -> list[str]:
        """Fills the four tables from a calibration file, or from PPISP's `ppisp_params.json`.

        Images are found by name. Cameras are too, or else through the images that they took.

        Returns:
            The names that the file lacks, whose values stay as they were. With `strict`, any such
            name is an error. After an error nothing has changed.
        """
        return _calibration.load(
            self._tables(), path, image_names, camera_names, frame_cameras, strict
        )

    def _enter_phase(self, rgb: Tensor) -> tuple[Tensor, Sequence[Tensor], bool]:
        """The image and the tables as this phase trains them, and whether controllers are ready."""
        exposure, vignetting, color, crf = self._tables()
        is_ready = self.controller_is_ready
        if is_ready and self.config.controller_distillation:
            self._pause_tables()
            rgb = rgb.detach()
        elif self._paused_stages:
            self._resume_tables()
        if is_distributed() and torch.is_grad_enabled():
            crf = attach(crf, self.parameters())
        return rgb, (exposure, vignetting, color, crf), is_ready

    def _regularizer_weights(self) -> tuple[float, ...]:
        config = self.config
        return (
            config.exposure_mean,
            config.vig_center,
            config.vig_channel,
            config.vig_non_pos,
            config.color_mean,
            config.crf_channel,
        )

    def _tables(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        # Through Module.__getattr__, these four would slow a small step noticeably.
        own: dict[str, Any] = self._parameters
        try:
            return (
                own["exposure_params"],
                own["vignetting_params"],
                own["color_params"],
                own["crf_params"],
            )
        except KeyError:  # a parametrisation has taken one's place
            return self.exposure_params, self.vignetting_params, self.color_params, self.crf_params

    def _set_trained(self, stages: Sequence[Stage], is_trained: bool) -> None:
        if not stages or any(stage not in _STAGES for stage in stages):
            raise ValueError(f"the stages are {stages}, expected one or more of {_STAGES}")
        for stage in stages:
            self._tables()[_STAGES.index(stage)].requires_grad_(is_trained)
            self._paused_stages.discard(stage)

    def _pause_tables(self) -> None:
        for stage, table in zip(_STAGES, self._tables(), strict=True):
            if table.requires_grad:
                table.requires_grad_(False)
                self._paused_stages.add(stage)

    def _resume_tables(self) -> None:
        """Otherwise a preview rendered before the scheduler exists would end their training."""
        for stage in list(self._paused_stages):
            self.unfreeze(stage)


def _has_idle_controllers(owner: "weakref.ref[PPISP]") -> bool:
    """Adam would step on the zeros that DDP leaves on controllers that are not ready."""
    module = owner()
    return module is not None and is_distributed() and not module.controller_is_ready
