"""What onepass-isp takes from a folder, what it refuses, and what it never harms."""

import io
import os
import resource
import shutil
import signal
import struct
import subprocess
import time
import zlib

import numpy as np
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
    pixels,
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


def test_inputs_are_never_overwritten(beach, tmp_path):
    (tmp_path / "link").symlink_to(beach.photos)
    (tmp_path / "twins").mkdir()
    (tmp_path / "twins/00.png").hardlink_to(beach.photos / "00.png")
    shutil.copytree(beach.photos, tmp_path / "nested")
    shutil.copytree(beach.photos, tmp_path / "nested/originals")
    before = contents(tmp_path)
    for command in [
        ("correct", beach.photos, "-o", beach.photos),
        ("correct", beach.photos, "-o", tmp_path / "link"),
        ("correct", beach.photos, "-o", tmp_path / "twins"),
        ("correct", tmp_path / "nested", "-o", tmp_path / "nested/originals"),
        ("fit", beach.photos, "-o", beach.photos / "00.png"),
        ("fit", beach.photos, "--colmap", beach.model, "-o", beach.model / "images.txt"),
    ]:
        assert "is an input" in error_of(*command, "--force")
    assert contents(tmp_path) == before


def test_outputs_are_replaced_only_with_force_and_never_become_inputs(beach):
    output = beach.photos / "corrected"
    run("correct", beach.photos, "-o", output)
    first = contents(output)
    (output / "00.png").unlink()
    assert "pass --force" in error_of("correct", beach.photos, "-o", output)
    assert not (output / "00.png").exists()
    run("correct", beach.photos, "-o", output, "--force")
    assert contents(output) == first


def test_two_photos_never_share_an_output(beach, tmp_path):
    Image.open(beach.photos / "00.png").save(beach.photos / "00.jpg")
    options = "--calibration", write_calibration(tmp_path / "c.json", {"a": {}}), "--frame", "a"
    assert "both be written" in error_of("undo", beach.photos, "-o", tmp_path / "out", *options)


def test_a_failed_write_leaves_no_part_of_a_file(beach, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    command = "correct", beach.photos, "-o", tmp_path / "out"
    summary = run(*command, code=FAILED, preexec_fn=limit_files)
    assert "File too large" in summary["skipped"][0]["message"]
    assert contents(tmp_path / "out") == {}


def test_an_interrupted_run_leaves_only_whole_files(tmp_path):
    photos, output = tmp_path / "photos", tmp_path / "out"
    photos.mkdir()
    noise = np.random.default_rng(0).integers(0, 200, (1000, 1500, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.tif")
    names = [f"{index}.tif" for index in range(200)]
    for name in names:
        (photos / name).symlink_to(tmp_path / "noise.tif")
    calibration = write_calibration(tmp_path / "c.json", {name: {} for name in names})
    command = [TOOL, "correct", photos, "-o", output, "--calibration", calibration, "-j", "2"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(output.glob("*.tif")):
            time.sleep(0.002)
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    for file in output.iterdir():
        assert file.name in names
        assert np.array_equal(pixels(file), noise)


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
