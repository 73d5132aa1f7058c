"""Installs each wheel in dist/ beside each of its torches, and runs the leak tests there.

A layer that does not fit its torch can load and compute, and leak every tensor.
"""

import re
import shlex
import sys
import tempfile
import zipfile
from argparse import ArgumentParser
from pathlib import Path

from scripts.wheels import downloads, matrix
from scripts.wheels.workspace import CHECKOUT, DIST, run, succeeds

_LEAK_TESTS = (
    "tests/package/test_memory.py",
    "tests/contract/test_contract.py::test_2_frees_inputs_and_outputs",
    "tests/contract/test_contract.py::test_2_keeps_no_hidden_memory",
    "tests/isp/test_training_step.py::test_a_whole_step_leaks_nothing",
    "tests/optim/test_adam.py::test_a_step_leaks_nothing",
    "tests/splatting/test_training.py::test_steps_and_unused_renders_leak_nothing",
)


def _wheel_for(python: str) -> Path:
    wheels = list(DIST.glob(f"onepass-*-{matrix.tag_of(python)}-{matrix.PLATFORM}.whl"))
    if len(wheels) != 1:
        sys.exit(
            f"dist/ has {len(wheels)} wheels for Python {python}, expected one. "
            f"Run `make wheel`, or choose the Pythons with --python."
        )
    return wheels[0]


def _series_in(wheel: Path) -> set[str]:
    with zipfile.ZipFile(wheel) as archive:
        return set(re.findall(r"lib/torch-([\d.]+)/", " ".join(archive.namelist())))


def _passes(wheel: Path, python: str, series: str, tests: list[str] | None) -> bool:
    """With the series' newest release, in a new environment outside the checkout."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        interpreter = folder / "bin/python"
        run("uv", "venv", "--quiet", "--python", downloads.install_python(python), folder)
        # The leak tests need little, and a new Python may lack binaries of the rest.
        for_tests = ("-r", str(CHECKOUT / "requirements-dev.txt")) if tests else ("numpy", "pytest")
        packages = wheel, f"torch=={series}.*", *for_tests
        is_installed = succeeds("uv", "pip", "install", "-q", "--python", interpreter, *packages)
        # These differ for every Python and series, and together would fill a disk.
        run("uv", "cache", "clean", "--quiet", "torch", "triton")
        return (
            is_installed
            and succeeds(interpreter, "-m", "onepass", cwd=folder)
            and succeeds(interpreter, "-m", "pytest", "--quiet", *(tests or _LEAK_TESTS))
        )


def main() -> None:
    parser = ArgumentParser(prog="make check-wheel ARGS=", description=__doc__)
    matrix.add_subset_options(parser)
    parser.add_argument(
        "--pytest",
        type=shlex.split,
        metavar="ARGUMENTS",
        help="what to give pytest in place of the leak tests, in quotes",
    )
    args = parser.parse_args()
    plan = matrix.subset(parser, args.python, args.torch)
    wheels = {python: _wheel_for(python) for python in plan}
    downloads.install_tools()

    results = {}
    for python, wheel in wheels.items():
        for series in plan[python]:
            case = f"Python {python}, torch {series}"
            print(f"== {case}")
            if series not in _series_in(wheel):
                results[case] = "FAILED, the wheel has no layer for it"
            else:
                results[case] = "ok" if _passes(wheel, python, series, args.pytest) else "FAILED"
    print("== Results", *(f"{case}: {result}" for case, result in results.items()), sep="\n")
    sys.exit(0 if set(results.values()) == {"ok"} else 1)


if __name__ == "__main__":
    main()
