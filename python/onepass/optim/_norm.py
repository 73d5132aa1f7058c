"""One norm for gradients that are spread over devices and ranks."""

# DTensor has no types to import cheaply.
# ruff: noqa: ANN401

import math
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed

from onepass._dtensor import local_part
from onepass._native import ops

# For each world, the groups that were made here, by their ranks.
_mesh_groups: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()


def by_device(tensors: Iterable[Tensor]) -> dict[torch.device, list[Tensor]]:
    lists: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        lists.setdefault(tensor.device, []).append(tensor)
    return lists


def device_norms(tensors: Iterable[Tensor], is_max: bool) -> list[Tensor]:
    return [ops.total_norm.default(own, is_max) for own in by_device(tensors).values()]


def combined(norms: Sequence[Tensor], is_max: bool) -> Tensor:
    """The norm of the parts together, from norms or vectors of them, on the first one's device."""
    if len(norms) == 1 and norms[0].dim() == 0:
        return norms[0]
    total: Tensor = ops.total_norm.default([norm.to(norms[0].device) for norm in norms], is_max)
    return total


def mesh_norms(gradients: Iterable[Any], is_max: bool) -> list[Tensor]:
    """For each mesh, the norms of its ranks' shards. Every rank of a mesh must call this."""
    by_mesh: dict[Any, list[Any]] = {}
    for gradient in gradients:
        by_mesh.setdefault(gradient.device_mesh, []).append(gradient)
    return [
        _rank_norms(mesh, own, is_max)
        for mesh, own in by_mesh.items()
        if mesh.get_coordinate() is not None
    ]


def _rank_norms(mesh: Any, gradients: Sequence[Any], is_max: bool) -> Tensor:
    shards: dict[tuple[Any, ...], list[Tensor]] = {}
    for gradient in map(_summed, gradients):
        shards.setdefault(gradient.placements, []).append(local_part(gradient))
    axes = [axis for axis in range(mesh.ndim) if not all(of[axis].is_replicate() for of in shards)]
    if len(axes) > 1:
        axes = list(range(mesh.ndim))

    # Of the copies that one reduction meets, only the first counts.
    here = mesh.get_coordinate()
    counted = [
        shard
        for placements, own in shards.items()
        if not any(here[axis] and placements[axis].is_replicate() for axis in axes)
        for shard in own
    ]
    norm = combined(device_norms(counted, is_max), is_max) if counted else None

    # A slot for each rank, since a maximum may lose a NaN and a square may overflow.
    slots = torch.zeros(
        math.prod(mesh.size(axis) for axis in axes), dtype=torch.float32, device=mesh.device_type
    )
    group = None if len(slots) == 1 else mesh.get_group(axes[0]) if len(axes) == 1 else _whole(mesh)
    if norm is not None:
        slots[0 if group is None else group.rank()].copy_(norm)
    if group is not None:
        distributed.all_reduce(slots, group=group)
    return slots


def _summed(gradient: Any) -> Any:
    """Ranks may hold terms of a sum, whose norm cannot be had from theirs."""
    if not any(placement.is_partial() for placement in gradient.placements):
        return gradient
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if own.is_partial() else own for own in gradient.placements]
    return gradient.detach().redistribute(placements=placements)


def _whole(mesh: Any) -> Any:
    """A group of all the mesh's ranks. The mesh itself has one for each axis only."""
    world = distributed.group.WORLD
    if mesh.size() == distributed.get_world_size():
        return world
    ranks = tuple(sorted(mesh.mesh.flatten().tolist()))
    known = _mesh_groups.setdefault(world, {})
    if ranks not in known:
        known[ranks] = distributed.new_group(list(ranks), use_local_synchronization=True)
    return known[ranks]
