"""The one door to the compiled code."""

import torch

from onepass._compatibility import require_matching_torch

require_matching_torch()

from onepass import _C  # noqa: E402  (only after the check)

__all__ = ["_C", "ops"]

ops = torch.ops.onepass
