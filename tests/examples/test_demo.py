import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import cases, harness
from examples.demo.recover_camera import load_photo, recover_camera

ROOT = Path(__file__).parents[2]


def test_the_camera_is_recovered(device, tmp_path):
    photo = load_photo(None)[::4, ::2].to(device)
    before, after = recover_camera(photo, tmp_path / "camera.png")
    assert before < 20
    assert after > 40
    with Image.open(tmp_path / "camera.png") as picture:
        assert picture.width == 3 * 256


def test_a_photo_is_turned_upright_and_shrunk(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("CMYK", (2000, 1000)).save(tmp_path / "é 1.JPG", exif=exif)
    assert load_photo(tmp_path / "é 1.JPG").shape == (512, 256, 3)


def test_sixteen_bit_grey_is_scaled_not_clipped(tmp_path):
    Image.fromarray(np.full((4, 4), 2**14, np.uint16)).save(tmp_path / "grey.png")
    assert load_photo(tmp_path / "grey.png").mean() == pytest.approx(0.25, abs=0.01)


def test_an_unreadable_photo_is_named(tmp_path):
    (tmp_path / "notes.jpg").write_text("no picture")
    command = [sys.executable, "-m", "examples.demo", "--photo", os.fspath(tmp_path / "notes.jpg")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"Cannot read the photo {command[-1]}")


@pytest.mark.parametrize("factor", [1.0, 1.1, float("nan")])
def test_the_harness_checks_what_it_times(factor):
    cpu = torch.device("cpu")
    case = cases.norm(cpu, [2**24], torch.float32)
    ours = case.contenders[harness.OURS]
    case = dataclasses.replace(case, contenders={harness.OURS: lambda x: [factor * ours(x)[0]]})
    result = harness.measure(case, harness.OURS, cpu, bandwidth=1e9, budget=0.01)
    assert result.is_right == (factor == 1)
    assert result.passes == pytest.approx(result.timing.seconds * 1e9 / 2**26)
    assert ("WRONG" in harness.as_table([result])) == (factor != 1)
