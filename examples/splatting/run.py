"""A whole run: read, resume, train, write."""

import os
from importlib import import_module
from pathlib import Path

from tqdm import trange

from examples.splatting import checkpoint, results
from examples.splatting.correction import FittedCorrection
from examples.splatting.scene import read_scene
from examples.splatting.settings import InputError, Settings
from examples.splatting.trainer import Trainer


def _train(trainer: Trainer, path: Path, save_every: int) -> None:
    start, steps = trainer.step, trainer.settings.steps
    with (
        checkpoint.saving_to(path) as save,
        trange(start, steps, initial=start, total=steps, unit="step", mininterval=1) as progress,
    ):
        for step in progress:
            loss = trainer.train_step()
            is_due = trainer.step % save_every == 0 or trainer.step == steps
            if step % 50 == 0 or is_due:
                if not loss.isfinite():  # before it can replace a good checkpoint
                    raise InputError(f"The loss is {loss} at step {trainer.step}; training failed")
                phase = "Controller" if trainer.correction.is_distilling else "Scene"
                count = len(trainer.gaussians["means"])
                progress.set_description(phase, refresh=False)
                progress.set_postfix_str(f"loss {loss:.4f}, {count:,} Gaussians", refresh=False)
            if is_due:
                save(trainer)


def run(
    folder: Path, output: Path, settings: Settings, save_every: int, restart: bool, bakes: bool
) -> None:
    path = output / "checkpoint.pt"
    resumes = os.path.lexists(path) and not restart
    scene = checkpoint.scene_of(path, folder, settings) if resumes else read_scene(folder, settings)
    trainer = Trainer(scene, settings)
    if settings.device == "cuda" and import_module("gsplat.cuda._backend")._C is None:
        raise InputError(
            "gsplat needs nvcc to compile its kernels. Install it, or use --device cpu."
        )
    print(
        f"{len(scene.training)} photos to train on and {len(scene.held_out)} held out, from "
        f"{len(scene.camera_names)} camera(s); {len(scene.points):,} points in "
        f"{scene.model_name}; on {settings.device}"
    )
    is_fitted = isinstance(trainer.correction, FittedCorrection)
    if is_fitted and not any(len(view.points) for view in scene.training):
        print(
            "The model does not say which photo shows which point, so EXIF alone starts the camera."
        )
    if any(scene.origin):
        print(
            "The model lies far from its origin, so it is moved there. origin.json has the shift."
        )
    if settings.device == "cpu" and max(scene.training[0].lens.size) > 200:
        print("The CPU renderer is meant for photos about 100 pixels wide: see --downscale.")
    outputs = results.outputs_in(output, settings, scene)
    with outputs.claimed():
        if restart and os.path.lexists(path):
            checkpoint.check_is_own(path)
            path.unlink()
        if os.path.lexists(path):
            checkpoint.resume(trainer, path)
            print(f"Resuming {path} after step {trainer.step:,} of {settings.steps:,}")
        _train(trainer, path, save_every)
        all_scores = results.write(trainer, outputs.draft, bakes=bakes)
        outputs.publish()

    for kind in "training", "held_out":
        if scores := all_scores[kind]:
            line = "{} views: PSNR {psnr:.2f} dB, {aligned_psnr:.2f} once aligned; SSIM {ssim:.3f}"
            print(line.format(kind.replace("_", "-").capitalize(), **scores))
    if baked := all_scores.get("baked"):
        print(
            f"Baked scene, against the camera model with no vignetting: PSNR {baked['psnr']:.2f} "
            f"dB; mean level {baked['level']:.1f}, for {baked['wanted_level']:.1f}"
        )
    print(f"The results are in {output}")
