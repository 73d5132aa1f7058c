"""Whatever a file holds is in onepass-isp's output, or else the file is named and skipped."""

import io
import struct
import zlib
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from photo_tool import (
    DIMMED,
    SOME_SKIPPED,
    XMP,
    contents,
    correct,
    correct_one,
    needs_tool,
    pixels,
    reader,
    run,
    write_calibration,
)

pytestmark = needs_tool

PICTURE = np.random.default_rng(0).integers(60, 180, (32, 48, 3), np.uint8)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
VIDEO = b"\0\0\0\x18ftypmp42" + bytes(range(256)) * 9
GAIN_MAP_SEGMENT = b"urn:iso:std:iso:ts:21496:-1\0\0\0\0\0"
ITEM = "{http://ns.google.com/photos/1.0/container/item/}"


def encoded(form, picture=PICTURE, **options):
    stream = io.BytesIO()
    Image.fromarray(picture).save(stream, form, **options)
    return stream.getvalue()


def segment(application, data):
    return struct.pack(">BBH", 0xFF, 0xE0 + application, len(data) + 2) + data


def with_segments(jpeg, *segments):
    return jpeg[:2] + b"".join(segments) + jpeg[2:]


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def with_chunk(png, addition):
    at = png.index(b"IDAT") - 4
    return png[:at] + addition + png[at:]


def with_second_picture(first, second, kind=0, order=">"):
    """Two JPEGs and their multi-picture index, whose offsets count from the file's tenth byte."""
    index = b"MPF\0" + {">": b"MM", "<": b"II"}[order] + struct.pack(f"{order}HIH", 42, 8, 3)
    index += struct.pack(f"{order}HHI4s", 0xB000, 7, 4, b"0100")
    index += struct.pack(f"{order}HHIIHHIII", 0xB001, 4, 1, 2, 0xB002, 7, 32, 50, 0)
    length = len(first) + 4 + len(index) + 32
    index += struct.pack(f"{order}8I", 0x030000, length, 0, 0, kind, len(second), length - 10, 0)
    return with_segments(first, segment(2, index)) + second


def container_xmp(**lengths):
    items = '<rdf:li rdf:parseType="Resource"><Container:Item Item:Semantic="Primary"/></rdf:li>'
    for meaning, length in lengths.items():
        item = f'<Container:Item Item:Semantic="{meaning}" Item:Length="{length}"/>'
        items += f'<rdf:li rdf:parseType="Resource">{item}</rdf:li>'
    declarations = (
        ' xmlns:Container="http://ns.google.com/photos/1.0/container/"'
        f' xmlns:Item="{ITEM[1:-1]}"'
        ' xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" hdrgm:Version="1.0"'
        ' xmlns:GCamera="http://ns.google.com/photos/1.0/camera/" GCamera:MotionPhoto="1">'
        f"<Container:Directory><rdf:Seq>{items}</rdf:Seq></Container:Directory></rdf:Description>"
    )
    return XMP.replace(b"/></rdf:RDF>", declarations.encode() + b"</rdf:RDF>")


def ultra_hdr_with_video(order=">", **options):
    gain_map = encoded("JPEG", PICTURE[::2, ::2, 0])
    xmp = container_xmp(GainMap=len(gain_map), MotionPhoto=len(VIDEO))
    first = with_segments(encoded("JPEG", xmp=xmp, **options), segment(2, GAIN_MAP_SEGMENT))
    return with_second_picture(first, gain_map, order=order) + VIDEO, gain_map


@pytest.mark.parametrize(("order", "progressive"), [(">", False), ("<", True)])
def test_a_gain_map_and_a_video_are_kept_where_readers_look(tmp_path, order, progressive):
    file, gain_map = ultra_hdr_with_video(order, progressive=progressive)
    (tmp_path / "a.jpg").write_bytes(file)
    output = correct_one(tmp_path / "a.jpg", exposure=1)
    assert pixels(output).mean() == pytest.approx(DIMMED * PICTURE.mean(), abs=1)
    file = output.read_bytes()
    assert file.endswith(b"\xff\xd9" + gain_map + VIDEO)
    assert GAIN_MAP_SEGMENT in file
    with Image.open(output) as photo:
        first, second = photo._getmp()[0xB002]
        start = photo.info["mpoffset"] + second["DataOffset"]
        assert (first["Size"], file[start : start + second["Size"]]) == (start, gain_map)
        items = ElementTree.fromstring(photo.info["xmp"]).iterfind(f".//*[@{ITEM}Length]")
        lengths = {item.get(f"{ITEM}Semantic"): int(item.get(f"{ITEM}Length")) for item in items}
        assert lengths == {"GainMap": len(gain_map), "MotionPhoto": len(VIDEO)}
        assert b'hdrgm:Version="1.0"' in photo.info["xmp"]


def test_another_format_does_not_declare_what_it_has_no_place_for(tmp_path):
    (tmp_path / "a.jpg").write_bytes(ultra_hdr_with_video()[0])
    options = "--calibration", write_calibration(tmp_path / "c.json", {"a.jpg": {}})
    summary = run("undo", tmp_path / "a.jpg", "-o", tmp_path / "out", *options, "--format", "png")
    assert "gain map, preview or video" in summary["notices"][0]["message"]
    with Image.open(tmp_path / "out/a.png") as photo:
        assert b"drone:Yaw" in photo.info["xmp"]
        assert not any(word in photo.info["xmp"] for word in (b"hdrgm", b"Item", b"MotionPhoto"))


def webp_with(addition):
    body = encoded("WEBP", lossless=True, xmp=XMP)[8:] + addition
    return b"RIFF" + struct.pack("<I", len(body)) + body


def before_the_pixels(addition):
    return with_segments(encoded("JPEG"), addition)


KEPT = {
    "trailer.jpg": (VIDEO, lambda piece: encoded("JPEG") + piece),
    "trailer.png": (VIDEO, lambda piece: encoded("PNG") + piece),
    "trailer.webp": (VIDEO, lambda piece: encoded("WEBP") + piece),
    "credentials.jpg": (segment(11, b"JP\0\1\0\0\0\1jumbc2pa"), before_the_pixels),
    "damaged_exif.jpg": (segment(1, b"Exif\0\0II*\0\xff\xff\0\0more"), before_the_pixels),
    "damaged_profile.jpg": (segment(2, b"ICC_PROFILE\0\2\2half"), before_the_pixels),
    "credentials.png": (chunk(b"caBX", b"jumb"), lambda piece: with_chunk(encoded("PNG"), piece)),
    "two_chunks.webp": (b"note\3\0\0\0one\0note\3\0\0\0two\0", webp_with),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_the_tool_does_not_understand_is_kept(tmp_path, name):
    piece, file_with = KEPT[name]
    (tmp_path / name).write_bytes(file_with(piece))
    correct(tmp_path / name, tmp_path, [name], exposure=1)
    output = tmp_path / "out" / name
    assert piece in output.read_bytes()
    if name != "damaged_exif.jpg":  # which Pillow warns of
        assert pixels(output).mean() == pytest.approx(DIMMED * PICTURE.mean(), abs=1)


def test_an_exif_block_that_ends_with_its_last_tag_is_read(tmp_path):
    block = b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<HHHII", 1, 0x0112, 3, 1, 6)
    (tmp_path / "a.jpg").write_bytes(before_the_pixels(segment(1, block)))
    with Image.open(correct_one(tmp_path / "a.jpg", exposure=1)) as photo:
        assert photo.getexif()[ExifTags.Base.Orientation] == 6


def test_a_palettes_background_colour_is_kept(tmp_path):
    photo = Image.new("P", (4, 4))
    photo.putpalette([100, 100, 100, 1, 2, 3])
    photo.save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes(
        with_chunk((tmp_path / "a.png").read_bytes(), chunk(b"bKGD", b"\1"))
    )
    correct(tmp_path / "a.png", tmp_path, ["a.png"], exposure=1)
    assert chunk(b"bKGD", b"\0\1\0\2\0\3") in (tmp_path / "out/a.png").read_bytes()


@pytest.mark.parametrize("is_big", [False, True])
@pytest.mark.parametrize("order", "<>")
def test_a_georeference_is_kept(tmp_path, is_big, order):
    tifffile = reader("tifffile")
    tags = {
        33550: ("d", (0.031, 0.031, 0.0)),
        33922: ("d", (0.0, 0.0, 0.0, 576690.123456789, 5188153.987654321, 0.0)),
        34735: ("H", (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32615)),
        34737: ("s", "WGS 84 / UTM zone 15N|"),
        42113: ("s", "0"),
        65000: ("Q" if is_big else "I", (7, 2**31)),
    }
    extras = [(tag, kind, len(value), value, True) for tag, (kind, value) in tags.items()]
    layout = {"bigtiff": is_big, "byteorder": order, "tile": (16, 16), "photometric": "rgb"}
    tifffile.imwrite(tmp_path / "a.tif", PICTURE, extratags=extras, iccprofile=PROFILE, **layout)
    correct(tmp_path / "a.tif", tmp_path, ["a.tif"], exposure=1)
    with tifffile.TiffFile(tmp_path / "out/a.tif") as file:
        page = file.pages.first
        assert {tag: page.tags[tag].value for tag in tags} == {t: v for t, (_, v) in tags.items()}
        assert page.iccprofile == PROFILE
        assert np.abs(page.asarray() - DIMMED * PICTURE).max() < 1


def write_map(path, picture, no_data):
    tags = [(42113, "s", 0, str(no_data), True)]
    model = "rgb" if picture.ndim == 3 else "minisblack"
    reader("tifffile").imwrite(path, picture, extratags=tags, photometric=model)


@pytest.mark.parametrize("channels", [slice(None), 0], ids=["rgb", "grey"])
@pytest.mark.parametrize(
    ("dtype", "white", "no_data", "exposure"),
    [
        (np.uint8, 255, 200, 1),
        (np.uint8, 255, 255, -3),
        (np.uint8, 255, 0, 20),
        (np.uint16, 65535, 65535, -3),
        (np.float32, 1, -9999, 1),
        (np.float32, 1, np.finfo(np.float32).min.item(), -1),
        (np.float32, 1, np.nan, 1),
    ],
)
def test_a_map_has_no_data_where_it_had_none_and_nowhere_else(
    tmp_path, dtype, white, no_data, exposure, channels
):
    picture = (PICTURE[..., channels] / 255 * white).astype(dtype)
    picture[:8] = no_data
    write_map(tmp_path / "a.tif", picture, no_data)
    correct(tmp_path / "a.tif", tmp_path, ["a.tif"], exposure=exposure)
    result = np.atleast_3d(reader("tifffile").imread(tmp_path / "out/a.tif"))
    is_empty = (np.isnan(result) | (result == no_data)).all(-1)
    assert is_empty[:8].all()
    assert not is_empty[8:].any()
    assert not np.array_equal(result[8:], np.atleast_3d(picture[8:]))


def test_a_map_is_skipped_if_the_outputs_depth_cannot_mark_its_gaps(tmp_path):
    (tmp_path / "maps").mkdir()
    for name, no_data in ("a.tif", -9999), ("b.tif", 0):
        write_map(tmp_path / "maps" / name, (PICTURE / 255).astype(np.float32), no_data)
    saved = write_calibration(tmp_path / "c.json", {"a.tif": {}, "b.tif": {}})
    options = "-o", tmp_path / "out", "--calibration", saved, "--format", "tiff"
    (skipped,) = run("apply", tmp_path / "maps", *options, code=SOME_SKIPPED)["skipped"]
    assert (skipped["photo"], "no-data value" in skipped["message"]) == ("a.tif", True)


def test_a_bigtiffs_exif_and_position_are_kept(tmp_path):
    exif = {ExifTags.Base.LensModel: "A long lens"}
    position = {ExifTags.GPS.GPSLatitude: (30.0, 19.0, 43.5)}
    directories = {ExifTags.IFD.Exif: exif, ExifTags.IFD.GPSInfo: position}
    Image.fromarray(PICTURE).save(tmp_path / "a.tif", big_tiff=True, tiffinfo=directories)
    correct(tmp_path / "a.tif", tmp_path, ["a.tif"], exposure=1)
    with Image.open(tmp_path / "out/a.tif") as photo:
        assert {tag: photo.getexif().get_ifd(tag) for tag in directories} == directories


def frames(form):
    others = [Image.fromarray(PICTURE // 2), Image.fromarray(PICTURE // 3)]
    return encoded(form, save_all=True, append_images=others)


def tiff_with_overview():
    stream = io.BytesIO()
    with reader("tifffile").TiffWriter(stream, bigtiff=True) as file:
        file.write(PICTURE, subifds=1)
        file.write(PICTURE[::2, ::2], subfiletype=1)
    return stream.getvalue()


def exr_of_two_parts():
    exr, stream = reader("OpenEXR"), io.BytesIO()
    exr.File([exr.Part({}, {"RGB": np.float32(PICTURE)}, name) for name in "ab"]).write(stream)
    return stream.getvalue()


def inks(form):
    stream = io.BytesIO()
    Image.fromarray(PICTURE).convert("CMYK").save(stream, form, icc_profile=PROFILE)
    return stream.getvalue()


SKIPPED = {
    "pages.tif": (lambda: frames("TIFF"), "further pages"),
    "overview.tif": (tiff_with_overview, "further pages or previews"),
    "layers.tif": (lambda: encoded("TIFF", tiffinfo={0x935C: b"8BIM" * 9}), "Photoshop layers"),
    "inks.tif": (lambda: inks("TIFF"), "CMYK profile"),
    "inks.jpg": (lambda: inks("JPEG"), "CMYK profile"),
    "stereo.jpg": (lambda: with_second_picture(*[encoded("JPEG")] * 2, 0x020002), "further views"),
    "animation.png": (lambda: frames("PNG"), "animated"),
    "animation.webp": (lambda: frames("WEBP"), "animated"),
    "private.png": (lambda: with_chunk(encoded("PNG"), chunk(b"prIV", b"data")), "prIV chunk"),
    "damaged.png": (lambda: with_chunk(encoded("PNG"), b"\0\0\0\1tEXta0000"), "damaged tEXt"),
    "parts.exr": (exr_of_two_parts, "several parts"),
}


@pytest.mark.parametrize("name", SKIPPED)
def test_a_file_that_cannot_be_kept_whole_is_named_and_skipped(tmp_path, name):
    make, cause = SKIPPED[name]
    photos = tmp_path / "photos"
    photos.mkdir()
    (photos / name).write_bytes(make())
    (photos / "plain.png").write_bytes(encoded("PNG"))
    images = {name: {"exposure": 1}, "plain.png": {"exposure": -1}}
    saved = "--calibration", write_calibration(tmp_path / "c.json", images)
    for command in "correct", "apply", "undo":
        (skipped,) = run(command, photos, "-o", tmp_path / command, *saved, code=SOME_SKIPPED)[
            "skipped"
        ]
        assert skipped["photo"] == name
        assert cause in skipped["message"]
        assert len(contents(tmp_path / command)) == 1


@pytest.mark.parametrize("between", ["exr", "png", "tiff"])
@pytest.mark.parametrize(("name", "form"), [("a.jpg", "png"), ("a.tif", "png"), ("a.jpg", "tif")])
def test_undo_and_apply_give_back_the_metadata(tmp_path, name, between, form):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.GPSInfo] = position = {ExifTags.GPS.GPSLatitude: (30.0, 19.0, 43.5)}
    if name == "a.tif":
        exif[ExifTags.Base.XMLPacket] = XMP
    Image.fromarray(PICTURE).save(
        tmp_path / name, exif=exif.tobytes(), xmp=XMP, icc_profile=PROFILE
    )
    saved = "--calibration", write_calibration(tmp_path / "c.json", {name: {}})
    run("undo", tmp_path / name, "-o", tmp_path / "light", *saved, "--format", between)
    summary = run("apply", tmp_path / "light", "-o", tmp_path / "out", *saved, "--format", form)
    assert summary["notices"] == []
    with Image.open(tmp_path / f"out/a.{form}") as photo:
        assert photo.getexif()[ExifTags.Base.Orientation] == 6
        assert photo.getexif().get_ifd(ExifTags.IFD.GPSInfo) == position
        assert b'drone:Yaw="+12.5"' in photo.info["xmp"]
        assert photo.info["icc_profile"] == PROFILE
