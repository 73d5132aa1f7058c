"""What onepass-isp finds in generated scenes, whose cameras are known."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import onepass
from assets import make_photo_set
from assets.camera_changes import GAMMA, expose, falloff
from assets.make_photo_set import HEIGHT, SIZE, WIDTH, places_on_grid
from examples.demo.correct_photos import correct_photos
from photo_tool import Beach, contents, error_of, needs_tool, pixels, rms, run

pytestmark = needs_tool


@pytest.fixture(scope="module")
def beach(tmp_path_factory):
    return Beach(tmp_path_factory.mktemp("beach"), places_on_grid(3, 3))


def fit(photos, folder, *options):
    summary = run("fit", photos, "-o", folder / "fit.json", *options)
    return summary, json.loads((folder / "fit.json").read_text("utf-8"))


def exposure_error(calibration, stops):
    errors = [calibration["images"][name]["exposure"] - stops[name] for name in stops]
    return np.abs(errors - np.mean(errors)).max()


def photo_of_grey(camera, level):
    vignetting, crf = (torch.tensor([camera[table]]).float() for table in ("vignetting", "crf"))
    light = torch.full((HEIGHT, WIDTH, 3), level)
    tables = torch.zeros(1), vignetting, torch.zeros(1, 8), crf
    return onepass.isp.apply(light, *tables, camera_idx=0, frame_idx=0)


def vignetting_error(camera, corner):
    """In levels out of 255, on a flat mid-grey."""
    sides = (torch.arange(side) + 0.5 for side in SIZE)
    shares = falloff(torch.stack(torch.meshgrid(*sides, indexing="xy"), dim=-1), SIZE, corner)
    photo = photo_of_grey(camera, 0.2)
    expected = photo[HEIGHT // 2, WIDTH // 2] * shares[..., None] ** (1 / GAMMA)
    return 255 * (photo - expected).abs().max()


@pytest.mark.parametrize("source", ["colmap", "features"])
def test_a_known_camera_is_recovered(beach, tmp_path, source):
    options = ("--colmap", beach.model) if source == "colmap" else ()
    summary, calibration = fit(beach.photos, tmp_path, *options)
    assert (summary["fit"]["source"], summary["warnings"]) == (source, [])
    disagreement = summary["fit"]["disagreement"]
    assert disagreement["after"] < 0.1 * disagreement["before"]
    assert exposure_error(calibration, beach.stops) < 0.05
    (camera,) = calibration["cameras"].values()
    assert vignetting_error(camera, make_photo_set.CORNER) < 2
    dark, light = (photo_of_grey(camera, level)[HEIGHT // 2, WIDTH // 2] for level in (0.05, 0.2))
    assert (2 / torch.log2(light / dark)).tolist() == pytest.approx([GAMMA] * 3, abs=0.15)


def test_corrected_photos_agree_and_keep_their_contrast(beach, tmp_path):
    run("correct", beach.photos, "-o", tmp_path, "--colmap", beach.model)
    assert beach.mismatch(beach.photos) > 25
    assert beach.mismatch(tmp_path) < 1.5
    (dimming,) = fit(beach.photos, tmp_path, "--colmap", beach.model)[1]["look_stops"]
    stops = np.mean(list(beach.stops.values())) + dimming
    ideal = expose(beach.light[:HEIGHT, :WIDTH], stops, 0, 0).numpy()
    assert rms(pixels(tmp_path / "00.png") - ideal) < 2.5


def test_the_reference_keeps_its_look(beach, tmp_path):
    name = min(beach.stops, key=beach.stops.get)
    run("correct", beach.photos, "-o", tmp_path, "--colmap", beach.model, "--reference", name)
    centre = np.s_[HEIGHT // 2 - 8 : HEIGHT // 2 + 8, WIDTH // 2 - 8 : WIDTH // 2 + 8]
    assert np.abs(pixels(tmp_path / name) - pixels(beach.photos / name))[centre].max() <= 1
    assert beach.mismatch(tmp_path) < 1.5
    error = error_of("correct", beach.photos, "-o", tmp_path / "new", "--reference", "other.png")
    assert error.startswith("--reference other.png is not one of: 00.png")


def test_a_saved_fit_and_one_thread_give_the_same_files(beach, tmp_path):
    fit(beach.photos, tmp_path, "-j", 1)
    run("correct", beach.photos, "-o", tmp_path / "a")
    run("correct", beach.photos, "-o", tmp_path / "b", "--calibration", tmp_path / "fit.json")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_photos_that_agree_stay_as_they_are(tmp_path):
    beach = Beach(tmp_path, places_on_grid(3, 2), drift=0, corners=[1] * 6)
    summary = run("correct", beach.photos, "-o", tmp_path / "out")
    assert any("response of 360x240 is not determined" in text for text in summary["warnings"])
    for name in beach.places:
        assert np.abs(pixels(tmp_path / "out" / name) - pixels(beach.photos / name)).max() <= 1


def test_the_old_exif_of_corrected_photos_does_not_undo_them(beach, tmp_path):
    run("correct", beach.photos, "-o", tmp_path / "once")
    run("correct", tmp_path / "once", "-o", tmp_path / "twice")
    for name in beach.places:
        assert rms(pixels(tmp_path / "twice" / name) - pixels(tmp_path / "once" / name)) < 1


def test_photos_without_exif_agree_too(tmp_path):
    beach = Beach(tmp_path, places_on_grid(3, 2), has_exif=False)
    (warning,) = run("correct", beach.photos, "-o", tmp_path / "out")["warnings"]
    assert "gamma of 2.2 is assumed" in warning
    assert beach.mismatch(tmp_path / "out") < 1.5


def test_each_camera_gets_its_own_vignetting(tmp_path):
    beach = Beach(tmp_path, places_on_grid(4, 3), corners=[0.5, 0.9, 0.9, 0.5, 0.9, 0.5] * 2)
    _, calibration = fit(beach.photos, tmp_path, "--colmap", beach.model)
    assert vignetting_error(calibration["cameras"]["camera_1"], 0.5) < 2.5
    assert vignetting_error(calibration["cameras"]["camera_2"], 0.9) < 2.5


def test_cameras_are_told_apart_by_exif(beach, tmp_path):
    photos = shutil.copytree(beach.photos, tmp_path / "photos")
    for index, name in enumerate(beach.places):
        with Image.open(beach.photos / name) as photo:
            exif = photo.getexif()
            exif[0x0110] = ["Left", "Right"][index % 2]
            photo.save(photos / name, exif=exif)
    _, calibration = fit(photos, tmp_path)
    cameras = [image["camera"] for image in calibration["images"].values()]
    assert cameras == (["Left 360x240", "Right 360x240"] * 5)[:9]


def test_a_photo_of_something_else_keeps_its_exposure(beach, tmp_path):
    photos = shutil.copytree(beach.photos, tmp_path / "photos")
    other = expose(make_photo_set.beach(WIDTH, HEIGHT, seed=5), -2, 0.3, 0).numpy()
    Image.fromarray(other).save(photos / "other.png")
    summary = run("correct", photos, "-o", tmp_path / "out")
    assert summary["warnings"][0].startswith("other.png overlaps no other photo")
    centre = np.s_[HEIGHT // 2 - 8 : HEIGHT // 2 + 8, WIDTH // 2 - 8 : WIDTH // 2 + 8]
    assert np.abs(pixels(tmp_path / "out/other.png") - other)[centre].max() <= 1
    assert beach.mismatch(tmp_path / "out") < 1.5


def test_a_single_photo_is_left_alone(beach, tmp_path):
    summary = run("correct", beach.photos / "00.png", "-o", tmp_path)
    assert len(summary["warnings"]) >= 3
    assert np.array_equal(pixels(tmp_path / "00.png"), pixels(beach.photos / "00.png"))


def test_a_passer_by_and_a_highlight_count_for_little(beach, tmp_path):
    photos = shutil.copytree(beach.photos, tmp_path / "photos")
    with Image.open(beach.photos / "04.png") as photo:
        photo.paste((30, 40, 120), (20, 20, 100, 220))
        photo.paste((255, 255, 255), (200, 60, 330, 200))
        photo.save(photos / "04.png", exif=photo.getexif())
    _, calibration = fit(photos, tmp_path, "--colmap", beach.model)
    assert exposure_error(calibration, beach.stops) < 0.05


def test_a_large_set_finds_its_overlaps_whatever_the_names(tmp_path):
    places = places_on_grid(6, 5)
    random.Random(0).shuffle(places)
    beach = Beach(tmp_path, places)
    assert run("correct", beach.photos, "-o", tmp_path / "out")["warnings"] == []
    assert beach.mismatch(tmp_path / "out") < 1.5


@pytest.mark.parametrize("options", [(), ("--tripod",)])
def test_a_bracket_gives_exposures_but_no_vignetting(tmp_path, options):
    beach = Beach(tmp_path, [(0, 0)] * 5, drift=1.5)
    summary, calibration = fit(beach.photos, tmp_path, *options)
    assert summary["fit"]["source"] == "tripod"
    (warning,) = summary["warnings"]
    assert "vignetting of 360x240 is not determined" in warning
    assert not np.any(calibration["cameras"]["360x240"]["vignetting"])
    assert exposure_error(calibration, beach.stops) < 0.1


def test_the_demo_corrects_its_set(tmp_path):
    before, after = correct_photos(tmp_path / "out", tmp_path / "mosaic.png")
    assert before > 15
    assert after < 4
    assert pixels(tmp_path / "mosaic.png").shape == (2 * HEIGHT, 4 * WIDTH, 3)
