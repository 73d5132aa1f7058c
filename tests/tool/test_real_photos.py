"""onepass-isp on a drone survey, a panorama and a bracket."""

import json
import math
import shutil

import numpy as np
import pytest
from PIL import Image

from photo_tool import needs_tool, reader, real_data, run

pytestmark = needs_tool


def test_a_drone_survey_agrees_on_held_out_points(tmp_path):
    reader("pycolmap")
    from benchmarks.photo_tool.scene import read_views, spread

    scene = real_data("brighton_beach")
    run("correct", scene / "images", "-o", tmp_path, "--colmap", scene / "sparse/0")
    views = read_views(scene / "sparse/0")
    assert spread(views, scene / "images") == pytest.approx(0.26, abs=0.001)
    assert spread(views, tmp_path) <= 0.090


def test_a_panorama_needs_no_model(tmp_path):
    first = run("correct", real_data("pano_petra"), "-o", tmp_path / "out")["fit"]
    assert first["source"] == "features"
    assert first["disagreement"]["before"] > 0.25
    # Measured afresh on the written files.
    second = run("fit", tmp_path / "out", "-o", tmp_path / "fit.json")["fit"]
    assert second["disagreement"]["before"] < 0.065


@pytest.mark.parametrize("stripped", ["stack_room_exp_1.jpg", "stack_room_exp_2.jpg"])
def test_a_frame_without_exif_gets_its_exposure_from_the_bracket(tmp_path, stripped):
    source = real_data("bracket_room")
    photos = shutil.copytree(source, tmp_path / "photos", copy_function=shutil.copyfile)
    photos.chmod(0o755)
    with Image.open(source / stripped) as photo:
        photo.save(photos / stripped, quality="keep", exif=b"")
    assert run("fit", photos, "-o", tmp_path / "fit.json")["fit"]["source"] == "tripod"
    images = json.loads((tmp_path / "fit.json").read_text())["images"]
    times = dict(line.split() for line in (source / "times.txt").read_text().splitlines())
    offsets = {name: images[name]["exposure"] - math.log2(float(times[name])) for name in times}
    assert offsets.pop(stripped) == pytest.approx(np.median(list(offsets.values())), abs=0.3)
