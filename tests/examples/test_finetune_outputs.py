"""The fine-tuning example deletes and replaces only what it wrote, and resumes what 0.1 wrote."""

import json
import random
import shutil

import pytest
import torch

pytest.importorskip("peft", reason="needs `make finetune-environment`")

from matplotlib.figure import Figure

from examples.finetune import checkpoint
from examples.finetune.__main__ import main
from examples.finetune.plan import Plan
from photo_tool import contents
from support import GOLDEN
from tests.examples.finetune_runs import Command, interrupt

RESTART_OR_NOT = pytest.mark.parametrize("restart", ["", "--restart"])


def put(path, text="another program's"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture(autouse=True)
def undrawn_plot(monkeypatch):
    """Drawing takes much of a tiny run's time, and here only the file's owner matters."""
    monkeypatch.setattr(Figure, "savefig", lambda _, path, dpi: path.write_text("a plot"))


@pytest.fixture
def command(tmp_path):
    return Command(tmp_path)


@RESTART_OR_NOT
def test_another_programs_checkpoints_stay(restart, command, tmp_path, capsys):
    names = "500/trainer_state.json", "3/run.json", "draft/notes.txt", "7"
    for name in names:
        put(tmp_path / f"out/checkpoint-{name}", "{}")
    before = contents(tmp_path / "out")
    assert len(command.run("out", restart)["onepass"]["losses"]) == 6
    assert before.items() <= contents(tmp_path / "out").items()
    assert "checkpoint-500 is not a checkpoint of this trainer" in capsys.readouterr().out


@RESTART_OR_NOT
@pytest.mark.parametrize(
    "name",
    ["model/config.json", "model/weights.pt", "model", "results.json", "checkpoint-4/optimizer.pt"],
)
def test_what_is_in_the_way_stops_the_run_before_it_starts(name, restart, command, tmp_path):
    put(tmp_path / "out" / name)
    before = contents(tmp_path / "out")
    with pytest.raises(SystemExit, match=f"out/{name.partition('/')[0]} is in the way"):
        command.run("out", restart)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    "name",
    [
        "model/model.safetensors",
        "model/adapter_config.json",
        "losses.png",
        "checkpoint-6/notes.txt",
        "stock/model/config.json",
    ],
)
def test_a_restart_loses_nothing_that_was_changed_since(name, command, tmp_path):
    command.run("out")
    put(tmp_path / "out" / name)
    before = contents(tmp_path / "out")
    with pytest.raises(SystemExit, match="is in the way"):
        command.run("out", "--restart --compare")
    assert contents(tmp_path / "out") == before


def test_files_beside_its_own_stay(command, tmp_path, monkeypatch):
    interrupt(command, "out", "", monkeypatch)
    kept = [put(tmp_path / "out/checkpoint-2/notes.txt")]
    command.run("out")
    kept += [put(tmp_path / "out/model/README.md"), put(tmp_path / "out/model/model.gguf")]
    command.run("out")
    assert [path.read_text() for path in kept] == ["another program's"] * 3
    assert checkpoint.saved_in(tmp_path / "out") == [tmp_path / "out/checkpoint-6"]


def test_a_restart_does_not_reach_through_a_link(command, tmp_path):
    command.run("best")
    before = contents(tmp_path / "best")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/checkpoint-6").symlink_to(tmp_path / "best/checkpoint-6")
    command.run("out", "--restart --seed 1")
    assert contents(tmp_path / "best") == before


@pytest.mark.parametrize(("first", "second"), [("--lora 2", ""), ("", "--lora 2")])
def test_only_the_new_model_is_left(first, second, command, tmp_path):
    command.run("earlier", first)
    shutil.copytree(tmp_path / "earlier", tmp_path / "out", copy_function=shutil.copyfile)
    command.run("out", f"--restart {second}")
    command.run("fresh", second)
    assert contents(tmp_path / "out/model").keys() == contents(tmp_path / "fresh/model").keys()
    torch.testing.assert_close(command.weights("out"), command.weights("fresh"), rtol=0, atol=0)


class Release:
    """Folders that onepass 0.1 wrote: three runs stopped after step 2, and one that finished."""

    def __init__(self, folder):
        pytest.importorskip("datasets", reason="needs `make finetune-environment`")
        shutil.unpack_archive(GOLDEN / "release_0_1/finetune.tar.xz", folder)
        self.folder, self.losses = folder, json.loads((folder / "losses.json").read_text())
        for path in folder.glob("*/checkpoint-*/run.json"):
            record = json.loads(path.read_text())
            record["run"]["--model"] = str(folder / "base")
            path.write_text(json.dumps(record))

    def run(self, name, flags, extent="--steps 6 --length 32 --save-every 2"):
        paths = self.folder / "sums.jsonl", "--model", self.folder / "base"
        settings = f"--device cpu --lr 1e-2 {extent} {flags}"
        main([*map(str, paths), f"--output={self.folder / name}", *settings.split()])
        return json.loads((self.folder / name / "results.json").read_text())["onepass"]["losses"]


@pytest.mark.parametrize(
    ("name", "flags", "tolerance"),
    [
        ("float32", "", 1e-5),
        ("bfloat16", "--weights bfloat16", 2e-3),  # its rounding is random
        ("lora", "--lora 2", 1e-5),
    ],
)
def test_the_releases_checkpoints_resume(name, flags, tolerance, tmp_path, capsys):
    release = Release(tmp_path)
    assert release.run(name, flags) == pytest.approx(release.losses[name], rel=tolerance)
    assert "resuming after step 2" in capsys.readouterr().out


def test_a_run_with_the_releases_defaults_keeps_them(tmp_path, monkeypatch, capsys):
    def note(plan, step):
        if step in (4, 7) and step not in stops:
            stops.append(step)
            raise KeyboardInterrupt
        taken.extend(chosen(plan, step))
        return chosen(plan, step)

    release, chosen, taken, stops = Release(tmp_path), Plan.chosen, [], []
    for name, changes in [
        ("base/config.json", lambda own: own.update(max_position_embeddings=512)),
        (
            "float32/checkpoint-2/run.json",
            lambda own: own["run"].update({"--steps": 100, "--length": 256}),
        ),
    ]:
        record = json.loads((tmp_path / name).read_text())
        changes(record)
        (tmp_path / name).write_text(json.dumps(record))
    monkeypatch.setattr(Plan, "chosen", note)
    for done in 2, 4:  # the second time from a checkpoint of today's
        with pytest.raises(SystemExit, match="Interrupted"):
            release.run("float32", "", extent="--save-every 2")
        printed = capsys.readouterr().out
        assert f"resuming after step {done}" in printed
        assert "100 steps of 4 examples" in printed
        assert "None is held out" in printed
    order = [n for epoch in range(3) for n in random.Random(f"0 {epoch}").sample(range(10), 10)]
    assert taken == order[8:28]


@pytest.mark.parametrize("has_results", [True, False])
def test_the_releases_finished_folder_is_its_own(has_results, tmp_path):
    release = Release(tmp_path)
    notes = put(tmp_path / "finished/model/notes.txt")
    if not has_results:  # as when it was stopped during --compare's second run
        (tmp_path / "finished/results.json").unlink()
    assert release.run("finished", "--lora 2") == release.losses["lora"]
    assert release.run("finished", "--restart") == pytest.approx(release.losses["float32"], 1e-5)
    assert not list(tmp_path.glob("finished/model/adapter_*"))
    assert notes.exists()


def test_a_model_beside_the_releases_unfinished_run_is_not_its_own(tmp_path):
    release = Release(tmp_path)
    shutil.copytree(tmp_path / "base", tmp_path / "float32/model")
    with pytest.raises(SystemExit, match="model is in the way"):
        release.run("float32", "")
