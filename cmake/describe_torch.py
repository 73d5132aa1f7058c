"""Prints what the build needs to know about the installed torch, as JSON."""

import json
from pathlib import Path

import torch

gpus = {torch.cuda.get_device_capability(gpu) for gpu in range(torch.cuda.device_count())}
facts = {
    "root": str(Path(torch.__file__).parent),
    "version": str(torch.__version__),
    "cuda": torch.version.cuda or "",
    "cxx11_abi": int(torch.compiled_with_cxx11_abi()),
    "gpus": " ".join(f"{major}.{minor}" for major, minor in sorted(gpus)),
}
print(json.dumps(facts))
