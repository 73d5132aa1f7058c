from collections.abc import Sequence
from typing import Literal, NamedTuple, overload

from torch import Tensor
from typing_extensions import Unpack

from onepass.losses._arguments import Settings
from onepass.losses._dtensor import replicated_like, whole
from onepass.losses._keywords import LinearLossOptions
from onepass.losses._module import LossModule
from onepass.losses._operators import loss_of_head
from onepass.losses._shards import Group


class LossStats(NamedTuple):
    """Scalars on the loss's device, with no gradient."""

    tokens: Tensor
    """How many are not ignored."""
    correct: Tensor
    """How many of those have their target as the argmax."""
    entropy: Tensor
    """Its mean over those tokens, in nats."""
    z_loss: Tensor
    """Its part of the loss, or of the loss's sum for reduction="none"."""


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[False] = False,
    **options: Unpack[LinearLossOptions],
) -> Tensor: ...
@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[True],
    **options: Unpack[LinearLossOptions],
) -> tuple[Tensor, LossStats]: ...
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    shift: int = 0,
    label_smoothing: float | Tensor = 0.0,
    z_loss: float | Tensor = 0.0,
    softcap: float | Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    return_stats: bool = False,
    max_workspace_bytes: float | None = None,
    process_group: Group = None,
    shard_sizes: Sequence[int] | None = None,
) -> Tensor | tuple[Tensor, LossStats]:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)` in bounded memory.

    The options not listed here are those of `cross_entropy`. On a GPU it waits once, for the number
    of ignored tokens, unless a graph is being captured.

    Args:
        input: Hidden states, [..., hidden].
        linear_weight: The head, [classes, hidden].
        target: Class indices, [...].
        linear_bias: [classes].
        token_weight: Multiplies each token's loss, and is shaped and shifted like `target`. The
            mean is then a weighted one. A token of weight 0 is ignored.
        normalizer: What to divide by in place of the reduction's own denominator, such as the
            number of tokens in all of an accumulation's batches.
        shift: Position t predicts target t + shift, along the last dimension of `target`.
        return_stats: Also returns a `LossStats`.
        max_workspace_bytes: Caps the memory that it takes beside the gradients.
    """
    loss, _, counts, details = loss_of_head(
        input,
        linear_weight,
        linear_bias,
        (target, weight, token_weight, normalizer),
        shift,
        max_workspace_bytes,
        Settings(
            ignore_index,
            reduction,
            label_smoothing,
            z_loss,
            softcap,
            logit_scale,
            detailed=return_stats,
        ),
        process_group,
        shard_sizes,
    )
    if not return_stats:
        return loss
    # Older torches cannot unbind a DTensor.
    stats = *whole(counts).unbind(), *whole(details).unbind()
    return loss, LossStats(*replicated_like(input, stats))


class LinearCrossEntropyLoss(LossModule):
    """`linear_cross_entropy` with its options fixed. The head stays in the model."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        shift: int = 0,
        label_smoothing: float | Tensor = 0.0,
        z_loss: float | Tensor = 0.0,
        softcap: float | Tensor | None = None,
        logit_scale: float | Tensor = 1.0,
        return_stats: bool = False,
        max_workspace_bytes: float | None = None,
        process_group: Group = None,
        shard_sizes: Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            shift=shift,
            label_smoothing=label_smoothing,
            z_loss=z_loss,
            softcap=softcap,
            logit_scale=logit_scale,
            return_stats=return_stats,
            max_workspace_bytes=max_workspace_bytes,
            process_group=process_group,
            shard_sizes=shard_sizes,
        )

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        token_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Tensor | tuple[Tensor, LossStats]:
        result: Tensor | tuple[Tensor, LossStats] = linear_cross_entropy(
            input,
            linear_weight,
            target,
            linear_bias=linear_bias,
            token_weight=token_weight,
            normalizer=normalizer,
            **self._options(),
        )
        return result
