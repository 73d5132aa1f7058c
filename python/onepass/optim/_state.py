"""Adam's state for one parameter: torch's keys, and `master_weight` where one is kept."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from onepass._dtensor import local_part

_MOMENTS = "exp_avg", "exp_avg_sq"
_AMSGRAD_MOMENTS = *_MOMENTS, "max_exp_avg_sq"
_MASTER = "master_weight"


def _has_master(parameter: Tensor, keeps_masters: bool) -> bool:
    return keeps_masters and parameter.dtype in (torch.bfloat16, torch.float16)


def complete(state: dict[str, Any], parameter: Tensor, amsgrad: bool, keeps_masters: bool) -> None:
    """Adds what is missing, and brings the step count to the parameter's device."""
    has_master = _has_master(parameter, keeps_masters)
    dtype = torch.float32 if has_master else parameter.dtype
    device = local_part(parameter).device
    # Stored only once all of it exists, in case memory runs out.
    new = {"step": torch.as_tensor(state.get("step", 0)).to(device, torch.float32, copy=True)}
    for key in _AMSGRAD_MOMENTS if amsgrad else _MOMENTS:
        known = state.get(key)
        new[key] = torch.zeros_like(parameter, dtype=dtype) if known is None else known.to(dtype)
    if has_master:
        new[_MASTER] = state.get(_MASTER, parameter.detach()).to(dtype)
    state.update(new)


def restore(
    state: dict[str, Any], saved: Mapping[str, Any], parameter: Tensor, keeps_masters: bool
) -> None:
    """Mends what torch's loading did: it rounds every state to the parameter's dtype."""
    if _has_master(parameter, keeps_masters):
        for key in saved.keys() & {*_AMSGRAD_MOMENTS, _MASTER}:
            state[key] = saved[key].to(parameter.device, torch.float32)
    else:
        state.pop(_MASTER, None)
    state["step"] = state["step"].to(local_part(parameter).device, torch.float32, copy=True)
