"""Tells pip what a build needs, and which torch its wheel then requires.

A library built for one torch can load on another and leak every tensor. So the build uses the torch
that is already installed, and fetches one only where there is none.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from packaging.version import Version

_OLDEST = (2, 5)
_CUTLASS = "nvidia-cutlass==4.2.0.0"
_ANY_TORCH = "torch>={}.{}".format(*_OLDEST)


def requirement_for(installed: str) -> str:
    """Patch releases share a binary interface; nightly and source builds share it with nothing."""
    version = Version(installed)
    if version.release < _OLDEST:
        sys.exit(f"onepass needs {_ANY_TORCH}, and will not replace torch {installed}. Upgrade it.")
    if version.is_prerelease:
        return f"torch=={installed}"
    return f"torch=={version.major}.{version.minor}.*"


def _installed_torch() -> str | None:
    script = Path(__file__).with_name("describe_torch.py")
    facts = json.loads(subprocess.check_output([sys.executable, script]))
    return None if facts is None else str(facts["package_version"])


def _needs_cutlass() -> bool:
    """Its wheel has large dependencies, so a build that cannot use it goes without."""
    if os.environ.get("ONEPASS_CUDA") == "OFF" or os.environ.get("ONEPASS_CUTLASS_INCLUDE_DIR"):
        return False
    toolkits = os.environ.get("CUDA_HOME", "/usr/local/cuda"), "/usr/local/cuda"
    return any(map(shutil.which, ["nvcc", *(f"{folder}/bin/nvcc" for folder in toolkits)]))


class Provider:
    """The hooks of the `dynamic-metadata` protocol."""

    _is_source = False

    def build_state(self, state: str) -> None:
        self._is_source = state == "sdist"

    def get_requires_for_dynamic_metadata(self, _settings: Mapping[str, object]) -> list[str]:
        return ([] if _installed_torch() else [_ANY_TORCH]) + (
            [_CUTLASS] if _needs_cutlass() else []
        )

    def dynamic_wheel(self, _settings: Mapping[str, object]) -> dict[str, bool]:
        return {"dependencies": True}

    def dynamic_metadata(
        self, _settings: Mapping[str, object], _project: Mapping[str, object]
    ) -> dict[str, list[str]]:
        if self._is_source:
            return {"dependencies": [_ANY_TORCH]}
        installed = _installed_torch()
        if installed is None:
            sys.exit("onepass is built against torch, and there is none. Install torch first.")
        return {"dependencies": [requirement_for(installed)]}
