"""How a wheel chooses among its layers. `make check-wheel` tries real ones."""

import shutil
from pathlib import Path

import pytest
import torch
from packaging.version import Version

import onepass
from onepass._layers import matching_layer
from onepass._native import _C
from support import run_python


def add_layers(package, *all_series):
    for series in all_series:
        (package / f"lib/torch-{series}").mkdir(parents=True)
        (package / f"lib/torch-{series}/_build_info.py").write_text("raise SystemExit(__file__)")


@pytest.mark.parametrize(
    ("installed", "series"), [("2.11.0+cu130", "2.11"), ("2.12.1", "2.12"), ("2.9.0", "2.9")]
)
def test_it_takes_the_layer_of_the_running_series(installed, series, tmp_path, monkeypatch):
    add_layers(tmp_path, "2.9", "2.11", "2.12")
    monkeypatch.setattr(torch, "__version__", installed)
    assert matching_layer(tmp_path) == tmp_path / f"lib/torch-{series}"


@pytest.mark.parametrize(
    "installed", ["2.1.0", "2.10.0", "2.13.0", "2.12.0.dev20260101+cu130", "2.12.0a0+git1234"]
)
def test_any_other_torch_is_told_what_to_do(installed, tmp_path, monkeypatch):
    add_layers(tmp_path, "2.9", "2.11", "2.12")
    monkeypatch.setattr(torch, "__version__", installed)
    with pytest.raises(ImportError) as refusal:
        matching_layer(tmp_path)
    message = str(refusal.value)
    assert f"torch 2.9, 2.11, 2.12, but this environment has torch {installed}." in message
    assert "pip install 'torch==2.12.*'" in message
    assert "pip install --force-reinstall" in message


def test_a_folder_that_an_old_wheel_left_is_no_layer(tmp_path):
    (tmp_path / "lib/torch-2.11/__pycache__").mkdir(parents=True)
    assert matching_layer(tmp_path) is None


@pytest.mark.skipif(Version(torch.__version__).is_prerelease, reason="wheels serve only releases")
def test_an_import_opens_the_matching_layer_or_nothing(tmp_path):
    """On a copy of the package that is laid out as a wheel is, with this build as one layer."""
    compiled = shutil.ignore_patterns("lib", "*.so", "_build_info.py")
    package = shutil.copytree(Path(onepass.__file__).parent, tmp_path / "onepass", ignore=compiled)
    add_layers(package, "1.0", "9.0")
    layer = package / f"lib/torch-{'.'.join(torch.__version__.split('.')[:2])}"
    layer.symlink_to(Path(_C.__file__).parent)
    result = run_python(
        """
import sys, torch
from unittest.mock import patch

# An editable install's finder would pass over the copy.
sys.meta_path = [finder for finder in sys.meta_path if "onepass" not in type(finder).__module__]
try:
    with patch("torch.__version__", "2.1.0"):
        import onepass
except ImportError:
    print("refused, and loaded:", "libonepass" in open("/proc/self/maps").read())
from onepass import _C, _build_info
print(_C.__file__, _build_info.__file__, sep="\\n")
""",
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    refusal, *files = result.stdout.splitlines()
    assert refusal == "refused, and loaded: False"
    assert [Path(file).parent for file in files] == [layer, layer]
