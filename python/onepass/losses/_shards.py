"""Where a rank's classes lie among those of its process group.

A rank must know that to find its targets' logits, before the loss's one collective. So it says
what it assumed in that collective, and every rank then sees whether all of them were right.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Group: TypeAlias = "ProcessGroup | None"
Shard = tuple[str, int, int]
"""The group's name, this rank's first class, and the number of all classes."""
ShardedCall = Callable[[Shard], Sequence[Tensor]]
"""Its third result has a row from each rank: first class, own classes, all, targets' checksum."""

_WHOLE: Shard = ("", 0, 0)
_last_seen: dict[tuple[str, int], Shard] = {}


def call_on_shard(
    call: ShardedCall,
    own_classes: int,
    weight: Tensor | None,
    group: Group,
    shard_sizes: Sequence[int] | None,
) -> Sequence[Tensor]:
    if group is None:
        if shard_sizes is not None:
            raise ValueError("onepass.losses: shard_sizes needs a process_group")
        return call(_WHOLE)
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(
            f"onepass.losses: process_group is {group!r}, expected a group that has this rank"
        )
    if shard_sizes is not None:
        return _call_as_told(call, own_classes, group, list(shard_sizes))
    if group.size() == 1:
        return call(_WHOLE)
    # It reads the collective's result, which a compiled graph cannot.
    guess = (
        torch.compiler.disable(_call_by_guess) if torch.compiler.is_compiling() else _call_by_guess
    )
    return guess(call, own_classes, weight, group)


def _shard_of(group: "ProcessGroup", sizes: Sequence[int]) -> Shard:
    return group.group_name, sum(sizes[: group.rank()]), sum(sizes)


def _true_sizes(notes: Tensor) -> tuple[list[int], bool]:
    """Each rank's number of classes, and whether every rank had assumed rightly."""
    firsts, sizes, totals, checksums = notes.T.tolist()
    if len(set(checksums)) > 1:
        raise ValueError(
            "onepass.losses: the ranks have different targets, expected the same tokens on all "
            "that share the classes. A head that FSDP shards must be gathered first."
        )
    starts = [sum(sizes[:rank]) for rank in range(len(sizes))]
    return sizes, firsts == starts and set(totals) == {sum(sizes)}


def _call_as_told(
    call: ShardedCall, own_classes: int, group: "ProcessGroup", sizes: list[int]
) -> Sequence[Tensor]:
    if len(sizes) != group.size() or min(sizes) < 1 or sizes[group.rank()] != own_classes:
        raise ValueError(
            f"onepass.losses: shard_sizes is {sizes}, expected 1 or more for each of "
            f"{group.size()} ranks, and {own_classes} for this one, rank {group.rank()}"
        )
    results = call(_shard_of(group, sizes) if len(sizes) > 1 else _WHOLE)
    if len(sizes) > 1 and results[2].is_cpu and not torch.compiler.is_compiling():
        true_sizes, is_right = _true_sizes(results[2])
        if not is_right:
            raise ValueError(f"onepass.losses: shard_sizes must be {true_sizes} on every rank")
    return results


def _call_by_guess(
    call: ShardedCall, own_classes: int, weight: Tensor | None, group: "ProcessGroup"
) -> Sequence[Tensor]:
    key = group.group_name, own_classes
    name, first, classes = _last_seen.get(key) or _shard_of(group, [own_classes] * group.size())
    if weight is not None:
        classes = max(weight.numel(), own_classes)
        first = min(first, classes - own_classes)
    results = call((name, first, classes))
    if results[2].is_cuda and torch.cuda.is_current_stream_capturing():
        return results
    sizes, is_right = _true_sizes(results[2])
    _last_seen[key] = _shard_of(group, sizes)
    if is_right:
        return results
    del results  # with the logits that it keeps
    return call(_last_seen[key])
