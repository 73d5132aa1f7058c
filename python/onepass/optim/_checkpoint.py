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

from onepass.optim._groups import Group
from onepass.optim._options import NAMES, Options
from onepass.optim._state import has_half_moments, has_master


def record_options(saved: Mapping[str, Any], groups: Sequence[Group], options: Options) -> None:
    record = options.to_record()
    for group, own in zip(saved["param_groups"], groups, strict=False):
        # torch's unfused kernels would read each step count back from the GPU.
        is_on_gpu = own["params"] and all(parameter.is_cuda for parameter in own["params"])
        if record is not None:
            group["fused"] = record
        elif is_on_gpu and not (own["capturable"] or own["foreach"]) and own["fused"] is None:
            group["fused"] = True


def saved_states(
    saved: Mapping[str, Any], groups: Sequence[Group]
) -> Iterator[tuple[Tensor, Mapping[str, Any]]]:
    """Each parameter that the checkpoint has state for, with that state."""
    keys = chain.from_iterable(group["params"] for group in saved["param_groups"])
    parameters = chain.from_iterable(group["params"] for group in groups)
    for key, parameter in zip(keys, parameters, strict=False):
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
    # onepass 0.1 saved no options, but its master weights speak for themselves.
    has_masters = any(own.dtype == torch.bfloat16 and has_master(state) for own, state in states)
    if has_masters and options.master_weights is None:
        options = options.overridden_by({"master_weights": True})
    resumed = options.overridden_by(chosen)

    lacks_masters = any(has_half_moments(state) and not has_master(state) for _, state in states)
    if lacks_masters and resumed.master_weights and not chosen.get("master_weights"):
        raise ValueError(
            "onepass.optim: the checkpoint was saved with master weights, but they were not read. "
            "torch.distributed.checkpoint reads only the state that the optimiser already has, so "
            "pass master_weights=True to its constructor"
        )
    return resumed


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
