"""Trains Gaussian splats on a COLMAP scene, and learns the cameras that took its photos."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from examples.splatting.settings import InputError, Settings
from onepass import _build_info

TINY_SCENE = Path(__file__).parents[2] / "assets" / "tiny_scene"
_TINY_STEPS = 700


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.splatting", description=__doc__)
    add = parser.add_argument
    add("scene", type=Path, nargs="?", help="holds images/ and sparse/0/ (default: a tiny scene)")
    add("--output", type=Path, help="default: output/splatting/<scene>-<correction>")
    add("--correction", choices=["none", "onepass", "nvidia"], default=Settings.correction)
    add("--start", choices=["fitted", "plain"], default=Settings.start, help="of onepass's camera")
    add("--steps", type=int, help=f"default: {Settings.steps}, or {_TINY_STEPS} for the tiny scene")
    add("--seed", type=int, default=Settings.seed)
    add("--downscale", type=int, default=Settings.downscale, help="divides the photos' sides")
    add("--hold-out-every", type=int, default=Settings.hold_out_every, help="0 trains on all")
    add("--device", choices=["cpu", "cuda"], help="default: the GPU, where there is one")
    add("--save-every", type=int, default=1000, help="steps between checkpoints")
    add("--restart", action="store_true", help="delete its own checkpoint, and start anew")
    add("--no-bake", action="store_true", help="leave the camera's look out of scene.ply")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(arguments)
    least = {"steps": 1, "seed": 0, "downscale": 1, "hold_out_every": 0, "save_every": 1}
    for name, low in least.items():
        if (value := getattr(args, name)) is not None and not low <= value < 2**63:
            parser.error(f"--{name.replace('_', '-')} is {value}, expected {low} to 2^63")
    no_gpu = _build_info.CPU_ONLY_REASON if torch.cuda.is_available() else "torch finds none"
    if args.device == "cuda" and no_gpu:
        parser.error(f"--device cuda cannot use a GPU, because {no_gpu}")
    device = args.device or ("cpu" if no_gpu else "cuda")
    steps = args.steps or (Settings.steps if args.scene else _TINY_STEPS)
    settings = Settings(
        args.correction, steps, args.seed, args.downscale, args.hold_out_every, device, args.start
    )
    scene = (args.scene or TINY_SCENE).expanduser()
    output = args.output or Path("output/splatting", f"{scene.resolve().name}-{args.correction}")

    try:
        from examples.splatting.run import run
    except ModuleNotFoundError as error:
        sys.exit(f"The trainer needs {error.name}: pip install -r requirements-splatting.txt")
    try:
        run(scene, output.expanduser(), settings, args.save_every, args.restart, not args.no_bake)
    except (InputError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(
            "Interrupted. The same command, without --restart, resumes from the last checkpoint."
        )


if __name__ == "__main__":
    main()
