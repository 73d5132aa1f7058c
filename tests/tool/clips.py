"""Makes tiny videos with the ffmpeg program, and takes their frames with onepass-isp."""

import shutil
import subprocess

import numpy as np
import pytest

from photo_tool import correct

WIDTH, HEIGHT = 96, 64
H264 = "-c:v libx264 -crf 6 -pix_fmt yuv420p"
LOSSLESS = "-c:v ffv1"


def ffmpeg(*arguments, feed=b""):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")
    command = ["ffmpeg", "-v", "error", "-y", *map(str, arguments)]
    subprocess.run(command, input=feed, check=True)


def write_clip(path, frames, options=H264, *, rate=10, layout="rgb24", size=None):
    """`frames` is [count, height, width, 3], or any array of `layout` if `size` is given."""
    frames = np.asarray(frames)
    width, height = size or frames.shape[2:0:-1]
    path.parent.mkdir(parents=True, exist_ok=True)
    source = f"-f rawvideo -pix_fmt {layout} -s {width}x{height} -r {rate} -i -"
    ffmpeg(*source.split(), "-threads", 1, *options.split(), path, feed=frames.tobytes())
    return path


def numbered(count, sharp=()):
    """Grey frames whose mean level tells their number, with stripes that are crisp in `sharp`."""
    wave = np.sin((np.arange(WIDTH) + 0.5) * np.pi / 8)
    rows = [
        level_of(number) + 20 * (np.sign(wave) if number in sharp else wave)
        for number in range(1, count + 1)
    ]
    shape = count, HEIGHT, WIDTH, 3
    return np.broadcast_to(np.round(rows)[:, None, :, None], shape).astype(np.uint8)


def level_of(number):
    return 40 + 4 * (number % 45)


def take_frames(videos, folder, prefixes, *options, code=0, most=60):
    """Writes the frames to `folder`/out with their colours unchanged, and returns the summary."""
    names = [f"{prefix}_{number:06}.jpg" for prefix in prefixes for number in range(1, most + 1)]
    return correct(videos, folder, names, code=code, options=options)


def numbers_in(folder, prefix):
    return sorted(int(file.stem[-6:]) for file in folder.glob(f"{prefix}_??????.*"))
