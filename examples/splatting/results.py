"""Scores a trained scene, and writes what there is to keep of it."""

import json
import re
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gsplat
import torch
from PIL import Image, ImageDraw
from torch import Tensor

import onepass
from examples.outputs import Outputs
from examples.splatting.baking import Baking
from examples.splatting.scene import Scene, View
from examples.splatting.settings import Settings
from examples.splatting.trainer import Trainer

Scores = dict[str, float]

_SCENE_FILES = ["scene.ply", "scores.json", "pictures/held_out_*.png", "pictures/training_*.png"]
_CAMERA_FILES = ["calibration.json", "report/camera_*_ppisp_report.*"]


def _unrecorded(folder: Path) -> Iterator[Path]:
    """The scores are written last, and a calibration only ever with its report."""
    try:
        scores = json.loads((folder / "scores.json").read_bytes())
        is_finished = "aligned_psnr" in scores["training"] and "held_out" in scores
    except (OSError, ValueError, LookupError, TypeError):
        is_finished = False
    if is_finished:
        has_report = any(folder.glob(_CAMERA_FILES[1]))
        for pattern in _SCENE_FILES + (_CAMERA_FILES if has_report else []):
            yield from folder.glob(pattern)


def outputs_in(folder: Path, settings: Settings, scene: Scene) -> Outputs:
    patterns = _SCENE_FILES + ([] if settings.correction == "none" else _CAMERA_FILES)
    patterns += ["origin.json"] if any(scene.origin) else []
    return Outputs(folder, "splatting", patterns, partial(_unrecorded, folder))


def _kept(image: Tensor, view: View) -> Tensor:
    return image.flatten(0, 1) if view.mask is None else image[view.mask]


def _psnr(image: Tensor, photo: Tensor) -> float:
    return -10 * (image - photo).square().mean().clamp(min=1e-10).log10().item()


def _aligned(image: Tensor, photo: Tensor) -> Tensor:
    """[N, 3] pixels, under the affine change of colour that brings them nearest to the photo's."""
    colors = torch.nn.functional.pad(image, (0, 1), value=1).double()
    change = torch.linalg.pinv(colors.T @ colors) @ (colors.T @ photo.double())
    return torch.matmul(colors, change).clamp(0, 1)


@torch.no_grad()
def score(trainer: Trainer, views: list[View]) -> Scores:
    """Means over the views. `aligned_psnr` forgives a wrong exposure or colour."""
    rows = []
    for view in views:
        image = trainer.develop(trainer.render(view)[0], view).clamp(0, 1)
        ssim = onepass.isp.ssim(image, view.photo, mask=view.mask).item()
        image, photo = _kept(image, view), _kept(view.photo, view) / 255
        rows.append((_psnr(image, photo), _psnr(_aligned(image, photo), photo), ssim))
    means = map(statistics.mean, zip(*rows, strict=True))
    return dict(zip(("psnr", "aligned_psnr", "ssim"), means, strict=True)) if rows else {}


@torch.no_grad()
def _comparison(trainer: Trainer, baking: Baking | None, view: View) -> Image.Image:
    render, photo = trainer.render(view)[0], view.photo / 255
    images = {"Render": render.clamp(0, 1)}
    if trainer.correction.camera is not None:
        images["Corrected"] = trainer.develop(render, view)
    panels = {
        f"{label}: {_psnr(_kept(image, view), _kept(photo, view)):.1f} dB": image
        for label, image in images.items()
    }
    if baking is not None:
        panels["Baked"] = baking.render(view).clamp(0, 1)
    panels["Photo"] = photo

    zoom, caption = max(1, 320 // view.lens.size[0]), 32
    width, height = (zoom * side for side in view.lens.size)
    sheet = Image.new("RGB", (width * len(panels), height + caption), "white")
    for index, (label, image) in enumerate(panels.items()):
        panel = Image.fromarray((255 * image).round().byte().cpu().numpy())
        sheet.paste(
            panel.resize((width, height), Image.Resampling.NEAREST), (index * width, caption)
        )
        ImageDraw.Draw(sheet).text((index * width + 8, 6), label, "black", font_size=18)
    return sheet


def write(trainer: Trainer, folder: Path, *, bakes: bool = True) -> dict[str, Scores]:
    scene, baking, baking_scores = trainer.scene, None, {}
    some_training = scene.training[:: len(scene.training) // 4 + 1]
    if any(scene.origin):
        (folder / "origin.json").write_text(json.dumps({"origin": scene.origin}) + "\n")

    if trainer.correction.camera is not None:
        # The checkpoints are the same, so this serves NVIDIA's module too.
        camera = onepass.isp.PPISP.from_state_dict(
            trainer.correction.camera.state_dict(), device="cpu"
        )
        names = [view.name for view in scene.training]
        cameras, taken_by = scene.camera_names, [view.camera for view in scene.training]
        camera.save_calibration(
            folder / "calibration.json", names, camera_names=cameras, frame_cameras=taken_by
        )
        onepass.isp.export_report(
            camera,
            folder / "report",
            image_names=names,
            camera_names=cameras,
            frame_cameras=taken_by,
        )
        if bakes:
            baking, scored = Baking(trainer, camera), scene.held_out or some_training
            baking_scores["unrefined"] = baking.score(scored)
            baking.refine()
            baking_scores["baked"] = baking.score(scored)
    exported = trainer.gaussians if baking is None else baking.gaussians
    gsplat.export_splats(**exported, save_to=folder / "scene.ply")

    (folder / "pictures").mkdir(exist_ok=True)
    for kind, views in ("held_out", scene.held_out), ("training", some_training):
        for index, view in enumerate(views):
            label = re.sub(r"[^\w-]", "_", Path(view.name).stem)[:50]
            path = folder / "pictures" / f"{kind}_{index}_{label}.png"
            _comparison(trainer, baking, view).save(path)

    scores = {
        "training": score(trainer, scene.training),
        "held_out": score(trainer, scene.held_out),
        **baking_scores,
    }
    (folder / "scores.json").write_text(json.dumps(scores, indent=2) + "\n")
    return scores
