"""PSNR with each correction from a plain start, and whether known changes to photos are learnt."""

import argparse
import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import onepass
from assets.camera_changes import GAMMA, expose, falloff
from benchmarks.harness import markdown
from benchmarks.splatting_step import NvidiaWithFusedSsim, has_nvidias_stack
from examples.splatting.results import Scores, score
from examples.splatting.scene import Scene, View, read_scene
from examples.splatting.settings import InputError, Settings
from examples.splatting.trainer import Trainer

CORNER = 0.6
"""The share of the light that the added vignetting leaves in the corners."""
_LIMITS = 1.0, 0.3, 0.3  # of the added exposure, red and blue, in stops either way
_TABLES = "exposure_params", "vignetting_params", "color_params", "crf_params"

Tables = list[Tensor]


@dataclass(frozen=True)
class Outcome:
    training: Scores
    held_out: Scores
    gaussians: int
    tables: list[list[object]]


def added_stops(scene: Scene) -> Tensor:
    """Exposure, red and blue for each training view, then each held-out one. No seed moves them."""
    count = len(scene.training) + len(scene.held_out)
    unit = torch.rand(count, 3, generator=torch.Generator().manual_seed(0))
    return (2 * unit - 1) * torch.tensor(_LIMITS)


def _centres(size: tuple[int, int]) -> Tensor:
    return torch.stack(torch.meshgrid(*(torch.arange(n) + 0.5 for n in size), indexing="xy"), -1)


def _change_view(view: View, stops: float, red: float, blue: float) -> View:
    lens = view.lens
    pixels = _centres(lens.size) if lens.pixel_coords is None else lens.pixel_coords
    shade = falloff(pixels.to(view.photo.device), lens.size, CORNER)[..., None]
    photo = expose((view.photo / 255) ** GAMMA * shade, stops, red, blue)
    # A camera would record the exposure in EXIF. Only the controller sees that, never the tables.
    return replace(view, photo=photo, prior=view.prior + stops)


def change_photos(scene: Scene) -> Scene:
    pairs = zip(scene.training + scene.held_out, added_stops(scene).tolist(), strict=True)
    views, split = [_change_view(view, *stops) for view, stops in pairs], len(scene.training)
    return replace(scene, training=views[:split], held_out=views[split:])


def train(folder: Path, run: tuple[bool, Settings]) -> Outcome:
    is_changed, settings = run
    scene = read_scene(folder, settings)
    scene = change_photos(scene) if is_changed else scene
    trainer = Trainer(
        scene, settings, NvidiaWithFusedSsim if settings.correction == "nvidia" else None
    )
    for _ in range(settings.steps):
        trainer.train_step()
    camera = trainer.correction.camera
    return Outcome(
        score(trainer, scene.training),
        score(trainer, scene.held_out),
        len(trainer.gaussians["means"]),
        [] if camera is None else [getattr(camera, name).tolist() for name in _TABLES],
    )


def _grey_in_stops(tables: Tables, view: View) -> Tensor:
    """What the learnt camera makes of an even grey, as log2 of linear light."""
    width, height = view.lens.size
    grey = torch.full((height, width, 3), 0.4)
    photo = onepass.isp.apply(grey, *tables, camera_idx=view.camera, frame_idx=view.frame)
    return GAMMA * photo.log2()


def agreement(scene: Scene, own: Tables, changed: Tables) -> dict[str, float]:
    """Compares the added changes with what a run learnt beyond the run on the unchanged photos."""
    added = added_stops(scene)[: len(scene.training)]
    colors, shades, added_shades = [], [], []
    for view in scene.training:
        stops = _grey_in_stops(changed, view) - _grey_in_stops(own, view)
        centre = stops[stops.shape[0] // 2, stops.shape[1] // 2]
        colors.append(centre - centre[1])
        shades.append((stops - centre).mean(-1).flatten())
        added_shades.append(
            falloff(_centres(view.lens.size), view.lens.size, CORNER).log2().flatten()
        )
    red, _, blue = torch.stack(colors).T

    figures = {}
    for name, learnt, truth in (
        ("Exposure", changed[0] - own[0], added[:, 0]),
        ("Red", red, added[:, 1]),
        ("Blue", blue, added[:, 2]),
        ("Vignetting", torch.cat(shades), torch.cat(added_shades)),
    ):
        covariance = torch.stack([learnt, truth]).double().cov()
        figures[f"{name}, r"] = (covariance[0, 1] / covariance.diagonal().prod().sqrt()).item()
        figures[f"{name}, slope"] = (covariance[0, 1] / covariance[1, 1]).item()
    return figures


def report(scene: Scene, outcomes: dict[tuple[bool, Settings], Outcome]) -> str:
    def listed(values: list[float]) -> str:
        return f"{statistics.mean(values):.2f} ({', '.join(f'{value:.2f}' for value in values)})"

    groups: dict[tuple[str, str], list[Outcome]] = {}
    learnt = {}
    for (is_changed, settings), outcome in outcomes.items():
        photos = "Changed" if is_changed else "As taken"
        groups.setdefault((photos, settings.correction), []).append(outcome)
        if is_changed and outcome.tables:
            both = (list(map(torch.tensor, o.tables)) for o in (outcomes[False, settings], outcome))
            learnt[settings] = agreement(scene, *both)

    psnr = [["Photos", "Correction", "Training", "Held out", "Held out, aligned", "Gaussians"]]
    for labels, runs in groups.items():
        columns = [
            (r.training["psnr"], r.held_out["psnr"], r.held_out["aligned_psnr"]) for r in runs
        ]
        count = statistics.mean(run.gaussians for run in runs)
        psnr.append(
            [*labels, *(listed(list(c)) for c in zip(*columns, strict=True)), f"{count:,.0f}"]
        )
    follows = [["Correction", "Seed", *next(iter(learnt.values()))]] + [
        [settings.correction, str(settings.seed), *(f"{x:.3f}" for x in figures.values())]
        for settings, figures in learnt.items()
    ]
    return f"PSNR in dB: the mean, then each seed\n\n{markdown(psnr)}\n\n{markdown(follows)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.splatting_quality", description=__doc__
    )
    parser.add_argument("scene", type=Path, help="a COLMAP scene")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--output", type=Path, default=Path("output"))
    args = parser.parse_args()
    if min(args.steps, args.seeds, args.jobs) < 1:
        parser.error("--steps, --seeds and --jobs must be 1 or more")
    try:
        scene = read_scene(args.scene, Settings(device="cpu"))
    except InputError as error:
        sys.exit(str(error))
    if not scene.held_out:
        sys.exit(f"{args.scene} has no camera with a photo to spare for holding out")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    runs = [
        (is_changed, Settings(correction, args.steps, seed, device=device, start="plain"))
        for is_changed in (False, True)
        for correction in ["none", "onepass"] + ["nvidia"] * has_nvidias_stack(device)
        for seed in range(args.seeds)
    ]

    args.output.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with (
        ProcessPoolExecutor(args.jobs, spawn, torch.set_num_threads, (1,)) as pool,
        (args.output / "splatting-quality.jsonl").open("w") as log,
    ):
        for run, outcome in zip(runs, pool.map(partial(train, args.scene), runs), strict=True):
            outcomes[run] = outcome
            print(
                json.dumps({"changed": run[0], **vars(run[1]), **vars(outcome)}),
                file=log,
                flush=True,
            )
            print(f"Finished {len(outcomes)} of {len(runs)} runs", file=sys.stderr)
    text = report(scene, outcomes)
    (args.output / "splatting-quality.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
