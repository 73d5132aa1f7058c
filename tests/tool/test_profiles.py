"""onepass-isp works in the light that each photo's colour profile describes."""

import json
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from assets import make_photo_set
from assets.make_photo_set import places_on_grid
from photo_tool import (
    DIMMED,
    Beach,
    contents,
    linear_of,
    needs_tool,
    pixels,
    read_exr,
    reader,
    rms,
    run,
    write_calibration,
)

pytestmark = needs_tool

# Each column is a primary in XYZ, adapted to D50 as profiles have them.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
P3 = np.array([[0.5151, 0.2920, 0.1571], [0.2412, 0.6922, 0.0666], [-0.0011, 0.0419, 0.7841]])
PROPHOTO = np.array([[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0, 0, 0.8249]])


class Space:
    """Primaries, and a gamma or else sRGB's curve."""

    def __init__(self, primaries, gamma=None):
        self.to_srgb, self.gamma = np.linalg.solve(SRGB, primaries), gamma

        def fixed(*values):
            return b"".join(struct.pack(">i", round(65536 * value)) for value in values)

        terms = [gamma] if gamma else [2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045]
        curve = b"para" + struct.pack(">4xH2x", 0 if gamma else 3) + fixed(*terms)
        tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(0.9642, 1, 0.8249)}
        for letter, primary in zip([b"r", b"g", b"b"], primaries.T, strict=True):
            tags |= {letter + b"XYZ": b"XYZ \0\0\0\0" + fixed(*primary), letter + b"TRC": curve}
        table, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
        for name, tag in tags.items():
            table += name + struct.pack(">II", start + len(data), len(tag))
            data += tag
        header = struct.pack(
            ">I4xI12s12x4s28x", start + len(data), 4 << 24, b"mntrRGB XYZ ", b"acsp"
        )
        self.profile = (header + fixed(0.9642, 1, 0.8249)).ljust(128, b"\0") + table + data

    def values_of(self, light):
        own = np.clip(light @ np.linalg.inv(self.to_srgb).T, 0, 1)
        if self.gamma:
            return own ** (1 / self.gamma)
        return np.where(own <= 0.0031308, 12.92 * own, 1.055 * own ** (1 / 2.4) - 0.055)

    def light_of(self, values):
        return (values**self.gamma if self.gamma else linear_of(values)) @ self.to_srgb.T


PLAIN, DISPLAY_P3, WIDE, LINEAR = Space(SRGB), Space(P3), Space(PROPHOTO, 1.8), Space(SRGB, 1)


def save(path, values, space, **options):
    photo = Image.fromarray(np.uint8(np.round(255 * values)))
    photo.save(path, icc_profile=space.profile, **options)


def managed(path, images, **camera):
    document = json.loads(write_calibration(path, images, **camera).read_text())
    path.write_text(json.dumps(document | {"color_space": "sRGB"}))
    return "--calibration", path


@pytest.mark.parametrize("space", [DISPLAY_P3, WIDE], ids=["Display P3", "ProPhoto"])
def test_photos_in_two_spaces_agree_when_shown_with_their_profiles(tmp_path, space):
    beach = Beach(tmp_path, places_on_grid(3, 2))
    tagged = list(beach.places)[::2]
    for name in tagged:
        values = space.values_of(linear_of(pixels(beach.photos / name) / 255))
        save(beach.photos / name, values, space, exif=make_photo_set.exif_of(beach.stops[name]))
    model = "--colmap", beach.model
    summary = run("correct", beach.photos, "-o", tmp_path / "out", *model)
    assert summary["warnings"] == summary["notices"] == []
    run("fit", beach.photos, "-o", tmp_path / "fit.json", *model)
    run("correct", beach.photos, "-o", tmp_path / "later", "--calibration", tmp_path / "fit.json")
    assert contents(tmp_path / "later") == contents(tmp_path / "out")
    for name in tagged:
        with Image.open(tmp_path / "out" / name) as photo:
            assert photo.info["icc_profile"] == space.profile
        shown = PLAIN.values_of(space.light_of(pixels(tmp_path / "out" / name) / 255))
        save(tmp_path / "out" / name, shown, PLAIN)
    assert beach.mismatch(tmp_path / "out") < 1.5
    overlap = pixels(tmp_path / "out/00.png")[:, 180:], pixels(tmp_path / "out/01.png")[:, :180]
    first, second = (rms(part - part.mean(-1, keepdims=True)) for part in overlap)
    assert first == pytest.approx(second, rel=0.02)


def test_a_colour_outside_srgb_stays_outside(tmp_path):
    pure = np.array([[[200, 10, 10], [10, 200, 10]]])
    save(tmp_path / "a.png", pure / 255, DISPLAY_P3)
    saved = managed(tmp_path / "c.json", {"a.png": {"exposure": 1}, "dim": {}})
    run("correct", tmp_path / "a.png", "-o", tmp_path / "out", *saved, "--reference", "dim")
    assert pixels(tmp_path / "out/a.png") == pytest.approx(DIMMED * pure, abs=0.6)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_profiles_curve_is_followed_at_each_depth(tmp_path, dtype):
    tifffile, white = reader("tifffile"), np.iinfo(dtype).max
    light = np.linspace([0.02, 0.05, 0.1], [0.6, 0.4, 0.5], 50)[None]
    stored = np.round(white * light)
    tifffile.imwrite(tmp_path / "a.tif", stored.astype(dtype), iccprofile=LINEAR.profile)
    saved = managed(tmp_path / "c.json", {"a.tif": {"exposure": 1}, "dim": {}})
    run("correct", tmp_path / "a.tif", "-o", tmp_path / "out", *saved, "--reference", "dim")
    expected = white * linear_of(DIMMED * PLAIN.values_of(stored / white))
    result = tifffile.imread(tmp_path / "out/a.tif")
    assert result == pytest.approx(expected, abs=0.6 if white == 255 else 3)


@pytest.mark.parametrize("space", [DISPLAY_P3, WIDE], ids=["Display P3", "ProPhoto"])
def test_undo_gives_one_radiance_and_apply_gives_the_photo_back(tmp_path, space):
    photos, frame = tmp_path / "photos", {"exposure": 1, "color": [0] * 6 + [1, -1]}
    photos.mkdir()
    light = np.random.default_rng(0).uniform(0.1, 0.5, (8, 12, 3))
    save(photos / "plain.png", PLAIN.values_of(light), PLAIN)
    values = space.values_of(light)
    values[0, 0] = 0.25, 0.8, 0.25  # outside sRGB
    save(photos / "wide.png", values, space)
    saved = managed(tmp_path / "c.json", {"plain.png": frame, "wide.png": frame}, falloff=-0.5)
    run("undo", photos, "-o", tmp_path / "floats", *saved)
    plain, wide = (read_exr(tmp_path / f"floats/{name}.exr") for name in ("plain", "wide"))
    assert wide[1:] == pytest.approx(plain[1:], abs=0.008)
    assert wide[0, 0].min() < 0
    (notice,) = run("undo", photos, "-o", tmp_path / "words", *saved, "--format", "png")["notices"]
    assert "keeps the primaries" in notice["message"]
    run("apply", tmp_path / "floats", "-o", tmp_path / "shown", *saved)
    run("undo", tmp_path / "shown", "-o", tmp_path / "again", *saved)
    for radiance in "floats", "words", "again":
        back = tmp_path / f"back_{radiance}"
        run("apply", tmp_path / radiance, "-o", back, *saved, "--format", "png")
        result = reader("imagecodecs").imread(back / "wide.png") / 257
        assert result == pytest.approx(pixels(photos / "wide.png"), abs=0.1), radiance
        with Image.open(back / "wide.png") as photo:
            assert photo.info["icc_profile"] == space.profile


def test_a_trainers_calibration_describes_stored_values_and_warns_of_a_mixture(tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for name, space in ("a.png", PLAIN), ("b.png", WIDE):
        save(photos / name, np.full((2, 2, 3), [0.6, 0.4, 0.2]), space)
    frame = {"exposure": 1, "color": [0] * 6 + [3, 0]}
    saved = write_calibration(tmp_path / "c.json", {"a.png": frame, "b.png": frame, "c": {}})
    (warning,) = run("correct", photos, "-o", tmp_path / "out", "--calibration", saved)["warnings"]
    assert "a.png and b.png have different colour profiles" in warning
    assert np.array_equal(pixels(tmp_path / "out/a.png"), pixels(tmp_path / "out/b.png"))


def test_srgb_from_any_maker_needs_no_conversion_and_a_damaged_profile_is_noticed(tmp_path):
    beach = Beach(tmp_path, places_on_grid(2, 2))
    other = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for name, profile in ("00.png", PLAIN.profile), ("01.png", other):
        with Image.open(beach.photos / name) as photo:
            photo.copy().save(beach.photos / name, icc_profile=profile)
    run("fit", beach.photos, "-o", tmp_path / "fit.json", "--colmap", beach.model)
    assert "color_space" not in json.loads((tmp_path / "fit.json").read_text())

    Image.new("RGB", (8, 8), "grey").save(tmp_path / "a.jpg", icc_profile=WIDE.profile[:150])
    saved = managed(tmp_path / "c.json", {"a.jpg": {"exposure": 1}, "dim": {}})
    (notice,) = run("correct", tmp_path / "a.jpg", "-o", tmp_path / "out", *saved)["notices"]
    assert "taken as sRGB" in notice["message"]
