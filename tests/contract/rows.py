"""Finds the operators' rows: each test module that has some lists them as `ROWS`."""

import re
from importlib import import_module
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


def find_rows():
    rows = []
    for path in sorted(TESTS.glob("*/test_*.py")):
        if re.search(r"^ROWS = ", path.read_text("utf-8"), re.M):
            try:
                rows += import_module(f"tests.{path.parent.name}.{path.stem}").ROWS
            except pytest.skip.Exception:
                pytest.fail(f"{path} has rows, so its skip would skip the whole contract suite")
    return rows


ROWS = find_rows()
