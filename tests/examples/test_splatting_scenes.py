"""Scenes as people bring them give what the tidy scene gives."""

import importlib.util
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

if not all(map(importlib.util.find_spec, ("gsplat", "pycolmap"))):
    pytest.skip("needs `make splatting-environment`", allow_module_level=True)

import pycolmap

from examples.splatting import checkpoint
from examples.splatting.__main__ import TINY_SCENE, main
from examples.splatting.scene import read_scene
from examples.splatting.settings import Settings
from examples.splatting.trainer import Trainer
from tests.examples.splatting_runs import save_as_the_release_did

SHORT = Settings(steps=10, downscale=3, device="cpu")
UTM = np.array([512_345.6, 4_567_890.1, 210.0])


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY_SCENE, tmp_path / "scene")


def scores_of(folder, output):
    main([str(folder), f"--output={output}", "--steps=10", "--downscale=3", "--device=cpu"])
    return json.loads((output / "scores.json").read_text())


def move(folder, shift):
    model = pycolmap.Reconstruction(folder / "sparse/0")
    for frame in model.frames.values():  # the text has too few digits to be moved so far
        pose = frame.rig_from_world
        frame.rig_from_world = pycolmap.Rigid3d(
            pycolmap.Rotation3d(pose.rotation.quat / np.linalg.norm(pose.rotation.quat)),
            pose.translation,
        )
    model.transform(pycolmap.Sim3d(1.0, pycolmap.Rotation3d(), shift))
    model.write_binary(folder / "sparse/0")


def test_a_model_in_utm_coordinates_trains_as_one_near_the_origin(folder, tmp_path):
    move(folder, UTM)
    near, far = scores_of(TINY_SCENE, tmp_path / "near"), scores_of(folder, tmp_path / "far")
    for kind, expected in near.items():
        assert far[kind] == pytest.approx(expected, rel=2e-3)
    assert not (tmp_path / "near/origin.json").exists()
    origin = json.loads((tmp_path / "far/origin.json").read_text())["origin"]
    moved_back = read_scene(folder, SHORT).points.double().numpy() + origin - UTM
    np.testing.assert_allclose(moved_back, read_scene(TINY_SCENE, SHORT).points, atol=1e-5)


def test_the_releases_checkpoint_of_a_far_model_is_moved_with_it(folder, tmp_path):
    move(folder, np.array([1000.0, 0, 0]))
    scene = read_scene(folder, SHORT)
    assert any(scene.origin)
    trainer = Trainer(replace(scene, as_in_0_1=True), SHORT)
    trainer.gaussians["means"].detach().add_(torch.tensor(scene.origin))
    save_as_the_release_did(trainer, tmp_path / "run.pt")
    checkpoint.resume(trainer, tmp_path / "run.pt")
    torch.testing.assert_close(trainer.gaussians["means"], scene.points, atol=2e-4, rtol=0)


def put_a_smaller_model_first(folder):
    shutil.copytree(folder / "sparse/0", folder / "sparse/1")
    path = folder / "sparse/0/images.txt"
    lines = [line for line in path.read_text().splitlines(True) if not line.startswith("#")]
    path.write_text("".join(lines[:20]))


def test_the_model_with_the_most_photos_is_used(folder, tmp_path, capsys):
    put_a_smaller_model_first(folder)
    assert scores_of(folder, tmp_path / "two") == scores_of(TINY_SCENE, tmp_path / "one")
    assert "points in sparse/1" in capsys.readouterr().out


def test_the_releases_checkpoint_of_the_smaller_model_resumes(folder, tmp_path, capsys):
    put_a_smaller_model_first(folder)
    trainer = Trainer(read_scene(folder, SHORT, "sparse/0", as_in_0_1=True), SHORT)
    save_as_the_release_did(trainer, tmp_path / "run/checkpoint.pt")
    for done in 0, 10:
        scores_of(folder, tmp_path / "run")
        printed = capsys.readouterr().out
        assert "points in sparse/0" in printed
        assert f"after step {done} of 10" in printed


def test_photos_at_half_the_models_size_are_as_downscaled_ones(folder):
    for path in (folder / "images").iterdir():
        with Image.open(path) as image:
            half = image.resize([side // 2 for side in image.size], Image.Resampling.LANCZOS)
        half.save(path)
    small = read_scene(folder, Settings(device="cpu"))
    downscaled = read_scene(TINY_SCENE, Settings(downscale=2, device="cpu"))
    for view, expected in zip(small.training, downscaled.training, strict=True):
        assert torch.equal(view.photo, expected.photo)
        assert torch.equal(view.lens.matrix, expected.lens.matrix)


@pytest.mark.parametrize("correction", ["none", "onepass"])
def test_what_is_transparent_is_not_learnt(folder, correction):
    for path in (folder / "images").iterdir():
        pixels = np.array(Image.open(path).convert("RGBA"))
        pixels[:, :30, 3] = 0
        Image.fromarray(pixels).save(path)
    settings = Settings(correction, steps=10, device="cpu")
    trainer = Trainer(read_scene(folder, settings), settings)
    for view in trainer.scene.training[0], trainer.scene.training[-1]:
        render = torch.full(view.photo.shape, 0.3, requires_grad=True)
        trainer.correction.loss(render, view).backward()
        assert not render.grad[:, :28].any()
        assert render.grad[:, 36:].any()
