"""The two operators behind all of the losses, for plain tensors, shards and DTensors."""

# Neither DTensor nor torch.ops has types to import cheaply.
# ruff: noqa: ANN401

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from onepass._dtensor import is_dtensor
from onepass._native import ops
from onepass.losses._arguments import Arguments, Number, Settings
from onepass.losses._dtensor import ClassShards, replicated_like, whole
from onepass.losses._shards import Group, Shard, call_on_shard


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
    check = Arguments("token_logprobs" if settings.logprobs else "cross_entropy")
    logits, shards = input, None
    if is_dtensor(input):
        shards = ClassShards(input, input.dim() - 1, group, shard_sizes)
        logits, group, shard_sizes = shards.own_part(input), shards.group, shards.sizes
    target, weight = whole(target), whole(weight)

    def call(shard: Shard) -> Any:
        if shards is not None:
            shards.check()
        numbers, others = check.settings(settings, check.tensor("input", logits))
        return ops.cross_entropy.default(
            logits,
            check.tensor("target", target),
            check.optional_tensor("weight", weight),
            numbers,
            check.flag("inplace_backward", inplace_backward),
            *others,
            *shard,
        )

    return replicated_like(input, call_on_shard(call, logits, -1, group, shard_sizes)[:2])


def loss_of_head(
    input: Tensor,
    linear_weight: Any,
    linear_bias: Tensor | None,
    labels: tuple[Tensor, Tensor | None, Tensor | None, Number | None],
    shift: int,
    max_workspace_bytes: float | None,
    settings: Settings,
    group: Group,
    shard_sizes: Sequence[int] | None,
) -> Sequence[Tensor]:
    """The loss, the entropies, the counts and the details.

    `labels` is the target, the class weights, the token weights and the normalizer.
    """
    check = Arguments("linear_token_logprobs" if settings.logprobs else "linear_cross_entropy")
    shards = None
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
    hidden, linear_bias, target, weight, token_weight, normalizer = [
        whole(tensor) for tensor in (input, linear_bias, *labels)
    ]

    def call(shard: Shard) -> Any:
        if shards is not None:
            shards.check()
        numbers, others = check.settings(settings, check.tensor("input", hidden))
        return ops.linear_cross_entropy.default(
            hidden,
            check.tensor("linear_weight", linear_weight),
            check.optional_tensor("linear_bias", linear_bias),
            check.tensor("target", target),
            check.optional_tensor("weight", weight),
            check.optional_tensor("token_weight", token_weight),
            check.normalizer(normalizer, hidden),
            numbers,
            check.integer("shift", shift),
            check.byte_count("max_workspace_bytes", max_workspace_bytes),
            *others,
            *shard,
        )

    loss, entropies, _, counts, details = call_on_shard(call, linear_weight, 0, group, shard_sizes)
    return replicated_like(input, (loss, entropies, counts, details))
