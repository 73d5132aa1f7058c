"""make demo and make test go on without the photo tool where it cannot be built, and say why."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from photo_tool import needs_tool

ROOT = Path(__file__).parents[2]


class Machine:
    """A copy of the build's files, with programs and version files that stand in for a system's."""

    def __init__(self, folder):
        self.root, self.system = folder / "checkout", folder / "system"
        self.system.mkdir()
        shutil.copytree(ROOT / "scripts", self.root / "scripts")
        for name in "Makefile", "CMakeLists.txt", "cmake", "src", "tests", "benchmarks":
            (self.root / name).symlink_to(ROOT / name)
        self.program("dpkg-query", "printf installed")
        self.program("apt-get", "echo 'E: no network' >&2; exit 100")
        self.program("sudo", 'exec "$@"')

    def program(self, name, script):
        (self.system / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.system / name).chmod(0o755)

    def make(self, *arguments):
        """The exit code and the output. The Python package counts as built."""
        settings = {
            "PATH": f"{self.system}:{os.environ['PATH']}",
            "PKG_CONFIG_PATH": str(self.system),
            "CMAKE_INCLUDE_PATH": str(self.system),
            "MAKEFLAGS": "",
        }
        result = subprocess.run(
            ["make", "--assume-old=build", *arguments],
            cwd=self.root,
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        return result.returncode, " ".join(result.stdout.split())


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@needs_tool
def test_the_libraries_of_ubuntu_22_04_are_named(machine):
    (machine.system / "OpenEXR.pc").write_text("Name: OpenEXR\nDescription: old\nVersion: 2.5.7\n")
    (machine.system / "tiff.h").touch()
    (machine.system / "tiffvers.h").write_text(
        '#define TIFFLIB_VERSION_STR "LIBTIFF, Version 4.3.0\\nCopyright"\n'
    )
    stale = machine.root / "build/tool/onepass-isp"
    stale.parent.mkdir(parents=True)
    stale.touch()
    for target, is_optional in ("optional-tool", True), ("tool", False):
        code, output = machine.make(target)
        assert (code == 0, "photo tool is left out" in output) == (is_optional, is_optional)
        assert "needs libtiff 4.5 or newer, and found 4.3.0" in output
        assert "needs OpenEXR 3 or newer, and found 2.5.7" in output
    assert not stale.exists()


@pytest.mark.parametrize(
    ("torch", "reason"),
    [
        ("2.11.0", "its system packages could not be installed"),
        ("system", "TORCH=system installs none of its packages: libexiv2-dev"),
    ],
)
def test_missing_packages_are_the_reason(machine, torch, reason):
    machine.program("dpkg-query", 'case "$*" in *exiv2*) exit 1 ;; *) printf installed ;; esac')
    code, output = machine.make("optional-tool", f"TORCH={torch}")
    assert code == 0
    assert f"photo tool is left out, because {reason}" in output


def test_a_compilers_error_is_not_passed_over(machine):
    machine.program("cmake", 'test "$1" != --build')
    code, output = machine.make("optional-tool")
    assert code != 0
    assert "left out" not in output
