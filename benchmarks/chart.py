"""Draws onepass's speed-up over the fastest peer measured, from `python -m benchmarks`' JSON."""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import matplotlib
from matplotlib.figure import Figure
from matplotlib.transforms import blended_transform_factory

# The harness's names are repeated here, so that drawing needs neither torch nor a build.
OURS = "onepass"
FLOOR = "bare products"
FORWARD = ", forward alone"
TRL = "TRL's SFTTrainer"

_Parsed = TypeVar("_Parsed")


@dataclass(frozen=True)
class Work:
    case: str
    title: str
    size: str


# Their cases are keys of the record.
WHOLE_STEPS = (
    Work("training_step", "Fine-tuning step", "Llama-3.2-1B in Trainer, with one line"),
    Work("splatting_step", "Splatting step", "A real scene, halfway through training"),
)
PARTS = (
    Work("linear loss 8192x4096x128256", "Head and loss", "8,192 x 4,096 x 128,256, with backward"),
    Work("linear loss 16384x896x151936", "Head and loss", "16,384 x 896 x 151,936, with backward"),
    Work(
        f"linear loss 16384x896x151936{FORWARD}",
        "Head and loss",
        "16,384 x 896 x 151,936, forward alone",
    ),
    Work("distillation, forward KL", "Distillation", "Both heads and their KL, with backward"),
    Work("cross-entropy 8192x128256 bfloat16", "Cross-entropy", "8,192 x 128,256, with backward"),
    Work(
        "clip + AdamW 146 tensors 1,236M bfloat16", "Clipping and AdamW", "Llama-3.2-1B in bfloat16"
    ),
    Work("camera 3840x2160 float32 RGB", "Camera model", "3840 x 2160, with backward"),
    Work("photometric loss 1920x1080", "L1 + SSIM", "1920 x 1080, with backward"),
)
WORKS = WHOLE_STEPS + PARTS

_TIMES = "\N{MULTIPLICATION SIGN}"
_INK, _FAINT_INK = "#1f2328", "#59636e"
_WHOLE, _PART, _SLOWER = "#1c4f8a", "#79a9dc", "#9aa4af"
# In inches: the picture's width, a row's height, the margins, and where each column starts.
_WIDTH, _ROW, _TOP, _BOTTOM = 9.6, 0.46, 0.5, 0.5
_WORK_X, _BARS_X, _BARS_END_X, _OURS_X, _PEER_X = 0.2, 2.9, 6.5, 6.6, 7.8
_STYLE: dict[Any, Any] = {
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.fonttype": "none",
    "svg.hashsalt": OURS,
    "text.color": _INK,
    "text.parse_math": False,
}


@dataclass(frozen=True)
class Bar:
    work: Work
    time: float
    peer: str
    peer_time: float
    is_wall_time: bool

    @property
    def speed_up(self) -> float:
        return self.peer_time / self.time


def bars_of(record: dict[str, Any]) -> list[Bar]:
    """One for each work that has a time for both onepass and a peer."""
    times: dict[str, dict[str, float]] = {}
    by_wall_time = set()
    for row in record["measurements"]:
        times.setdefault(row["case"], {})[row["contender"]] = row["timing"]["seconds"]
        if row["timing"]["launches"] is None:  # on a CPU
            by_wall_time.add(row["case"])
    for row in record["linear_loss"]:
        name = row["contender"].removesuffix(FORWARD)
        case = row["case"] + row["contender"].removeprefix(name)
        times.setdefault(case, {})[name] = row["wall_seconds"]
        by_wall_time.add(case)
    for work in WHOLE_STEPS:
        # TRL's step is other work, since it checkpoints the layers.
        rows = [row for row in record[work.case] if row["contender"] != TRL]
        times[work.case] = {row["contender"]: row["wall_seconds"] for row in rows}
        by_wall_time.add(work.case)

    bars = []
    for work in WORKS:
        own = times.get(work.case, {})
        peers = [name for name in own if name != FLOOR and not name.startswith(OURS)]
        if OURS in own and peers:
            peer = min(peers, key=own.__getitem__)
            name = peer.partition(", chunks")[0].removesuffix(", no camera model")
            bars.append(Bar(work, own[OURS], name, own[peer], work.case in by_wall_time))
    return bars


def _duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:,.{2 if seconds < 1e-2 else 1}f} ms"


def _clock(bars: list[Bar]) -> str:
    return "Wall time" if all(bar.is_wall_time for bar in bars) else "Wall time, or GPU time with *"


def _figure(bars: list[Bar], machine: str) -> Figure:
    height = _TOP + _ROW * len(bars) + _BOTTOM
    figure = Figure(figsize=(_WIDTH, height), facecolor="white")
    extent = (_BARS_END_X - _BARS_X) / _WIDTH, _ROW * len(bars) / height
    axes = figure.add_axes((_BARS_X / _WIDTH, _BOTTOM / height, *extent))
    axes.set_axis_off()
    axes.set_ylim(len(bars) - 0.5, -0.5)
    longest = max(1, *(bar.speed_up for bar in bars))
    axes.set_xlim(0, 1.2 * longest)  # with room for its label
    axes.axvline(1, color=_INK, linewidth=0.7, linestyle=(0, (2, 2)))
    inches_and_rows = blended_transform_factory(figure.dpi_scale_trans, axes.transData)

    def write(x: float, row: float, text: str, *, is_faint: bool = False) -> None:
        size, color = (8.5, _FAINT_INK) if is_faint else (10, _INK)
        axes.text(x, row, text, size=size, color=color, va="baseline", transform=inches_and_rows)

    write(_BARS_X, -0.8, "Speed-up over the fastest peer measured")
    write(_OURS_X, -0.8, OURS)
    write(_PEER_X, -0.8, "That peer")
    for row, bar in enumerate(bars):
        color = _WHOLE if bar.work in WHOLE_STEPS else _PART
        axes.barh(row, bar.speed_up, 0.6, color=color if bar.speed_up >= 1 else _SLOWER)
        label = f"{bar.speed_up:.{2 if bar.speed_up < 2 else 1}f}{_TIMES}"
        axes.text(max(bar.speed_up, 1) + 0.015 * longest, row + 0.1, label, size=10, weight="bold")
        write(_WORK_X, row - 0.04, bar.work.title)
        write(_WORK_X, row + 0.3, bar.work.size.replace(" x ", f" {_TIMES} "), is_faint=True)
        for x, time in zip(
            (_OURS_X, _PEER_X), map(_duration, (bar.time, bar.peer_time)), strict=True
        ):
            write(x, row - 0.04, time if bar.is_wall_time else f"{time}*")
        write(_PEER_X, row + 0.3, bar.peer, is_faint=True)
    caption = f"{machine}. {_clock(bars)}. Dark bars are whole steps. Dashes mark equal speed."
    write(_WORK_X, len(bars) + 0.2, caption, is_faint=True)
    return figure


def draw(bars: list[Bar], machine: str, path: Path) -> None:
    """The same bars give the same bytes, whatever the date or the user's matplotlibrc."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        metadata = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
        _figure(bars, machine).savefig(path, dpi=150, metadata=metadata)


def _read(path: Path, expected: str, parse: Callable[[dict[str, Any]], _Parsed]) -> _Parsed:
    try:
        return parse(json.loads(path.read_bytes()))
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}")
    except (KeyError, TypeError, ValueError) as error:
        sys.exit(f"{path} is not {expected}: {error!r}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("record", type=Path, help="such as output/benchmarks-cuda.json")
    parser.add_argument("chart", type=Path, help="an .svg or .png file to write")
    args = parser.parse_args(arguments)
    if args.chart.suffix not in (".svg", ".png"):
        parser.error(f"{args.chart} must end in .svg or .png")

    bars, machine = _read(
        args.record,
        "the JSON of python -m benchmarks",
        lambda record: (bars_of(record), f"{record['hardware']}, torch {record['torch']}"),
    )
    drawn = {bar.work for bar in bars}
    missing = "".join(f"\n  {work.case}" for work in WORKS if work not in drawn)
    if not bars:
        sys.exit(f"{args.record} times none of these for both onepass and a peer:{missing}")
    if missing:
        print(f"Left out, with no time for onepass or for a peer:{missing}", file=sys.stderr)
    try:
        draw(bars, machine, args.chart)
    except OSError as error:
        sys.exit(f"Cannot write {args.chart}: {error.strerror}")


if __name__ == "__main__":
    main()
