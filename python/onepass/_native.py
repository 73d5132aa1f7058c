"""The one door to the compiled code."""

from pathlib import Path

import torch
from torch.utils.checkpoint import SAC_IGNORED_OPS

import onepass
from onepass._layers import matching_layer

if _layer := matching_layer(Path(__file__).parent):
    # First, so that onepass._build_info and onepass._C are the layer's.
    onepass.__path__.insert(0, str(_layer))

from onepass._compatibility import require_matching_torch

require_matching_torch()

from onepass import _C  # noqa: E402  (only after the check)

__all__ = ["_C", "ops"]

ops = torch.ops.onepass

# Selective checkpointing skips the calls whose results it has saved. These write to an argument,
# which a skipped call would leave as it was, so they always run again.
SAC_IGNORED_OPS.update({ops.scale_.default, ops.scale_into_.default, ops.l2_norm.default})
