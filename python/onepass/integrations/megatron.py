"""The loss and the list operators that Megatron-LM takes from TransformerEngine or apex."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from onepass._arguments import as_number
from onepass._dtensor import local_part
from onepass._native import ops
from onepass.losses import cross_entropy
from onepass.losses._shards import Group, raise_on_every_rank

__all__ = [
    "multi_tensor_applier",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "multi_tensor_scale_tensor",
    "parallel_cross_entropy",
]

_Lists = Sequence[Sequence[Tensor]]
_Result = TypeVar("_Result")

# What TransformerEngine's applier passes, for operators of its own. onepass's ignore it.
_CHUNK_SIZE = 2048 * 32


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Group = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    inplace_backward: bool = False,
    shard_sizes: Sequence[int] | None = None,
) -> Tensor:
    """`onepass.losses.cross_entropy` with TransformerEngine's arguments.

    Args:
        inp: This rank's logits, [sequence, batch, classes] or [batch, sequence, classes].
        target: Indices into the whole vocabulary, one for each token, in any shape.
        label_smoothing: The share of the label that is spread over the whole vocabulary.
        reduce_loss: Returns the mean over the tokens that are not ignored, and not a loss for each.
        dist_process_group: The ranks that share the vocabulary, if it is shared.
        ignore_idx: Tokens with this target have no loss and no gradient.
        is_cg_capturable: Changes nothing, since a CUDA graph can capture either setting.
        inplace_backward: As in `cross_entropy`.
        shard_sizes: As in `cross_entropy`.
    """
    for name, value in (("inp", inp), ("target", target)):
        if not isinstance(value, Tensor):
            message = f"onepass.integrations.megatron: {name} is {value!r:.40}, expected a tensor"
            raise_on_every_rank(TypeError(message), inp, dist_process_group)
    if inp.dim() != 3 or target.numel() != inp.shape[0] * inp.shape[1]:
        error = ValueError(
            f"onepass.integrations.megatron: inp has shape {list(inp.shape)} and target "
            f"{list(target.shape)}, expected 3-D logits and a target for each of their tokens"
        )
        raise_on_every_rank(error, inp, dist_process_group)
    return cross_entropy(
        inp,
        target.reshape(inp.shape[:2]),
        ignore_index=ignore_idx,
        reduction="mean" if reduce_loss else "none",
        label_smoothing=label_smoothing,
        inplace_backward=inplace_backward,
        process_group=dist_process_group,
        shard_sizes=shard_sizes,
    )


def multi_tensor_applier(
    op: Callable[..., _Result], noop_flag_buffer: Tensor, tensor_lists: _Lists, *args: object
) -> _Result:
    """Calls one of the operators below, or apex's or TransformerEngine's, on this rank's shards."""
    local_lists = [[local_part(tensor) for tensor in tensors] for tensors in tensor_lists]
    return op(_CHUNK_SIZE, noop_flag_buffer, local_lists, *args)


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """One list's norm, of shape [1], and a vector that is empty or has each tensor's norm.

    `noop_flag` is set to 1 if the norm is infinite or NaN.
    """
    _check_count(tensor_lists, 1, "the tensors")
    with torch.no_grad():
        total, each = ops.l2_norm.default(list(tensor_lists[0]), noop_flag)
    return total.view(1), each if per_tensor else each[:0]


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: float
) -> None:
    """Writes the first list times `scale` to the second, which may be the same or of other dtypes.

    `noop_flag` is set to 1 if a result is infinite or NaN.
    """
    _scale(noop_flag, tensor_lists, as_number("integrations.megatron", "scale", scale), None)


def multi_tensor_scale_tensor(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: Tensor
) -> None:
    """`multi_tensor_scale` by a one-element tensor, which is never read back."""
    if not isinstance(scale, Tensor):
        raise TypeError(f"onepass.integrations.megatron: scale is {scale!r}, expected a tensor")
    _scale(noop_flag, tensor_lists, 1.0, scale)


def _scale(noop_flag: Tensor, tensor_lists: _Lists, constant: float, factor: Tensor | None) -> None:
    _check_count(tensor_lists, 2, "the sources and the targets")
    sources, targets = map(list, tensor_lists)
    with torch.no_grad():
        if len(sources) == len(targets) and all(map(operator.is_, sources, targets)):
            ops.scale_.default(targets, constant, factor, noop_flag)
        else:
            ops.scale_into_.default(targets, sources, constant, factor, noop_flag)


def _check_count(tensor_lists: _Lists, count: int, meaning: str) -> None:
    if len(tensor_lists) != count:
        raise ValueError(
            f"onepass.integrations.megatron: tensor_lists has {len(tensor_lists)} lists, "
            f"expected {count}: {meaning}"
        )
