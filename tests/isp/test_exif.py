"""A setting that EXIF lacks must not pass for a change of exposure."""

import math

import pytest

from onepass.isp import exif_exposures

UNKNOWN = [None, 0, math.nan]


@pytest.mark.parametrize("unknown", [*UNKNOWN, 65535])
def test_photos_that_lack_an_iso_that_varies_get_no_false_stops(unknown):
    # All were exposed alike, the last two at ISO 25,600.
    shutter = [1 / 25, 1 / 400, 1 / 6400, 1 / 6400]
    stops = exif_exposures(shutter, [100, 1600, unknown, unknown], [4] * 4)
    assert stops.tolist() == pytest.approx([0] * 4, abs=1e-6)


@pytest.mark.parametrize("unknown", UNKNOWN)
def test_a_manual_lens_is_compared_only_with_itself(unknown):
    shutter = [1 / 100, 1 / 100, 1 / 8000, 1 / 2000]
    stops = exif_exposures(shutter, [100] * 4, [8, 16, unknown, unknown])
    assert stops.tolist() == pytest.approx([1, -1, -1, 1])


def test_a_photo_that_lacks_a_shutter_time_that_varies_counts_as_average():
    stops = exif_exposures([1 / 100, 1 / 25, None], [100, 100, 6400], [4] * 3)
    assert stops.tolist() == pytest.approx([-1, 1, 0])


@pytest.mark.parametrize("unknown", UNKNOWN)
def test_a_setting_that_never_differs_is_left_out(unknown):
    stops = exif_exposures([1 / 100, 1 / 50, 1 / 25], [400, unknown, 400], [unknown, 8, 8])
    assert stops.tolist() == pytest.approx([-1, 0, 1])


def test_an_iso_above_the_tags_limit_counts():
    stops = exif_exposures([1, 1], [51_200, 204_800], [2, 2])
    assert stops.tolist() == pytest.approx([-1, 1])


def test_no_frames_or_no_values():
    assert exif_exposures([], [], []).tolist() == []
    assert exif_exposures(*[[None, None]] * 3).tolist() == [0, 0]


@pytest.mark.parametrize("name", ["shutter_seconds", "iso", "f_number"])
@pytest.mark.parametrize("bad", [None, 100, [1, "1/25"], [1, (100,)]])
def test_an_argument_of_the_wrong_type_is_named(name, bad):
    settings = {"shutter_seconds": [1, 2], "iso": [100, 100], "f_number": [4, 4]}
    with pytest.raises(TypeError, match=f"exif_exposures: {name}"):
        exif_exposures(**settings | {name: bad})
