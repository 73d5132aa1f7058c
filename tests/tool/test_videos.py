"""Which frames onepass-isp takes from a video, what it calls them, and which videos it refuses."""

import json
import shutil
import struct
import subprocess

import numpy as np
import pytest
from PIL import Image

from assets.make_photo_set import places_on_grid
from clips import H264, LOSSLESS, ffmpeg, level_of, numbered, numbers_in, take_frames, write_clip
from photo_tool import (
    FAILED,
    SOME_SKIPPED,
    TOOL,
    Beach,
    contents,
    error_of,
    needs_tool,
    pixels,
    run,
)

pytestmark = needs_tool

SHARP = [3, 6, 15, 17]  # one in each half second, at ten frames a second
B_FRAMES = (
    H264 + " -x264-params bframes=3:b-adapt=0:keyint=8:open-gop=1:repeat-headers=1:scenecut=0"
)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "clip.mp4"
    return write_clip(path, numbered(20, SHARP), B_FRAMES + " -movflags faststart")


def assert_frames(folder, prefix, numbers, cut=0):
    """The frames have those numbers, and show the pictures that were `cut` frames later."""
    assert numbers_in(folder, prefix) == numbers
    for number in numbers:
        level = pixels(folder / f"{prefix}_{number:06}.jpg").mean()
        assert level == pytest.approx(level_of(number + cut), abs=1.9)


def messages(summary, kind):
    return {entry["photo"]: entry["message"] for entry in summary[kind]}


def test_each_interval_gives_its_sharpest_frame_in_any_container(clip, tmp_path):
    codecs = dict.fromkeys(["mov", "mkv", "ts", "flv"], "-c copy") | {
        "avi": "-c:v mpeg4 -q:v 1 -bf 2",
        "webm": "-c:v libvpx-vp9 -lossless 1 -deadline realtime",
        "wmv": "-c:v wmv2 -q:v 1",
        "mpg": "-c:v mpeg2video -q:v 1 -bf 2",
    }
    (tmp_path / "in").mkdir()
    outputs = [[*codec.split(), tmp_path / f"in/{end}.{end}"] for end, codec in codecs.items()]
    ffmpeg("-i", clip, *(part for output in outputs for part in output))
    take_frames(tmp_path / "in", tmp_path, codecs)
    for prefix in codecs:
        assert_frames(tmp_path / "out", prefix, SHARP)


def test_a_name_means_one_picture_at_any_rate_and_with_any_number_of_threads(tmp_path):
    video = write_clip(tmp_path / "a.mkv", numbered(60, [7, 50]), B_FRAMES, rate=30)
    for name, options in {"one": (30, "-j", 1), "all": (30,), "few": (1,)}.items():
        (tmp_path / name).mkdir()
        take_frames(video, tmp_path / name, ["a"], "--fps", *options)
    assert_frames(tmp_path / "all/out", "a", list(range(1, 61)))
    assert_frames(tmp_path / "few/out", "a", [7, 50])
    every = contents(tmp_path / "all/out")
    assert contents(tmp_path / "one/out") == every
    assert (tmp_path / "few/out/a_000050.jpg").read_bytes() == every["a_000050.jpg"]


def test_intervals_follow_the_times_that_a_player_shows(clip, tmp_path):
    # Ten frames in half a second, a pause, and then five in each half second.
    times = (
        r"-vf settb=1/100,setpts=if(lt(N\,10)\,N*5\,N*10+100) -fps_mode vfr -enc_time_base 1/100"
    )
    write_clip(tmp_path / "in/varied.mp4", numbered(20, [9, 11, 20]), f"{times} {H264}")
    whole = write_clip(tmp_path / "whole.mp4", numbered(20, SHARP))
    ffmpeg("-ss", 0.5, "-i", whole, "-c", "copy", tmp_path / "in/edited.mp4")
    ffmpeg("-i", clip, "-ss", 0.3, "-c", "copy", "-copyinkf", tmp_path / "in/joined.ts")
    take_frames(tmp_path / "in", tmp_path, ["varied", "edited", "joined"])
    assert_frames(tmp_path / "out", "varied", [9, 11, 20])
    assert_frames(tmp_path / "out", "edited", [1, 10, 12], cut=5)
    assert 7 in numbers_in(tmp_path / "out", "joined")  # it starts at the key frame, 9
    assert pixels(tmp_path / "out/joined_000007.jpg").mean() == pytest.approx(level_of(15), abs=1.9)


def test_a_filmed_scene_is_corrected_and_matches_a_model_of_its_own_frames(tmp_path):
    names = [f"walk_{number:06}.jpg" for number in range(1, 5)]
    beach = Beach(tmp_path, places_on_grid(2, 2), names=names, has_exif=False)
    frames = [pixels(beach.photos / name).astype(np.uint8) for name in names]
    video = write_clip(tmp_path / "walk.mkv", frames, LOSSLESS, rate=2)
    assert beach.mismatch(beach.photos) > 10
    summary = run("correct", video, "-o", tmp_path / "out", "--colmap", beach.model)
    assert (summary["fit"]["source"], summary["fit"]["photos"]) == ("colmap", 4)
    assert beach.mismatch(tmp_path / "out") < 4

    run("fit", video, "-o", tmp_path / "fit.json")
    assert list(json.loads((tmp_path / "fit.json").read_text())["images"]) == names
    run("undo", video, "-o", tmp_path / "linear", "--calibration", tmp_path / "fit.json")
    assert sorted(contents(tmp_path / "linear")) == [name[:-3] + "exr" for name in names]


def test_frames_never_share_a_name(clip, tmp_path):
    (tmp_path / "in").mkdir()
    for name in "a.mp4", "A.MOV", "b.mp4", "c.mp4":
        shutil.copy(clip, tmp_path / "in" / name)
    Image.new("RGB", (8, 8)).save(tmp_path / "in/B_000003.jpg")
    prefixes = ["a.mp4", "A.MOV", "b.mp4", "c"]
    take_frames(tmp_path / "in", tmp_path, [*prefixes, "B"])
    for prefix in prefixes:
        assert_frames(tmp_path / "out", prefix, SHARP)
    assert pixels(tmp_path / "out/B_000003.jpg").shape == (8, 8, 3)


def test_a_live_photos_clip_is_passed_over_and_a_film_is_not(clip, tmp_path):
    photos = tmp_path / "in"
    write_clip(photos / "film_000001.mp4", numbered(8), rate=1)
    shutil.copy(clip, photos / "live_000001.MOV")
    for name in "film", "live":
        Image.new("RGB", (8, 8)).save(photos / f"{name}_000001.jpg")
    summary = take_frames(photos, tmp_path, ["film", "live", "film_000001"])
    assert any("Live Photos" in text and "live_000001.MOV" in text for text in summary["warnings"])
    assert "gives 8 frames" in messages(summary, "notices")["film_000001.mp4"]
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 2 + 8


def test_earlier_frames_are_known_and_replaced_only_with_force(clip, tmp_path):
    video = shutil.copy(clip, tmp_path / clip.name)
    video.chmod(0o600)
    take_frames(video, tmp_path, ["clip"])
    frame = tmp_path / "out/clip_000003.jpg"
    assert frame.stat().st_mode & 0o777 == 0o600
    assert "pass --force" in take_frames(video, tmp_path, ["clip"], code=FAILED)["error"]

    summary = take_frames(video, tmp_path, ["clip"], "--force", "--fps", 0.5)
    assert any("frames from another run" in text for text in summary["warnings"])
    summary = run("fit", tmp_path, "-o", tmp_path / "fit.json", "--fps", 1, "--tripod")
    assert "earlier outputs" in summary["warnings"][0]
    assert summary["fit"]["photos"] == 2

    Image.new("RGB", (8, 8)).save(frame)
    summary = take_frames(video, tmp_path, ["clip"], "--force", code=FAILED)
    assert "replaces only its own outputs" in summary["error"]
    assert "is an input" in error_of("fit", video, "-o", video, "--force")


def test_a_damaged_video_is_named_and_the_rest_go_on(clip, tmp_path):
    videos = tmp_path / "in"
    noise = np.random.default_rng(0).integers(0, 255, (20, 64, 96, 3), np.uint8)
    whole = write_clip(tmp_path / "noise.mp4", noise, H264 + " -movflags faststart")
    others = [tmp_path / f"noise.{end}" for end in ("mov", "mkv", "avi")]
    ffmpeg("-i", whole, *(part for other in others for part in ("-c", "copy", other)))
    videos.mkdir()
    for file in whole, *others:
        data = file.read_bytes()
        (videos / f"cut{file.suffix}").write_bytes(data[: len(data) // 2])
    data = whole.read_bytes()
    middle = len(data) // 2
    (videos / "hole.mp4").write_bytes(data[:middle] + bytes(9000) + data[middle + 9000 :])
    sizes = data.index(b"stsz") + 16
    last = struct.unpack_from(">20I", data, sizes)[-1]
    (videos / "between.mp4").write_bytes(data[:-last])
    damaged = {file.name for file in videos.iterdir()}
    (videos / "empty.mov").touch()
    ffmpeg("-f", "lavfi", "-i", "anullsrc", "-t", 0.1, videos / "sound.mp4")
    shutil.copy(clip, videos)

    skipped = messages(take_frames(videos, tmp_path, ["clip"], code=SOME_SKIPPED), "skipped")
    assert skipped.pop("empty.mov") == "the file is empty"
    assert skipped.pop("sound.mp4") == "it holds no video"
    assert {name for name, message in skipped.items() if "damaged" in message} == damaged
    assert len(list((tmp_path / "out").glob("*.jpg"))) == len(SHARP)


def test_only_the_file_itself_is_read_and_ffmpeg_prints_nothing(clip, tmp_path):
    videos = tmp_path / "in"
    videos.mkdir()
    shutil.copy(clip, videos / "secret")
    (videos / "list.mp4").write_text("ffconcat version 1.0\nfile secret\n")
    (videos / "stream.ts").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nsecret\n")
    (videos / "cut.mp4").write_bytes(clip.read_bytes()[:200])
    shutil.copy(clip, videos / "concat:secret|%03d.mp4")
    for name in "concat:secret|%03d.mp4", ".":
        command = [TOOL, "fit", name, "-o", "../fit.json", "--force", "--tripod"]
        result = subprocess.run(command, cwd=videos, capture_output=True, text=True)
        assert "Fitted 4 photos" in result.stdout
    assert result.stderr.count("not an MP4") == 2
    assert " @ 0x" not in result.stderr


def test_limits_hold_before_anything_is_decoded(clip, tmp_path):
    (tmp_path / "in").mkdir()
    data = bytearray(clip.read_bytes())
    struct.pack_into(">HH", data, data.index(b"avc1", data.index(b"stsd")) + 28, 16000, 16000)
    (tmp_path / "in/vast.mp4").write_bytes(data)
    write_clip(tmp_path / "in/long.avi", np.zeros((20_001, 2, 2, 3), np.uint8), "-c:v rawvideo")
    result = subprocess.run(
        [TOOL, "fit", tmp_path / "in", "-o", tmp_path / "fit.json", "--fps", "10"],
        capture_output=True,
        text=True,
    )
    assert "vast.mp4: frames of 16000 x 16000 are over the limit" in result.stderr
    assert "long.avi: it would give more than the limit of 20000 frames" in result.stderr
    assert "Choosing" not in result.stderr
