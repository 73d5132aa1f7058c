"""Rules for the tests themselves."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# By lines and not by syntax, so that scripts which a test hands to a new interpreter count too.
IMPORT = re.compile(r"^ *(?:from [\w.]+ import \([^)]*\)|(?:from [\w.]+ )?import .*)", re.M)


def imported_tests(source):
    return [name for line in IMPORT.findall(source) for name in re.findall(r"\btest_\w+", line)]


def test_nothing_imports_a_test_module():
    paths = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    found = {str(path): imported_tests(path.read_text("utf-8")) for path in paths}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import test_a",
        "    from tests.isp.test_a import b",
        "from . import test_a",
        "from tests.isp import (\n    reference,\n    test_a,\n)",
    ],
)
def test_each_form_of_import_is_found(source):
    assert imported_tests(source) == ["test_a"]
