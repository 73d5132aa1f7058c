"""Puts the camera's look into the Gaussians' colours, so that any viewer shows it."""

import statistics
from collections import Counter

import torch
from torch import Tensor
from tqdm import trange

import onepass
from examples.splatting import gaussians
from examples.splatting.scene import View
from examples.splatting.trainer import Trainer
from onepass.splatting import Gaussians

_FIRST_RATES, _DECAY = {"sh0": 0.04, "opacities": 0.1, "scales": 0.01}, 0.05
_MOST_PASSES = 8


class Baking:
    """The look is that of the camera with the most training photos, at their mean."""

    def __init__(self, trainer: Trainer, camera: onepass.isp.PPISP) -> None:
        self.trainer, views = trainer, trainer.scene.training
        ((most_used, _),) = Counter(view.camera for view in views).most_common(1)
        frames = [frame for frame, view in enumerate(views) if view.camera == most_used]
        tables = (
            camera.exposure_params[frames].mean(0, keepdim=True),
            torch.zeros(1, 3, 5),
            camera.color_params[frames].mean(0, keepdim=True),
            camera.crf_params[[most_used]],
        )
        self._tables = [table.detach().to(trainer.settings.device) for table in tables]

        values = {name: value.detach().clone() for name, value in trainer.gaussians.items()}
        values["sh0"], values["shN"] = onepass.isp.bake(
            values["sh0"], values["shN"], camera, camera_idx=most_used, frame_idx=frames
        )
        self.gaussians = Gaussians(values, dict.fromkeys(values, 0.0))

    def render(self, view: View) -> Tensor:
        """The baked scene, with no camera model."""
        return gaussians.render(self.gaussians, view, gaussians.SH_DEGREE)[0]

    @torch.no_grad()
    def wanted(self, view: View) -> Tensor:
        """The trained scene through the camera model, with the vignetting left out."""
        render = self.trainer.render(view)[0]
        return onepass.isp.apply(render, *self._tables, camera_idx=0, frame_idx=0)

    def refine(self) -> None:
        """Fits `sh0`, the opacities and the scales to the training views' renders, with no photo.

        The response bends a blended pixel, but `bake` can bend only each Gaussian's colour. The
        two differ where unlike colours blend, or where the black background shows through.
        Fitting `shN` as well makes the held-out views worse.
        """
        views, order = self.trainer.scene.training, torch.Generator().manual_seed(0)
        steps = min(_MOST_PASSES * len(views), self.trainer.settings.steps // 5)
        queue: list[int] = []
        for step in trange(steps, desc="Baking", unit="step", mininterval=1):
            for name, rate in _FIRST_RATES.items():
                (group,) = self.gaussians.optimizers[name].param_groups
                group["lr"] = rate * _DECAY ** (step / steps)
            queue = queue or torch.randperm(len(views), generator=order).tolist()
            view = views[queue.pop()]
            render, wanted = self.render(view), self.wanted(view)
            # A viewer clips, so beyond white is as good as white.
            error = torch.where(wanted < 1, render - wanted, (render - 1).clamp(max=0))
            error.square().mean().backward()
            self.gaussians.step()

    @torch.no_grad()
    def score(self, views: list[View]) -> dict[str, float]:
        """Means over the views. Levels are out of 255."""
        rows = []
        for view in views:
            baked, wanted = self.render(view).clamp(0, 1), self.wanted(view)
            if view.mask is not None:
                baked, wanted = baked[view.mask], wanted[view.mask]
            psnr = -10 * (baked - wanted).square().mean().clamp(min=1e-10).log10()
            rows.append((psnr.item(), 255 * baked.mean().item(), 255 * wanted.mean().item()))
        means = map(statistics.mean, zip(*rows, strict=True))
        return dict(zip(("psnr", "level", "wanted_level"), means, strict=True))
