"""onepass-isp harms no file but its own outputs, and says so when it cannot write one."""

import fcntl
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import termios
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from assets.make_photo_set import places_on_grid
from photo_tool import (
    FAILED,
    TOOL,
    Beach,
    contents,
    error_of,
    needs_tool,
    pixels,
    run,
    write_calibration,
)

pytestmark = needs_tool


@pytest.fixture
def beach(tmp_path):
    return Beach(tmp_path, places_on_grid(2, 2))


@pytest.fixture
def calibration(beach, tmp_path):
    images = {name: {"exposure": index / 2} for index, name in enumerate(beach.places)}
    return write_calibration(tmp_path / "c.json", images)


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


@pytest.mark.parametrize(
    "detour",
    ["results/..", "a/b/../..", "results/../deep/..", "results/../here", "./results/./..//."],
)
@pytest.mark.parametrize("force", [(), ("--force",)])
def test_no_spelling_of_a_path_reaches_an_input(beach, calibration, tmp_path, detour, force):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/deep").symlink_to(beach.model.parent)
    (tmp_path / "deep").symlink_to("sub/deep")
    (tmp_path / "here").symlink_to(".")
    before = contents(tmp_path), sorted(tmp_path.iterdir())
    saved = "--calibration", calibration
    for command, output in [
        (("correct", "images"), "images"),
        (("correct", "images/00.png"), "images"),
        (("apply", "images", *saved), "images"),
        (("undo", "images", *saved, "--format", "png"), "images"),
        (("fit", "images"), "images/00.png"),
        (("fit", "images", "--colmap", beach.model), "sparse/0/images.txt"),
        (("lut", *saved, "--camera", "only"), "c.json"),
    ]:
        summary = run(*command, "-o", f"{detour}/{output}", *force, code=FAILED, cwd=tmp_path)
        assert "is an input" in summary["error"]
    assert (contents(tmp_path), sorted(tmp_path.iterdir())) == before


def test_a_detour_to_a_new_folder_is_followed_and_then_guarded(beach, tmp_path):
    summary = run("correct", beach.photos, "-o", tmp_path / "results/../out")
    assert all(map(os.path.exists, summary["written"]))
    assert "pass --force" in error_of("correct", beach.photos, "-o", tmp_path / "other/../out")


def test_a_link_between_output_folders_does_not_merge_two_photos(tmp_path):
    beach = Beach(tmp_path, places_on_grid(2, 1), names=["a/0.png", "b/0.png"])
    (tmp_path / "out/a").mkdir(parents=True)
    (tmp_path / "out/b").symlink_to("a")
    assert "both be written" in error_of("correct", beach.photos, "-o", tmp_path / "out", "--force")


def test_force_replaces_the_tools_own_outputs_and_nothing_else(beach, calibration, tmp_path):
    fit = "fit", beach.photos, "-o", tmp_path / "fit.json"
    lut = "lut", "--calibration", calibration, "--camera", "only", "--size", 2, "--resolution"
    lut += "6x4", "-o", tmp_path / "a.cube"
    undo = "undo", beach.photos, "--calibration", calibration, "-o", tmp_path / "out"
    correct = "correct", beach.photos, "-o", tmp_path / "out"
    Image.new("RGB", (4, 4)).save(tmp_path / "other.png")
    foreign = (tmp_path / "other.png").read_bytes()
    for command, name in [
        (fit, "fit.json"),
        (lut, "a.cube"),
        (lut, "a.vignetting.png"),
        (undo, "out/02.exr"),
        (correct, "out/02.png"),
    ]:
        for _ in range(2):
            run(*command, "--force")
        (tmp_path / name).write_bytes(foreign)
        before = contents(tmp_path)
        assert "replaces only its own outputs" in error_of(*command, "--force")
        assert contents(tmp_path) == before
        (tmp_path / name).unlink()


@pytest.mark.parametrize("text", ["On onepass-calibration", '{"format": "onepass-calibration"}'])
def test_a_file_that_only_mentions_calibrations_is_not_replaced(beach, tmp_path, text):
    notes = tmp_path / "notes"
    notes.write_text(text)
    assert "only its own outputs" in error_of("fit", beach.photos, "-o", notes, "--force")
    assert notes.read_text() == text


def test_a_dangling_link_is_not_replaced(beach, tmp_path):
    (tmp_path / "fit.json").symlink_to("unmounted/fit.json")
    assert "not a plain file" in error_of("fit", beach.photos, "-o", tmp_path / "fit.json")
    assert (tmp_path / "fit.json").is_symlink()


class HeldRun:
    """A run that has checked its outputs and cannot go on, as its standard error is full."""

    def __init__(self, *arguments):
        headers = b"Reading headers: 0 of 4\nReading headers: 4 of 4\n"
        self.reader, writer = os.pipe()
        self.size = fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, resource.getpagesize())
        os.write(writer, b" " * (self.size - len(headers)))
        command = [TOOL, *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=writer)
        os.close(writer)
        while self.process.poll() is None and not self.is_held():
            time.sleep(0.01)

    def is_held(self):
        waiting = fcntl.ioctl(self.reader, termios.FIONREAD, bytes(4))
        state = Path(f"/proc/{self.process.pid}/stat").read_text().rsplit(")")[-1].split()[0]
        return int.from_bytes(waiting, sys.byteorder) == self.size and state == "S"

    def finish(self):
        with os.fdopen(self.reader) as errors:
            return errors.read(), self.process.wait()


@pytest.mark.parametrize("command", ["correct", "fit"])
def test_of_two_runs_at_once_one_fails_and_the_others_results_stay(beach, tmp_path, command):
    arguments = command, beach.photos, "-o", tmp_path / "out/result"
    late = HeldRun(*arguments)
    run(*arguments, "--colmap", beach.model)
    results = contents(tmp_path / "out")
    errors, code = late.finish()
    assert (code, contents(tmp_path / "out")) == (FAILED, results)
    assert "Fitting" in errors  # so it had passed the first check
    assert "exists; pass --force" in errors


def test_a_race_leaves_one_runs_results_and_no_mixture(beach, calibration, tmp_path):
    output = tmp_path / "out"
    command = "correct", beach.photos, "--calibration", calibration, "--reference"
    expected = []
    for name in "00.png", "03.png":
        run(*command, name, "-o", output)
        expected.append(contents(output))
        shutil.rmtree(output)
    for _ in range(5):
        runs = [HeldRun(*command, name, "-o", output) for name in ("00.png", "03.png")]
        for held in runs:
            os.read(held.reader, held.size)
        codes = [held.finish()[1] for held in runs]
        assert sorted(codes) == [0, FAILED]
        assert contents(output) == expected[codes.index(0)]
        shutil.rmtree(output)


@pytest.mark.parametrize("form", [(), ("--json",)])
@pytest.mark.parametrize("sink", ["full disk", "closed pipe", "closed stream"])
def test_a_summary_that_cannot_be_written_is_an_error(beach, calibration, tmp_path, sink, form):
    reader, writer = os.pipe()
    os.close(reader)
    with Path("/dev/full").open("w") as full, os.fdopen(writer, "w") as pipe:
        result = subprocess.run(
            [
                TOOL,
                "undo",
                beach.photos,
                "-o",
                tmp_path / "out",
                "--calibration",
                calibration,
                *form,
            ],
            stdout=full if sink == "full disk" else pipe,
            stderr=subprocess.PIPE,
            preexec_fn=(lambda: os.close(1)) if sink == "closed stream" else None,
        )
    assert result.returncode == FAILED
    assert b"cannot write the summary" in result.stderr


def mode_of(file):
    return stat.S_IMODE(file.stat().st_mode)


@pytest.mark.parametrize("command", ["correct", "apply", "undo"])
def test_an_output_is_as_private_as_its_photo(beach, calibration, tmp_path, command):
    for name, mode in zip(beach.places, [0o600, 0o640, 0o644, 0o777], strict=True):
        (beach.photos / name).chmod(mode)
    run(command, beach.photos, "-o", tmp_path / "out", "--calibration", calibration, umask=0o022)
    assert list(map(mode_of, sorted((tmp_path / "out").iterdir()))) == [0o600, 0o640, 0o644, 0o644]


def test_a_new_folder_is_as_private_as_its_photos_folder(tmp_path):
    names = ["private/open/a.png", "read-only/b.png"]
    photos, output = Beach(tmp_path, [(0, 0)] * 2, names=names).photos, tmp_path / "new/out"
    modes = {".": 0o750, "private": 0o700, "private/open": 0o777, "read-only": 0o555}
    for name, mode in modes.items():
        (photos / name).chmod(mode)
    run("correct", photos, "-o", output, umask=0o022)
    assert [mode_of(output / name) for name in modes] == [0o750, 0o700, 0o755, 0o755]
    assert mode_of(output.parent) == 0o755


@pytest.mark.parametrize(
    ("private", "mode", "expected"),
    [
        ("02.png", 0o444, 0o644),
        ("02.png", 0o640, 0o640),
        ("02.png", 0o400, 0o600),
        (".", 0o700, 0o600),
    ],
)
def test_a_calibration_is_as_private_as_any_of_its_photos(beach, tmp_path, private, mode, expected):
    (beach.photos / private).chmod(mode)
    summary = run(
        "fit", beach.photos, "-o", tmp_path / "fit.json", "--colmap", beach.model, umask=0o022
    )
    assert {mode_of(Path(file)) for file in summary["written"]} == {expected}


def test_a_replaced_output_stays_private(beach, tmp_path):
    (tmp_path / "fit.json").touch(0o600)
    run("fit", beach.photos, "-o", tmp_path / "fit.json", "--force", umask=0o022)
    assert mode_of(tmp_path / "fit.json") == 0o600


def test_a_photo_that_is_left_alone_is_copied_and_the_run_can_be_repeated(tmp_path):
    beach = Beach(tmp_path, [(0, 0)], names=["a.jpg"])
    (beach.photos / "a.jpg").chmod(0o600)
    original = contents(beach.photos)
    for output in tmp_path / "out", beach.photos / "first", beach.photos / "second":
        for force in (), ("--force",):
            run("correct", beach.photos, "-o", output, *force)
            assert contents(output) == original
            assert mode_of(output / "a.jpg") == 0o600


def test_the_reference_of_a_bracket_is_copied_and_can_be_replaced(tmp_path):
    names = ["a.jpg", "b.webp", "c.jpg"]
    beach = Beach(tmp_path, [(0, 0)] * 3, drift=1.5, names=names)
    originals = contents(beach.photos)
    for reference in names:
        output = beach.photos / "out"
        run("correct", beach.photos, "-o", output, "--tripod", "--reference", reference, "--force")
        assert [name for name in names if contents(output)[name] == originals[name]] == [reference]


def test_a_fit_that_makes_the_photos_agree_less_writes_nothing(tmp_path):
    """The photos agree, but for a lamp on just the points that the fit uses."""
    beach = Beach(tmp_path, [(0, 0)] * 2, drift=0, has_exif=False)
    photo = pixels(beach.photos / "01.png")
    for line in (beach.model / "points3D.txt").read_text().splitlines()[1:]:
        point, x, y = map(int, line.split()[:3])
        if point % 2 == 0:
            photo[y - 8 : y + 8, x - 8 : x + 8] *= 0.7
    Image.fromarray(photo.astype(np.uint8)).save(beach.photos / "01.png")
    for command in "correct", "fit":
        options = "-o", tmp_path / "out", "--colmap", beach.model
        summary = run(command, beach.photos, *options, code=FAILED)
        assert "agree less" in summary["error"]
        assert summary["fit"]["disagreement"]["after"] > summary["fit"]["disagreement"]["before"]
        assert not (tmp_path / "out").exists()
