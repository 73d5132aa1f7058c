"""onepass-isp on a folder that holds more than one scene."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from assets import make_photo_set
from assets.camera_changes import expose
from assets.make_photo_set import places_on_grid
from photo_tool import Beach, contents, needs_tool, pixels, real_data, rms, run

pytestmark = needs_tool


def add_dusk(folder, *, model=None, has_exif=True):
    """Four bluish photos of another beach, which needed six more stops of exposure."""
    places = places_on_grid(2, 2)
    light = make_photo_set.beach(*np.max(places, axis=0) + make_photo_set.SIZE, seed=5)
    folder.mkdir(exist_ok=True)
    for index, (place, stops) in enumerate(zip(places, (-1.2, -0.3, -0.9, 0), strict=True)):
        exif = make_photo_set.exif_of(stops + 6) if has_exif else Image.Exif()
        if model:
            exif[0x0110] = model
        lit = make_photo_set.lit_through_lens(light, place, make_photo_set.CORNER)
        photo = Image.fromarray(expose(lit, stops, -0.4, 0.4).numpy())
        photo.save(folder / f"dusk_{index}.png", exif=exif)


@pytest.fixture
def beach(tmp_path):
    return Beach(tmp_path, places_on_grid(3, 2))


@pytest.mark.parametrize(
    "dusk",
    [{}, {"has_exif": False}, {"model": "Other"}, {"model": "Other", "has_exif": False}],
    ids=str,
)
def test_each_scene_comes_out_as_it_does_alone(beach, tmp_path, dusk):
    add_dusk(tmp_path / "dusk", **dusk)
    for photos in beach.photos, tmp_path / "dusk":
        run("correct", photos, "-o", tmp_path / "alone")
    add_dusk(beach.photos, **dusk)
    summary = run("correct", beach.photos, "-o", tmp_path / "together")
    assert any("2 groups" in warning for warning in summary["warnings"])
    for photo in beach.photos.iterdir():
        together, alone = (pixels(tmp_path / own / photo.name) for own in ("together", "alone"))
        assert rms(together - alone) < 1.5, photo.name


def test_a_reference_changes_only_its_own_scene(beach, tmp_path):
    add_dusk(beach.photos)
    run("correct", beach.photos, "-o", tmp_path / "average")
    run("correct", beach.photos, "-o", tmp_path / "dark", "--reference", "dusk_0.png")
    average, dark = contents(tmp_path / "average"), contents(tmp_path / "dark")
    changed = {name for name in average if average[name] != dark[name]}
    assert changed == {f"dusk_{index}.png" for index in range(4)}


def test_a_saved_fit_keeps_the_scenes_and_a_lone_photo_apart(beach, tmp_path):
    add_dusk(beach.photos, model="Other")
    lone = expose(make_photo_set.beach(*make_photo_set.SIZE, seed=9), -2, 0.3, 0)
    Image.fromarray(lone.numpy()).save(beach.photos / "lone.png", exif=make_photo_set.exif_of(-5))
    run("fit", beach.photos, "-o", tmp_path / "fit.json")
    images = json.loads((tmp_path / "fit.json").read_text())["images"].values()
    assert [image.get("group") for image in images] == [None] * 6 + [1] * 4 + [2]
    run("correct", beach.photos, "-o", tmp_path / "a")
    run("correct", beach.photos, "-o", tmp_path / "b", "--calibration", tmp_path / "fit.json")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_a_panorama_beside_a_drone_survey_is_not_clipped(tmp_path):
    scenes = [
        sorted(real_data("pano_petra").glob("*.jpg")),
        sorted(real_data("brighton_beach").glob("images/*"))[:6],
    ]
    (tmp_path / "photos").mkdir()
    for photo in *scenes[0], *scenes[1]:
        shutil.copyfile(photo, tmp_path / "photos" / photo.name)
    run("correct", tmp_path / "photos", "-o", tmp_path / "out")
    for photos in scenes:
        after = np.stack([pixels(tmp_path / "out" / photo.name) for photo in photos])
        before = np.mean([pixels(photo).mean() for photo in photos])
        assert after.mean() == pytest.approx(before, rel=0.1)
        assert (after.max(-1) == 255).mean() < 0.01
