"""Colour that a file describes without a profile is taken as that profile would be."""

import io
import struct

import pytest
from PIL import ExifTags, Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from photo_tool import correct_one, needs_tool, run, write_calibration

pytestmark = needs_tool

P3 = [31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000]


def chunk(name, data):
    info = PngInfo()
    info.add(name, data)
    return {"pnginfo": info}


def adobe_rgb():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 65535, ExifTags.IFD.Interop: {1: "R03"}}
    return {"exif": exif}


@pytest.mark.parametrize(
    ("name", "options", "red", "grey"),
    [
        ("a.jpg", adobe_rgb(), 0.610, 129),
        ("a.png", chunk(b"cICP", bytes([12, 13, 0, 1])), 0.515, 128),
        ("a.png", chunk(b"cHRM", struct.pack(">8I", *P3)), 0.515, 128),
        ("a.png", chunk(b"gAMA", struct.pack(">I", 100000)), 0.436, 188),
    ],
)
def test_it_gets_a_profile_only_in_another_format(tmp_path, name, options, red, grey):
    Image.new("RGB", (8, 8), (90, 120, 150)).save(tmp_path / name, **options)
    with Image.open(correct_one(tmp_path / name, exposure=1)) as photo:
        assert "icc_profile" not in photo.info
    saved = "--calibration", write_calibration(tmp_path / "c.json", {name: {}})
    run("undo", tmp_path / name, "-o", tmp_path / "light", *saved)
    run("apply", tmp_path / "light", "-o", tmp_path / "back", *saved, "--format", "png")
    with Image.open(tmp_path / "back/a.png") as photo:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(photo.info["icc_profile"]))
    assert profile.profile.red_colorant[0][0] == pytest.approx(red, abs=0.002)
    middle = Image.new("RGB", (1, 1), (128,) * 3)
    shown = ImageCms.profileToProfile(middle, profile, ImageCms.createProfile("sRGB"))
    assert shown.getpixel((0, 0)) == pytest.approx((grey,) * 3, abs=1)
