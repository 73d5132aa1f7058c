"""What Adam adds to torch's state dict, and mends when it loads one.

The options travel as text in each group's `fused` entry. A key of their own would not do:
`torch.distributed.checkpoint` refuses a checkpoint that lacks any key of the optimiser it loads
into, as torch's and those of onepass 0.1 would. torch's optimisers take the text as true.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from onepass.optim import _packed, _state
from onepass.optim._groups import Group
from onepass.optim._options import NAMES, Options
from onepass.optim._state import has_bytes, has_half_moments, has_low_byte, has_master


def record_options(saved: Mapping[str, Any], groups: Sequence[Group], options: Options) -> None:
    record = options.to_record()
    for group, own in zip(saved["param_groups"], groups, strict=False):
        # torch's unfused kernels would read each step count back from the GPU.
        is_on_gpu = own["params"] and all(parameter.is_cuda for parameter in own["params"])
        if record is not None:
            group["fused"] = record
        elif is_on_gpu and not (own["capturable"] or own["foreach"]) and own["fused"] is None:
            group["fused"] = True


def _keyed_parameters(
    saved: Mapping[str, Any], groups: Sequence[Group]
) -> Iterator[tuple[Any, Tensor]]:
    keys = chain.from_iterable(group["params"] for group in saved["param_groups"])
    return zip(keys, chain.from_iterable(group["params"] for group in groups), strict=False)


def make_shardable(saved: Mapping[str, Any], groups: Sequence[Group]) -> None:
    states = saved["state"]
    for key, parameter in _keyed_parameters(saved, groups):
        if key in states:
            states[key] = _packed.saved_form(states[key], parameter)


def _is_foreign(state: Mapping[str, Any]) -> bool:
    """Whether another kind of optimiser has stepped it, which `check_saved` refuses."""
    return "step" in state and len(state) > 1 and "exp_avg" not in state


def take_packed_states(
    saved: dict[str, Any], groups: Sequence[Group], options: Options
) -> dict[Tensor, dict[str, Tensor]]:
    """Converts the states that have bytes, or are to get them, and takes them out of `saved`.

    torch's loading would copy all of them at once, in the weights' dtype.
    """
    states = saved["state"] = dict(saved["state"])
    taken = []
    for position, (key, parameter) in enumerate(_keyed_parameters(saved, groups)):
        state = states.get(key)
        if state and (options.is_packed or has_bytes(state) or _is_foreign(state)):
            _packed.check_saved(state, parameter, position)
            taken.append((parameter, state))
            states[key] = _state.without_tensors(state)
    return {parameter: _state.converted(state, parameter, options) for parameter, state in taken}


def saved_states(
    saved: Mapping[str, Any], groups: Sequence[Group]
) -> Iterator[tuple[Tensor, Mapping[str, Any]]]:
    """Each parameter that the checkpoint has state for, with that state."""
    for key, parameter in _keyed_parameters(saved, groups):
        if state := saved["state"].get(key):
            yield parameter, state


def options_after_loading(
    saved: Mapping[str, Any], groups: Sequence[Group], chosen: Mapping[str, Any]
) -> Options:
    first: Group = next(iter(saved["param_groups"]), {})
    if isinstance(record := first.get("fused"), str):
        options = Options.from_record(record)
    else:  # ZeroRedundancyOptimizer saves its arguments in the groups
        options = Options(**{name: first[name] for name in first.keys() & NAMES})

    states = list(saved_states(saved, groups))
    if not options.is_packed and any(has_bytes(state) for _, state in states):
        raise ValueError(
            "onepass.optim: the checkpoint is damaged: it has 8-bit state or 24-bit weights, but "
            "its first group's `fused` entry does not give their format"
        )
    # onepass 0.1 saved no options, but its master weights speak for themselves.
    has_masters = any(own.dtype == torch.bfloat16 and has_master(state) for own, state in states)
    if has_masters and options.master_weights is None:
        options = options.overridden_by({"master_weights": True})
    resumed = options.overridden_by(chosen)

    if resumed.master_weights and not chosen.get("master_weights"):
        # 8-bit moments do not show whether their weight was in half precision.
        is_coded = options.state_bits is not None
        if any(
            (own.element_size() == 2 if is_coded else has_half_moments(state))
            and not has_master(state)
            for own, state in states
        ):
            raise _not_read("master weights", "master_weights=True")
    lacks_bytes = any(
        own.dtype == torch.bfloat16 and not has_low_byte(state) for own, state in states
    )
    if lacks_bytes and resumed.weight_bits and not chosen.get("weight_bits"):
        raise _not_read("the weights' low bytes", "weight_bits=24")
    return resumed


def _not_read(what: str, argument: str) -> ValueError:
    return ValueError(
        f"onepass.optim: the checkpoint was saved with {what}, but they were not read. "
        "torch.distributed.checkpoint reads only the state that the optimiser already has, so "
        f"pass {argument} to its constructor"
    )


def remove_options(groups: Sequence[Group], fused: bool | None) -> None:
    for group in groups:
        if isinstance(group["fused"], str):
            group["fused"] = fused
        for name in NAMES:
            group.pop(name, None)


def keep_rate_tensors(groups: Sequence[Group], old_rates: Sequence[float | Tensor]) -> None:
    """Puts the loaded rates into the old tensors, since a graph or a scheduler may hold those."""
    sharers: dict[Tensor, list[Group]] = {}
    for group, rate in zip(groups, old_rates, strict=True):
        if isinstance(rate, Tensor):
            sharers.setdefault(rate, []).append(group)
    for rate, own in sharers.items():
        loaded = [float(group["lr"]) for group in own]
        still_agree = len(set(loaded)) == 1
        for group, value in zip(own, loaded, strict=True):
            group["lr"] = (rate if still_agree else rate.clone()).fill_(value)
