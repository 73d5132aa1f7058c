from torch import Tensor, nn

from onepass._native import ops


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    inplace_backward: bool = False,
) -> Tensor:
    """Cross-entropy of logits against class indices, as a float32 tensor.

    Unlike torch's, it takes the classes last, and the mean over no tokens is 0 rather than NaN.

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
    """
    loss: Tensor = ops.cross_entropy.default(
        input,
        target,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        z_loss,
        softcap,
        logit_scale,
        inplace_backward,
    )[0]
    return loss


class CrossEntropyLoss(nn.Module):
    """`cross_entropy` with its options fixed. As in torch, `weight` is a buffer."""

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        inplace_backward: bool = False,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.softcap = softcap
        self.logit_scale = logit_scale
        self.inplace_backward = inplace_backward

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            softcap=self.softcap,
            logit_scale=self.logit_scale,
            inplace_backward=self.inplace_backward,
        )
