"""Prints what the build needs to know about the installed torch as JSON, or null without one."""

import json
import os
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path


def describe() -> dict[str, object]:
    import torch

    gpus = {torch.cuda.get_device_capability(gpu) for gpu in range(torch.cuda.device_count())}
    return {
        "root": str(Path(torch.__file__).parent),
        "version": str(torch.__version__),
        "package_version": version("torch"),
        "cuda": torch.version.cuda or "",
        "cxx11_abi": int(torch.compiled_with_cxx11_abi()),
        "is_hidden": bool(sys.flags.ignore_environment),
        "gpus": " ".join(f"{major}.{minor}" for major, minor in sorted(gpus)),
    }


spec = find_spec("torch")
if spec is not None and spec.origin is not None:  # a folder left by an uninstall has no origin
    print(json.dumps(describe()))
elif not sys.flags.ignore_environment:
    # pip's isolated build hides the environment that it installs into, by means of PYTHONPATH.
    os.execv(sys.executable, [sys.executable, "-E", __file__])
else:
    print("null")
