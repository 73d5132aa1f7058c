"""The folder where wheels are made, and the environment that their commands run in."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
FOLDER = CHECKOUT / "build/wheel"
DIST = CHECKOUT / "dist"
TOOLS = FOLDER / "tools/bin"

# Each of these would let the machine's own headers, libraries, flags or packages into a wheel.
_HIDDEN = {
    *("CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS", "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS"),
    *("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH", "CMAKE_PREFIX_PATH"),
    *("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT", "CUDAHOSTCXX", "PYTHONPATH"),
    "CMAKE_BUILD_TYPE",
}


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name not in _HIDDEN}
    return kept | {
        "PATH": os.pathsep.join([str(TOOLS), str(FOLDER / "compiler/bin"), os.environ["PATH"]]),
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "UV_CACHE_DIR": str(FOLDER / "downloads"),
    }


def succeeds(*command: str | Path, cwd: Path = CHECKOUT, **variables: str) -> bool:
    sys.stdout.flush()
    return subprocess.call(command, cwd=cwd, env=_environment() | variables) == 0


def run(*command: str | Path, **variables: str) -> None:
    if not succeeds(*command, cwd=CHECKOUT, **variables):
        sys.exit(f"This failed: {shlex.join(map(str, command))}")
