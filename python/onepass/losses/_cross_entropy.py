from collections.abc import Sequence

from torch import Tensor

from onepass.losses._arguments import Settings
from onepass.losses._module import LossModule
from onepass.losses._operators import loss_of_logits
from onepass.losses._shards import Group


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float | Tensor = 0.0,
    z_loss: float | Tensor = 0.0,
    softcap: float | Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    inplace_backward: bool = False,
    process_group: Group = None,
    shard_sizes: Sequence[int] | None = None,
) -> Tensor:
    """Cross-entropy of logits against class indices, as a float32 tensor.

    Unlike torch's, it takes the classes last, and the mean over no tokens is 0 rather than NaN.
    Each of the four real-valued options may be a one-element tensor, and then gets a gradient.

    Args:
        input: Logits, [..., classes].
        target: Class indices, [...].
        weight: A weight for each class.
        ignore_index: Tokens with this target have no loss and no gradient.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of the label that is spread over all classes.
        z_loss: Adds this times the square of each token's log-sum-exp, without class weights.
        softcap: Replaces the scaled logits z with softcap * tanh(z / softcap).
        logit_scale: Multiplies the logits first.
        inplace_backward: Lets backward overwrite `input` with its gradient, to save that memory.
        process_group: Ranks that each have a run of the classes, in order of rank. `target` and
            `weight` still refer to all classes. A DTensor brings its own group.
        shard_sizes: How many classes each of those ranks has. Without it they find out, which a
            compiled graph cannot.
    """
    settings = Settings(ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale)
    return loss_of_logits(
        input, target, weight, inplace_backward, settings, process_group, shard_sizes
    )[0]


class CrossEntropyLoss(LossModule):
    """`cross_entropy` with its options fixed. As in torch, `weight` is a buffer."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float | Tensor = 0.0,
        z_loss: float | Tensor = 0.0,
        softcap: float | Tensor | None = None,
        logit_scale: float | Tensor = 1.0,
        inplace_backward: bool = False,
        process_group: Group = None,
        shard_sizes: Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            z_loss=z_loss,
            softcap=softcap,
            logit_scale=logit_scale,
            inplace_backward=inplace_backward,
            process_group=process_group,
            shard_sizes=shard_sizes,
        )

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(input, target, **self._options())
