"""The training step, and the state that a checkpoint must hold to repeat it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from examples.splatting import gaussians
from examples.splatting.correction import Correction, correction_for
from examples.splatting.scene import Scene, View
from examples.splatting.settings import Settings
from onepass.integrations.gsplat import DefaultStrategy
from onepass.splatting import Gaussians


class Trainer:
    strategy_type = DefaultStrategy
    # The host is the slower side, and waking torch's thread for the GPU only adds to its work.
    backward_has_a_thread = False

    def __init__(
        self, scene: Scene, settings: Settings, correction: type[Correction] | None = None
    ) -> None:
        torch.manual_seed(settings.seed)
        settings = replace(settings, start="plain") if scene.as_in_0_1 else settings
        self.scene, self.settings, steps = scene, settings, settings.steps
        self.step = 0
        # At 30,000 steps these are gsplat's defaults.
        self.strategy = self.strategy_type(
            refine_start_iter=min(500, steps // 10),
            refine_stop_iter=steps // 2,
            refine_every=min(100, steps // 10 + 1),
            # The threshold is in screen widths, so with few pixels nearly all would pass it.
            grow_grad2d=2e-4 * max(1, 800 / max(scene.training[0].lens.size)),
        )
        self.correction = (correction or correction_for(settings))(scene, settings)
        self.use_gaussians(gaussians.from_points(scene, self.correction.point_colors))
        self._order = torch.Generator().manual_seed(settings.seed)
        self._queue: list[int] = []

    def use_gaussians(self, values: Mapping[str, Tensor]) -> None:
        device = self.settings.device
        self._metered_step: int | None = None
        self.make_gaussians({name: value.detach().to(device) for name, value in values.items()})
        decay = 0.01 ** (1 / self.settings.steps)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizers["means"], decay)
        self.statistics = self.strategy.initialize_state(self.scene.radius)

    # The benchmarks replace these three with dense Adam and gsplat's own harmonics.

    def make_gaussians(self, values: Mapping[str, Tensor]) -> None:
        self.gaussians = Gaussians(values, gaussians.learning_rates(self.scene))
        self.optimizers: Mapping[str, torch.optim.Optimizer] = self.gaussians.optimizers

    def render(self, view: View) -> tuple[Tensor, dict[str, Any]]:
        return gaussians.render(self.gaussians, view, self.sh_degree)

    def step_gaussians(self) -> None:
        self.gaussians.step()

    @property
    def sh_degree(self) -> int:
        return min(self.step // min(1000, self.settings.steps // 8 + 1), gaussians.SH_DEGREE)

    def train_step(self) -> Tensor:
        """Returns the loss on the device: reading it at every step would stall the GPU."""
        if not self._queue:
            self._queue = torch.randperm(len(self.scene.training), generator=self._order).tolist()
        view = self.scene.training[self._queue.pop()]

        # While the controller trains the scene stands still, and has no gradients to densify by.
        trains_scene = not self.correction.is_distilling
        with torch.set_grad_enabled(trains_scene):
            render, info = self.render(view)
        densifying = self.gaussians, self.optimizers, self.statistics, self.step, info
        if trains_scene:
            self.strategy.step_pre_backward(*densifying)

        loss = self.correction.loss(render, view)
        with torch.autograd.set_multithreading_enabled(self.backward_has_a_thread):
            loss.backward()
        self.step_gaussians()
        for optimizer in self.correction.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for scheduler in self.scheduler, *self.correction.schedulers:
            scheduler.step()

        if trains_scene:
            self.strategy.step_post_backward(*densifying)
        self.step += 1
        return loss.detach()

    @torch.no_grad()
    def develop(self, render: Tensor, view: View) -> Tensor:
        """The photo that the view's camera would have made of this render."""
        if view.frame is None and self._metered_step != self.step:
            self.correction.meter(self.render(own)[0] for own in self.scene.training)
            self._metered_step = self.step
        return self.correction.develop(render, view)

    def _parts(self) -> list[Any]:
        camera = [] if self.correction.camera is None else [self.correction.camera]
        schedulers = self.scheduler, *self.correction.schedulers
        return [*camera, *self.optimizers.values(), *self.correction.optimizers, *schedulers]

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "gaussians": dict(self.gaussians.items()),
            "parts": [part.state_dict() for part in self._parts()],
            "statistics": self.statistics,
            "queue": self._queue,
            "order": self._order.get_state(),
            "random": (torch.cuda if self.scene.points.is_cuda else torch).get_rng_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.use_gaussians(state["gaussians"])  # their number has changed
        for part, saved in zip(self._parts(), state["parts"], strict=True):
            part.load_state_dict(saved)
        self.step, self._queue = state["step"], state["queue"]
        self.statistics = {
            name: value.to(self.settings.device) if isinstance(value, Tensor) else value
            for name, value in state["statistics"].items()
        }
        self._order.set_state(state["order"])
        (torch.cuda if self.scene.points.is_cuda else torch).set_rng_state(state["random"])
