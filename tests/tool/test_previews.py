"""The thumbnails and previews in a file show its new picture."""

import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

from photo_tool import DIMMED, XMP, correct_one, needs_tool, pixels, read_exr, reader, rms

pytestmark = needs_tool

Y, X = np.indices((120, 160))
PICTURE = np.uint8(np.dstack([60 + X * 0.7, 70 + Y * 0.7, 150 - X * 0.3]))
SMALL = PICTURE[2::4, 2::4]


def jpeg(picture, **options):
    stream = io.BytesIO()
    Image.fromarray(picture).save(stream, "JPEG", **options)
    return stream.getvalue()


def shows_the_new_picture(data):
    return rms(pixels(io.BytesIO(data)) - DIMMED * SMALL) < 4


def exif_with(thumbnail):
    first = struct.pack("<HHHIII", 1, 0x0112, 3, 1, 1, 26)
    second = struct.pack("<HHHIIHHIII", 2, 0x0201, 4, 1, 56, 0x0202, 4, 1, len(thumbnail), 0)
    return b"Exif\0\0II*\0\x08\0\0\0" + first + second + thumbnail


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize("old", [jpeg(SMALL, quality=99), jpeg(0 * SMALL, optimize=True)], ids=len)
def test_an_exif_thumbnail(tmp_path, name, old):
    Image.fromarray(PICTURE).save(tmp_path / name, exif=exif_with(old), quality=95)
    with Image.open(correct_one(tmp_path / name, exposure=1)) as photo:
        block = photo.info["exif"].removeprefix(b"Exif\0\0")
        tags = photo.getexif().get_ifd(ExifTags.IFD.IFD1)
    assert shows_the_new_picture(block[tags[0x0201] :][: tags[0x0202]])
    assert old not in block


def test_a_thumbnail_that_cannot_be_renewed_is_dropped(tmp_path):
    stale = b' xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Thumbnails="stale"/>'
    xmp = XMP.replace(b"/></rdf:RDF>", stale + b"</rdf:RDF>")
    Image.fromarray(PICTURE).save(tmp_path / "a.jpg", exif=exif_with(SMALL.tobytes()), xmp=xmp)
    with Image.open(correct_one(tmp_path / "a.jpg", exposure=1)) as photo:
        assert photo.getexif().get_ifd(ExifTags.IFD.IFD1) == {}
        assert b"stale" not in photo.info["xmp"]


def test_a_preview_after_the_picture(tmp_path):
    others = [Image.fromarray(SMALL)]
    Image.fromarray(PICTURE).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=others)
    file = bytearray((tmp_path / "a.jpg").read_bytes())
    second_row = file.index(struct.pack("<I", 0x030000), file.index(b"MPF\0") + 50) + 16
    file[second_row : second_row + 4] = struct.pack("<I", 0x010001)
    (tmp_path / "a.jpg").write_bytes(file)
    with Image.open(correct_one(tmp_path / "a.jpg", exposure=1)) as photo:
        photo.seek(1)
        assert rms(np.array(photo) - DIMMED * SMALL) < 4


def test_photoshops_thumbnail(tmp_path):
    data = bytes(28) + jpeg(SMALL, quality=90)
    resources = b"8BIM\x04\x0c\0\0" + struct.pack(">I", len(data)) + data + bytes(len(data) % 2)
    segment = b"\xff\xed" + struct.pack(">H", 16 + len(resources)) + b"Photoshop 3.0\0" + resources
    (tmp_path / "a.jpg").write_bytes(jpeg(PICTURE, extra=segment))
    Image.fromarray(PICTURE).save(tmp_path / "a.tif", tiffinfo={34377: resources})
    for name in "a.jpg", "a.tif":
        file = correct_one(tmp_path / name, exposure=1).read_bytes()
        assert shows_the_new_picture(file[file.index(resources[:12]) + 40 :])


def test_an_exrs_preview(tmp_path):
    exr = reader("OpenEXR")
    header = {"preview": exr.PreviewImage(np.zeros((3, 4), np.uint32))}
    exr.File(header, {"RGB": np.full((6, 8, 3), 0.5, np.float32)}).write(str(tmp_path / "a.exr"))
    output = correct_one(tmp_path / "a.exr", exposure=1)
    file = output.read_bytes()
    first_pixel = file[file.index(b"preview\0preview\0") + 28 :][:3]
    assert list(first_pixel) == pytest.approx(255 * read_exr(output)[0, 0] ** (1 / 2.2), abs=1)
