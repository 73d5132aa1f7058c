"""Each case changes a recorded fact in a new interpreter, before onepass is imported."""

import pytest
import torch

from onepass import _build_info, _compatibility
from support import run_python

FACTS = {name: value for name, value in vars(_build_info).items() if name.isupper()}


def import_as_if_built_with(**changes):
    return run_python(f"""
import sys, types
sys.modules["onepass._build_info"] = types.SimpleNamespace(**{FACTS | changes!r})
try:
    import onepass
except ImportError as error:
    print(error)
print("loaded:", "libonepass" in open("/proc/self/maps").read())
""").stdout


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"TORCH_VERSION": "1.9.1+cu111"}, "built for torch 1.9.1+cu111, but this environment has"),
        ({"TORCH_CUDA_VERSION": "11.8", "CPU_ONLY_REASON": ""}, "built for a torch with CUDA 11,"),
        ({"TORCH_CXX11_ABI": not FACTS["TORCH_CXX11_ABI"]}, "_GLIBCXX_USE_CXX11_ABI"),
    ],
)
def test_a_build_for_another_torch_is_never_loaded(changes, complaint):
    output = import_as_if_built_with(**changes)
    assert complaint in output
    assert "pip install --force-reinstall" in output
    assert output.endswith("loaded: False\n")


def test_a_matching_build_is_loaded():
    assert import_as_if_built_with() == "loaded: True\n"


@pytest.mark.parametrize(
    ("built", "installed", "fits"),
    [
        ("2.9.1", "2.10.0", False),
        ("2.1.0", "2.11.0", False),
        ("2.9.0+cu128", "2.9.1", True),
        ("2.12.0.dev20260101", "2.12.0.dev20260102", False),
        ("2.12.0a0+git1234", "2.12.0a0+git1234", True),
        ("2.12.0a0+git1234", "2.12.0a0+git5678", False),
    ],
)
def test_which_versions_fit(built, installed, fits, monkeypatch):
    monkeypatch.setattr(_build_info, "TORCH_VERSION", built)
    monkeypatch.setattr(torch, "__version__", installed)
    assert (_compatibility._mismatch() is None) == fits


@pytest.mark.parametrize(("installed", "fits"), [("13.2", True), ("12.8", False), (None, False)])
def test_cuda_must_have_the_same_major_version(installed, fits, monkeypatch):
    monkeypatch.setattr(_build_info, "CPU_ONLY_REASON", "")
    monkeypatch.setattr(_build_info, "TORCH_CUDA_VERSION", "13.0")
    monkeypatch.setattr(torch.version, "cuda", installed)
    assert (_compatibility._mismatch() is None) == fits


def test_a_cpu_build_says_so_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(_build_info, "CPU_ONLY_REASON", "nvcc was not found")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.warns(UserWarning, match="built for the CPU alone, because nvcc was not found"):
        _compatibility.require_matching_torch()
