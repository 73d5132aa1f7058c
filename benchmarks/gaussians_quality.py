"""The example's held-out scores over several seeds, beside a plain start's and dense Adam's."""

import argparse
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.dense_splatting import FusedAdamTrainer
from benchmarks.harness import OURS, markdown
from examples.splatting.results import Scores, score
from examples.splatting.scene import read_scene
from examples.splatting.settings import InputError, Settings
from examples.splatting.trainer import Trainer


class _DenseAdam(FusedAdamTrainer):
    strategy_type = Trainer.strategy_type  # which resets opacity with any gsplat


CONTENDERS = {
    OURS: (Trainer, "fitted"),
    "plain start": (Trainer, "plain"),
    "dense Adam": (_DenseAdam, "fitted"),
}


def train(folder: Path, steps: int, run: tuple[str, int]) -> Scores:
    make, start = CONTENDERS[run[0]]
    settings = Settings(steps=steps, seed=run[1], start=start)
    trainer = make(read_scene(folder, settings), settings)
    for _ in range(steps):
        trainer.train_step()
    return score(trainer, trainer.scene.held_out) | {"gaussians": len(trainer.gaussians["means"])}


def as_table(outcomes: dict[tuple[str, int], Scores]) -> str:
    formats = {"psnr": ".2f", "aligned_psnr": ".2f", "ssim": ".3f", "gaussians": ",.0f"}
    lines = [["Run", "PSNR", "Aligned PSNR", "SSIM", "Gaussians"]]
    for name in CONTENDERS:
        lines.append([name])
        for key, form in formats.items():
            values = [scores[key] for run, scores in outcomes.items() if run[0] == name]
            each = "; ".join(format(value, form) for value in values)
            lines[-1].append(f"{statistics.mean(values):{form}} ({each})")
    return markdown(lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gaussians_quality", description=__doc__)
    parser.add_argument("scene", type=Path, help="a COLMAP scene")
    parser.add_argument("--steps", type=int, default=7000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args = parser.parse_args()
    if min(args.steps, args.seeds, args.jobs) < 1:
        parser.error("--steps, --seeds and --jobs must be 1 or more")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    runs = [(name, seed) for name in CONTENDERS for seed in range(args.seeds)]
    spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with ProcessPoolExecutor(args.jobs, spawn, torch.set_num_threads, (1,)) as pool:
        try:
            outcomes = pool.map(partial(train, args.scene, args.steps), runs)
            print(as_table(dict(zip(runs, outcomes, strict=True))))
        except InputError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
