"""Whatever is saved loads, and what is too large is refused on both sides."""

import os

import pytest
import torch

from onepass.isp import PPISP, PPISPConfig
from photo_tool import error_of, needs_tool, run, write_calibration
from support import assert_same_state

FRAMES = 330_000
TOO_MANY_BYTES = 512 * 2**20 + 1


def fresh(frames):
    return PPISP(1, frames, PPISPConfig(use_controller=False), device="cpu")


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    module, path = fresh(FRAMES), tmp_path_factory.mktemp("survey") / "calibration.json"
    module.exposure_params.data.normal_()
    module.color_params.data.normal_()
    names = [f"flight_{frame // 1000}/DJI_{frame:06}.jpg" for frame in range(FRAMES)]
    module.save_calibration(path, names)
    yield module, names, path
    path.unlink()


def test_a_third_of_a_million_frames_load_again(survey):
    source, names, path = survey
    module = fresh(FRAMES)
    module.load_calibration(path, names)
    assert_same_state(module, source)


@needs_tool
def test_the_tool_reads_them_too(survey, tmp_path):
    source, names, path = survey
    last = fresh(1)
    last.exposure_params.data = source.exposure_params.data[-1:]
    last.color_params.data = source.color_params.data[-1:]
    last.save_calibration(tmp_path / "last.json", names[-1:])
    for name, file in ("all", path), ("last", tmp_path / "last.json"):
        options = "--frame", names[-1], "--size", 5, "--resolution", "16x9"
        run("lut", "--calibration", file, "-o", tmp_path / f"{name}.cube", *options)
    assert (tmp_path / "all.cube").read_text() == (tmp_path / "last.cube").read_text()


def test_too_many_frames_are_refused_before_their_names_are_read(tmp_path):
    names = map(pytest.fail, ["a name was read"])
    with pytest.raises(ValueError, match=r"Cannot save .* 1000001 images, .* limit of 1000000"):
        fresh(1_000_001).save_calibration(tmp_path / "file", names)
    assert list(tmp_path.iterdir()) == []


def test_names_that_would_pass_the_limit_leave_the_old_file(tmp_path):
    path = write_calibration(tmp_path / "file", {"a.jpg": {}})
    before = path.read_bytes()
    # JSON takes six bytes for each control character.
    name = "\1" * (TOO_MANY_BYTES // 6)
    with pytest.raises(ValueError, match=r"Cannot save .* larger than the limit of 512 MiB"):
        fresh(1).save_calibration(path, [name])
    assert path.read_bytes() == before


@pytest.fixture
def too_large(tmp_path):
    path = write_calibration(tmp_path / "file", {"a.jpg": {}})
    os.truncate(path, TOO_MANY_BYTES)
    return path


def test_a_file_past_the_limit_is_refused(too_large):
    with pytest.raises(ValueError, match=r"Cannot load .* larger than the limit of 512 MiB"):
        fresh(1).load_calibration(too_large, ["a.jpg"])


@needs_tool
def test_the_tool_has_the_same_limit(too_large, tmp_path):
    error = error_of(
        "lut", "--calibration", too_large, "-o", tmp_path / "a.cube", "--camera", "only"
    )
    assert error.endswith("larger than the limit of 512 MiB")


def test_a_module_loads_the_groups_of_a_fit(tmp_path):
    images = {"a.jpg": {"exposure": 1}, "b.jpg": {"exposure": -2, "group": 1}}
    module = fresh(2)
    module.load_calibration(write_calibration(tmp_path / "file", images), list(images))
    assert torch.equal(module.exposure_params, torch.tensor([1.0, -2.0]))
