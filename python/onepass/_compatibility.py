"""Refuses a build made for another torch.

Such a library can load without complaint and then leak every tensor that it touches, as one built
for torch 2.9 does on 2.10. So this runs on recorded facts, before the library is opened.
"""

import warnings

import torch

from onepass import _build_info as build
from onepass._layers import REBUILD_ADVICE, binary_series


def _cuda(version: str | None) -> str:
    """CUDA's libraries keep their binary interface throughout a major version."""
    return f"CUDA {version.partition('.')[0]}" if version else "no CUDA"


def _mismatch() -> tuple[str, str] | None:
    """What the build expects and what is installed, where those differ."""
    if binary_series(build.TORCH_VERSION) != binary_series(str(torch.__version__)):
        return f"torch {build.TORCH_VERSION}", f"torch {torch.__version__}"
    wanted, found = _cuda(build.TORCH_CUDA_VERSION), _cuda(torch.version.cuda)
    if not build.CPU_ONLY_REASON and found != wanted:
        return f"a torch with {wanted}", f"a torch with {found}"
    if torch.compiled_with_cxx11_abi() != build.TORCH_CXX11_ABI:
        flag = "a torch with _GLIBCXX_USE_CXX11_ABI={:d}"
        return flag.format(build.TORCH_CXX11_ABI), flag.format(not build.TORCH_CXX11_ABI)
    return None


def require_matching_torch() -> None:
    if mismatch := _mismatch():
        raise ImportError(
            f"onepass was built for {mismatch[0]}, but this environment has {mismatch[1]}. "
            f"Loading it could crash or leak memory. {REBUILD_ADVICE}"
        )
    if build.CPU_ONLY_REASON and torch.cuda.device_count() > 0:
        warnings.warn(
            f"This machine has a GPU, but onepass was built for the CPU alone, because "
            f"{build.CPU_ONLY_REASON}. {REBUILD_ADVICE}",
            stacklevel=2,
        )
