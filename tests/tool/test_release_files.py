"""Calibrations and photos that release 0.1's onepass-isp wrote still work."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from photo_tool import contents, needs_tool, pixels, read_exr, run

pytestmark = needs_tool

NAMES = ["a.jpg", "b.png", "c.tif"]


@pytest.fixture
def stored(tmp_path):
    golden = Path(__file__).parents[1] / "golden/release_0_1/photo_tool"
    return shutil.copytree(golden, tmp_path / "stored")


def test_its_calibration_corrects_as_it_did_and_its_outputs_can_be_replaced(stored):
    expected = [pixels(stored / "corrected" / name) for name in NAMES]
    saved = "--calibration", stored / "fit.json"
    run("correct", stored / "photos", "-o", stored / "corrected", *saved, "--force")
    for name, photo in zip(NAMES, expected, strict=True):
        assert np.abs(pixels(stored / "corrected" / name) - photo).max() <= 1
    run("fit", stored / "photos", "--tripod", "-o", stored / "fit.json", "--force")


def test_its_radiance_becomes_the_photo_and_its_encoded_floats_become_radiance(stored, tmp_path):
    saved = "--calibration", stored / "fit.json"
    run("apply", stored / "undone", "-o", tmp_path / "photo", *saved, "--format", "png")
    assert np.abs(pixels(tmp_path / "photo/a.png") - pixels(stored / "photos/a.jpg")).max() <= 1
    run("undo", stored / "applied", "-o", tmp_path / "light", *saved)
    expected = read_exr(stored / "undone/a.exr")
    assert read_exr(tmp_path / "light/a.exr") == pytest.approx(expected, abs=1e-4)


def test_its_corrected_photos_go_through_undo_and_apply_whole(stored, tmp_path):
    saved = "--calibration", stored / "fit.json"
    run("undo", stored / "corrected", "-o", tmp_path / "light", *saved)
    run("apply", tmp_path / "light", "-o", tmp_path / "back", *saved, "--format", "png")
    for name in NAMES:
        back = (tmp_path / "back" / name).with_suffix(".png")
        assert np.abs(pixels(back) - pixels(stored / "corrected" / name)).max() <= 1
        with Image.open(back) as new, Image.open(stored / "photos" / name) as old:
            tags = [photo.getexif().get_ifd(ExifTags.IFD.Exif) for photo in (new, old)]
        assert tags[0] == tags[1] != {}


def test_its_outputs_are_not_fitted_beside_their_photos_nor_by_their_stale_tags(stored, tmp_path):
    assert run("fit", stored, "--tripod", "-o", tmp_path / "fit.json")["fit"]["photos"] == 3
    run("correct", stored / "corrected", "--tripod", "-o", tmp_path / "twice")
    for name in contents(tmp_path / "twice"):
        change = pixels(tmp_path / "twice" / name) - pixels(stored / "corrected" / name)
        assert np.abs(change).mean() < 1
