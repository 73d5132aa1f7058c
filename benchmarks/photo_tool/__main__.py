"""Measures onepass-isp on a COLMAP scene, beside OpenCV and Hugin where they are installed."""

import argparse
import functools
import importlib.util
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.photo_tool import TOOL, speed
from benchmarks.photo_tool.scene import View, read_views, spread


def _run_tool(*arguments: str | Path) -> None:
    subprocess.run([TOOL, *arguments], check=True, capture_output=True)


def _contenders(photos: Path, model: Path, views: list[View]) -> dict[str, Callable[[Path], None]]:
    found: dict[str, Callable[[Path], None]] = {
        "onepass-isp": functools.partial(_run_tool, "correct", photos, "--colmap", model, "-o"),
        "onepass-isp, with no model": functools.partial(_run_tool, "correct", photos, "-o"),
    }
    if importlib.util.find_spec("cv2"):
        from benchmarks.photo_tool import peers

        even = [view.half(0) for view in views]
        for kind in peers.OPENCV_COMPENSATORS:
            found[f"OpenCV, {kind}"] = functools.partial(peers.opencv, kind, even, photos)
        if shutil.which("vig_optimize"):
            found["Hugin"] = functools.partial(peers.hugin, even, photos)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.photo_tool", description=__doc__)
    parser.add_argument("scene", type=Path, help="a folder with images/, of JPEGs, and sparse/0")
    scene = parser.parse_args().scene
    photos, model = scene / "images", scene / "sparse/0"
    if not (TOOL.exists() and photos.is_dir() and model.is_dir()):
        parser.error(f"it needs `make tool`, {photos} and {model}")
    views = read_views(model)
    print("| Correction | Spread | Seconds |\n| --- | --- | --- |")
    print(f"| None | {spread(views, photos):.4f} | |")
    for name, correct in _contenders(photos, model, views).items():
        with tempfile.TemporaryDirectory() as output:
            start = time.perf_counter()
            correct(Path(output))
            seconds = time.perf_counter() - start
            print(f"| {name} | {spread(views, Path(output)):.4f} | {seconds:.1f} |", flush=True)

    print(
        "\n| 24 megapixels | Decoding and encoding | With a fit | With a trainer's |\n"
        + "| --- " * 4
        + "|"
    )
    with tempfile.TemporaryDirectory() as work:
        calibration = Path(work, "calibration.json")
        _run_tool("fit", photos, "--colmap", model, "-o", calibration)
        for content in speed.CONTENTS:
            floor, *ours = speed.measure(content, photos, calibration, Path(work))
            ratios = " | ".join(f"{seconds / floor:.2f}" for seconds in ours)
            print(f"| {content} | {1e3 * floor:.0f} ms | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
