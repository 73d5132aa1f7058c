"""HEIC and AVIF files come back as they were but for their colours."""

import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from heif_files import Heic, box, first_box, heic, open_heic, size_box, versioned
from photo_tool import (
    DIMMED,
    SOME_SKIPPED,
    XMP,
    correct,
    correct_one,
    needs_tool,
    pixels,
    reader,
    rms,
    run,
    run_plainly,
    write_calibration,
)

pytestmark = needs_tool

Y, X = np.indices((128, 128))
PICTURE = np.uint8(np.dstack([60 + X * 0.8, 70 + Y * 0.7, 150 - X * 0.3 - Y * 0.3]))
SMALL = PICTURE[::2, ::2]
TILES = [PICTURE[y : y + 64, x : x + 64] for y in (0, 64) for x in (0, 64)]
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
POSITION = {ExifTags.GPS.GPSLatitude: (30.0, 19.0, 43.5)}


def exif_of(orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ExposureTime: 0.25}
    exif[ExifTags.IFD.GPSInfo] = POSITION
    return exif.tobytes()


def avif(picture, **options):
    stream = io.BytesIO()
    Image.fromarray(picture).save(stream, "AVIF", quality=95, speed=10, **options)
    return stream.getvalue()


def shown(path):
    """Upright pixels and metadata, by another reader."""
    if path.suffix == ".heic":
        file = open_heic(path)
        return np.array(file, float), file.info
    with Image.open(path) as photo:
        return np.array(ImageOps.exif_transpose(photo), float), photo.info


def undone(path, form):
    saved = write_calibration(path.parent / "c.json", {path.name: {}}, exponent=1)
    summary = run(
        "undo", path, "-o", path.parent / "light", "--calibration", saved, "--format", form
    )
    return path.parent / "light" / f"{path.stem}.{form}", summary["notices"]


@pytest.mark.parametrize(("name", "make"), [("a.heic", heic), ("a.avif", avif)])
def test_it_is_written_back_with_its_metadata(tmp_path, name, make):
    (tmp_path / name).write_bytes(
        make(PICTURE[:99, :71], exif=exif_of(6), xmp=XMP, icc_profile=PROFILE)
    )
    new, info = shown(correct_one(tmp_path / name, exposure=1))
    assert new.shape == (71, 99, 3)
    assert rms(new - DIMMED * shown(tmp_path / name)[0]) < 2
    exif = Image.Exif()
    exif.load(info["exif"])
    assert exif.get_ifd(ExifTags.IFD.GPSInfo) == POSITION
    assert exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.ExposureTime] == 0.125
    assert exif[ExifTags.Base.ProcessingSoftware] == "onepass-isp correct"
    assert b'drone:Yaw="+12.5"' in info["xmp"]
    assert info["icc_profile"] == PROFILE


@pytest.mark.parametrize("channels", [slice(None), 0], ids=["rgb", "grey"])
@pytest.mark.parametrize(("name", "make"), [("a.heic", heic), ("a.avif", avif)])
def test_alpha_stays_exactly_as_it_is(tmp_path, name, make, channels):
    picture = np.dstack([PICTURE[..., channels], np.uint8(X + Y)])
    options = {"mode": "RGBA" if picture.shape[2] == 4 else "LA"} if make is heic else {}
    (tmp_path / name).write_bytes(make(picture, **options))
    old, new = shown(tmp_path / name)[0], shown(correct_one(tmp_path / name, exposure=1))[0]
    assert np.array_equal(new[..., -1], old[..., -1])
    assert rms(new[..., :-1] - DIMMED * old[..., :-1]) < 2
    assert np.abs(pixels(undone(tmp_path / name, "png")[0])[..., -1] - old[..., -1]).max() <= 1


def test_ten_bits_stay_ten(tmp_path):
    deep = np.uint16(PICTURE) * 257
    (tmp_path / "a.heic").write_bytes(heic(deep, "RGB;16"))
    output = open_heic(correct_one(tmp_path / "a.heic", exposure=1), convert_hdr_to_8bit=False)
    assert output.info["bit_depth"] == 10
    assert rms(np.array(output) - DIMMED * deep) < 257
    codecs = reader("imagecodecs")
    (tmp_path / "a.avif").write_bytes(codecs.avif_encode(deep >> 6, 95, speed=10, bitspersample=10))
    output = codecs.avif_decode(correct_one(tmp_path / "a.avif", exposure=1).read_bytes())
    assert rms(output - DIMMED * (deep >> 6)) < 4


@pytest.mark.parametrize(
    ("primaries", "transfer", "is_full"), [(12, 13, 1), (9, 16, 0), (9, 18, 1)]
)
def test_colour_codes_are_kept_and_become_a_profile_elsewhere(
    tmp_path, primaries, transfer, is_full
):
    codes = {"color_primaries": primaries, "transfer_characteristics": transfer}
    codes |= {"matrix_coefficients": 9, "full_range_flag": is_full}
    (tmp_path / "a.heic").write_bytes(heic(PICTURE, save_nclx_profile=True, **codes))
    new, info = shown(correct_one(tmp_path / "a.heic", exposure=0.2))
    assert codes.items() <= info["nclx_profile"].items()
    darkening = shown(tmp_path / "a.heic")[0] - new
    assert 1 < darkening.mean() < 10
    assert darkening.std() < 4
    light, _ = undone(tmp_path / "a.heic", "png")
    run("apply", light, "-o", tmp_path / "back", "--calibration", tmp_path / "c.json")
    _, info = shown(tmp_path / "back/a.png")
    red = ImageCms.ImageCmsProfile(io.BytesIO(info["icc_profile"])).profile.red_colorant[0][0]
    assert red == pytest.approx({12: 0.515, 9: 0.673}[primaries], abs=0.002)


def phone_photo():
    """A turned grid with a thumbnail, depth, and a gain map as iOS 18 stores it."""
    file, turn = Heic(), box(b"irot", b"\3")
    photo = file.add_grid(TILES, 2, (120, 100), turn)
    file.refer(b"thmb", file.add_picture(PICTURE[:64, :76], turn), photo)
    maps = []
    for purpose in b"urn:mpeg:hevc:2015:auxid:2", b"urn:com:apple:photo:2020:aux:hdrgainmap":
        kind = versioned(b"auxC", purpose, b"\0")
        maps.append(file.add_picture(SMALL[..., len(maps)], kind, turn, hidden=True))
    bright = file.add(b"tmap", bytes(62), size_box(100, 120))
    file.refer(b"dimg", bright, photo, maps[1])
    file.refer(b"auxl", maps[0], photo, bright)
    file.refer(b"auxl", maps[1], photo)
    file.refer(b"cdsc", file.add(b"Exif", b"\0\0\0\6" + exif_of(6), hidden=True), photo, bright)
    return file, [file.items[number - 1][1] for number in maps]


def test_a_phones_photo_is_corrected_and_keeps_its_depth_gain_map_and_video(tmp_path):
    file, maps = phone_photo()
    video = box(b"mpvd", box(b"ftyp", b"mp42"), bytes(range(99)))
    note = b"MotionPhoto_Datampv2"
    trailer = video + box(b"sefd", note, struct.pack(">I", len(file.bytes()) + 8))
    (tmp_path / "a.heic").write_bytes(file.bytes() + trailer)
    output = correct_one(tmp_path / "a.heic", exposure=1)
    new, info = shown(output)
    assert rms(new - DIMMED * np.rot90(PICTURE[:100, :120], -1)) < 2
    assert len(info["depth_images"]) == len(info["thumbnails"]) == 1
    written = output.read_bytes()
    assert all(piece in written for piece in [*maps, b"tmap", b"hdrgainmap", video])
    assert written.endswith(note + struct.pack(">I", written.index(video) + 8))
    (notice,) = undone(tmp_path / "a.heic", "png")[1]
    assert all(name in notice["message"] for name in ("depth map", "gain map", "video"))


def test_a_thumbnail_shows_the_new_picture(tmp_path):
    file = Heic()
    file.add_picture(PICTURE)
    file.refer(b"thmb", file.add_picture(255 - SMALL), 1)
    (tmp_path / "a.heic").write_bytes(file.bytes())
    written = correct_one(tmp_path / "a.heic", exposure=1).read_bytes()
    written = written.replace(versioned(b"pitm", b"\0\1"), versioned(b"pitm", b"\0\2"))
    (tmp_path / "thumbnail.heic").write_bytes(written.replace(b"thmb", b"none"))
    assert rms(shown(tmp_path / "thumbnail.heic")[0] - DIMMED * SMALL) < 3


@pytest.mark.parametrize("quarters", range(4))
@pytest.mark.parametrize("mirror", [b"", b"\0", b"\1"])
def test_in_another_format_it_is_turned_once_as_its_own_boxes_say(tmp_path, quarters, mirror):
    """A grid that repeats a tile cannot be written back. Its EXIF gives another orientation."""
    crop = box(b"clap", struct.pack(">8i", 100, 1, 40, 1, 6, 1, -4, 1))
    turns = [box(b"irot", bytes([quarters]))] + ([box(b"imir", mirror)] if mirror else [])
    file = Heic()
    grid = file.add(
        b"grid", struct.pack(">4B2H", 0, 0, 0, 1, 128, 64), size_box(128, 64), crop, *turns
    )
    file.refer(b"dimg", grid, *[file.add_picture(SMALL, hidden=True)] * 2)
    file.refer(b"cdsc", file.add(b"Exif", b"\0\0\0\6" + exif_of(3)), grid)
    (tmp_path / "a.heic").write_bytes(file.bytes())
    correct(tmp_path / "a.heic", tmp_path, ["a.heic"], exposure=1)
    stored = DIMMED * np.hstack([SMALL, SMALL])[8:48, 20:120]
    assert rms(pixels(tmp_path / "out/a.jpg") - stored) < 3
    upright = (
        np.flip(np.rot90(stored, quarters), mirror[0]) if mirror else np.rot90(stored, quarters)
    )
    assert rms(shown(tmp_path / "out/a.jpg")[0] - upright) < 3


def test_a_decoder_prints_nothing_about_damaged_data(tmp_path):
    file = avif(PICTURE)
    data = first_box(file, b"mdat")[8:]
    (tmp_path / "a.avif").write_bytes(file.replace(data, bytes(len(data))))
    saved = write_calibration(tmp_path / "c.json", {"a.avif": {}})
    result = run_plainly(
        "undo", tmp_path / "a.avif", "-o", tmp_path / "out", "--calibration", saved
    )
    assert "damaged" in result.stderr
    assert "OBU" not in result.stderr


def built(add):
    file = Heic()
    add(file)
    return file.bytes()


def with_larger_av1():
    file = avif(np.zeros((600, 600, 3), np.uint8))
    return file.replace(first_box(file, b"ispe"), size_box(16, 16))


SKIPPED = {
    "huge.heic": (
        lambda: built(lambda f: f.add_picture(SMALL, size=(2**15, 2**15))),
        "over the limit",
    ),
    "grid.heic": (lambda: built(lambda f: f.add_grid(TILES, 2, (2**15, 2**15))), "over the limit"),
    "tiles.heic": (
        lambda: built(lambda f: f.add_grid(TILES, 2, (99, 99), tile_size=(2**14, 2**14))),
        "do not fit its grid",
    ),
    "claim.heic": (
        lambda: built(lambda f: f.add_picture(np.tile(SMALL, (4, 4, 1)), size=(64, 64))),
        "larger than its header says",
    ),
    "claim.avif": (with_larger_av1, "damaged"),
    "cut.heic": (lambda: heic(PICTURE)[:-20], "cut short"),
    "cut.avif": (lambda: avif(PICTURE)[:-20], "cut short"),
    "burst.heic": (
        lambda: built(lambda f: [f.add_picture(tile) for tile in TILES[:2]]),
        "further pictures",
    ),
    "animation.avif": (
        lambda: avif(SMALL, save_all=True, append_images=[Image.fromarray(SMALL // 2)]),
        "animation",
    ),
}


def test_what_cannot_be_read_or_kept_whole_is_named(tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for name, (make, _) in SKIPPED.items():
        (photos / name).write_bytes(make())
    (photos / "plain.heic").write_bytes(heic(SMALL))
    summary = correct(photos, tmp_path, [*SKIPPED, "plain.heic"], code=SOME_SKIPPED, exposure=1)
    causes = {skipped["photo"]: skipped["message"] for skipped in summary["skipped"]}
    assert causes.keys() == SKIPPED.keys()
    for name, (_, cause) in SKIPPED.items():
        assert cause in causes[name]
