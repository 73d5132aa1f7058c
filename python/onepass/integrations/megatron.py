"""The loss that Megatron-LM takes from TransformerEngine."""

from collections.abc import Sequence

from torch import Tensor

from onepass.losses import cross_entropy
from onepass.losses._shards import Group

__all__ = ["parallel_cross_entropy"]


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
    if inp.dim() != 3 or target.numel() != inp.shape[0] * inp.shape[1]:
        raise ValueError(
            f"onepass.integrations.megatron: inp has shape {list(inp.shape)} and target "
            f"{list(target.shape)}, expected 3-D logits and a target for each of their tokens"
        )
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
