"""The record with which the examples know their own files, and the demo's use of it."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from examples.demo import __main__ as demo
from examples.demo.folder import outputs_in
from examples.demo.recover_camera import save_side_by_side
from examples.outputs import Outputs
from photo_tool import contents, needs_tool


def outputs(folder):
    return Outputs(folder, "test", ["*.txt"], list)


def write(folder, files):
    own = outputs(folder)
    with own.claimed():
        for name, text in files.items():
            (own.draft / name).write_text(text)
        own.publish()


def test_a_second_run_at_the_same_time_is_refused(tmp_path):
    first = outputs(tmp_path)
    with first.claimed():
        (first.draft / "a.txt").write_text("first")
        with pytest.raises(OSError, match="Another run is writing"):
            write(tmp_path, {"a.txt": "second"})
        first.publish()
    assert (tmp_path / "a.txt").read_text() == "first"


def test_a_file_that_appears_during_the_run_stays(tmp_path):
    own = outputs(tmp_path)
    with own.claimed():
        (own.draft / "a.bin").write_text("ours")
        (tmp_path / "a.bin").write_text("theirs")
        with pytest.raises(FileExistsError, match=r"a\.bin is in the way"):
            own.publish()
    assert (tmp_path / "a.bin").read_text() == "theirs"


def test_a_crash_between_two_files_leaves_both_its_own(tmp_path, monkeypatch):
    write(tmp_path, {"a.txt": "old", "b.txt": "old"})
    move = shutil.move

    def move_and_crash(source, target):
        move(source, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", move_and_crash)
        with pytest.raises(KeyboardInterrupt):
            write(tmp_path, {"a.txt": "new", "b.txt": "new"})
    write(tmp_path, {"é  c.txt": "last"})
    write(tmp_path, {"d.txt": "last"})
    assert [path.name for path in tmp_path.glob("*.txt")] == ["d.txt"]


def test_permissions_are_kept_and_links_are_not_its_own(tmp_path):
    write(tmp_path / "out", {"a.txt": "old"})
    path = tmp_path / "out/a.txt"
    path.chmod(0o600)
    write(tmp_path / "out", {"a.txt": "new"})
    assert path.stat().st_mode & 0o777 == 0o600
    path.symlink_to(path.rename(tmp_path / "kept.txt"))
    with pytest.raises(FileExistsError):
        write(tmp_path / "out", {"a.txt": "newer"})
    assert path.read_text() == "new"


@pytest.mark.parametrize("name", ["camera.png", "photo_set.png", "photo_set/beach_0.jpg"])
def test_the_demo_replaces_no_picture_of_a_users(name, tmp_path, monkeypatch):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    Image.new("RGB", (600, 200), "white").save(tmp_path / name)
    before = contents(tmp_path)
    monkeypatch.setattr(sys, "argv", ["demo", "--output", str(tmp_path)])
    with pytest.raises(SystemExit, match="is in the way"):
        demo.main()
    assert contents(tmp_path) == before


@needs_tool
def test_the_demo_names_its_report_where_it_stays(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(demo, "recover_camera", lambda photo, picture: (10, 50))
    monkeypatch.setattr(demo, "train_on_text", lambda device: [2, 1])
    monkeypatch.setattr(demo, "compare_speed", lambda device: True)
    monkeypatch.setattr(sys, "argv", ["demo", "--output", str(tmp_path)])
    demo.main()
    (report,) = re.findall("The report is (.*)", capfd.readouterr().out)
    assert Path(report).is_file()


def test_the_demo_knows_its_picture_without_a_record(tmp_path):
    images = dict.fromkeys(["Before", "After", "Target"], torch.rand(8, 8, 3))
    save_side_by_side(images, tmp_path / "camera.png")
    own = outputs_in(tmp_path)
    with own.claimed():
        (own.draft / "camera.png").write_text("new")
        own.publish()
    assert (tmp_path / "camera.png").read_text() == "new"
