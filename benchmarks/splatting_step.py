"""A whole splatting step, beside gsplat's own set-ups, with and without a camera model."""

import argparse
import math
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks import dense_splatting as dense
from benchmarks import peers
from benchmarks.harness import OURS, markdown, wall_seconds
from examples.splatting.correction import (
    Correction,
    FittedCorrection,
    NvidiaCorrection,
    OnepassCorrection,
)
from examples.splatting.scene import Scene, View, read_scene
from examples.splatting.settings import InputError, Settings
from examples.splatting.trainer import Trainer

Contender = tuple[type[Trainer], type[Correction]]
_STEPS = 7000


@dataclass(frozen=True)
class StepTiming:
    contender: str
    gaussians: int
    wall_seconds: float
    ours_over_it: float
    """Of the wall times, within a round."""
    gpu_seconds: float
    launches: float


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
    return "PPISP" in peers.modules(torch.device(device)) and peers.has_original("fused_ssim")


def contenders() -> dict[str, Contender]:
    found: dict[str, Contender] = {
        OURS: (Trainer, FittedCorrection),
        f"{OURS}, no camera model": (Trainer, Correction),
        f"{OURS} 0.1.0": (dense.DenseTrainer, OnepassCorrection),
        "gsplat as in its trainer, no camera model": (dense.FusedAdamTrainer, NoneWithFusedSsim),
    }
    if dense.HAS_SPLIT_HARMONICS:
        found["gsplat at its best, no camera model"] = (
            dense.SplitHarmonicsTrainer,
            NoneWithFusedSsim,
        )
    if has_nvidias_stack("cuda"):
        found["gsplat with NVIDIA's PPISP"] = dense.FusedAdamTrainer, NvidiaWithFusedSsim
    return found


def frozen_trainer(trained: Trainer, contender: Contender) -> Trainer:
    """A default run's step while it densifies, on Gaussians that stay as they were trained."""
    trainer = contender[0](trained.scene, Settings(device=trained.settings.device), contender[1])
    trainer.use_gaussians(dict(trained.gaussians.items()))
    trainer.step = 3000  # from here on, all the spherical harmonics are in use
    strategy = trainer.strategy
    strategy.refine_start_iter = strategy.refine_stop_iter = strategy.reset_every = sys.maxsize
    for optimizer in trainer.optimizers.values():
        optimizer.param_groups[0]["lr"] = 0.0  # Adam still does all its work
    return trainer


def _gpu_work(step: Callable[[], object], calls: int, device: torch.device) -> tuple[float, float]:
    """A step's seconds in kernels, copies and fills, and how many of those it starts."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        wall_seconds(step, calls, device)
    work = [
        event.device_time
        for event in trace.events()
        if event.device_type.name == "CUDA" and not event.is_user_annotation
    ]
    return sum(work) * 1e-6 / calls, len(work) / calls


def measure(
    trained: Trainer, chosen: Mapping[str, Contender], rounds: int, calls: int
) -> list[StepTiming]:
    """The host's speed drifts, so the contenders take turns and ratios are taken within a round."""
    device = torch.device(trained.settings.device)
    steps = {name: frozen_trainer(trained, own).train_step for name, own in chosen.items()}
    _, *table = (
        {name: wall_seconds(step, calls, device) for name, step in steps.items()}
        for _ in range(1 + rounds)  # the first warms up
    )
    return [
        StepTiming(
            name,
            len(trained.gaussians["means"]),
            statistics.median(row[name] for row in table),
            statistics.median(row[OURS] / row[name] for row in table),
            *(_gpu_work(step, calls, device) if device.type == "cuda" else (math.nan, math.nan)),
        )
        for name, step in steps.items()
    ]


def measure_halfway(scene: Path, steps: int = _STEPS) -> list[StepTiming]:
    """Trains until the scene has stopped growing, and then times every contender."""
    if not torch.cuda.is_available() or not peers.has_original("fused_ssim"):
        sys.exit("The splatting step's benchmark needs a GPU, and fused-ssim for gsplat's set-ups.")
    settings = Settings(steps=steps)
    try:
        trained = Trainer(read_scene(scene, settings), settings)
    except InputError as error:
        sys.exit(str(error))
    while trained.step < trained.strategy.refine_stop_iter + trained.strategy.refine_every:
        trained.train_step()
    # Whole passes over the photos, so that every round does the same work.
    photos = len(trained.scene.training)
    return measure(trained, contenders(), rounds=5, calls=photos * max(1, 50 // photos))


def as_table(timings: Sequence[StepTiming]) -> str:
    ours = next(row for row in timings if row.contender == OURS)
    header = f"Step|Wall, ms|{OURS} over it|GPU, ms|{OURS} over it|Launches"
    rows = [
        [
            row.contender,
            f"{row.wall_seconds * 1e3:.2f}",
            f"{row.ours_over_it:.3f}",
            f"{row.gpu_seconds * 1e3:.2f}",
            f"{ours.gpu_seconds / row.gpu_seconds:.3f}",
            f"{row.launches:.0f}",
        ]
        for row in timings
    ]
    return f"{ours.gaussians:,} Gaussians\n\n{markdown([header.split('|'), *rows])}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.splatting_step", description=__doc__)
    add = parser.add_argument
    add("scene", type=Path, help="a COLMAP scene")
    add("--steps", type=int, default=_STEPS, help="of the run that is timed halfway")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}, expected 1 or more")
    print(as_table(measure_halfway(args.scene, args.steps)))


if __name__ == "__main__":
    main()
