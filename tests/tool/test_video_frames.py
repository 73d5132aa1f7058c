"""A frame looks as a player shows it, and carries what its video says of the camera."""

import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

from clips import H264, HEIGHT, LOSSLESS, WIDTH, take_frames, write_clip
from photo_tool import linear_of, needs_tool, pixels

pytestmark = needs_tool

COLOURS = np.array([[200, 60, 40], [50, 170, 70], [60, 80, 210], [16, 16, 16], [240, 240, 240]])
LUMA = {"bt470bg": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020nc": (0.2627, 0.0593)}
SRGB_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)


def write_bars(path, signal, matrix, options="", *, is_full=False, bits=8):
    """A bar for each row of `signal`, which is RGB from 0 to 1, turned into YCbCr here."""
    red, blue = LUMA[matrix]
    luma = signal @ [red, 1 - red - blue, blue]
    chroma = [(signal[:, 2] - luma) / (2 - 2 * blue), (signal[:, 0] - luma) / (2 - 2 * red)]
    planes = [255 * luma if is_full else 16 + 219 * luma]
    planes += [128 + (255 if is_full else 224) * plane for plane in chroma]
    codes = np.round(np.array(planes) * 2 ** (bits - 8)).astype("u1" if bits == 8 else "<u2")
    frame = codes.repeat(16, axis=1)[:, None].repeat(16, axis=1)
    options += f" {LOSSLESS} -colorspace {matrix} -color_range {'pc' if is_full else 'tv'}"
    layout = "yuv444p" if bits == 8 else "yuv444p10le"
    write_clip(path, frame, options, layout=layout, size=(16 * len(signal), 16))


def first_frames(folder):
    prefixes = [file.stem for file in (folder / "in").iterdir()]
    summary = take_frames(folder / "in", folder, prefixes, most=1)
    frames = {prefix: pixels(folder / f"out/{prefix}_000001.jpg") for prefix in prefixes}
    return frames, [notice["message"] for notice in summary["notices"]]


def test_range_and_matrix_are_respected(tmp_path):
    for matrix in LUMA:
        for is_full in False, True:
            path = tmp_path / f"in/{matrix}-{is_full}.mkv"
            write_bars(path, COLOURS / 255, matrix, "-color_primaries bt709", is_full=is_full)
    for name, frame in first_frames(tmp_path)[0].items():
        assert np.abs(frame[8, 8::16] - COLOURS).max() <= 3, name


def pq_of(nits):
    power = (nits / 10000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg_of(nits):
    luminance = nits @ [0.2627, 0.6780, 0.0593] / 1000
    scene = nits / 1000 * luminance[:, None] ** (1 / 1.2 - 1)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def test_hdr_takes_one_curve_and_clips_no_highlight(tmp_path):
    colours, greys = COLOURS[:4], [203, 400, 600, 990]
    shown = linear_of(colours / 255)
    light = 300 * shown / np.sqrt(1 - shown**2)  # the inverse of the curve in the manual
    nits = np.vstack([light @ SRGB_TO_BT2020.T, np.outer(greys, [1] * 3)])
    for name, curve, signal in ("pq", "smpte2084", pq_of), ("hlg", "arib-std-b67", hlg_of):
        options = f"-color_primaries bt2020 -color_trc {curve}"
        write_bars(tmp_path / f"in/{name}.mkv", signal(nits), "bt2020nc", options, bits=10)
    frames, notices = first_frames(tmp_path)
    assert sum("tone-mapped" in notice for notice in notices) == 2
    for name, frame in frames.items():
        bars = frame[8, 8::16]
        assert np.abs(bars[:4] - colours).max() <= 3, name
        assert np.abs(bars[4:] - np.array([197, 231, 243, 250])[:, None]).max() <= 2, name


def test_every_rotation_and_mirror_is_applied(tmp_path):
    picture = COLOURS[:4].reshape(2, 2, 3).repeat(HEIGHT // 2, axis=0).repeat(WIDTH // 2, axis=1)
    data = write_clip(tmp_path / "plain.mp4", [picture.astype(np.uint8)]).read_bytes()
    turns = {
        (1, 0, 0, 1): picture,
        (0, 1, -1, 0): np.rot90(picture, -1),  # a phone held upright
        (-1, 0, 0, -1): np.rot90(picture, 2),
        (0, -1, 1, 0): np.rot90(picture),
        (-1, 0, 0, 1): picture[:, ::-1],
        (1, 0, 0, -1): picture[::-1],
        (0, 1, 1, 0): picture.transpose(1, 0, 2),
        (0, -1, -1, 0): np.rot90(picture, 2).transpose(1, 0, 2),
    }
    (tmp_path / "in").mkdir()
    for index, (a, b, c, d) in enumerate(turns):
        turned = bytearray(data)
        entries = (entry << 16 for entry in (a, b, 0, c, d))
        struct.pack_into(">5i", turned, data.index(b"tkhd") + 44, *entries)
        (tmp_path / f"in/{index}.mp4").write_bytes(turned)
    frames, _ = first_frames(tmp_path)
    for index, expected in enumerate(turns.values()):
        corners = np.ix_([0, -1], [0, -1])
        assert np.abs(frames[str(index)] - expected)[corners].max() <= 4, index


def test_pixels_become_square_and_fields_are_not_mixed(tmp_path):
    combed = np.zeros((1, HEIGHT, WIDTH, 3), np.uint8)
    combed[:, 0::2, : WIDTH // 2] = combed[:, 1::2, WIDTH // 2 :] = 200
    write_clip(tmp_path / "in/fields.mp4", combed, H264 + " -flags +ildct+ilme -top 1")
    write_clip(tmp_path / "in/wide.mp4", combed[:, ::2], H264 + " -vf setsar=4/3")
    frames, notices = first_frames(tmp_path)
    assert sum("interlaced" in notice for notice in notices) == 1
    assert frames["fields"].shape == (HEIGHT, WIDTH, 3)
    assert frames["wide"].shape == (HEIGHT // 2, WIDTH * 4 // 3, 3)
    for frame in frames.values():
        middle = frame.shape[1] // 2
        assert frame[:, : middle - 4].min() > 190
        assert frame[:, middle + 4 :].max() < 10


@pytest.mark.parametrize(
    ("tags", "time", "offset"),
    [
        (
            {
                "com.apple.quicktime.make": "Maker",
                "com.apple.quicktime.model": "Phone",
                "com.apple.quicktime.creationdate": "2023-12-31T23:59:59+0530",
                "com.apple.quicktime.location.ISO6709": "-335124.48+1511255.08+012.500/",
            },
            "2024:01:01 00:00:00",
            "+05:30",
        ),
        (
            {
                "com.android.manufacturer": "Maker",
                "com.android.model": "Phone",
                "creation_time": "2022-05-04T03:02:01Z",
                "location": "-33.8568+151.2153+12.5/",
            },
            "2022:05:04 03:02:02",
            "+00:00",
        ),
    ],
)
def test_camera_time_and_place_become_exif(tmp_path, tags, time, offset):
    options = "".join(f" -metadata {key}={value}" for key, value in tags.items())
    frames = np.zeros((2, 16, 16, 3), np.uint8)
    options += f" {H264} -movflags use_metadata_tags"
    take_frames(write_clip(tmp_path / "a.mov", frames, options, rate=0.8), tmp_path, ["a"])
    with Image.open(tmp_path / "out/a_000002.jpg") as frame:
        exif = frame.getexif()
    tag, photo, gps = (
        ExifTags.Base,
        exif.get_ifd(ExifTags.IFD.Exif),
        exif.get_ifd(ExifTags.IFD.GPSInfo),
    )
    assert (exif[tag.Make], exif[tag.Model]) == ("Maker", "Phone")
    assert (photo[tag.DateTimeOriginal], photo[tag.SubsecTimeOriginal]) == (time, "250")
    assert photo[tag.OffsetTimeOriginal] == offset
    degrees = [np.array(gps[key], float) @ [1, 1 / 60, 1 / 3600] for key in (2, 4)]
    assert (gps[1], gps[3], gps[6]) == ("S", "E", 12.5)
    assert degrees == pytest.approx([33.8568, 151.2153], abs=2e-5)
