import dataclasses
import json
from xml.etree import ElementTree

import matplotlib
import pytest
import torch

from benchmarks import cases, chart, distillation, harness, linear_loss, loss_cases, training_step

CAMERA, LOSS = "camera 3840x2160 float32 RGB", "cross-entropy 8192x128256 bfloat16"
HEAD = "linear loss 8192x4096x128256"


def record_of(times, launches=1):
    """Made-up seconds, for each case and contender, in the harness's own rows."""
    record = {"hardware": "A made-up GPU", "torch": "2.0", "measurements": [], "linear_loss": []}
    record |= {work.case: [] for work in chart.WHOLE_STEPS}
    for case, own in times.items():
        for name, seconds in own.items():
            if case.startswith("linear"):
                row = linear_loss.HeadMeasurement(case, name, seconds, 1, 1, 0, 0)
            else:
                timing = harness.Timing(seconds, 9 * seconds, launches)
                row = harness.Measurement(case, name, timing, 1, 1, 0, True)
            record["linear_loss" if case.startswith("linear") else "measurements"].append(
                dataclasses.asdict(row)
            )
    return record


def drawn(record, folder):
    (folder / "run.json").write_text(json.dumps(record))
    chart.main([str(folder / "run.json"), str(folder / "speed.svg")])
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
            LOSS: {"onepass": 1e-3},
            "invert 1920x1080": {"onepass": 1e-5, "torch eager": 1e-3},
        }
    )


def test_each_work_is_set_against_its_fastest_peer(record):
    bars = [(bar.work.case, bar.peer, bar.speed_up) for bar in chart.bars_of(record)]
    assert bars == [(HEAD, "Liger", pytest.approx(0.95)), (CAMERA, "PPISP", pytest.approx(7.5))]


def test_the_chart_has_the_times_and_the_hardware_as_text(record, tmp_path, capsys):
    written = texts(drawn(record, tmp_path))
    assert {"200 µs*", "1.50 ms*", "40.0 ms", "PPISP", "0.95\N{MULTIPLICATION SIGN}"} <= set(
        written
    )
    assert written[-1].startswith("A made-up GPU, torch 2.0. Wall time, or GPU time with *")
    assert "Cross-entropy" not in written
    assert LOSS in capsys.readouterr().err


def test_forward_alone_is_set_against_peers_that_are_forward_alone():
    head = "linear loss 16384x896x151936"
    times = {"onepass": 3, "quack, chunks of 4096": 6, "bare products, forward alone": 0.5}
    times |= {"onepass, forward alone": 1, "quack, forward alone": 1.5}
    bars = chart.bars_of(record_of({head: times}))
    assert [(bar.peer, bar.speed_up) for bar in bars] == [("quack", 2), ("quack", 1.5)]


def test_whole_steps_come_first_beside_peers_that_do_the_same_work(record):
    def rows(seconds):
        return [{"contender": name, "wall_seconds": own} for name, own in seconds.items()]

    record["training_step"] = rows({"stock": 8, "onepass": 4, "Liger": 6, chart.TRL: 5})
    record["splatting_step"] = rows(
        {"onepass": 2, "onepass 0.1.0": 3, "gsplat at its best, no camera model": 4}
    )
    bars = [(bar.peer, bar.speed_up) for bar in chart.bars_of(record)]
    assert bars[:2] == [("Liger", 1.5), ("gsplat at its best", 2)]


def test_a_cpus_times_are_called_wall_times(tmp_path):
    record = record_of({CAMERA: {"onepass": 0.1, "torch eager": 1}}, launches=None)
    assert ". Wall time." in texts(drawn(record, tmp_path))[-1]


def test_the_same_record_gives_the_same_bytes(record, tmp_path):
    first = drawn(record, tmp_path)
    with matplotlib.rc_context({"savefig.transparent": True, "font.family": "serif"}):
        assert drawn(record, tmp_path) == first
    assert b"fill: #ffffff" in first
    assert len(first) < 20_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (record_of({LOSS: {"onepass": 1e-3}}), "times none of these for both onepass and a peer"),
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
        loss_cases.photometric(cpu, 1920, 1080),
        cases.cross_entropy(cpu, 8192, 128_256),
        cases.clipped_adamw(cpu, llama, torch.bfloat16),
    ]
    names = {case.name for case in measured} | set(map(linear_loss.name_of, linear_loss.SHAPES))
    names |= {f"{distillation.NAME}, {name}" for name in distillation.BETAS}
    assert {work.case.removesuffix(chart.FORWARD) for work in chart.PARTS} <= names
    assert (chart.OURS, chart.TRL) == (harness.OURS, training_step.TRL)
    assert (chart.FLOOR, chart.FORWARD) == (linear_loss.FLOOR, linear_loss.FORWARD)
