"""How onepass-isp finds the photos that overlap, with no model or beyond one."""

import json
import random
import re

import numpy as np
import pytest
from PIL import Image, ImageDraw

from assets import make_photo_set
from assets.camera_changes import expose
from assets.make_photo_set import places_on_grid
from photo_tool import Beach, needs_tool, pixels, run, run_plainly

pytestmark = needs_tool

SMALL = 120, 90


class Fitted:
    def __init__(self, photos, *options):
        file = photos.parent / "fit.json"
        result = run_plainly("fit", photos, "-o", file, "--force", "--json", *options)
        assert result.returncode == 0, result.stderr
        self.summary, self.text = json.loads(result.stdout), file.read_text("utf-8")
        self.images = json.loads(self.text)["images"]
        self.groups = [image.get("group", 0) for image in self.images.values()]
        self.pairs = sum(
            map(int, re.findall(r"Comparing pairs of photos: 0 of (\d+)", result.stderr))
        )

    def exposure_error(self, stops):
        return np.ptp([self.images[name]["exposure"] - stops[name] for name in stops]) / 2


def write_views(folder, light, places):
    """Small photos without EXIF, and their exposures."""
    folder.mkdir(exist_ok=True)
    draw = random.Random(3).uniform
    stops = {f"{index:03}.png": draw(-0.7, 0.7) for index in range(len(places))}
    for name, (left, top) in zip(stops, places, strict=True):
        view = light[top : top + SMALL[1], left : left + SMALL[0]]
        Image.fromarray(expose(view, stops[name], 0, 0).numpy()).save(folder / name)
    return stops


def edit(beach, name, change):
    with Image.open(beach.photos / name) as photo:
        change(photo).save(beach.photos / name, exif=photo.getexif())


@pytest.fixture(scope="module")
def gravel():
    """Fine enough for small photos."""
    return make_photo_set.beach(1200, 900).unflatten(0, (-1, 2)).unflatten(2, (-1, 2)).mean((1, 3))


def test_strips_flown_in_other_directions_and_at_another_height_connect(tmp_path):
    beach = Beach(tmp_path, places_on_grid(3, 3))
    changes = [
        lambda photo: photo.transpose(Image.Transpose.ROTATE_180),
        lambda photo: photo.rotate(37, Image.Resampling.BICUBIC).resize((216, 144)),
    ]
    for index, name in enumerate(list(beach.places)[3:]):
        edit(beach, name, changes[index // 3])
    fitted = Fitted(beach.photos)
    assert set(fitted.groups) == {0}
    assert fitted.exposure_error(beach.stops) < 0.1


def test_a_field_with_little_texture_connects(tmp_path, gravel):
    places = [(x, y) for y in (0, 40) for x in (0, 50, 100)]
    stops = write_views(tmp_path / "photos", 0.2 + 0.1 * gravel, places)
    assert pixels(tmp_path / "photos/000.png").std() < 2
    fitted = Fitted(tmp_path / "photos")
    assert set(fitted.groups) == {0}
    assert fitted.exposure_error(stops) < 0.1


def test_a_hand_held_bracket_connects(tmp_path):
    beach = Beach(tmp_path, [(0, 0), (5, 2), (1, 7), (9, 4), (3, 3)], drift=3, corners=[1] * 5)
    assert np.ptp(list(beach.stops.values())) > 3
    fitted = Fitted(beach.photos)
    assert (fitted.summary["fit"]["source"], set(fitted.groups)) == ("features", {0})
    disagreement = fitted.summary["fit"]["disagreement"]
    assert disagreement["after"] < 0.05 * disagreement["before"]


def test_a_survey_compares_a_few_pairs_a_photo_whatever_the_names_and_threads(tmp_path, gravel):
    places = [(x, y) for y in range(0, 360, 45) for x in range(0, 480, 48)]
    random.Random(0).shuffle(places)
    stops = write_views(tmp_path / "photos", gravel, places)
    fitted = Fitted(tmp_path / "photos", "-j", 3)
    assert len(places) < fitted.pairs <= 12 * len(places)
    assert set(fitted.groups) == {0}
    assert fitted.exposure_error(stops) < 0.05
    assert Fitted(tmp_path / "photos", "-j", 1).text == fitted.text


def test_bursts_that_match_themselves_best_still_find_one_another(tmp_path, gravel):
    shakes = [(x, y) for y in (0, 3, 6, 9) for x in (0, 3, 6, 9)]
    # The first and the last overlap, and the one between is elsewhere.
    places = [(left + x, y) for left in (0, 400, 60) for x, y in shakes]
    write_views(tmp_path / "photos", gravel, places)
    assert Fitted(tmp_path / "photos").groups == [0] * 16 + [1] * 16 + [0] * 16


def test_a_time_lapse_is_recognised_frame_by_frame(tmp_path, gravel):
    stops = write_views(tmp_path / "photos", gravel, [(0, 0)] * 60)
    fitted = Fitted(tmp_path / "photos")
    assert (fitted.summary["fit"]["source"], fitted.pairs) == ("tripod", 0)
    assert fitted.exposure_error(stops) < 0.05


def test_a_slow_pan_is_not_taken_for_a_tripod(tmp_path, gravel):
    (tmp_path / "photos").mkdir()
    scene = Image.fromarray(expose(gravel, 0, 0, 0).numpy())
    for index in range(30):
        box = 0.2 * index, 0, 0.2 * index + SMALL[0], SMALL[1]
        scene.resize(SMALL, box=box).save(tmp_path / f"photos/{index:02}.png")
    fitted = Fitted(tmp_path / "photos")
    assert (fitted.summary["fit"]["source"], set(fitted.groups)) == ("features", {0})


@pytest.mark.parametrize(
    ("order", "second", "groups"),
    [("aaabbb", 400, 2), ("ababab", 400, 2), ("aaabbb", 180, 1)],
    ids=["apart", "by turns", "overlapping"],
)
def test_two_tripod_positions_are_both_corrected(tmp_path, order, second, groups):
    beach = Beach(tmp_path, [(0 if stand == "a" else second, 0) for stand in order])
    summary = run("correct", beach.photos, "-o", tmp_path / "out")
    assert not any("overlaps no other" in warning for warning in summary["warnings"])
    assert any("2 groups" in warning for warning in summary["warnings"]) == (groups == 2)
    assert beach.mismatch(beach.photos) > 20
    assert beach.mismatch(tmp_path / "out") < 1.5


def test_a_stamp_that_two_scenes_share_does_not_join_them(tmp_path):
    beach = Beach(tmp_path, [(0, 0), (100, 0), (500, 0), (600, 0)])

    def stamp(photo):
        ImageDraw.Draw(photo).rectangle((0, 190, 360, 240), "grey")
        ImageDraw.Draw(photo).text((8, 192), "2024/05/17 Gate B", "black", font_size=38)
        return photo

    for name in beach.places:
        edit(beach, name, stamp)
    assert Fitted(beach.photos).groups == [0, 0, 1, 1]


@pytest.fixture
def partly_modelled(tmp_path):
    """The model lacks the last row of photos."""
    beach = Beach(tmp_path, places_on_grid(3, 3))
    make_photo_set.write_model(beach.model, dict(list(beach.places.items())[:6]), [1] * 6)
    return beach


def test_photos_that_the_model_lacks_are_matched_by_features(partly_modelled, tmp_path):
    beach = partly_modelled
    summary = run("correct", beach.photos, "-o", tmp_path / "out", "--colmap", beach.model)
    assert (summary["warnings"], summary["fit"]["cameras"]) == ([], 1)
    assert beach.mismatch(tmp_path / "out") < 1.5


def test_one_that_matches_nothing_is_set_from_exif_if_that_is_plausible(partly_modelled, tmp_path):
    beach = partly_modelled
    for seed, name, stops, tag in (5, "dim", -1, -1), (6, "night", 0, 6):
        light = make_photo_set.beach(*make_photo_set.SIZE, seed=seed)
        photo = expose(make_photo_set.lit_through_lens(light, (0, 0)), stops, 0, 0).numpy()
        Image.fromarray(photo).save(beach.photos / f"{name}.png", exif=make_photo_set.exif_of(tag))
    fitted = Fitted(beach.photos, "--colmap", beach.model)
    lone, from_exif = fitted.summary["warnings"]
    assert lone.startswith("night.png overlaps no other photo")
    assert "dim.png, so exposure is set from EXIF" in from_exif
    assert fitted.groups == [0] * 10 + [1]
    assert fitted.exposure_error(beach.stops | {"dim.png": -1}) < 0.1
