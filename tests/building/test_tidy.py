"""The record of clang-tidy's results saves a run only when nothing that matters has changed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/tidy.py"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
CLEAN, FAULTY = "inline int *none() { return nullptr; }\n", "inline int *none() { return 0; }\n"

pytestmark = pytest.mark.skipif(
    not shutil.which("clang-tidy", path=PATH), reason="needs `make lint`"
)


def tidy(checkout, *flags):
    command = [sys.executable, SCRIPT, checkout.with_name("results"), f"-I{checkout}/lib", *flags]
    options = {"cwd": checkout, "env": os.environ | {"PATH": PATH}, "text": True, "check": False}
    result = subprocess.run(command, input="a.cpp\n", stdout=subprocess.PIPE, **options)
    (outcome,) = (
        kind for kind in ("unchanged", "passed", "failed") if f"1 {kind}" in result.stdout
    )
    assert (result.returncode != 0) == (outcome == "failed")
    return outcome


def write_settings(checkout, checks):
    settings = f"Checks: '-*,{checks}'\nWarningsAsErrors: '*'\nHeaderFilterRegex: '.*'\n"
    (checkout / ".clang-tidy").write_text(settings)


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "first"
    (folder / "lib").mkdir(parents=True)
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    write_settings(folder, "modernize-use-nullptr")
    (folder / "a.cpp").write_text('#include "outer.h"\n#ifdef FAULT\nint *some = 0;\n#endif\n')
    (folder / "lib/outer.h").write_text('#include "inner.h"\n')
    (folder / "lib/inner.h").write_text(CLEAN)
    assert tidy(folder) == "passed"
    return folder


def test_a_copy_elsewhere_is_not_checked_again(checkout):
    copy = shutil.copytree(checkout, checkout.with_name("second"))
    assert tidy(copy) == "unchanged"
    (copy / "lib/inner.h").write_text(FAULTY)
    assert (tidy(copy), tidy(checkout)) == ("failed", "unchanged")


@pytest.mark.parametrize("name", ["a.cpp", "lib/inner.h", "outer.h"])
def test_a_fault_in_the_file_in_a_header_or_in_a_nearer_header_fails_each_time(checkout, name):
    (checkout / name).write_text(FAULTY)
    assert (tidy(checkout), tidy(checkout)) == ("failed", "failed")


def test_flags_and_settings_count(checkout):
    assert tidy(checkout, "-DFAULT") == "failed"
    write_settings(checkout, "modernize-use-trailing-return-type")
    assert tidy(checkout) == "failed"
