"""The one door to the compiled code."""

from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import has_torch_function
from torch.utils.checkpoint import SAC_IGNORED_OPS

from onepass._compatibility import require_matching_torch

require_matching_torch()

from onepass import _C  # noqa: E402  (only after the check)

__all__ = ["_C", "call_directly", "ops"]

ops = torch.ops.onepass

# Selective checkpointing skips the calls whose results it has saved. These write to an argument,
# which a skipped call would leave as it was, so they always run again.
SAC_IGNORED_OPS.update({ops.scale_.default, ops.scale_into_.default, ops.l2_norm.default})


def call_directly(name: str, *args: object) -> Any:  # noqa: ANN401, as for torch.ops
    """Skips `torch.ops`, unless a compiler or a `__torch_function__` needs to see the call."""
    if is_compiling() or has_torch_function(args):
        return getattr(ops, name).default(*args)
    return getattr(_C, name)(*args)
