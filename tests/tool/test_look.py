"""`correct` keeps a set's brightness and highlights, and invents nothing in white or black."""

import json

import numpy as np
import pytest
from PIL import Image

from assets import make_photo_set
from assets.camera_changes import expose
from assets.make_photo_set import places_on_grid
from photo_tool import (
    DIMMED,
    Beach,
    correct,
    needs_tool,
    pixels,
    reader,
    real_data,
    run,
    run_plainly,
    write_calibration,
)

pytestmark = needs_tool

TINTS = [[0] * 8, [0] * 6 + [3, -3], [0] * 6 + [-3, 3]]


def corrected(folder, picture, **frame):
    """Of a picture in levels out of 255, as a lossless file gives it back."""
    Image.fromarray(np.uint8(np.round(picture))).save(folder / "a.png")
    correct(folder / "a.png", folder, ["a.png"], **frame)
    return pixels(folder / "out/a.png")


def newly_clipped(before, after):
    return np.mean((np.atleast_3d(before).max(-1) < 254) & (np.atleast_3d(after).max(-1) >= 254))


def hue_degrees(colours):
    red, green, blue = np.moveaxis(colours, -1, 0)
    return np.degrees(np.arctan2(3**0.5 * (green - blue), 2 * red - green - blue)) % 360


@pytest.mark.parametrize("tint", TINTS, ids=["plain", "warm", "green"])
@pytest.mark.parametrize("exposure", [0.35, 1, -1])
def test_a_sky_runs_smoothly_into_white_with_no_new_hue(tmp_path, exposure, tint):
    sky = np.minimum(np.linspace(0.7, 1.8, 400)[:, None] * [150, 185, 225], 255).round()
    (result,) = corrected(tmp_path, sky[None], exposure=exposure, color=tint)
    steps = np.diff(result.mean(-1))
    assert -0.7 < steps.min() <= steps.max() < 4
    assert result[-1].tolist() == [255] * 3
    # Where green and blue have both clipped, the sky is cyan.
    cyan = (sky[:, 1] == 255) & (sky[:, 0] < 245)
    assert hue_degrees(result[cyan]) == pytest.approx(180, abs=1)
    assert result[sky[:, 0] >= 235].min() >= 230


def test_warming_puts_no_grey_green_band_where_only_blue_has_clipped(tmp_path):
    sky = np.linspace([180, 228, 255], [226, 255, 255], 100).round()
    (result,) = corrected(tmp_path, sky[None], color=[0] * 6 + [-3, -1.2])
    assert result[0, 0] > sky[0, 0] + 3
    assert result[:, 2].min() >= 252
    assert hue_degrees(result) == pytest.approx(hue_degrees(sky), abs=3)


def with_a_long_shoulder(calibration, names):
    """Gives those photos a camera whose last five levels hold about a third of its light."""
    document = json.loads(calibration.read_text())
    camera = document["cameras"]["only"]
    toe, _, exponent, centre = camera["crf"][0]
    document["cameras"]["soft"] = camera | {"crf": [[toe, 3, exponent, centre]] * 3}
    for name in names:
        document["images"][name]["camera"] = "soft"
    calibration.write_text(json.dumps(document))
    return calibration


def test_ringing_in_a_clipped_channel_does_not_mottle_a_darkened_photo(tmp_path):
    colours = [[[red, *rest] for red in range(250, 256)] for rest in ([225, 60], [235, 215])]
    Image.fromarray(np.uint8(colours)).save(tmp_path / "a.png")
    frames = {"a.png": {"exposure": 4}, "neutral": {}}
    saved = with_a_long_shoulder(write_calibration(tmp_path / "c.json", frames), frames)
    options = "--calibration", saved, "--reference", "neutral"
    run("correct", tmp_path / "a.png", "-o", tmp_path / "out", *options)
    assert np.ptp(pixels(tmp_path / "out/a.png"), axis=1).max() <= 10


def test_the_pixel_beside_white_is_no_grey_green_band(tmp_path):
    (result,) = corrected(tmp_path, np.array([[[235, 255, 254], [255] * 3]]), exposure=0.35)
    assert result == pytest.approx(np.array([[235, 255, 254], [255] * 3]), abs=3)


@pytest.mark.parametrize("stops", [0.3, 1.3, 3])
def test_brightened_highlights_keep_their_order_detail_and_hue(tmp_path, stops):
    ramp = np.arange(256)[:, None] * [1, 0.9, 0.7]
    (result,) = corrected(tmp_path, ramp[None], exposure=-stops)
    red = result[:, 0]
    assert red[30:70] == pytest.approx(np.arange(30, 70) * 2 ** (stops / 2.2), abs=1)
    assert np.diff(red).min() >= 0
    assert (red[170:] - red[150:-20]).min() >= 5
    assert (red[250], red[255]) == (250, 255)
    assert red[253] <= 251  # which leaves room for compression
    assert hue_degrees(result[60:]) == pytest.approx(hue_degrees(ramp[100]), abs=4)


def test_a_photo_with_no_highlights_is_not_flattened_to_save_them(tmp_path):
    snow = np.tile(np.linspace(130, 160, 64), (8, 1))
    result = corrected(tmp_path, snow, exposure=-1.2)
    assert result == pytest.approx(snow.round() * 2 ** (1.2 / 2.2), abs=4)


def test_a_sunlit_set_keeps_its_brightness_and_its_highlights(tmp_path):
    """Auto-exposure spans 1.3 stops, and just holds a façade in the photos that it fills."""
    beach = Beach(tmp_path, places_on_grid(4, 2))
    light = beach.light.clone()
    light[:, :300] = 0.7 + 3 * light[:, :300]
    for name, place in beach.places.items():
        stops = {0: -0.8, 180: -0.6}.get(place[0], 0.5)
        photo = expose(make_photo_set.lit_through_lens(light, place), stops, 0, 0).numpy()
        Image.fromarray(photo).save(beach.photos / name, exif=make_photo_set.exif_of(stops))
    summary = run("correct", beach.photos, "-o", tmp_path / "out", "--colmap", beach.model)
    before, after = (
        np.stack([pixels(folder / name) for name in beach.places])
        for folder in (beach.photos, tmp_path / "out")
    )
    assert after.mean() == pytest.approx(before.mean(), abs=1)
    assert max(map(newly_clipped, before, after)) < 0.005
    detail_before, detail_after = (
        np.abs(np.diff(photos[0, :, :300], axis=0)).mean() for photos in (before, after)
    )
    assert detail_after > 0.4 * detail_before
    assert list(summary["harm"]["brightness"].values()) == pytest.approx(
        [before.mean(), after.mean()], abs=0.5
    )


def test_a_panorama_at_one_exposure_keeps_its_brightness(tmp_path):
    beach = Beach(tmp_path, places_on_grid(3, 2), drift=0)
    run("fit", beach.photos, "-o", tmp_path / "fit.json", "--colmap", beach.model)
    fitted = json.loads((tmp_path / "fit.json").read_text())
    del fitted["look_stops"]  # as from a trainer
    (tmp_path / "trained.json").write_text(json.dumps(fitted))
    before = np.mean([pixels(beach.photos / name) for name in beach.places])
    for kind, play in ("fit", 0.3), ("trained", 1):
        saved = "--calibration", tmp_path / f"{kind}.json"
        run("correct", beach.photos, "-o", tmp_path / kind, *saved)
        after = np.mean([pixels(tmp_path / kind / name) for name in beach.places])
        assert after == pytest.approx(before, abs=play)


@pytest.mark.parametrize("scale", [1, 257], ids=["8 bits", "16 bits"])
def test_the_noise_of_a_black_frame_gets_no_hue(tmp_path, scale):
    tifffile = reader("tifffile")
    noise = np.random.default_rng(0).integers([2, 0, 3], [7, 2, 8], (64, 96, 3))
    frame = noise.copy()
    frame[24:40, 40:56] = 40
    tifffile.imwrite(tmp_path / "a.tif", (scale * frame).astype(np.min_scalar_type(255 * scale)))
    correct(tmp_path / "a.tif", tmp_path, ["a.tif"], exposure=-4.5, color=TINTS[1])
    result = tifffile.imread(tmp_path / "out/a.tif") / scale
    assert result[:24] == pytest.approx(noise[:24], abs=1)
    assert result[30, 48].mean() == pytest.approx(40 * 2 ** (4.5 / 2.2), abs=3)


def test_the_shadows_of_a_16_bit_photo_are_still_lifted(tmp_path):
    shadows = np.tile(np.linspace(4, 30, 64), (8, 1))
    Image.fromarray(np.uint16(257 * shadows)).save(tmp_path / "a.png")
    correct(tmp_path / "a.png", tmp_path, ["a.png"], exposure=-4)
    assert pixels(tmp_path / "out/a.png") / 257 == pytest.approx(shadows / DIMMED**4, rel=0.01)


@pytest.mark.parametrize("exposure", [-1, 1])
@pytest.mark.parametrize("border", ["fisheye", "undistorted", "stitched"])
def test_a_black_surround_is_left_alone(tmp_path, border, exposure):
    x, y = np.meshgrid((np.arange(240) - 119.5) / 240, (np.arange(160) - 79.5) / 240)
    is_outside, level = {
        "fisheye": (x**2 + y**2 > 0.1, 10),
        "undistorted": (np.abs(y) > 0.32 - 0.2 * x**2, 0),
        "stitched": (x + y > 0.5, 3),
    }[border]
    noise = np.random.default_rng(0).integers(0, 3, (160, 240, 3))
    lit = 110 * (1 - 2.5 * (x**2 + y**2)) ** (1 / 2.2)
    picture = np.where(is_outside[..., None], level + noise, lit[..., None])
    result = corrected(tmp_path, picture, falloff=-2.5, exposure=exposure)
    change = (result - picture)[is_outside]
    # Nothing tells a border that misses some corners from a shadow, so it may get a little darker.
    assert (-2 if border == "stitched" and exposure > 0 else 0) <= change.min()
    assert change.max() <= 0
    assert result[~is_outside] == pytest.approx(110 * DIMMED**exposure, abs=2)


def test_dark_corners_are_not_taken_for_a_surround(tmp_path):
    x, y = np.meshgrid((np.arange(240) - 119.5) / 240, (np.arange(160) - 79.5) / 240)
    night = 40 * (1 - 2.4 * (x**2 + y**2)) ** (1 / 2.2)
    assert corrected(tmp_path, night, falloff=-2.4) == pytest.approx(40, abs=1.5)


def test_the_summary_names_the_photos_that_were_harmed_most(tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for name, values in ("dim.png", [253, 60, 60, 60]), ("bright.png", [10, 10, 200, 255]):
        Image.fromarray(np.uint8([values])).save(photos / name)
    frames = {"dim.png": {"exposure": -6}, "bright.png": {"exposure": 6}}
    # Only a response with a longer shoulder than the photo's own can turn a value white.
    saved = with_a_long_shoulder(write_calibration(tmp_path / "c.json", frames | {"a": {}}), ["a"])
    command = "correct", photos, "--calibration", saved, "--reference", "a"
    summary = run(*command, "-o", tmp_path / "out")
    after = np.mean([pixels(tmp_path / "out" / name) for name in frames])
    assert summary["harm"] == {
        "clipped": {"share": 0.25, "photo": "dim.png"},
        "crushed": {"share": 0.5, "photo": "bright.png"},
        "brightness": pytest.approx({"before": 113.5, "after": after}),
    }
    assert "turned about 50% of its pixels black" in summary["notices"][0]["message"]
    assert "clipped about 25% of its pixels" in summary["notices"][1]["message"]
    text = run_plainly(*command, "-o", tmp_path / "again").stdout
    assert "clipped to white: at most 25.00% of a photo (dim.png)" in text
    assert f"113.5 before, {int(after)}." in text


def test_the_summary_rounds_no_loss_to_zero(tmp_path):
    values = np.full((192, 192), 200, np.uint8)
    values[96, 96] = 10
    Image.fromarray(values).save(tmp_path / "bright.png")
    saved = write_calibration(tmp_path / "c.json", {"bright.png": {"exposure": 6}, "a": {}})
    options = "--calibration", saved, "--reference", "a"
    text = run_plainly("correct", tmp_path / "bright.png", "-o", tmp_path / "out", *options).stdout
    assert "crushed to black: at most 0.01% of a photo (bright.png)" in text

    straight = write_calibration(tmp_path / "straight.json", {"a": {}}, exponent=1)
    command = "lut", "--calibration", straight, "--frame", "a", "--gamma", "1"
    assert run(*command, "-o", tmp_path / "a.cube")["lut_error"] < 0.0005
    assert "out by up to 0.001." in run_plainly(*command, "-o", tmp_path / "b.cube").stdout


def test_a_real_bracket_is_neither_burnt_nor_magenta(tmp_path):
    photos = real_data("bracket_room")
    run("correct", photos, "-o", tmp_path)
    for photo in photos.glob("*.jpg"):
        assert newly_clipped(pixels(photo), pixels(tmp_path / photo.name)) < 0.005, photo.name
    before, after = (
        pixels(folder / "stack_room_exp_6.jpg").mean((0, 1)) for folder in (photos, tmp_path)
    )
    assert np.ptp(after) < np.ptp(before) + 1
