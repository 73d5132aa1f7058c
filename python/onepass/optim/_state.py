"""Creates, converts and loads one parameter's state, by the table in bindings/optimizer_state.h."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from onepass._dtensor import local_part
from onepass._native import _C
from onepass.optim import _packed
from onepass.optim._options import Options

_Role = _C.StateRole


def _count(known: Tensor | float | None, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    count = torch.as_tensor(0 if known is None else known)
    return count.to(local_part(parameter).device, dtype, copy=True)


def _moment(known: Tensor | None, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    if known is None:
        return torch.zeros_like(parameter, dtype=dtype)
    return known.to(parameter.device, dtype)


def _weight(known: Tensor | None, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    return (parameter.detach() if known is None else known).to(parameter.device, dtype)


_MAKERS = {
    _Role.COUNT: _count,
    _Role.MOMENT: _moment,
    _Role.WEIGHT: _weight,
    _Role.CODES: _packed.byte_for_each_weight,
    _Role.SCALES: _packed.byte_for_each_block,
    _Role.LOW_BYTE: _packed.byte_for_each_weight,
}


def _dtypes(parameter: Tensor, options: Options, amsgrad: bool = True) -> dict[str, torch.dtype]:
    """With `amsgrad`, every key that the parameter may have under these options."""
    return _C.state_dtypes(parameter.dtype, bool(amsgrad), options.precision)


def converted(
    state: Mapping[str, Any], parameter: Tensor, options: Options, amsgrad: bool = False
) -> dict[str, Tensor]:
    """The tensors of a whole state in the options' format, from any part of one in any format."""
    # As in torch, a group that turns AMSGrad off keeps its maximum.
    dtypes = _dtypes(parameter, options, amsgrad or _packed.has_maximum(state))
    known = {**state, **_packed.translated(state, parameter, dtypes)}
    return {
        key: _MAKERS[_C.STATE_ROLES[key]](known.get(key), parameter, dtype)
        for key, dtype in dtypes.items()
    }


def complete(state: dict[str, Any], parameter: Tensor, options: Options, amsgrad: bool) -> None:
    """Adds what is missing, converts the rest, and brings the step count to the right device."""
    # Stored only once all of it exists, in case memory runs out.
    new = converted(state, parameter, options, amsgrad)
    for key in _C.STATE_ROLES.keys() - new.keys():
        state.pop(key, None)
    state.update(new)


def without_tensors(state: Mapping[str, Any]) -> dict[str, Any]:
    """The step count, and whatever else the caller keeps there."""
    return {
        key: value
        for key, value in state.items()
        if _C.STATE_ROLES.get(key, _Role.COUNT) == _Role.COUNT
    }


def restore_dtypes(
    state: dict[str, Any], saved: Mapping[str, Any], parameter: Tensor, options: Options
) -> None:
    """Mends what torch's loading did: it rounds all but the count to the parameter's dtype."""
    for key, dtype in _dtypes(parameter, options).items():
        if key in saved and dtype != parameter.dtype and _C.STATE_ROLES[key] != _Role.COUNT:
            state[key] = saved[key].to(parameter.device, dtype)


def _with_role(state: Mapping[str, Any], role: _C.StateRole) -> list[Tensor]:
    return [state[key] for key, own in _C.STATE_ROLES.items() if own == role and key in state]


def has_master(state: Mapping[str, Any]) -> bool:
    return bool(_with_role(state, _Role.WEIGHT))


def has_low_byte(state: Mapping[str, Any]) -> bool:
    return bool(_with_role(state, _Role.LOW_BYTE))


def has_bytes(state: Mapping[str, Any]) -> bool:
    return any(_with_role(state, role) for role in (_Role.CODES, _Role.SCALES, _Role.LOW_BYTE))


def has_half_moments(state: Mapping[str, Any]) -> bool:
    return any(moment.element_size() == 2 for moment in _with_role(state, _Role.MOMENT))
