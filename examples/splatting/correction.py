"""All that lies between the render and the backward pass. This is the part to copy."""

import math
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import onepass
from examples.splatting.scene import Scene, View
from examples.splatting.settings import InputError, Settings


class Correction:
    """No correction: the render is compared with the photo as it is."""

    def __init__(self, scene: Scene, settings: Settings) -> None:
        self.camera: onepass.isp.PPISP | None = None
        self.optimizers: list[Optimizer] = []
        self.schedulers: list[LRScheduler] = []
        self.point_colors = scene.colors

    @property
    def is_distilling(self) -> bool:
        """Whether only the controller trains, so that the scene gets no gradient."""
        return False

    def loss(self, render: Tensor, view: View) -> Tensor:
        return onepass.isp.photometric_loss(render, view.photo, mask=view.mask)

    def meter(self, renders: Iterable[Tensor]) -> None:
        """Gets ready for novel views, from the render of each training view."""

    def develop(self, render: Tensor, view: View) -> Tensor:
        """The photo that the view's camera would have made of this render."""
        return render


def _schedule(steps: int) -> dict[str, Any]:
    """PPISP's defaults are for 30,000 steps. A shorter run has to cover the same ground sooner."""
    return {
        "ppisp_lr": 0.002 * min(max(math.sqrt(30_000 / steps), 1), 10),
        "scheduler_warmup_steps": min(500, steps // 10 + 1),
        "scheduler_decay_max_steps": steps,
    }


def _about(view: View) -> dict[str, Any]:
    """What the camera model is told beside the pixels. With no frame, it is a novel view."""
    return {
        "camera_idx": view.camera,
        "frame_idx": view.frame,
        "pixel_coords": view.lens.pixel_coords,
        "resolution": view.lens.size,
        "exposure_prior": view.prior,
    }


class OnepassCorrection(Correction):
    """The plain camera model: it starts at zero, and its controllers train last."""

    camera: onepass.isp.PPISP

    def __init__(self, scene: Scene, settings: Settings) -> None:
        super().__init__(scene, settings)
        self.camera = self._make_camera(len(scene.camera_names), len(scene.training), settings)
        # The prior is the last of 1,601 inputs, and a short run ends before the controller finds
        # it. This makes it start as loud as the other 1,600 together.
        for name, weight in self.camera.state_dict().items():
            if name.endswith("mlp_trunk.0.weight"):
                weight[:, -1] *= 40
        self.optimizers = self.camera.create_optimizers()
        self.schedulers = self.camera.create_schedulers(self.optimizers, settings.steps)

    def _make_camera(self, cameras: int, frames: int, settings: Settings) -> onepass.isp.PPISP:
        config = onepass.isp.PPISPConfig(**_schedule(settings.steps))
        return onepass.isp.PPISP(cameras, frames, config, device=settings.device)

    @property
    def is_distilling(self) -> bool:
        return self.camera.is_distilling

    def loss(self, render: Tensor, view: View) -> Tensor:
        loss: Tensor = self.camera.loss(render, view.photo, mask=view.mask, **_about(view))
        return loss

    def develop(self, render: Tensor, view: View) -> Tensor:
        self.camera.eval()  # so that a training view gets its own values, not the controller's
        try:
            photo: Tensor = self.camera(render, **_about(view))
        finally:
            self.camera.train()
        return photo


def _sightings(scene: Scene, view: View) -> onepass.isp.Sightings:
    pose = view.world_to_camera
    return onepass.isp.Sightings(
        view.photo,
        view.points,
        view.lens.project(scene.points[view.points] @ pose[:3, :3].T + pose[:3, 3]),
        camera_idx=view.camera,
        exposure_prior=view.prior,
        pixel_coords=view.lens.pixel_coords,
        mask=view.mask,
    )


class FittedCorrection(OnepassCorrection):
    """The camera starts from a fit to the training photos, and a light meter serves novel views."""

    def __init__(self, scene: Scene, settings: Settings) -> None:
        super().__init__(scene, settings)
        self._views = scene.training
        sightings = [_sightings(scene, view) for view in self._views]
        self.point_colors = onepass.isp.fit_start(self.camera, sightings, scene.colors)

    def _make_camera(self, cameras: int, frames: int, settings: Settings) -> onepass.isp.PPISP:
        config = onepass.isp.PPISPConfig.for_fitted_start(**_schedule(settings.steps))
        return onepass.isp.PPISP(cameras, frames, config, device=settings.device)

    def meter(self, renders: Iterable[Tensor]) -> None:
        self._meter = onepass.isp.LightMeter(
            self.camera,
            renders,
            frame_cameras=[view.camera for view in self._views],
            exposure_priors=[view.prior for view in self._views],
        )

    def develop(self, render: Tensor, view: View) -> Tensor:
        if view.frame is not None:
            return super().develop(render, view)
        about = _about(view)
        del about["frame_idx"]
        return self._meter(render, **about)


class NvidiaCorrection(OnepassCorrection):
    """NVIDIA's module has the same interface, less `loss` and `is_distilling`."""

    def _make_camera(self, cameras: int, frames: int, settings: Settings) -> onepass.isp.PPISP:
        try:
            ppisp = import_module("ppisp")
        except ImportError as error:
            raise InputError(
                f"--correction nvidia needs NVIDIA's ppisp, from github.com/nv-tlabs/ppisp: {error}"
            ) from error
        if "onepass" in ppisp.__version__:
            raise InputError("--correction nvidia found onepass's drop-in ppisp, not NVIDIA's")
        if settings.device != "cuda":
            raise InputError("--correction nvidia needs a GPU: NVIDIA's ppisp has no CPU path")
        config = ppisp.PPISPConfig(**_schedule(settings.steps))
        self._controller_step = int(config.controller_activation_ratio * settings.steps)
        camera: onepass.isp.PPISP = ppisp.PPISP(cameras, frames, config).cuda()
        return camera

    @property
    def is_distilling(self) -> bool:
        return self.schedulers[0].last_epoch >= self._controller_step

    def loss(self, render: Tensor, view: View) -> Tensor:
        image = self.camera(render, **_about(view))
        return self.compare(image, view) + self.camera.get_regularization_loss()

    def develop(self, render: Tensor, view: View) -> Tensor:
        # Once its controller is ready, NVIDIA's would use it for training views too.
        self.camera.config.use_controller = view.frame is None
        try:
            return super().develop(render, view)
        finally:
            self.camera.config.use_controller = True

    def compare(self, image: Tensor, view: View) -> Tensor:
        return onepass.isp.photometric_loss(image, view.photo, mask=view.mask)


def correction_for(settings: Settings) -> type[Correction]:
    own = FittedCorrection if settings.start == "fitted" else OnepassCorrection
    return {"none": Correction, "onepass": own, "nvidia": NvidiaCorrection}[settings.correction]
