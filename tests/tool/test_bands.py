"""Files with bands beside their colours, and 16-bit files that use fewer bits."""

import numpy as np
import pytest

from photo_tool import DIMMED, Beach, correct, correct_one, needs_tool, pixels, reader, run

pytestmark = needs_tool

PICTURE = np.random.default_rng(0).integers(60, 180, (32, 48, 6))


@pytest.fixture(scope="module")
def shots(tmp_path_factory):
    """Of one view at three exposures, from 0 to 1."""
    beach = Beach(tmp_path_factory.mktemp("beach"), [(0, 0)] * 3)
    shots = [pixels(beach.photos / name) / 255 for name in beach.places]
    assert spread(shots) > 0.05
    return shots


def spread(photos):
    return np.ptp([photo.mean() for photo in photos])


@pytest.mark.parametrize(
    ("model", "kinds", "planes"),
    [
        ("rgb", ["unspecified"], "contig"),
        ("rgb", ["unspecified", "unassalpha", "unspecified"], "separate"),
        ("minisblack", ["unspecified"] * 3, "contig"),
    ],
)
def test_further_bands_stay_as_they_are(tmp_path, model, kinds, planes):
    tifffile = reader("tifffile")
    picture = np.uint16(PICTURE[..., : len(kinds) + (3 if model == "rgb" else 1)] * 257)
    stored = picture if planes == "contig" else picture.transpose(2, 0, 1)
    layout = {"photometric": model, "extrasamples": kinds, "planarconfig": planes}
    tifffile.imwrite(tmp_path / "a.tif", stored, **layout)
    with tifffile.TiffFile(correct_one(tmp_path / "a.tif", exposure=1)) as file:
        page = file.pages.first
        assert page.photometric.name.lower() == model
        assert [kind.name.lower() for kind in page.extrasamples] == kinds
        assert np.array_equal(page.asarray()[..., 3:], picture[..., 3:])
        assert page.asarray()[..., :3] == pytest.approx(DIMMED * picture[..., :3], rel=0.01)


@pytest.mark.parametrize("kind", ["unspecified", "unassalpha"])
def test_a_set_with_an_infrared_band_is_corrected(tmp_path, shots, kind):
    tifffile = reader("tifffile")
    (tmp_path / "in").mkdir()
    for index, shot in enumerate(shots):
        bands = np.uint8(np.dstack([255 * shot, 20 + 100 * shot[..., 0]]))
        tifffile.imwrite(
            tmp_path / f"in/{index}.tif", bands, photometric="rgb", extrasamples=[kind]
        )
    run("correct", tmp_path / "in", "-o", tmp_path / "out", "--tripod")
    assert (
        spread([tifffile.imread(path)[..., :3] / 255 for path in tmp_path.glob("out/*.tif")]) < 0.01
    )


@pytest.mark.parametrize(("suffix", "white"), [("tif", 4095), ("png", 1023), ("tif", 16383)])
def test_a_set_that_uses_fewer_bits_is_corrected_as_one_that_uses_all(
    tmp_path, shots, suffix, white
):
    codecs = reader("imagecodecs")
    results = {}
    for level in white, 65535:
        photos, out = tmp_path / f"in{level}", tmp_path / f"out{level}"
        photos.mkdir()
        # The last is so dark that it would pass for fewer bits by itself.
        for index, shot in enumerate([*shots, 0.24 * shots[0]]):
            codecs.imwrite(photos / f"{index}.{suffix}", np.uint16(np.round(level * shot)))
        warnings = run("correct", photos, "-o", out, "--tripod")["warnings"]
        assert any("taken as white" in warning for warning in warnings) == (level == white)
        results[level] = np.array([codecs.imread(out / f"{i}.{suffix}") / level for i in range(4)])
    assert results[white].max() <= 1
    assert spread(results[white][:3]) < 0.02
    assert np.abs(results[white] - results[65535]).mean() < 0.005


@pytest.mark.parametrize(("tag", "most"), [(4095, 4095), (None, 65535), (2900, 65535)])
def test_a_lone_dark_photo_has_all_its_bits_unless_a_tag_names_fewer(tmp_path, tag, most):
    tifffile = reader("tifffile")
    tags = [(281, "H", 3, [tag] * 3)] if tag else []
    tifffile.imwrite(tmp_path / "a.tif", np.uint16(16 * PICTURE[..., :3]), extratags=tags)
    correct(tmp_path / "a.tif", tmp_path, ["a.tif"], exposure=-4)
    with tifffile.TiffFile(tmp_path / "out/a.tif") as file:
        assert file.pages.first.tags["MaxSampleValue"].value == (most,) * 3
        assert (file.asarray().max() > 4095) == (most > 4095)
