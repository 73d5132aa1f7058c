"""Tells pip what a build needs, and which torch its wheel then requires.

A library built for one torch can load on another and leak every tensor. So the build uses the torch
that is already installed, and fetches one only where there is none.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from packaging.version import Version

_OLDEST = (2, 5)
_CUTLASS = "nvidia-cutlass==4.2.0.0"
_ANY_TORCH = "torch>={}.{}".format(*_OLDEST)
_COMPILER = "nvcc,nvvm,crt,cccl"
_FIRST_TOOLKIT = 13  # the earlier packages hold no nvcc


class Torch(TypedDict):
    """Some of what describe_torch.py prints."""

    package_version: str
    cuda: str
    is_hidden: bool


def requirement_for(installed: str) -> str:
    """Patch releases share a binary interface; nightly and source builds share it with nothing."""
    version = Version(installed)
    if version.release < _OLDEST:
        sys.exit(f"onepass needs {_ANY_TORCH}, and will not replace torch {installed}. Upgrade it.")
    if version.is_prerelease:
        return f"torch=={installed}"
    return f"torch=={version.major}.{version.minor}.*"


def _installed_torch() -> Torch | None:
    script = Path(__file__).with_name("describe_torch.py")
    facts: Torch | None = json.loads(subprocess.check_output([sys.executable, script]))
    return facts


def _system_cuda() -> int | None:
    """The major version of the nvcc that cuda.cmake finds."""
    home = os.environ.get("CUDA_HOME")
    places = [*([f"{home}/bin/nvcc"] if home else []), "nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, places)), None)
    banner = subprocess.check_output([nvcc, "--version"], text=True) if nvcc else ""
    release = re.search(r"release (\d+)", banner)
    return int(release[1]) if release else None


def _toolkit_to_fetch(torch: Torch | None, system_cuda: int | None) -> list[str]:
    if torch is None:
        # The torch that is fetched with it pins its version, and brings the libraries.
        return [f"cuda-toolkit[{_COMPILER}]"] if (system_cuda or 0) < _FIRST_TOOLKIT else []
    # A build that sees torch is not isolated. It fetches nothing, and may well be offline.
    if not torch["is_hidden"] or not torch["cuda"]:
        return []
    major = Version(torch["cuda"]).major
    is_needed = major >= _FIRST_TOOLKIT and major != system_cuda
    return [f"cuda-toolkit[{_COMPILER},cudart,cublas]=={torch['cuda']}.*"] if is_needed else []


def cuda_requirements(torch: Torch | None, system_cuda: int | None) -> list[str]:
    """NVIDIA's packages are large, so a build that cannot use one goes without."""
    if os.environ.get("ONEPASS_CUDA") == "OFF":
        return []
    toolkit = _toolkit_to_fetch(torch, system_cuda)
    needs_cutlass = (toolkit or system_cuda) and not os.environ.get("ONEPASS_CUTLASS_INCLUDE_DIR")
    return [*toolkit, _CUTLASS] if needs_cutlass else toolkit


class Provider:
    """The hooks of the `dynamic-metadata` protocol."""

    _is_source = False

    def build_state(self, state: str) -> None:
        self._is_source = state == "sdist"

    def get_requires_for_dynamic_metadata(self, _settings: Mapping[str, object]) -> list[str]:
        if self._is_source:
            return []
        torch = _installed_torch()
        return ([] if torch else [_ANY_TORCH]) + cuda_requirements(torch, _system_cuda())

    def dynamic_wheel(self, _settings: Mapping[str, object]) -> dict[str, bool]:
        return {"dependencies": True}

    def dynamic_metadata(
        self, _settings: Mapping[str, object], _project: Mapping[str, object]
    ) -> dict[str, list[str]]:
        # A narrower range for `make wheel` would have pip replace a torch that lies outside it.
        if self._is_source or os.environ.get("ONEPASS_FOR_MANY_TORCHES"):
            return {"dependencies": [_ANY_TORCH]}
        installed = _installed_torch()
        if installed is None:
            sys.exit("onepass is built against torch, and there is none. Install torch first.")
        return {"dependencies": [requirement_for(installed["package_version"])]}
