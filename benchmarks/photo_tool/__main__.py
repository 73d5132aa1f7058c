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

from benchmarks.photo_tool import TOOL, cost, large_sets, speed
from benchmarks.photo_tool.scene import View, newly_clipped, read_views, spread


def _run_tool(*arguments: str | Path) -> None:
    subprocess.run([TOOL, *arguments], check=True, capture_output=True)


def _contenders(
    photos: Path, model: Path, views: list[View], has_peers: bool
) -> dict[str, Callable[[Path], None]]:
    found: dict[str, Callable[[Path], None]] = {
        "onepass-isp": functools.partial(_run_tool, "correct", photos, "--colmap", model, "-o"),
        "onepass-isp, with no model": functools.partial(_run_tool, "correct", photos, "-o"),
    }
    if has_peers and importlib.util.find_spec("cv2"):
        from benchmarks.photo_tool import peers

        even = [view.half(0) for view in views]
        for kind in peers.OPENCV_COMPENSATORS:
            found[f"OpenCV, {kind}"] = functools.partial(peers.opencv, kind, even, photos)
        if shutil.which("vig_optimize"):
            found["Hugin"] = functools.partial(peers.hugin, even, photos)
    return found


def _print_heading(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n{'| --- ' * len(titles)}|")


def _print_agreement(photos: Path, model: Path, has_peers: bool) -> None:
    views = read_views(model)
    _print_heading("Correction", "Spread", "Newly clipped in the worst photo", "Seconds")
    print(f"| None | {spread(views, photos):.4f} | | |")
    for name, correct in _contenders(photos, model, views, has_peers).items():
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder)
            start = time.perf_counter()
            correct(output)
            seconds = time.perf_counter() - start
            figures = f"{spread(views, output):.4f} | {newly_clipped(views, photos, output):.2%}"
            print(f"| {name} | {figures} | {seconds:.1f} |", flush=True)


def _print_fitting(photos: Path, other: Path | None) -> None:
    _print_heading("Fitting with no model", "CPU time a photo", "Times as long", "Peak memory")
    costs = {tool: cost.of_fitting(tool, photos) for tool in (TOOL, other) if tool}
    for tool, own in costs.items():
        figures = f"{own.milliseconds_a_photo:.0f} ms | {own.seconds / costs[TOOL].seconds:.1f}"
        print(f"| {tool} | {figures} | {own.peak_bytes / 1e6:.0f} MB |", flush=True)


def _print_growth(photos: Path, largest: int) -> None:
    _print_heading("Generated set", "Photos", "CPU time a photo", "Peak memory", "Disagreement")
    for name, write, most in (
        ("Survey", large_sets.write_survey, largest),
        ("Time-lapse", large_sets.write_time_lapse, largest * 2 // 3),
    ):
        for count in most // 10, most:
            with tempfile.TemporaryDirectory() as folder:
                write(photos, count, Path(folder))
                own = cost.of_fitting(TOOL, Path(folder))
            figures = f"{own.milliseconds_a_photo:.0f} ms | {own.peak_bytes / 1e6:.0f} MB"
            change = "{before:.3f} to {after:.3f}".format(**own.summary["fit"]["disagreement"])
            print(f"| {name} | {count} | {figures} | {change} |", flush=True)


def _print_applying(photos: Path, model: Path, work: Path) -> None:
    _print_heading("24 megapixels", "Decoding and encoding", "With a fit", "With a trainer's")
    calibration = work / "calibration.json"
    _run_tool("fit", photos, "--colmap", model, "-o", calibration)
    for content in speed.CONTENTS:
        floor, *ours = speed.measure(content, photos, calibration, work)
        ratios = " | ".join(f"{seconds / floor:.2f}" for seconds in ours)
        print(f"| {content} | {1e3 * floor:.0f} ms | {ratios} |", flush=True)


def main() -> None:
    tables = ["agreement", "peers", "fitting", "growth", "applying"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.photo_tool", description=__doc__)
    parser.add_argument("scene", type=Path, help="a folder with images/, of JPEGs, and sparse/0")
    parser.add_argument("--only", nargs="+", choices=tables, default=tables, help="what to measure")
    parser.add_argument("--against", type=Path, help="another onepass-isp, whose fit is timed too")
    parser.add_argument("--photos", type=int, default=3000, help="in the largest generated set")
    options = parser.parse_args()
    photos, model = options.scene / "images", options.scene / "sparse/0"
    if not (TOOL.exists() and photos.is_dir() and model.is_dir()):
        parser.error(f"it needs `make tool`, {photos} and {model}")
    if options.photos < 30:
        parser.error("--photos must be at least 30")
    with tempfile.TemporaryDirectory() as work:
        if {"agreement", "peers"} & set(options.only):
            _print_agreement(photos, model, "peers" in options.only)
        if "fitting" in options.only:
            _print_fitting(photos, options.against)
        if "growth" in options.only:
            _print_growth(photos, options.photos)
        if "applying" in options.only:
            _print_applying(photos, model, Path(work))


if __name__ == "__main__":
    main()
