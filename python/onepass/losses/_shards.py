"""Where a rank's classes lie among those of its process group.

The operators begin by comparing the ranks' arguments, and raise on all of them if any differ. A
rank that fails before it gets there must still answer, or the others would wait for it for ever.
"""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from onepass._native import _C

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Group: TypeAlias = "ProcessGroup | None"
Shard = tuple[str, int, int]
"""The group's name, this rank's first class, and the number of all classes or 0 to find it out."""
ShardedCall = Callable[[Shard], Sequence[Tensor]]
"""Its third result has the last two, where it has found them out."""

WHOLE: Shard = ("", 0, 0)
_last_seen: dict[tuple[str, int], Shard] = {}
"""For CUDA graphs, which cannot find anything out."""


def call_on_shard(
    call: ShardedCall,
    own: object,
    class_dim: int,
    group: Group,
    shard_sizes: Sequence[int] | None,
) -> Sequence[Tensor]:
    """`own` is the argument that has this rank's classes along `class_dim`."""
    if group is None:
        if shard_sizes is not None:
            raise ValueError("onepass.losses: shard_sizes needs a process_group")
        return call(WHOLE)
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(
            f"onepass.losses: process_group is {group!r}, expected a group that has this rank"
        )
    # The operator has the better message for what is no tensor, or a scalar.
    own_classes = own.shape[class_dim] if isinstance(own, Tensor) and own.dim() > 0 else 0
    if group.size() == 1 or (torch.compiler.is_compiling() and shard_sizes is not None):
        return call(_as_told(own_classes, group, shard_sizes))
    # It reads the operator's result, which a compiled graph cannot.
    eager = torch.compiler.disable(_call) if torch.compiler.is_compiling() else _call
    gpu = own.device.index if isinstance(own, Tensor) and own.is_cuda else -1
    return eager(call, own_classes, gpu, group, shard_sizes)


def raise_on_every_rank(error: Exception, logits: object, group: Group) -> None:
    """For a wrapper that checks arguments of its own before it calls a loss."""

    def fail(_: Shard) -> Sequence[Tensor]:
        raise error

    call_on_shard(fail, logits, -1, group, None)


def _call(
    call: ShardedCall,
    own_classes: int,
    gpu: int,
    group: "ProcessGroup",
    shard_sizes: Sequence[int] | None,
) -> Sequence[Tensor]:
    key = group.group_name, own_classes
    if gpu >= 0 and torch.cuda.is_current_stream_capturing():
        if shard_sizes is None and key in _last_seen:
            return call(_last_seen[key])
        return call(_as_told(own_classes, group, shard_sizes or [own_classes] * group.size()))
    comparisons = _C.rank_comparisons()
    try:
        results = call(_as_told(own_classes, group, shard_sizes))
    except Exception as error:
        if _C.rank_comparisons() == comparisons:
            did_all = _C.refuse_comparison(group.group_name, gpu, str(error) or repr(error))
            # So that one `except` clause takes the same branch on every rank.
            if not did_all and isinstance(error, TypeError):
                raise ValueError(str(error)) from error
        raise
    if shard_sizes is None:
        first_class, classes = results[2].tolist()
        _last_seen[key] = group.group_name, first_class, classes
    return results


def _as_told(own_classes: int, group: "ProcessGroup", shard_sizes: Sequence[int] | None) -> Shard:
    if shard_sizes is None:
        return WHOLE if group.size() == 1 else (group.group_name, 0, 0)
    try:
        sizes = [size if isinstance(size, int) else operator.index(size) for size in shard_sizes]
    except TypeError:
        raise TypeError(
            f"onepass.losses: shard_sizes is {shard_sizes!r}, expected an integer for each rank"
        ) from None
    if len(sizes) != group.size() or min(sizes) < 1 or sizes[group.rank()] != own_classes:
        raise ValueError(
            f"onepass.losses: shard_sizes is {sizes}, expected 1 or more for each of "
            f"{group.size()} ranks, and {own_classes} for this one, rank {group.rank()}"
        )
    if len(sizes) == 1:
        return WHOLE
    return group.group_name, sum(sizes[: group.rank()]), sum(sizes)
