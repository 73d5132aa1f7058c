"""The exported scene looks like the photos when it is drawn with no camera model."""

import importlib.util

import numpy as np
import pytest
import torch

if not all(map(importlib.util.find_spec, ("gsplat", "pycolmap"))):
    pytest.skip("needs `make splatting-environment`", allow_module_level=True)

import onepass
from examples.splatting import gaussians, results
from examples.splatting.__main__ import TINY_SCENE, main
from examples.splatting.scene import read_scene
from examples.splatting.settings import Settings
from examples.splatting.trainer import Trainer
from onepass.splatting import Gaussians


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Drawing it would take most of these tests' time."""
    monkeypatch.setattr(onepass.isp, "export_report", lambda *_, **__: None)


def read_gaussians(path):
    body = path.read_bytes().split(b"end_header\n", 1)[1]
    table = torch.tensor(np.frombuffer(body, "<f4")).view(-1, 59)
    means, sh0, rest, opacities, scales, quats = table.split([3, 3, 45, 1, 3, 4], dim=1)
    colors = {"sh0": sh0[:, None], "shN": rest.unflatten(1, (3, 15)).mT}
    return {"means": means, "scales": scales, "quats": quats, "opacities": opacities[:, 0]} | colors


def test_a_viewer_shows_the_scene_as_bright_as_the_photos(device, tmp_path):
    settings = Settings(steps=400, downscale=3, device=device)
    trainer = Trainer(read_scene(TINY_SCENE, settings), settings)
    camera, views = trainer.correction.camera.requires_grad_(False), trainer.scene.held_out
    # A camera like the photo tool's, whose response has a gamma near 1 / 2.2 before a dark scene.
    camera.crf_params.copy_(torch.tensor([0, 0, -0.8, 0]))
    camera.exposure_params.fill_(0.5)
    camera.color_params.zero_()
    values = {name: value.detach().clone() for name, value in trainer.gaussians.items()}
    values["sh0"] = values["sh0"] / 2 - 1
    values["opacities"].fill_(0.5)
    trainer.use_gaussians(values)
    results.write(trainer, tmp_path)

    exported = {name: x.to(device) for name, x in read_gaussians(tmp_path / "scene.ply").items()}
    viewer = Gaussians(exported, dict.fromkeys(exported, 0))
    camera.vignetting_params.zero_()
    with torch.no_grad():
        raw = [trainer.render(view)[0] for view in views]
        photos = [camera(render, camera_idx=0, frame_idx=0) for render in raw]
        shown = [gaussians.render(viewer, view, 3)[0].clamp(0, 1) for view in views]
    raw, photos, shown = (
        255 * torch.cat([x.flatten() for x in own]) for own in (raw, photos, shown)
    )
    assert photos.mean() - raw.mean() > 50
    assert abs(photos.mean() - shown.mean()) < 3
    assert all(torch.equal(trainer.gaussians[name], values[name]) for name in values)


def test_a_finished_run_is_exported_again_with_its_raw_colours(tmp_path):
    options = [f"--output={tmp_path}", "--steps=5", "--downscale=3", "--device=cpu"]
    main(options)
    baked = read_gaussians(tmp_path / "scene.ply")
    main([*options, "--no-bake"])
    trained = torch.load(tmp_path / "checkpoint.pt")["trainer"]["gaussians"]
    torch.testing.assert_close(read_gaussians(tmp_path / "scene.ply"), trained, rtol=0, atol=0)
    changed = {name for name in trained if not torch.equal(baked[name], trained[name])}
    assert changed == {"sh0", "shN", "opacities", "scales"}
