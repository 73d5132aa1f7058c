"""onepass-isp when memory or threads are short."""

import io
import os
import re
import resource
import struct

import numpy as np
import pytest
from PIL import Image

from clips import numbered, write_clip
from photo_tool import FAILED, SOME_SKIPPED, needs_tool, run, write_calibration
from raw_files import write_dng

pytestmark = [
    needs_tool,
    pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer maps terabytes"),
]

MB = 10**6


def limited(**limits):
    def set_limits():
        for name, size in limits.items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (size, size))

    return {"preexec_fn": set_limits}


@pytest.fixture
def one_look(tmp_path):
    return "--calibration", write_calibration(tmp_path / "c.json", {"a": {}}), "--frame", "a"


@pytest.mark.parametrize("limit", [{"AS": 580 * MB}, {"DATA": 400 * MB}])
def test_a_photo_too_large_for_the_memory_is_named_with_its_need(tmp_path, one_look, limit):
    photos = tmp_path / "photos"
    photos.mkdir()
    Image.new("RGB", (64, 48), "grey").save(photos / "a.jpg")
    # The memory runs out before the missing pixels could be noticed.
    stream = io.BytesIO()
    Image.new("RGB", (8, 8)).save(stream, "JPEG")
    vast = bytearray(stream.getvalue())
    struct.pack_into(">HH", vast, vast.index(b"\xff\xc0") + 5, 12240, 16320)
    (photos / "vast.jpg").write_bytes(vast)
    for command, options in {"undo": one_look, "apply": one_look, "correct": (), "fit": ()}.items():
        output = "-o", tmp_path / command
        summary = run(command, photos, *output, *options, code=SOME_SKIPPED, **limited(**limit))
        (skipped,) = summary["skipped"]
        assert skipped["photo"] == "vast.jpg"
        need = re.search(
            r"memory: its 16320 x 12240 pixels need about (\d+) MB", skipped["message"]
        )
        assert int(need[1]) > 600


def test_a_raw_file_is_not_started_without_the_memory_for_it(tmp_path, one_look):
    write_dng(tmp_path / "a.dng", np.full((1500, 2000, 3), 0.1))
    command = "undo", tmp_path / "a.dng", "-o", tmp_path / "out", *one_look
    (skipped,) = run(*command, code=FAILED, **limited(DATA=120 * MB))["skipped"]
    assert "2000 x 1500 pixels need about" in skipped["message"]


def test_a_table_too_large_for_the_memory_gets_plain_words(tmp_path, one_look):
    options = "-o", tmp_path / "a.cube", "--size", 2, "--resolution", "16000x16000"
    summary = run("lut", *one_look, *options, code=FAILED, **limited(DATA=300 * MB))
    assert summary["error"] == "there is not enough memory"


def test_photos_take_turns_when_there_is_memory_for_one(tmp_path, one_look):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (5000, 4000), "grey").save(tmp_path / "photos/a.jpg")
    (tmp_path / "photos/b.jpg").symlink_to("a.jpg")
    command = "undo", tmp_path / "photos", "-o", tmp_path / "out", *one_look
    assert len(run(*command, **limited(DATA=600 * MB))["written"]) == 2


def test_it_works_where_no_thread_can_start(tmp_path):
    """Each thread would ask for a stack that is larger than the limit."""
    video = write_clip(tmp_path / "a.mp4", numbered(20))
    limits = limited(STACK=4000 * MB, AS=3000 * MB)
    summary = run("correct", video, "-o", tmp_path / "out", "--tripod", **limits)
    assert summary["fit"]["photos"] == 4
