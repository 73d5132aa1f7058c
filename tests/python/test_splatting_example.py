import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

if not all(map(importlib.util.find_spec, ("gsplat", "pycolmap"))):
    pytest.skip("needs `make splatting-environment`", allow_module_level=True)

import pycolmap

import onepass
from assets import make_tiny_scene
from benchmarks import splatting_quality, splatting_step
from examples.splatting import checkpoint, gaussians, torch_renderer
from examples.splatting.__main__ import TINY_SCENE, main
from examples.splatting.correction import Correction, OnepassCorrection
from examples.splatting.photos import Lens, read_photo
from examples.splatting.scene import read_scene
from examples.splatting.settings import InputError, Settings
from examples.splatting.trainer import Trainer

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


@pytest.fixture
def beach():
    if not os.environ.get("ONEPASS_DATA"):
        pytest.skip("needs ONEPASS_DATA, the folder that holds brighton_beach")
    return Path(os.environ["ONEPASS_DATA"], "brighton_beach")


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
    assert "Controller: 100%" in capsys.readouterr().err

    # Without correction these are near 23 and 18 dB.
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["training"]["psnr"] > 29
    assert scores["held_out"]["psnr"] > 25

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
    assert table["opacity"].tolist() == trained["opacities"].tolist()
    assert len(list(tmp_path.glob("report/camera_[12]_ppisp_report.pdf"))) == 2
    assert len(list(tmp_path.glob("pictures/held_out_*.png"))) == 3


@pytest.mark.parametrize(("correction", "stop"), [("none", 5), ("onepass", 5), ("onepass", 18)])
def test_a_resumed_run_ends_where_an_unbroken_one_does(device, correction, stop, tmp_path):
    settings = replace(SHORT, correction=correction, device=device)
    unbroken = short_trainer(settings)
    for step in range(settings.steps):
        if step == stop:
            checkpoint.save(unbroken, tmp_path / "run.pt")
        unbroken.train_step()
    resumed = short_trainer(settings)
    checkpoint.resume(resumed, tmp_path / "run.pt")
    assert resumed.step == stop
    while resumed.step < settings.steps:
        resumed.train_step()

    def ending(trainer):
        view = trainer.scene.held_out[0]
        return trainer.correction.develop(trainer.render(view)[0], view)

    assert len(resumed.gaussians["means"]) > len(resumed.scene.points)
    # gsplat adds its gradients in no fixed order.
    difference = (ending(resumed) - ending(unbroken)).abs().mean()
    assert difference <= (0 if device == "cpu" else 0.01)


def test_the_scene_stands_still_while_the_controller_trains():
    trainer = short_trainer()
    while not trainer.correction.is_distilling:
        trainer.train_step()
    means = trainer.gaussians["means"].clone()
    heads = [controller.exposure_head.bias for controller in trainer.correction.camera.controllers]
    before = torch.cat(heads)
    trainer.train_step()
    assert torch.equal(trainer.gaussians["means"], means)
    assert not torch.equal(torch.cat(heads), before)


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
    checkpoint.save(trainer, path)
    saved = path.read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        checkpoint.save(trainer, path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == saved


def test_a_file_that_is_no_checkpoint_is_named(tmp_path):
    trainer, path = short_trainer(), tmp_path / "run.pt"
    checkpoint.save(trainer, path)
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
    "convert it to 8 bits": lambda f: Image.new("I;16", (64, 48)).save(f / PHOTO),
    "Camera 2 .* is 20x10": lambda f: edit(f / "sparse/0/cameras.txt", b"60 40", b"60 30"),
    "File exists.*out put": lambda f: (f.parent / "out put").touch(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_input_is_explained(folder, message):
    FAULTS[message](folder)
    with pytest.raises(SystemExit, match=message):
        run_briefly(folder)


@pytest.mark.parametrize("package", ["gsplat", "pycolmap"])
def test_a_missing_package_is_named(folder, package, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("examples.splatting.")]:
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
    if result.stderr.startswith("--correction nvidia"):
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


def test_every_camera_keeps_a_photo_to_train_on():
    scene = read_scene(TINY_SCENE, replace(SHORT, hold_out_every=1))
    assert [(view.camera, view.frame) for view in scene.training] == [(0, 0), (1, 1)]
    assert [view.frame for view in scene.held_out] == [None] * 22


def test_the_prior_is_the_exposure_in_exif():
    scene = read_scene(TINY_SCENE, SHORT)
    mean = np.mean([truth["stops"] for truth in TRUTH.values()])
    for view in scene.training + scene.held_out:
        assert view.prior.item() == pytest.approx(TRUTH[view.name]["stops"] - mean, abs=1e-4)


def make_lens(model, *parameters, downscale=1):
    return Lens(
        pycolmap.Camera(model=model, width=120, height=80, params=parameters), downscale, "cpu"
    )


def test_odd_exif_counts_as_absent_and_orientation_is_ignored(tmp_path):
    exif, tags = Image.Exif(), ExifTags.Base
    exif[tags.Orientation] = 6
    exif[ExifTags.IFD.Exif] = {tags.ExposureTime: IFDRational(0, 0), tags.ISOSpeedRatings: (200, 0)}
    Image.new("L", (120, 80), 9).save(tmp_path / "grey.jpg", exif=exif)
    photo, exposure = read_photo(tmp_path / "grey.jpg", make_lens("PINHOLE", 90, 90, 60, 40))
    assert exposure == [None, 200, None]
    assert torch.equal(photo, torch.full((80, 120, 3), 9, dtype=torch.uint8))


@pytest.mark.parametrize("downscale", [1, 2])
@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("SIMPLE_RADIAL", (90, 60, 40, 0.2)),
        ("OPENCV", (90, 95, 57, 42, -0.2, 0.05, 0.01, -0.02)),
        ("OPENCV_FISHEYE", (60, 60, 60, 40, 0, 0, 0, 0)),
    ],
)
def test_a_pinhole_pixel_shows_what_the_lens_saw_along_its_ray(
    model, parameters, downscale, tmp_path
):
    columns, rows = np.meshgrid(np.arange(120), np.arange(80))
    # Red and green are twice the position of the pixel's centre.
    ramp = np.stack([2 * columns + 1, 2 * rows + 1, 0 * rows], axis=-1).astype(np.uint8)
    Image.fromarray(ramp).save(tmp_path / "ramp.png")
    lens = make_lens(model, *parameters, downscale=downscale)
    photo, _ = read_photo(tmp_path / "ramp.png", lens)

    columns, rows = np.meshgrid(*(np.arange(side) + 0.5 for side in lens.size))
    rays = np.stack([columns, rows, np.ones_like(rows)], -1) @ np.linalg.inv(lens.matrix.numpy()).T
    camera = pycolmap.Camera(model=model, width=120, height=80, params=parameters)
    seen = camera.img_from_cam(rays.reshape(-1, 3)).reshape(*rows.shape, 2)
    assert np.abs(photo[..., :2].numpy() / 2 - seen).max() < 1
    np.testing.assert_allclose(lens.pixel_coords * downscale, seen, atol=1e-3)


def test_a_real_scene_reprojects_onto_its_features(beach):
    scene = read_scene(beach, Settings(device="cpu"))
    assert (len(scene.training), len(scene.held_out), len(scene.points)) == (15, 3, 1726)
    priors = torch.cat([view.prior for view in scene.training + scene.held_out])
    assert priors.max() - priors.min() == pytest.approx(math.log2(546 / 279), abs=0.01)

    view, model = scene.training[7], pycolmap.Reconstruction(beach / "sparse/0")
    assert (view.photo.dtype, view.photo.shape) == (torch.uint8, (630, 1120, 3))
    features = model.find_image_with_name(view.name).points2D
    points = torch.tensor(np.array([[*model.points3D[f.point3D_id].xyz, 1] for f in features]))
    projected = points.float() @ (view.lens.matrix @ view.world_to_camera[:3]).T
    grid = 2 * projected[:, :2] / projected[:, 2:] / torch.tensor(view.lens.size) - 1
    on_sensor = torch.nn.functional.grid_sample(
        view.lens.pixel_coords.permute(2, 0, 1)[None], grid[None, None], align_corners=False
    )[0, :, 0].T
    assert np.median(np.linalg.norm(on_sensor.numpy() - [f.xy for f in features], axis=1)) < 0.5


def test_the_torch_renderer_blends_from_front_to_back():
    depths, sizes, opacities = torch.tensor([[4.0, 2, -1], [0.8, 0.2, 1], [0.9, 0.6, 1]])
    image, info = torch_renderer.rasterize(
        depths[:, None] * torch.tensor([0, 0, 1]),
        torch.randn(3, 4),
        sizes[:, None].expand(3, 3),
        opacities,
        torch.eye(3),
        torch.eye(4),
        torch.tensor([[20.0, 0, 9], [0, 20, 7], [0, 0, 1]]),
        width=24,
        height=16,
    )
    squared = (torch.arange(24) - 8.5) ** 2 + (torch.arange(16)[:, None] - 6.5) ** 2
    far, near = (o * torch.exp(-squared / 2 / (s**2 + 0.3)) for o, s in ((0.9, 4), (0.6, 2)))
    far, near = far * (far >= 1 / 255), near * (near >= 1 / 255)
    torch.testing.assert_close(image, torch.stack([far * (1 - near), near, 0 * near], dim=-1))
    assert (info["radii"][0] > 0).all(1).tolist() == [True, True, False]


@pytest.mark.gpu
def test_the_torch_renderer_matches_gsplat():
    scenes = [read_scene(TINY_SCENE, Settings(device=device)) for device in ("cpu", "cuda")]
    start = gaussians.from_points(scenes[0])
    start["scales"].data += torch.randn_like(start["scales"]) / 2 - 0.5
    start["opacities"].data += 2
    results = []
    for scene in scenes:
        own = {name: x.detach().to(scene.points).requires_grad_() for name, x in start.items()}
        image, _ = gaussians.render(own, scene.training[1], sh_degree=0)
        (image - scene.training[1].photo / 255).square().sum().backward()
        results.append([image, *(x.grad for name, x in own.items() if name != "shN")])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs.cpu()).norm() < 0.01 * theirs.norm().item()


def test_the_tiny_scene_is_what_its_generator_makes(tmp_path):
    make_tiny_scene.make(tmp_path)
    made, kept = (read_scene(folder, Settings(device="cpu")) for folder in (tmp_path, TINY_SCENE))
    torch.testing.assert_close(made.points, kept.points)
    for new, old in zip(made.training + made.held_out, kept.training + kept.held_out, strict=True):
        torch.testing.assert_close(new.photo, old.photo, rtol=0, atol=1)
        torch.testing.assert_close(new.world_to_camera, old.world_to_camera)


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
    frozen = splatting_step.frozen_trainer(trained, OnepassCorrection)
    frozen.train_step()
    assert frozen.statistics["count"].sum() > 0
    assert all(torch.equal(frozen.gaussians[name], x) for name, x in trained.gaussians.items())
    contenders = {splatting_step.YARDSTICK: Correction, "ours": OnepassCorrection}
    _, yardstick, ours = splatting_step.measure(trained, contenders, rounds=2, calls=1)
    assert yardstick[2] == "1.00"
    assert float(ours[1]) > 0
