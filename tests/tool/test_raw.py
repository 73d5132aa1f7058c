"""Camera raw files become 16-bit TIFFs, all developed alike."""

import numpy as np
import pytest
from PIL import Image

from heif_files import heic, open_heic
from photo_tool import (
    SOME_SKIPPED,
    Beach,
    correct,
    linear_of,
    needs_tool,
    pixels,
    reader,
    rms,
    run,
    run_plainly,
)
from raw_files import WHITE, write_dng

pytestmark = needs_tool

LIFT = 2


def developed(path):
    """From 0 to 1."""
    correct(path, path.parent, [path.name])
    samples = reader("tifffile").imread(path.parent / "out" / f"{path.stem}.tif")
    assert samples.dtype == np.uint16
    return samples / 65535


@pytest.mark.parametrize("level", [0.05, 1])
def test_light_is_developed_by_one_curve_however_dark_the_photo(tmp_path, level):
    light = level * np.full((32, 48, 3), [0.22, 0.15, 0.08])
    result = linear_of(developed(write_dng(tmp_path / "a.dng", light)))
    assert result[4:-4, 4:-4] == pytest.approx(LIFT * light[4:-4, 4:-4], rel=0.04)


@pytest.mark.parametrize("clips_at", [WHITE, 3500], ids=["as stated", "lower"])
def test_highlights_keep_their_detail_and_end_in_white_with_no_hue(tmp_path, clips_at):
    ramp = np.linspace(0.15, 2.4, 440)
    light = np.broadcast_to(ramp[:, None], (32, 440, 3))
    row = developed(write_dng(tmp_path / "a.dng", light, clips_at=clips_at))[16]
    assert np.ptp(row[4:-4], axis=1).max() < 0.01
    assert linear_of(row[10]) == pytest.approx(LIFT * ramp[10], rel=0.02)
    assert np.all(np.diff(row[4:260:8, 1]) > 0)  # well past 1, where green has clipped
    assert row[-20:].min() == 1


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_it_keeps_the_sensors_layout_and_its_tags(tmp_path, orientation):
    light = np.full((32, 48, 3), 0.05)
    light[:16, :16] = 0.3
    result = developed(write_dng(tmp_path / "a.dng", light, orientation=orientation))
    assert result.shape == light.shape
    assert result[8, 8, 1] > 2 * result[24, 40, 1]
    with reader("tifffile").TiffFile(tmp_path / "out/a.tif") as file:
        tags = {tag.name: tag.value for tag in file.pages.first.tags}
    assert (tags["Orientation"], tags["Make"], tags["Model"]) == (orientation, "Maker", "Body")
    assert tags["ExposureTime"] == (1, 4)
    assert b'drone:Yaw="+12.5"' in tags["XMP"]
    assert "DNGVersion" not in tags


def test_a_dng_that_is_named_as_a_tiff_is_not_taken_for_its_preview(tmp_path):
    assert developed(write_dng(tmp_path / "a.tif", np.full((32, 48, 3), 0.2))).shape == (32, 48, 3)


def test_a_damaged_or_huge_raw_file_is_named_and_the_library_prints_nothing(tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    whole = write_dng(photos / "whole.dng", np.full((64, 64, 3), 0.2)).read_bytes()
    (photos / "cut.dng").write_bytes(whole[:-2000])
    (photos / "text.nef").write_text("not a photo")
    (photos / "huge.dng").write_bytes(whole)
    with reader("tifffile").TiffFile(photos / "huge.dng", mode="r+") as file:
        for name in "ImageWidth", "ImageLength", "RowsPerStrip":
            file.pages.first.pages[0].tags[name].overwrite(20000)
    names = [path.name for path in photos.iterdir()]
    summary = correct(photos, tmp_path, names, code=SOME_SKIPPED)
    causes = {skipped["photo"]: skipped["message"] for skipped in summary["skipped"]}
    assert "over the limit" in causes.pop("huge.dng")
    assert causes.keys() == {"cut.dng", "text.nef"}
    assert all(cause.startswith("damaged") and "raw file" in cause for cause in causes.values())
    options = "-o", tmp_path / "again", "--calibration", tmp_path / "c.json"
    assert "end of file" not in run_plainly("correct", photos, *options).stderr.lower()


def test_heic_avif_and_dng_files_among_jpegs_are_brought_into_agreement(tmp_path):
    beach = Beach(tmp_path, [(0, 0)] * 5, has_exif=False, names=[f"{n}.jpg" for n in "abcde"])
    paths = [beach.photos / name for name in beach.places]
    before = [pixels(path) for path in paths]
    paths[2].with_suffix(".heic").write_bytes(heic(np.uint8(before[2])))
    Image.fromarray(np.uint8(before[3])).save(paths[3].with_suffix(".avif"), quality=95, speed=10)
    write_dng(paths[4].with_suffix(".dng"), linear_of(before[4] / 255) / LIFT)
    for path in paths[2:]:
        path.unlink()
    out = tmp_path / "out"
    assert run("correct", beach.photos, "-o", out, "--tripod")["fit"]["photos"] == 5
    after = [pixels(out / name) for name in ("a.jpg", "b.jpg", "d.avif")]
    after += [
        np.array(open_heic(out / "c.heic"), float),
        reader("tifffile").imread(out / "e.tif") / 257,
    ]
    assert max(abs(photo.mean() - before[0].mean()) for photo in before) > 15
    assert max(abs(photo.mean() - after[0].mean()) for photo in after) < 3
    assert max(rms(photo - after[0]) for photo in after) < 8
