"""Adam's state for one parameter: torch's keys, and `master_weight` where one is kept."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from onepass._dtensor import local_part

_MOMENTS = "exp_avg", "exp_avg_sq"
_AMSGRAD_MOMENTS = *_MOMENTS, "max_exp_avg_sq"
MASTER = "master_weight"


def complete(state: dict[str, Any], parameter: Tensor, amsgrad: bool, has_master: bool) -> None:
    """Adds what is missing, converts the rest, and brings the step count to the right device."""
    dtype = torch.float32 if has_master else parameter.dtype
    device = local_part(parameter).device
    # Stored only once all of it exists, in case memory runs out.
    new = {"step": torch.as_tensor(state.get("step", 0)).to(device, torch.float32, copy=True)}
    for key in _AMSGRAD_MOMENTS if amsgrad else _MOMENTS:
        known = state.get(key)
        new[key] = torch.zeros_like(parameter, dtype=dtype) if known is None else known.to(dtype)
    if has_master:
        new[MASTER] = state.get(MASTER, parameter.detach()).to(dtype)
    else:
        state.pop(MASTER, None)
    state.update(new)


def restore_float32(state: dict[str, Any], saved: Mapping[str, Any], parameter: Tensor) -> None:
    """Mends what torch's loading did: it rounds every state to the parameter's dtype."""
    for key in saved.keys() & {*_AMSGRAD_MOMENTS, MASTER}:
        state[key] = saved[key].to(parameter.device, torch.float32)
