"""The shapes of 8-bit state, and its placement beside a sharded weight."""

import math
from typing import Any

import torch
from torch import Tensor

from onepass._dtensor import is_dtensor, local_part
from onepass.optim._formats import BLOCK, blocks_in


def has_whole_blocks(parameter: Any) -> bool:  # noqa: ANN401, a tensor or a DTensor
    """Whether no block crosses the end of a row or of a shard.

    The scales then shard as the weight does, on any number of ranks. A vector does not count, since
    FSDP may cut it anywhere.
    """
    if parameter.dim() < 2:
        return False
    pieces = 1
    if is_dtensor(parameter):
        last = -1, parameter.dim() - 1
        axes = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
        pieces = math.prod(size for place, size in axes if getattr(place, "dim", None) in last)
    return bool(parameter.shape[-1] % (BLOCK * pieces) == 0)


def _placed(local: Tensor, parameter: Any, shape: torch.Size) -> Tensor:  # noqa: ANN401
    if not is_dtensor(parameter):
        return local
    from torch.distributed.tensor import DTensor

    mesh, strides = parameter.device_mesh, torch.empty(shape, device="meta").stride()
    placed = DTensor.from_local(local, mesh, parameter.placements, shape=shape, stride=strides)
    return placed.to(local.device)  # FSDP may have offloaded the weight from its mesh's device


def like_weight(values: Tensor, parameter: Tensor) -> Tensor:
    """Gives this rank's `values`, one for each weight, the parameter's shape and placement."""
    return _placed(values.view(local_part(parameter).shape), parameter, parameter.shape)


def as_scales(scales: Tensor, parameter: Tensor) -> Tensor:
    """Without whole blocks they are this rank's alone, and never reach a checkpoint."""
    local = local_part(parameter)
    if not has_whole_blocks(parameter):
        return scales.view(blocks_in(local.numel()))
    shapes = [torch.Size([*own.shape[:-1], own.shape[-1] // BLOCK]) for own in (local, parameter)]
    return _placed(scales.view(shapes[0]), parameter, shapes[1])
