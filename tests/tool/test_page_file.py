"""Where the HTML report goes, and what it never replaces."""

import json
import re
import stat

import pytest
from PIL import Image

from photo_tool import (
    BAD_ARGUMENTS,
    contents,
    error_of,
    needs_tool,
    run,
    run_plainly,
    write_calibration,
)

pytestmark = needs_tool


@pytest.fixture
def correct(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in "a.png", "b.png":
        Image.new("RGB", (16, 12), (90, 100, 110)).save(tmp_path / "photos" / name)
    write_calibration(tmp_path / "c.json", {"a.png": {"exposure": 1}, "b.png": {}})
    return lambda photos="photos", *options: (
        *("correct", tmp_path / photos, "-o", f"{tmp_path}/out/"),
        *("--calibration", tmp_path / "c.json", *options),
    )


def names_in(page):
    facts = re.search(r'type="application/json">(.*?)</script>', page.read_text("utf-8"))[1]
    return [photo["name"] for photo in json.loads(facts)["photos"]]


def test_it_lies_beside_the_output_folder(correct, tmp_path):
    summary = run(*correct())
    assert summary["report"] == str(tmp_path / "out.report.html")
    assert summary["report"] not in summary["written"]
    assert sorted(contents(tmp_path / "out")) == ["a.png", "b.png"]
    assert names_in(tmp_path / "out.report.html") == ["a.png", "b.png"]
    assert str(tmp_path) not in (tmp_path / "out.report.html").read_text("utf-8")


def test_runs_into_one_folder_each_keep_their_page(correct, tmp_path):
    run(*correct("photos/a.png"))
    run(*correct("photos/b.png"))
    assert names_in(tmp_path / "out.report.html") == ["a.png"]
    assert names_in(tmp_path / "out.report-2.html") == ["b.png"]


def test_force_replaces_only_an_earlier_report(correct, tmp_path):
    (tmp_path / "out.report.html").write_text("<!doctype html>my notes")
    run(*correct("photos/a.png"))
    assert run(*correct("photos", "--force"))["report"] == str(tmp_path / "out.report-2.html")
    assert names_in(tmp_path / "out.report-2.html") == ["a.png", "b.png"]
    assert (tmp_path / "out.report.html").read_text() == "<!doctype html>my notes"


def test_its_place_can_be_chosen(correct, tmp_path):
    run(*correct("photos", "--report", tmp_path / "out/index.html"))
    assert names_in(tmp_path / "out/index.html") == ["a.png", "b.png"]
    assert not (tmp_path / "out.report.html").exists()


@pytest.mark.parametrize("place", ["notes.html", "folder.html"])
def test_a_chosen_place_is_checked_before_any_work(correct, tmp_path, place):
    (tmp_path / "notes.html").write_text("mine")
    (tmp_path / "folder.html").mkdir()
    before = contents(tmp_path)
    assert place in error_of(*correct("photos", "--force", "--report", tmp_path / place))
    assert contents(tmp_path) == before


def test_it_can_be_left_out(correct, tmp_path):
    assert run(*correct("photos", "--no-report"))["report"] is None
    assert not list(tmp_path.glob("*.html"))


@pytest.mark.parametrize("options", [("x.html", "--no-report"), ("out/a.png",)])
def test_bad_options_are_refused(correct, tmp_path, options):
    result = run_plainly(*correct("photos", "--report", *options), cwd=tmp_path)
    assert result.returncode == BAD_ARGUMENTS


def test_it_cannot_take_the_calibrations_name(correct, tmp_path):
    same = tmp_path / "x.html"
    assert "both name" in error_of("fit", tmp_path / "photos", "-o", same, "--report", same)


def test_a_default_place_that_cannot_be_written_is_a_warning(correct, tmp_path):
    longest_name = tmp_path / ("o" * 255)
    summary = run(
        "correct", tmp_path / "photos", "-o", longest_name, "--calibration", tmp_path / "c.json"
    )
    assert (summary["report"], len(summary["written"])) == (None, 2)
    assert any("no report was written" in warning for warning in summary["warnings"])


def test_it_is_as_private_as_the_most_private_photo(correct, tmp_path):
    (tmp_path / "photos/b.png").chmod(0o600)
    run(*correct())
    assert stat.S_IMODE((tmp_path / "out.report.html").stat().st_mode) == 0o600
