import importlib.util
import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

if not all(map(importlib.util.find_spec, ("gsplat", "pycolmap"))):
    pytest.skip("needs `make splatting-environment`", allow_module_level=True)

import pycolmap

import onepass
from assets import make_tiny_scene
from benchmarks import splatting_quality, splatting_step
from examples.splatting import checkpoint
from examples.splatting.__main__ import TINY_SCENE, main
from examples.splatting.correction import Correction, OnepassCorrection
from examples.splatting.scene import read_scene
from examples.splatting.settings import InputError, Settings
from examples.splatting.trainer import Trainer
from tests.examples.splatting_runs import save_now

ROOT = Path(__file__).parents[2]
SHORT = Settings(steps=20, downscale=3, device="cpu")
TRUTH = json.loads((TINY_SCENE / "truth.json").read_text())


@pytest.fixture(autouse=True)
def one_thread():
    """The tensors are small, and more threads only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY_SCENE, tmp_path / "my [scène] $1")


def short_trainer(settings=SHORT, folder=TINY_SCENE):
    return Trainer(read_scene(folder, settings), settings)


def run_briefly(folder, *options):
    output = folder.parent / "out put"
    main(
        [str(folder), f"--output={output}", "--steps=5", "--downscale=3", "--device=cpu", *options]
    )
    return output


def read_ply(path):
    header, body = path.read_bytes().split(b"end_header\n", 1)
    magic, encoding, element, *properties = header.decode().splitlines()
    assert (magic, encoding) == ("ply", "format binary_little_endian 1.0")
    table = np.frombuffer(body, [(p.removeprefix("property float "), "<f4") for p in properties])
    assert element == f"element vertex {len(table)}"
    return table


def correlation(first, second):
    return np.corrcoef(first, second)[0, 1]


def test_the_tiny_scene_trains(device, tmp_path, capsys):
    main(["--output", str(tmp_path), "--device", device])
    assert "EXIF alone starts the camera" in capsys.readouterr().out

    # Without correction these are near 23 and 18 dB.
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["training"]["psnr"] > 31
    assert scores["held_out"]["psnr"] > 30

    calibration = json.loads((tmp_path / "calibration.json").read_text())
    images = calibration["images"]
    assert set(TRUTH) - set(images) == {"view_00.png", "view_08.png", "view_16.png"}
    assert (images["view_01.png"]["camera"], images["view_02.png"]["camera"]) == (
        "camera_1",
        "camera_2",
    )
    learnt = [image["exposure"] for image in images.values()]
    assert correlation(learnt, [TRUTH[name]["stops"] for name in images]) > 0.95
    strong, weak = (np.array(c["vignetting"])[:, 2].mean() for c in calibration["cameras"].values())
    assert strong < weak < 0

    table = read_ply(tmp_path / "scene.ply")
    assert len(table) > make_tiny_scene.PHOTOS * make_tiny_scene.POINTS_PER_PHOTO
    assert table.dtype.names == (
        *"xyz",
        *(f"f_dc_{i}" for i in range(3)),
        *(f"f_rest_{i}" for i in range(45)),
        "opacity",
        *(f"scale_{i}" for i in range(3)),
        *(f"rot_{i}" for i in range(4)),
    )
    trained = torch.load(tmp_path / "checkpoint.pt", "cpu")["trainer"]["gaussians"]
    assert table["z"].tolist() == trained["means"][:, 2].tolist()
    baked, unrefined = scores["baked"], scores["unrefined"]
    assert baked["psnr"] > max(unrefined["psnr"], 40)
    assert abs(baked["level"] - baked["wanted_level"]) < 1
    assert len(list(tmp_path.glob("report/camera_[12]_ppisp_report.pdf"))) == 2
    assert len(list(tmp_path.glob("pictures/held_out_*.png"))) == 3


@pytest.mark.parametrize(
    ("changes", "stop"), [({"correction": "none"}, 5), ({}, 5), ({"start": "plain"}, 18)]
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(device, changes, stop, tmp_path):
    settings = replace(SHORT, **changes, device=device)
    unbroken = short_trainer(settings)
    for step in range(settings.steps):
        if step == stop:
            save_now(unbroken, tmp_path / "run.pt")
        unbroken.train_step()
    resumed = short_trainer(settings)
    checkpoint.resume(resumed, tmp_path / "run.pt")
    assert resumed.step == stop
    while resumed.step < settings.steps:
        resumed.train_step()

    def ending(trainer):
        view = trainer.scene.held_out[0]
        return trainer.develop(trainer.render(view)[0], view)

    assert len(resumed.gaussians["means"]) > len(resumed.scene.points)
    # gsplat adds its gradients in no fixed order.
    difference = (ending(resumed) - ending(unbroken)).abs().mean()
    assert difference <= (0 if device == "cpu" else 0.01)


def test_the_scene_stands_still_while_the_controller_trains():
    trainer = short_trainer(replace(SHORT, start="plain"))
    for _ in range(16):
        trainer.train_step()
    assert trainer.correction.is_distilling
    means = trainer.gaussians["means"].clone()
    heads = [controller.exposure_head.bias for controller in trainer.correction.camera.controllers]
    before = torch.cat(heads)
    trainer.train_step()
    assert torch.equal(trainer.gaussians["means"], means)
    assert not torch.equal(torch.cat(heads), before)


def test_no_held_out_pixel_reaches_the_fitted_start():
    settings = replace(SHORT, downscale=4)
    scene = read_scene(ROOT / "assets/photo_set", settings)
    blank = [replace(view, photo=view.photo * 0) for view in scene.held_out]
    given, changed = (
        Trainer(own, settings).correction for own in (scene, replace(scene, held_out=blank))
    )
    torch.testing.assert_close(
        changed.camera.state_dict(), given.camera.state_dict(), rtol=0, atol=0
    )
    assert torch.equal(changed.point_colors, given.point_colors)
    truth = json.loads((ROOT / "assets/photo_set/truth.json").read_text())
    stops = [truth[view.name]["stops"] for view in scene.training]
    assert correlation(given.camera.exposure_params.tolist(), stops) > 0.98


def test_an_interrupted_command_resumes(folder, monkeypatch, capsys):
    step = Trainer.train_step

    def interrupted(trainer):
        if trainer.step == 3:
            raise KeyboardInterrupt
        return step(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", interrupted)
        with pytest.raises(SystemExit, match="Interrupted"):
            run_briefly(folder, "--correction=none", "--save-every=2")
    output = run_briefly(folder.rename(folder.with_name("moved")), "--correction=none")
    assert "after step 2 of 5" in capsys.readouterr().out
    assert {path.name for path in output.iterdir()} == {
        ".onepass-splatting.sha256",
        "checkpoint.pt",
        "pictures",
        "scene.ply",
        "scores.json",
    }


def test_a_checkpoint_of_another_run_is_refused_until_a_restart(folder):
    run_briefly(folder, "--correction=none")
    with pytest.raises(SystemExit, match=r"--correction none, not onepass; --seed 0, not 4\."):
        run_briefly(folder, "--seed=4")
    shutil.copy(folder / "images/view_00.png", folder / "images/view_01.png")
    with pytest.raises(SystemExit, match="another scene"):
        run_briefly(folder, "--correction=none")
    output = run_briefly(folder, "--correction=none", "--restart", "--hold-out-every=0")
    assert json.loads((output / "scores.json").read_text())["held_out"] == {}


def test_a_failed_save_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError("No space left on device")

    trainer, path = short_trainer(), tmp_path / "run.pt"
    save_now(trainer, path)
    saved = path.read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save_now(trainer, path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == saved


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    trainer, has_trained, write = short_trainer(), threading.Event(), torch.save
    trainer.train_step()
    save_now(trainer, tmp_path / "before.pt")
    monkeypatch.setattr(torch, "save", lambda *given: has_trained.wait(60) and write(*given))
    with checkpoint.saving_to(tmp_path / "during.pt") as save:
        save(trainer)
        trainer.train_step()
        has_trained.set()
    before, during = (torch.load(tmp_path / name)["trainer"] for name in ("before.pt", "during.pt"))
    for key in "gaussians", "statistics", "queue":
        torch.testing.assert_close(during[key], before[key], rtol=0, atol=0)
    camera = trainer.correction.camera.state_dict()
    assert during["parts"][0]._metadata == camera._metadata


def test_a_file_that_is_no_checkpoint_is_named(tmp_path):
    trainer, path = short_trainer(), tmp_path / "run.pt"
    save_now(trainer, path)
    for content in path.read_bytes()[:5000], b"", b"some notes":
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"run\.pt is damaged"):
            checkpoint.resume(trainer, path)
    torch.save({"splats": {}}, path)
    with pytest.raises(InputError, match="not a checkpoint of this trainer"):
        checkpoint.resume(trainer, path)


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


def cut_short_a_binary_model(folder):
    pycolmap.Reconstruction(folder / "sparse/0").write_binary(folder / "sparse/0")
    os.truncate(folder / "sparse/0/images.bin", 300)


def put_a_space_in_a_text_model(folder):
    (folder / "images/view_03.png").rename(folder / "images/view 03.png")
    edit(folder / "sparse/0/images.txt", b"view_03", b"view 03")


PHOTO = "images/view_03.png"
FAULTS = {
    "There is no folder": shutil.rmtree,
    "has no COLMAP model": lambda f: shutil.rmtree(f / "sparse"),
    "Cannot read the COLMAP model": lambda f: (f / "sparse/0/images.txt").unlink(),
    "Cannot read the COLMAP model in": cut_short_a_binary_model,
    "no registered images": lambda f: (f / "sparse/0/images.txt").write_text(""),
    "has 0 points": lambda f: (f / "sparse/0/points3D.txt").write_text(""),
    "view_03.png, which is missing": lambda f: (f / PHOTO).unlink(),
    "cuts names at a space": put_a_space_in_a_text_model,
    "is not UTF-8": lambda f: edit(f / "sparse/0/images.txt", b"view_03", b"vue_\xe9"),
    "Cannot read the photo .*view_03": lambda f: os.truncate(f / PHOTO, 900),
    "view_03.png is 48x64, but .* is 64x48": lambda f: Image.new("RGB", (48, 64)).save(f / PHOTO),
    "view_00.png is 48x64, .* another shape": lambda f: Image.new("RGB", (48, 64)).save(
        f / "images/view_00.png"
    ),
    "transparent all over": lambda f: Image.new("RGBA", (64, 48)).save(f / PHOTO),
    "convert it to 8 bits": lambda f: Image.new("I;16", (64, 48)).save(f / PHOTO),
    "Camera 2 .* is 15x10": lambda f: Image.new("RGB", (45, 30)).save(f / "images/view_02.png"),
    "File exists.*out put": lambda f: (f.parent / "out put").touch(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_input_is_explained(folder, message):
    FAULTS[message](folder)
    with pytest.raises(SystemExit, match=message):
        run_briefly(folder)


@pytest.mark.parametrize("package", ["gsplat", "pycolmap"])
def test_a_missing_package_is_named(folder, package, monkeypatch):
    importers = "examples.splatting.", "onepass.integrations.gsplat"
    for name in [name for name in sys.modules if name.startswith(importers)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match=f"needs {package}: pip install"):
        run_briefly(folder)


@pytest.mark.parametrize(
    ("ppisp", "message"),
    [
        (None, "needs NVIDIA's ppisp"),
        (SimpleNamespace(__version__="1.1.2+onepass"), "drop-in"),
        (SimpleNamespace(__version__="1.1.2"), "needs a GPU"),
    ],
)
def test_nvidias_correction_says_what_it_lacks(folder, ppisp, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ppisp", ppisp)
    with pytest.raises(SystemExit, match=message):
        run_briefly(folder, "--correction=nvidia")


@pytest.mark.gpu
def test_nvidias_correction_trains(tmp_path):
    # In this process, the name ppisp is the drop-in's.
    command = [
        sys.executable,
        "-m",
        "examples.splatting",
        "--correction=nvidia",
        "--output",
        tmp_path,
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if "--correction nvidia" in result.stderr:
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "scores.json").read_text())["held_out"]["psnr"] > 25
    assert len(json.loads((tmp_path / "calibration.json").read_text())["images"]) == 21


def test_odd_names_reach_the_calibration_and_the_pictures(folder):
    names = {"view_00.png": "a b/été: 50%*.PNG", "view_01.png": "left\\日本 $1.png"}
    model = pycolmap.Reconstruction(folder / "sparse/0")
    for image in model.images.values():
        if image.name in names:
            path = folder / "images" / names[image.name].replace("\\", "/")
            path.parent.mkdir()
            (folder / "images" / image.name).rename(path)
            image.name = names[image.name]
    shutil.rmtree(folder / "sparse/0")
    model.write_binary(folder / "sparse")
    output = run_briefly(folder)
    assert (
        "left/日本 $1.png" in json.loads((output / "calibration.json").read_text("utf-8"))["images"]
    )
    assert (output / "pictures/held_out_0_été__50__.png").exists()


def test_the_quality_benchmark_tells_what_was_learnt_from_what_was_not():
    scene = read_scene(TINY_SCENE, SHORT)
    camera = onepass.isp.PPISP(2, 21, device="cpu")
    own = [table.detach() for table in camera.parameters(recurse=False)]
    own[0] = torch.randn(21) / 10
    learnt = [table.clone() for table in own]
    learnt[0] += splatting_quality.added_stops(scene)[:21, 0] / 2
    learnt[1][..., 2] = -0.5
    learnt[2] += torch.randn(21, 8) / 10
    figures = splatting_quality.agreement(scene, own, learnt)
    assert (figures["Exposure, r"], figures["Exposure, slope"]) == pytest.approx((1, 0.5))
    assert figures["Vignetting, r"] > 0.95
    assert abs(figures["Red, r"]) < 0.7


def test_the_step_benchmark_keeps_the_gaussians_as_they_were():
    trained = short_trainer()
    frozen = splatting_step.frozen_trainer(trained, (Trainer, OnepassCorrection))
    frozen.train_step()
    assert frozen.statistics["count"].sum() > 0
    assert all(torch.equal(frozen.gaussians[name], x) for name, x in trained.gaussians.items())
    contenders = {"onepass": (Trainer, OnepassCorrection), "plain": (Trainer, Correction)}
    ours, plain = splatting_step.measure(trained, contenders, rounds=2, calls=1)
    assert ours.ours_over_it == 1
    assert plain.wall_seconds > 0
    assert f"{plain.ours_over_it:.3f}" in splatting_step.as_table([ours, plain])
