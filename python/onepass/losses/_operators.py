"""The two operators behind all of the losses, for plain tensors, shards and DTensors."""

# Neither DTensor nor torch.ops has types to import cheaply.
# ruff: noqa: ANN401

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from onepass._dtensor import is_dtensor
from onepass._native import ops
from onepass.losses._dtensor import ClassShards, replicated_like, whole
from onepass.losses._shards import Group, Shard, call_on_shard


class Settings(NamedTuple):
    """In the order of the operators' arguments."""

    ignore_index: int
    reduction: str
    label_smoothing: float
    z_loss: float
    softcap: float | None
    logit_scale: float
    temperature: float = 1.0
    logprobs: bool = False
    detailed: bool = False


def _size(tensor: Tensor, dim: int) -> int:
    """The operator has the better message for what is no tensor, or a scalar."""
    return tensor.shape[dim] if isinstance(tensor, Tensor) and tensor.dim() > 0 else 0


def loss_of_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    inplace_backward: bool,
    settings: Settings,
    group: Group,
    shard_sizes: Sequence[int] | None,
) -> Sequence[Tensor]:
    """The loss and the entropies."""
    logits = input
    if is_dtensor(input):
        shards = ClassShards(input, input.dim() - 1, group, shard_sizes)
        logits, group, shard_sizes = shards.own_part(input), shards.group, shards.sizes
    arguments = logits, whole(target), whole(weight), inplace_backward, *settings

    def call(shard: Shard) -> Any:
        return ops.cross_entropy.default(*arguments, *shard)

    results = call_on_shard(call, _size(logits, -1), weight, group, shard_sizes)
    return replicated_like(input, results[:2])


def loss_of_head(
    input: Tensor,
    linear_weight: Any,
    linear_bias: Tensor | None,
    labels: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
    shift: int,
    max_workspace_bytes: int | None,
    settings: Settings,
    group: Group,
    shard_sizes: Sequence[int] | None,
) -> Sequence[Tensor]:
    """The loss, the entropies, the counts and the details.

    `labels` is the target, the class weights, the token weights and the normalizer.
    """
    if is_dtensor(linear_weight):
        shards = ClassShards(linear_weight, 0, group, shard_sizes)
        # Gathering it would assume that those ranks have the same input, which only a DTensor says.
        if not is_dtensor(input) and list(linear_weight.placements) != shards.placements:
            raise ValueError(
                f"onepass.losses: linear_weight has placements {linear_weight.placements}, "
                "expected Shard(0) on at most one mesh dimension, or else a DTensor for input"
            )
        linear_weight, linear_bias = shards.own_part(linear_weight), shards.own_part(linear_bias)
        group, shard_sizes = shards.group, shards.sizes
    tensors = [whole(tensor) for tensor in (input, linear_weight, linear_bias, *labels)]

    def call(shard: Shard) -> Any:
        operator = ops.linear_cross_entropy.default
        return operator(*tensors, shift, max_workspace_bytes, *settings, *shard)

    loss, entropies, _, counts, details = call_on_shard(
        call, _size(linear_weight, 0), labels[1], group, shard_sizes
    )
    return replicated_like(input, (loss, entropies, counts, details))
