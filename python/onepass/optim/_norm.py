"""One norm for gradients that are spread over devices and ranks."""

# DTensor has no types to import cheaply.
# ruff: noqa: ANN401

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from onepass._dtensor import is_dtensor, local_part
from onepass._native import ops


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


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


def mesh_norms(
    parameters: Iterable[Tensor], gradients: Iterable[Any], is_max: bool
) -> list[Tensor]:
    """For each mesh, the norms of its ranks' shards. Every rank of a mesh must call this.

    The trainable parameters decide what is reduced, so a rank that lacks some of the gradients
    still takes part, and nobody waits for it in vain.
    """
    by_mesh: dict[Any, dict[tuple[Any, ...], list[Tensor]]] = {}
    sharded: Iterable[Any] = filter(is_dtensor, parameters)
    for parameter in sharded:
        if parameter.requires_grad:
            by_mesh.setdefault(parameter.device_mesh, {}).setdefault(parameter.placements, [])
    for gradient in map(_summed, gradients):
        shards = by_mesh.setdefault(gradient.device_mesh, {})
        shards.setdefault(gradient.placements, []).append(local_part(gradient))
    return [
        _rank_norms(mesh, shards, is_max)
        for mesh, shards in by_mesh.items()
        if mesh.get_coordinate() is not None
    ]


def _rank_norms(mesh: Any, shards: dict[tuple[Any, ...], list[Tensor]], is_max: bool) -> Tensor:
    axes = [axis for axis in range(mesh.ndim) if not all(of[axis].is_replicate() for of in shards)]

    # Of the copies that the reductions meet, only the first counts.
    here = mesh.get_coordinate()
    counted = [
        shard
        for placements, own in shards.items()
        if not any(here[axis] and placements[axis].is_replicate() for axis in axes)
        for shard in own
    ]

    # A slot for each rank, since a maximum may lose a NaN and a square may overflow.
    sizes = [mesh.size(axis) for axis in axes]
    slots = torch.zeros(sizes, dtype=torch.float32, device=mesh.device_type)
    if counted:
        norm = combined(device_norms(counted, is_max), is_max)
        slots[tuple(here[axis] for axis in axes)].copy_(norm)
    # An axis at a time. Making one group for several can hang, if ranks have made different ones.
    for axis in axes:
        if mesh.size(axis) > 1:
            distributed.all_reduce(slots, group=mesh.get_group(axis))
    return slots


def _summed(gradient: Any) -> Any:
    """Ranks may hold terms of a sum, whose norm cannot be had from theirs."""
    if not any(placement.is_partial() for placement in gradient.placements):
        return gradient
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if own.is_partial() else own for own in gradient.placements]
    return gradient.detach().redistribute(placements=placements)
