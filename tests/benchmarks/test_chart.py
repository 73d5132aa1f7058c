import dataclasses
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
import torch

from benchmarks import cases, chart, harness, linear_loss, loss_cases, module_cases

CAMERA, NORM = "camera 3840x2160 float32 RGB", "norm 146 tensors 1,236M bfloat16"
HEAD = "linear loss 8192x4096x128256"
DOCS = Path(__file__).parents[2] / "docs"


def record_of(times, launches=1):
    """Made-up seconds, for each case and contender, in the harness's own rows."""
    record = {"hardware": "A made-up GPU", "torch": "2.0", "measurements": [], "linear_loss": []}
    for case, own in times.items():
        for name, seconds in own.items():
            if case == HEAD:
                row = linear_loss.HeadMeasurement(case, name, seconds, 1, 1, 0, 0)
            else:
                timing = harness.Timing(seconds, 9 * seconds, launches)
                row = harness.Measurement(case, name, timing, 1, 1, 0, True)
            record["linear_loss" if case == HEAD else "measurements"].append(
                dataclasses.asdict(row)
            )
    return record


def drawn(record, folder, *options):
    (folder / "run.json").write_text(json.dumps(record))
    chart.main([str(folder / "run.json"), str(folder / "speed.svg"), *options])
    return (folder / "speed.svg").read_bytes()


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]


@pytest.fixture
def record():
    heads = {"bare products": 0.03, "onepass": 0.04, "onepass, frozen head": 0.02, "Liger": 0.038}
    return record_of(
        {
            CAMERA: {"onepass": 2e-4, "torch eager": 1e-2, "PPISP": 1.5e-3},
            HEAD: heads,
            NORM: {"onepass": 1e-3},
            "invert 1920x1080": {"onepass": 1e-5, "torch eager": 1e-3},
        }
    )


def test_each_work_is_set_against_its_fastest_peer(record):
    bars = [(bar.work.case, bar.peer, bar.speed_up) for bar in chart.bars_of(record)]
    assert bars == [(CAMERA, "PPISP", pytest.approx(7.5)), (HEAD, "Liger", pytest.approx(0.95))]


def test_the_chart_has_the_times_and_the_hardware_as_text(record, tmp_path, capsys):
    written = texts(drawn(record, tmp_path))
    assert {"200 µs", "1.50 ms", "PPISP", "0.95\N{MULTIPLICATION SIGN}"} <= set(written)
    assert written[-2].startswith("A made-up GPU, torch 2.0. GPU time, but wall time for the head")
    assert written[-1] == "quack, which can be faster at the head and loss, was not measured."
    assert "L2 norm" not in written
    assert NORM in capsys.readouterr().err


def test_quacks_times_replace_the_heads_slower_peers(record, tmp_path):
    row = {"title": "Head and loss", "size": "2 x 3", "onepass": 1.25, "quack": 1}
    path = tmp_path / "quack.json"
    path.write_text(json.dumps({"machine": "another GPU", "times_over_floor": [row]}))
    written = texts(drawn(record, tmp_path, "--quack", str(path)))
    times = "\N{MULTIPLICATION SIGN}"
    assert {"PPISP", "quack", f"0.80{times}", f"1.25{times} floor"} <= set(written)
    assert "Liger" not in written
    assert "from a separate run: another GPU." in written[-1]

    path.write_text(json.dumps(record))
    with pytest.raises(SystemExit, match="is not a record of times against quack"):
        drawn(record, tmp_path, "--quack", str(path))


def test_the_readmes_chart_and_the_manual_give_the_recorded_times_against_quack():
    bars = chart.with_quack([], json.loads((DOCS / "quack.json").read_bytes()))
    written = "|".join(texts((DOCS / "speed.svg").read_bytes()))
    table = (DOCS / "benchmarks.md").read_text("utf-8").partition("### Against quack")[2]
    times = "\N{MULTIPLICATION SIGN}"
    assert bars
    for bar in bars:
        ours, theirs = f"{bar.time:.2f}", f"{bar.peer_time:.2f}"
        size = bar.work.size.replace(" x ", f" {times} ")
        assert f"{size}|{ours}{times} floor|{theirs}{times} floor|quack" in written
        shape = size.rpartition(", ")[0]
        assert re.search(rf"^\| {shape} .*\| {ours}[^|]*\| {theirs}", table, re.M)


def test_a_cpus_times_are_called_wall_times(tmp_path):
    record = record_of({CAMERA: {"onepass": 0.1, "torch eager": 1}}, launches=None)
    assert ". Wall time." in texts(drawn(record, tmp_path))[-2]


def test_the_same_record_gives_the_same_bytes(record, tmp_path):
    first = drawn(record, tmp_path)
    with matplotlib.rc_context({"savefig.transparent": True, "font.family": "serif"}):
        assert drawn(record, tmp_path) == first
    assert b"fill: #ffffff" in first
    assert len(first) < 20_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (record_of({NORM: {"onepass": 1e-3}}), "times none of these for both onepass and a peer"),
        ({"losses": []}, "is not the JSON of python -m benchmarks"),
        ([], "is not the JSON of python -m benchmarks"),
    ],
)
def test_a_record_with_nothing_to_draw_is_refused(content, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        drawn(content, tmp_path)
    assert not (tmp_path / "speed.svg").exists()


def test_the_names_are_those_that_the_harness_writes():
    cpu, llama = torch.device("cpu"), cases.llama_sizes()
    measured = [
        cases.camera(cpu, 3840, 2160),
        module_cases.novel_view(cpu, 1920, 1080, backward=False),
        loss_cases.photometric(cpu, 1920, 1080),
        loss_cases.post_render(cpu, 1920, 1080, distils=False),
        cases.cross_entropy(cpu, 8192, 128_256),
        cases.norm(cpu, llama, torch.bfloat16),
        cases.clipped_adamw(cpu, llama, torch.bfloat16),
    ]
    names = {case.name for case in measured} | set(map(linear_loss.name_of, linear_loss.SHAPES))
    assert {work.case for work in chart.WORKS} <= names
    assert (chart.OURS, chart.FLOOR) == (harness.OURS, linear_loss.FLOOR)
