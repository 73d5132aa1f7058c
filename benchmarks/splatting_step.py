"""Wall time of a whole gsplat training step, with and without camera correction."""

import argparse
import statistics
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.harness import markdown, wall_seconds
from examples.splatting.correction import Correction, NvidiaCorrection, OnepassCorrection
from examples.splatting.scene import Scene, View, read_scene
from examples.splatting.settings import InputError, Settings
from examples.splatting.trainer import Trainer

YARDSTICK = "No correction, L1 and fused-ssim"


class _FusedSsimLoss:
    """The loss of gsplat's trainer. Its photos are made floats beforehand, off the clock."""

    def __init__(self, scene: Scene) -> None:
        self._photos = {view.name: view.photo[None] / 255 for view in scene.training}

    def __call__(self, image: Tensor, view: View) -> Tensor:
        return peers.with_fused_ssim(image[None], self._photos[view.name])


class NoneWithFusedSsim(Correction):
    def __init__(self, scene: Scene, settings: Settings) -> None:
        super().__init__(scene, settings)
        self._compare = _FusedSsimLoss(scene)

    def loss(self, render: Tensor, view: View) -> Tensor:
        return self._compare(render, view)


class NvidiaWithFusedSsim(NvidiaCorrection):
    def __init__(self, scene: Scene, settings: Settings) -> None:
        super().__init__(scene, settings)
        self._compare = _FusedSsimLoss(scene)

    def compare(self, image: Tensor, view: View) -> Tensor:
        return self._compare(image, view)


def has_nvidias_stack(device: str) -> bool:
    return "PPISP" in peers.modules(torch.device(device)) and find_spec("fused_ssim") is not None


def frozen_trainer(trained: Trainer, correction: type[Correction]) -> Trainer:
    """A default run's step while it densifies, on Gaussians that stay as they were trained."""
    trainer = Trainer(trained.scene, Settings(device=trained.settings.device), correction)
    trainer.use_gaussians(trained.gaussians)
    trainer.step = 3000  # from here on, all the spherical harmonics are in use
    trainer.strategy.refine_start_iter = trainer.strategy.refine_stop_iter = sys.maxsize
    for optimizer in trainer.optimizers.values():
        optimizer.param_groups[0]["lr"] = 0.0  # Adam still does all its work
    return trainer


def measure(
    trained: Trainer, contenders: Mapping[str, type[Correction]], rounds: int, calls: int
) -> list[list[str]]:
    """The host's speed drifts, so the contenders take turns and ratios are taken within a round."""
    device = torch.device(trained.settings.device)
    steps = {name: frozen_trainer(trained, kind).train_step for name, kind in contenders.items()}
    _, *table = (
        {name: wall_seconds(step, calls, device) for name, step in steps.items()}
        for _ in range(1 + rounds)  # the first warms up
    )
    rows = [["Step", "Wall, ms", "Ratio", "Its quartiles"]]
    for name in steps:
        seconds = statistics.median(row[name] for row in table)
        low, ratio, high = statistics.quantiles(row[name] / row[YARDSTICK] for row in table)
        rows.append([name, f"{seconds * 1e3:.2f}", f"{ratio:.2f}", f"{low:.2f} to {high:.2f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.splatting_step", description=__doc__
    )
    parser.add_argument("scene", type=Path, help="a COLMAP scene")
    parser.add_argument("--steps", type=int, default=3000, help="of training, before the timing")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}, expected 1 or more")
    if not torch.cuda.is_available() or not find_spec("fused_ssim"):
        sys.exit("This benchmark needs a GPU, and fused-ssim for its yardstick.")
    contenders: dict[str, type[Correction]] = {
        YARDSTICK: NoneWithFusedSsim,
        "onepass, `PPISP.loss`": OnepassCorrection,
        "No correction, `photometric_loss`": Correction,
    }
    if has_nvidias_stack("cuda"):
        contenders["NVIDIA's PPISP, L1 and fused-ssim"] = NvidiaWithFusedSsim

    settings = Settings(steps=args.steps)
    try:
        trained = Trainer(read_scene(args.scene, settings), settings)
    except InputError as error:
        sys.exit(str(error))
    while trained.step < settings.steps and not trained.correction.is_distilling:
        trained.train_step()
    print(f"{len(trained.gaussians['means']):,} Gaussians on {torch.cuda.get_device_name()}")
    # Whole passes over the photos, so that every round does the same work.
    photos = len(trained.scene.training)
    print(markdown(measure(trained, contenders, rounds=21, calls=photos * max(1, 50 // photos))))


if __name__ == "__main__":
    main()
