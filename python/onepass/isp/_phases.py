"""What a call to the PPISP module trains, and where its exposure and colour come from.

The tables train first, and from the handover on the controllers do. Nothing here changes the
module, so rendering has no effect on training.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from onepass._torch_private import is_forward_grad_enabled, own_parameters
from onepass.isp._apply import Index
from onepass.isp._config import PPISPConfig
from onepass.isp._distributed import attach, is_distributed
from onepass.isp._prediction import Views, has_novel_view, is_on_host, is_whole_image
from onepass.isp._schedule import DeviceSchedule, HostSchedule


class PhasedModule(nn.Module):
    config: PPISPConfig
    exposure_params: nn.Parameter
    vignetting_params: nn.Parameter
    color_params: nn.Parameter
    crf_params: nn.Parameter
    controllers: nn.ModuleList

    def __init__(self) -> None:
        super().__init__()
        # Trainers read these two by name.
        self._ppisp_scheduler: HostSchedule | DeviceSchedule | None = None
        self._controller_activation_step = -1

    @property
    def controller_is_ready(self) -> bool:
        """Whether the controllers are in use: their phase has begun, or one of them has trained."""
        return self._is_controller_phase() or self._has_trained_controller()

    @property
    def is_distilling(self) -> bool:
        """Whether only the controllers train. The scene gets no gradient, so stop densifying it."""
        return self._is_controller_phase() and self.config.controller_distillation

    def _has_controllers(self) -> bool:
        return self.config.use_controller and len(self.controllers) > 0

    def _has_trained_controller(self) -> bool:
        return self.config.use_controller and any(own.has_trained for own in self.controllers)

    def _is_controller_phase(self) -> bool:
        scheduler, ratio = self._ppisp_scheduler, self.config.controller_activation_ratio
        if scheduler is None:
            has_begun = ratio <= 0
        elif is_compiling():
            has_begun = scheduler.has_reached_handover
        else:
            has_begun = self._controller_activation_step <= scheduler.last_epoch
        return has_begun and ratio < 1 and self._has_controllers()

    def _is_training_mode(self) -> bool:
        return self.training

    def _predicted_views(self, rgb: Tensor, sensor: Sequence[int], frame: Index) -> Views:
        if self._is_controller_phase() and self.training and _may_be_differentiated():
            return "all"
        if isinstance(frame, int) and frame != -1:  # the usual step, with no further call
            return "none"
        if is_on_host(frame):
            if not has_novel_view(frame):
                return "none"
        elif self._ppisp_scheduler is not None and self.training and _may_be_differentiated():
            # A step of the tables' training, whose images have frames. Running the controllers in
            # case one has none would double its time.
            return "none"
        if not self._has_controllers():
            return "none"
        # A controller refuses anything else, so then it is worth waiting to learn if it is needed.
        if is_whole_image(rgb, sensor) or (
            self._has_trained_controller() and has_novel_view(frame)
        ):
            return "novel"
        return "none"

    def _inputs_to_train(self, rgb: Tensor, views: Views) -> Sequence[Tensor]:
        """The image and the four tables, detached where this call must not train them."""
        inputs = [rgb, *self._tables()]
        if views == "all" and self.config.controller_distillation:
            inputs = [tensor.detach() for tensor in inputs]
        if is_distributed() and torch.is_grad_enabled():
            inputs[-1] = attach(inputs[-1], self.parameters())
        return inputs

    def _tables_to_regularize(self) -> Sequence[Tensor]:
        tables = self._tables()
        return [table.detach() for table in tables] if self._has_idle_tables() else tables

    # Adam would step by its momentum on the zeros that `zero_grad` or DDP may leave on a parameter
    # whose phase this is not. The optimisers ask these two.
    def _has_idle_tables(self) -> bool:
        return self.is_distilling and self._is_training_mode()

    def _has_idle_controllers(self) -> bool:
        return is_distributed() and not self._is_controller_phase()

    def _tables(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        # Through Module.__getattr__, these four would slow a small step noticeably.
        own = own_parameters(self)
        try:
            return (
                own["exposure_params"],
                own["vignetting_params"],
                own["color_params"],
                own["crf_params"],
            )
        except KeyError:  # a parametrisation has taken one's place
            return self.exposure_params, self.vignetting_params, self.color_params, self.crf_params


def _may_be_differentiated() -> bool:
    """False under `no_grad` and `inference_mode`."""
    if torch.is_grad_enabled() or is_compiling():
        return torch.is_grad_enabled()
    # Reentrant checkpointing first runs its function with gradients off, and must get the result
    # that it differentiates later. Unlike no_grad, it turns forward-mode gradients off too.
    return not is_forward_grad_enabled() and not torch.is_inference_mode_enabled()
