"""What onepass-isp reads from EXIF's exposure tags, and what it leaves in them."""

import json
import math
import random

import numpy as np
import pytest
from PIL import ExifTags, Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import IFDRational

from assets.make_photo_set import places_on_grid
from photo_tool import (
    SOME_SKIPPED,
    XMP,
    Beach,
    contents,
    correct,
    correct_one,
    needs_tool,
    run,
)

pytestmark = needs_tool


def tags_of(path):
    with Image.open(path) as photo:
        return dict(photo.getexif().get_ifd(ExifTags.IFD.Exif))


def exif_with(tags):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {tag: value for tag, value in tags.items() if value is not None}
    return exif.tobytes()


def retag(path, changes):
    tags = tags_of(path) | changes
    with Image.open(path) as photo:
        photo.copy().save(path, exif=exif_with(tags), compress_level=1)


def stops_of(path):
    """As trainers compute them."""
    tags = tags_of(path)
    return math.log2(tags[Tag.ExposureTime] * tags[Tag.ISOSpeedRatings] / tags[Tag.FNumber] ** 2)


def fitted_stops(beach, tmp_path):
    summary = run(
        "fit", beach.photos, "-o", tmp_path / "fit.json", "--colmap", beach.model, "--force"
    )
    images = json.loads((tmp_path / "fit.json").read_text())["images"]
    return np.array([images[name]["exposure"] for name in beach.places]), summary["warnings"]


@pytest.mark.parametrize(
    "unknown",
    [
        {Tag.ISOSpeedRatings: None},
        {Tag.ISOSpeedRatings: 0},
        {Tag.ISOSpeedRatings: 65535},
        {Tag.FNumber: None},
        {Tag.FNumber: 0.0, Tag.ApertureValue: 0.0},
        {Tag.FNumber: IFDRational(0, 0)},
    ],
    ids=["no ISO", "ISO 0", "ISO 65535", "no f-number", "f/0", "f/(0/0)"],
)
def test_an_unknown_setting_gives_no_false_stops(tmp_path, unknown):
    """The photos that are unlike the rest are fitted just as if they had no tags."""
    beach = Beach(tmp_path, places_on_grid(3, 2))
    names = list(beach.places)
    originals = contents(beach.photos)

    def fitted_with(changed, changes):
        for name, file in originals.items():
            (beach.photos / name).write_bytes(file)
        for name in changed:
            retag(beach.photos / name, changes)
        return fitted_stops(beach, tmp_path)

    no_tags = dict.fromkeys(tags_of(beach.photos / names[0]))
    for lacking, unlike in (names[:2], names[:2]), (names[:5], names[5:]), (names, []):
        stops, warnings = fitted_with(lacking, unknown)
        assert warnings == []
        assert stops == pytest.approx(fitted_with(unlike, no_tags)[0], abs=1e-3)


@pytest.mark.parametrize(
    ("tag", "kind"),
    [
        (Tag.StandardOutputSensitivity, 1),
        (Tag.RecommendedExposureIndex, 2),
        (Tag.ISOSpeed, 3),
        (Tag.ISOSpeed, None),
    ],
)
def test_a_high_iso_is_read_from_its_own_tag(tmp_path, tag, kind):
    beach = Beach(tmp_path, places_on_grid(2, 2))
    expected, _ = fitted_stops(beach, tmp_path)
    for name, iso in zip(beach.places, [102400, 409600, 204800], strict=False):
        seconds = tags_of(beach.photos / name)[Tag.ExposureTime] * 100 / iso
        high = {Tag.ISOSpeedRatings: 65535, Tag.SensitivityType: kind, tag: iso}
        retag(beach.photos / name, high | {Tag.ExposureTime: seconds})
    stops, warnings = fitted_stops(beach, tmp_path)
    assert warnings == []
    assert stops == pytest.approx(expected, abs=1e-3)


def test_corrected_photos_have_one_exposure_by_their_tags_too(tmp_path):
    beach = Beach(tmp_path, places_on_grid(3, 2))
    draw = random.Random(0).uniform
    for name, iso, f_number in zip(beach.places, [100, 800] * 3, [2.0, 4.0, 5.6] * 2, strict=True):
        seconds = tags_of(beach.photos / name)[Tag.ExposureTime] * 100 / iso * (f_number / 4) ** 2
        settings = {Tag.ISOSpeedRatings: iso, Tag.FNumber: f_number}
        retag(beach.photos / name, settings | {Tag.ExposureTime: seconds * 2 ** draw(-0.1, 0.1)})
    before = [stops_of(beach.photos / name) for name in beach.places]
    command = "correct", beach.photos, "-o", tmp_path / "out", "--colmap", beach.model
    fitted_stops(beach, tmp_path)
    (dimming,) = json.loads((tmp_path / "fit.json").read_text())["look_stops"]
    for options, wanted, play in (
        ((), np.mean(before) + dimming, 0.1),
        (("--reference", "03.png"), before[3], 1e-3),
    ):
        run(*command, *options, "--force")
        after = [stops_of(tmp_path / "out" / name) for name in beach.places]
        assert np.ptp(after) < 1e-3
        assert after[0] == pytest.approx(wanted, abs=play)


@pytest.mark.parametrize("look", [("--frame", "02.png"), ("--camera", "camera_1")])
def test_renders_that_get_one_look_have_one_exposure_by_their_tags(tmp_path, look):
    beach = Beach(tmp_path, places_on_grid(2, 2))
    before = [stops_of(beach.photos / name) for name in beach.places]
    fitted_stops(beach, tmp_path)
    saved = "--calibration", tmp_path / "fit.json"
    run("undo", beach.photos, "-o", tmp_path / "linear", *saved)
    run("apply", tmp_path / "linear", "-o", tmp_path / "out", *saved, *look, "--format", "png")
    after = [stops_of(tmp_path / "out" / name) for name in beach.places]
    assert np.ptp(after) < 1e-3
    assert after[0] == pytest.approx(before[2] if "--frame" in look else np.mean(before), abs=0.1)


def test_a_photo_of_something_else_keeps_its_tags(tmp_path):
    beach = Beach(tmp_path, places_on_grid(2, 2))
    exif = exif_with({Tag.ExposureTime: 8.0, Tag.ISOSpeedRatings: 100, Tag.FNumber: 4.0})
    Image.new("RGB", (360, 240), "grey").save(beach.photos / "night.png", exif=exif)
    run("correct", beach.photos, "-o", tmp_path / "out", "--colmap", beach.model)
    assert tags_of(tmp_path / "out/night.png")[Tag.ExposureTime] == 8
    assert stops_of(tmp_path / "out/00.png") < stops_of(tmp_path / "out/night.png") - 8


@pytest.mark.parametrize("name", ["a.jpg", "a.webp", "a.tif"])
def test_the_original_tags_are_kept_in_xmp_and_undo_restores_them(tmp_path, name):
    original = {
        Tag.ExposureTime: IFDRational(1, 60),
        Tag.ShutterSpeedValue: IFDRational(5907, 1000),
    }
    xmp = XMP.replace(
        b"drone:Yaw",
        b'xmlns:exif="http://ns.adobe.com/exif/1.0/" exif:ExposureTime="1/60" drone:Yaw',
    )
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = original
    if name == "a.tif":
        exif[Tag.XMLPacket] = xmp
    Image.new("RGB", (32, 16), "grey").save(tmp_path / name, exif=exif.tobytes(), xmp=xmp)
    once = correct_one(tmp_path / name, exposure=1)
    twice = correct_one(once, exposure=-3)
    for output, seconds in (once, 1 / 120), (twice, 1 / 15):
        tags = tags_of(output)
        assert tags[Tag.ExposureTime] == pytest.approx(seconds, rel=1e-5)
        assert tags[Tag.ShutterSpeedValue] == pytest.approx(-math.log2(seconds), abs=1e-4)
        with Image.open(output) as photo:
            assert b'onepass:OriginalExposureTime="1/60"' in photo.info["xmp"]
            assert b'exif:ExposureTime="1/60"' not in photo.info["xmp"]

    run(
        "undo",
        twice,
        "-o",
        tmp_path / "back",
        "--calibration",
        tmp_path / "c.json",
        "--format",
        "png",
    )
    assert tags_of(tmp_path / "back/a.png") == original
    with Image.open(tmp_path / "back/a.png") as photo:
        assert b'exif:ExposureTime="1/60"' in photo.info["xmp"]
        assert b"Original" not in photo.info["xmp"]


def test_a_time_in_the_first_directory_or_in_apex_alone_is_changed(tmp_path):
    exif = Image.Exif()
    exif[Tag.ExposureTime] = 2
    Image.new("RGB", (8, 8), "grey").save(tmp_path / "a.png", exif=exif)
    with Image.open(correct_one(tmp_path / "a.png", exposure=2)) as photo:
        assert photo.getexif()[Tag.ExposureTime] == 0.5
    Image.new("RGB", (8, 8), "grey").save(
        tmp_path / "b.png", exif=exif_with({Tag.ShutterSpeedValue: -3.0})
    )
    assert tags_of(correct_one(tmp_path / "b.png", exposure=2)) == {Tag.ShutterSpeedValue: -1}


def test_a_full_exif_segment_is_changed_in_place(tmp_path):
    tags = {Tag.ExposureTime: IFDRational(1, 4), Tag.MakerNote: b"note" * 10}
    tags[Tag.MakerNote] += b"." * ((65533 - len(exif_with(tags))) // 2 * 2)
    Image.new("RGB", (8, 8), "grey").save(tmp_path / "a.jpg", exif=exif_with(tags))
    (notice,) = correct(tmp_path / "a.jpg", tmp_path, ["a.jpg"], exposure=1)["notices"]
    assert "EXIF is full" in notice["message"]
    assert tags_of(tmp_path / "out/a.jpg") == tags | {Tag.ExposureTime: 0.125}


def test_a_photo_whose_original_tags_cannot_be_recorded_is_skipped(tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for name, tags in ("timed.jpg", {Tag.ExposureTime: 0.25}), ("plain.jpg", {}):
        Image.new("RGB", (8, 8), "grey").save(photos / name, exif=exif_with(tags), xmp=XMP[:-30])
    names = ["timed.jpg", "plain.jpg"]
    (skipped,) = correct(photos, tmp_path, names, code=SOME_SKIPPED, exposure=1)["skipped"]
    assert (skipped["photo"], "XMP is damaged" in skipped["message"]) == ("timed.jpg", True)
    assert XMP[:-30] in (tmp_path / "out/plain.jpg").read_bytes()
