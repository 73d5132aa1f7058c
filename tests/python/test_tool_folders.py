"""What onepass-isp takes from a folder, and what it refuses."""

import io
import os
import struct
import subprocess
import zlib

import pytest
from PIL import Image

from assets.make_photo_set import places_on_grid
from photo_tool import (
    BAD_ARGUMENTS,
    FAILED,
    SOME_SKIPPED,
    TOOL,
    Beach,
    contents,
    error_of,
    needs_tool,
    run,
    run_plainly,
)

pytestmark = needs_tool


@pytest.fixture
def beach(tmp_path):
    return Beach(tmp_path, places_on_grid(2, 2))


def test_any_name_is_kept_and_other_files_are_passed_over(tmp_path):
    names = ["-a $(b) 'c'.JPG", '写真/"d"\n\x1b[2J.Jpeg', os.fsdecode(b"caf\xe9.PnG"), "e%.WebP"]
    beach = Beach(tmp_path, places_on_grid(2, 2), names=names)
    for other in "notes.txt", "._a.jpg", ".thumbnails/a.jpg", "clip.mov":
        (beach.photos / other).parent.mkdir(exist_ok=True)
        (beach.photos / other).write_text("no photo")
    (beach.photos / "loop").symlink_to(beach.photos)
    run("fit", beach.photos, "-o", tmp_path / "fit.json")
    options = "-o", tmp_path / "out", "--calibration", tmp_path / "fit.json"
    result = run_plainly("correct", beach.photos, *options)
    assert result.returncode == 0
    assert "\x1b" not in result.stdout + result.stderr
    assert sorted(contents(tmp_path / "out")) == sorted(names)
    assert beach.mismatch(tmp_path / "out") < 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_damaged_photo_is_named_and_the_rest_go_on(beach, tmp_path, suffix, share):
    damaged = beach.photos / f"cut.{suffix}"
    Image.open(beach.photos / "00.png").save(damaged)
    damaged.write_bytes(damaged.read_bytes()[: int(share * damaged.stat().st_size)])
    summary = run("correct", beach.photos, "-o", tmp_path / "out", code=SOME_SKIPPED)
    (skipped,) = summary["skipped"]
    assert skipped["photo"] == damaged.name
    assert ("damaged" if share else "empty") in skipped["message"]
    assert sorted(contents(tmp_path / "out")) == list(beach.places)
    assert beach.mismatch(tmp_path / "out") < 2


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    stream = io.BytesIO()
    Image.new("RGB", (1, 1)).save(stream, "PNG")
    png = bytearray(stream.getvalue())
    png[16:24] = struct.pack(">II", 100_000, 100_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "vast.png").write_bytes(png)
    summary = run("correct", tmp_path / "vast.png", "-o", tmp_path / "out", code=FAILED, timeout=10)
    assert "100000 x 100000 is over the limit" in summary["skipped"][0]["message"]


def test_a_missing_or_empty_folder_is_named(tmp_path):
    assert "gone does not exist" in error_of("correct", tmp_path / "gone", "-o", tmp_path / "out")
    assert "has no JPEG" in error_of("correct", tmp_path, "-o", tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "correct"),
        (["correct", "photos"], "--output"),
        (["correct", "photos", "-o", ""], "empty"),
        (["correct", "photos", "-o", "out", "--tripod", "--colmap", "model"], "excludes"),
        (["lut", "--calibration", "c.json", "-o", "a.cube"], "--frame or --camera"),
        (["undo", "photos", "-o", "out", "--calibration", "c.json", "--format", "jpg"], "jpg"),
    ],
)
def test_bad_arguments_are_named(arguments, named):
    result = run_plainly(*arguments)
    assert result.returncode == BAD_ARGUMENTS
    assert named in result.stderr


def test_it_installs_and_reports_its_progress(beach, tmp_path):
    subprocess.run(["cmake", "--install", TOOL.parent, "--prefix", tmp_path], check=True)
    command = [tmp_path / "bin/onepass-isp", "correct", beach.photos, "-o", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Writing photos: 4 of 4" in result.stderr
    assert "held-out points" in result.stdout
