"""One parameter's 8-bit moments and low bytes: their conversion, saved form and checks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass._dtensor import local_part
from onepass.optim import _formats
from onepass.optim._formats import Encoded
from onepass.optim._shapes import as_scales, has_whole_blocks, like_weight

State = Mapping[str, Any]


class _Moment(NamedTuple):
    """Its keys in full precision and in 8 bits."""

    key: str
    codes: str
    scales: str
    is_signed: bool = False

    def is_in(self, state: State) -> bool:
        return self.key in state or self.codes in state

    def decoded(self, state: State, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        encoded = Encoded(local_part(state[self.codes]), local_part(state[self.scales]))
        device = local_part(parameter).device
        return like_weight(_formats.decode(encoded, self.is_signed, dtype, device), parameter)


_MEAN = _Moment("exp_avg", "exp_avg_codes", "exp_avg_scales", is_signed=True)
_SQUARE = _Moment("exp_avg_sq", "exp_avg_sq_codes", "exp_avg_sq_scales")
_MAXIMUM = _Moment("max_exp_avg_sq", "max_exp_avg_sq_codes", "max_exp_avg_sq_scales")
_MOMENTS = _MEAN, _SQUARE, _MAXIMUM
_MASTER, _LOW_BYTE = "master_weight", "weight_low_byte"


def has_maximum(state: State) -> bool:
    return _MAXIMUM.is_in(state)


def _bytes(known: Tensor | None, size: int, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    device = local_part(parameter).device
    if known is None:
        return torch.zeros(size, dtype=dtype, device=device)
    return local_part(known).to(device).contiguous()


def byte_for_each_weight(known: Tensor | None, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    return like_weight(_bytes(known, local_part(parameter).numel(), parameter, dtype), parameter)


def byte_for_each_block(known: Tensor | None, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    blocks = _formats.blocks_in(local_part(parameter).numel())
    return as_scales(_bytes(known, blocks, parameter, dtype), parameter)


def translated(
    state: State, parameter: Tensor, wanted: Mapping[str, torch.dtype]
) -> dict[str, Tensor]:
    """Those of the `wanted` keys whose values the state holds under other keys."""
    weight, new = local_part(parameter), {}
    if plain := [own for own in _MOMENTS if own.key in state and own.codes in wanted]:
        sources = [(local_part(state[own.key]), own.is_signed) for own in plain]
        for own, encoded in zip(plain, _formats.encode(sources, weight.device), strict=True):
            new[own.codes], new[own.scales] = encoded
    for own in _MOMENTS:
        if own.codes in state and own.key in wanted and own.key not in state:
            new[own.key] = own.decoded(state, parameter, wanted[own.key])
    if _MASTER in state and _LOW_BYTE in wanted:
        new[_LOW_BYTE] = _formats.low_bytes_of(local_part(state[_MASTER]), weight.device)
    # A low byte says nothing about a weight of another dtype.
    if _LOW_BYTE in state and _MASTER in wanted and weight.dtype == torch.bfloat16:
        master = _formats.master_of(weight, local_part(state[_LOW_BYTE]))
        new[_MASTER] = like_weight(master, parameter)
    return new


def saved_form(state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Blocks that depend on the sharding are saved as values, which bfloat16 holds exactly."""
    if _MEAN.codes not in state or has_whole_blocks(parameter):
        return state
    saved = dict(state)
    for own in _MOMENTS:
        if own.codes in state:
            saved[own.key] = own.decoded(state, parameter, torch.bfloat16)
            del saved[own.codes], saved[own.scales]
    return saved


def check_saved(state: State, parameter: Tensor, position: int) -> None:
    """Raises for a state that cannot be converted, or that no release has written."""
    if fault := _fault_in_keys(state) or _fault_in_tensors(state, parameter):
        raise ValueError(
            f"onepass.optim: the checkpoint's state for params[{position}] is damaged or belongs "
            f"to another model: {fault}"
        )


def _fault_in_keys(state: State) -> str | None:
    if "step" not in state:
        return "it has no step"
    for own in _MOMENTS:
        if (own.codes in state) != (own.scales in state):
            return f"it has only one of {own.codes} and {own.scales}"
        if own.key in state and own.codes in state:
            return (
                f"it has both {own.key} and {own.codes}. torch.distributed.checkpoint mixes them "
                "if the optimiser has other state_bits than were saved, so change those after "
                "loading"
            )
        if own is not _MAXIMUM and not own.is_in(state):
            return f"it has neither {own.key} nor {own.codes}"
    return None


def _fault_in_tensors(state: State, parameter: Tensor) -> str | None:
    # None stands for any floating-point type.
    dtypes: dict[str, torch.dtype | None] = {_MASTER: None, _LOW_BYTE: torch.int8}
    for own in _MOMENTS:
        dtypes |= {own.key: None, own.codes: torch.uint8, own.scales: torch.uint8}
    owners = {own.scales: own for own in _MOMENTS}
    for key, dtype in dtypes.items():
        if key not in state:
            continue
        if not isinstance(tensor := state[key], Tensor):
            return f"{key} is of type {type(tensor).__name__}, expected a tensor"
        if not (tensor.is_floating_point() if dtype is None else tensor.dtype == dtype):
            return f"{key} has dtype {tensor.dtype}, expected {dtype or 'a floating-point type'}"
        local, size = local_part(tensor), local_part(parameter).numel()
        if key in owners:
            size = _formats.blocks_in(size)
        elif tensor.shape != parameter.shape:
            return f"{key} has shape {list(tensor.shape)}, expected {list(parameter.shape)}"
        if local.numel() != size:
            return f"{key} has {local.numel()} elements on this rank, expected {size}"
        if key in owners and size and not local.is_meta:
            limit = _formats.largest_scale(owners[key].is_signed)
            if (largest := int(local.max())) > limit:
                return f"{key} holds {largest}, expected at most {limit}"
    return None
