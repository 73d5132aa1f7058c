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
    write_calibration,
)

pytestmark = needs_tool


@pytest.fixture
def beach(tmp_path):
    return Beach(tmp_path, places_on_grid(2, 2))


def test_any_name_is_kept_and_other_files_are_passed_over(tmp_path):
    names = ["-a $(b) 'c'.JPG", '写真/"d"\n\x1b[2J.Jpeg', os.fsdecode(b"caf\xe9.PnG"), "e%.WebP"]
    beach = Beach(tmp_path, places_on_grid(2, 2), names=names)
    for other in "notes.txt", "._a.jpg", ".thumbnails/a.jpg", "sound.wav":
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
    summary = run("correct", tmp_path / "vast.png", "-o", tmp_path / "out", code=FAILED)
    assert "100000 x 100000 is over the limit" in summary["skipped"][0]["message"]


def names_written(summary, folder):
    return [os.path.relpath(file, folder) for file in summary["written"]]


def test_earlier_outputs_among_the_photos_are_not_fitted(tmp_path):
    names = ["a.png", "b.jpg", "more/a.png", "more/d.webp"]
    photos = Beach(tmp_path, places_on_grid(2, 2), names=names).photos
    run("correct", photos, "-o", photos / "first")
    run("fit", photos, "-o", photos / "fit.json")
    saved = "--calibration", photos / "fit.json"
    run("undo", photos, "-o", photos / "other/linear", *saved)
    run("apply", photos / "other/linear", "-o", photos / "again", *saved, "--format", "png")
    run(
        "lut",
        *saved,
        "--frame",
        "a.png",
        "--size",
        2,
        "--resolution",
        "6x4",
        "-o",
        photos / "a.cube",
    )
    summary = run("correct", photos, "-o", photos / "second")
    assert "passed over: a.vignetting.png, again/a.png" in summary["warnings"][0]
    assert contents(photos / "second") == contents(photos / "first")

    (photos / "b.jpg").unlink()
    summary = run("correct", photos, "-o", tmp_path / "culled", *saved)
    assert names_written(summary, tmp_path / "culled") == ["a.png", "more/a.png", "more/d.webp"]


def test_outputs_are_photos_where_their_originals_are_not(tmp_path):
    names = ["a.png", "b.png", "more/a.png", "more/b.png"]
    photos, once = Beach(tmp_path, places_on_grid(2, 2), names=names).photos, tmp_path / "once"
    run("correct", photos, "-o", once)
    saved = "--calibration", write_calibration(tmp_path / "c.json", {"a": {}}), "--frame", "a"
    for output in once / "first", once / "second":
        assert names_written(run("apply", once, "-o", output, *saved), output) == names


@pytest.mark.parametrize("form", ["exr", "tiff"])
def test_outputs_in_their_photos_own_folder_are_not_fitted(beach, tmp_path, form):
    saved = tmp_path / "fit.json"
    run("fit", beach.photos, "-o", saved)
    for force in (), ("--force",):
        run(
            "undo",
            beach.photos,
            "-o",
            beach.photos,
            "--calibration",
            saved,
            "--format",
            form,
            *force,
        )
    summary = run("correct", beach.photos, "-o", tmp_path / "out")
    assert names_written(summary, tmp_path / "out") == list(beach.places)


def test_outputs_beside_a_scenes_photos_are_not_fitted(beach, tmp_path):
    run("correct", beach.photos, "-o", tmp_path / "corrected")
    assert run("fit", tmp_path, "-o", tmp_path / "fit.json")["fit"]["photos"] == 4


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


def test_its_own_headers_are_not_built_as_the_systems():
    assert f"-isystem {TOOL.parents[2] / 'src'}" not in (TOOL.parent / "build.ninja").read_text()


def test_it_installs_and_reports_its_progress(beach, tmp_path):
    subprocess.run(["cmake", "--install", TOOL.parent, "--prefix", tmp_path], check=True)
    command = [tmp_path / "bin/onepass-isp", "correct", beach.photos, "-o", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Writing photos: 4 of 4" in result.stderr
    assert "held-out points" in result.stdout
