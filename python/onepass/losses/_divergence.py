"""Divergences from a teacher's logits or head. docs/distillation.md has the formula."""

# torch.ops has no types to import cheaply.
# ruff: noqa: ANN401

from collections.abc import Sequence
from typing import Any, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from onepass._native import ops
from onepass.losses._keywords import LinearDivergenceOptions
from onepass.losses._rows import STUDENT, TEACHER, Head, RowArguments
from onepass.losses._shards import Group, Shard, call_on_shard


def divergence(
    input: Tensor,
    teacher_input: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    process_group: Group = None,
    shard_sizes: Sequence[int] | None = None,
) -> Tensor:
    """How far a student's softmax is from its teacher's, in nats, as float32.

    Args:
        input: The student's logits, [..., classes].
        teacher_input: The teacher's, of the same shape and any float dtype. It gets no gradient.
        beta: 0 is KL(teacher ‖ student) and 1 is KL(student ‖ teacher). Between them it is the
            generalised Jensen-Shannon divergence, whose mixture has that share of the teacher.
        temperature: Divides both models' logits. The result is not multiplied by its square.
        mask: [...]. A token with 0 or False is dropped, and any other value is its weight.
        reduction: "mean" divides by the sum of the weights. "sum" and "none" do not divide.
        normalizer: Divides the result, in place of what the reduction would.
        process_group: The ranks that share the classes, each with a run of them.
        shard_sizes: Each rank's number of classes.
    """
    check = RowArguments("divergence")

    def call(shard: Shard) -> Any:
        loss, layout, *_ = ops.divergence.default(
            check.tensor("input", input),
            check.tensor("teacher_input", teacher_input),
            check.optional_tensor("mask", mask),
            check.constant("beta", beta),
            check.constant("temperature", temperature),
            check.reduction(reduction),
            check.normalizer(normalizer, input),
            "losses.divergence",
            *shard,
        )
        return loss, None, layout

    return call_on_shard(call, input, -1, process_group, shard_sizes)[0]


@overload
def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    return_entropy: Literal[False] = False,
    **options: Unpack[LinearDivergenceOptions],
) -> Tensor: ...
@overload
def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    return_entropy: Literal[True],
    **options: Unpack[LinearDivergenceOptions],
) -> tuple[Tensor, Tensor]: ...
def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    classes: int | None = None,
    target: Tensor | None = None,
    ignore_index: int = -100,
    cross_entropy_weight: float = 0.0,
    return_entropy: bool = False,
    max_workspace_bytes: float | None = None,
    process_group: Group = None,
    shard_sizes: Sequence[int] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`divergence` of two heads' logits, in bounded memory. Dropped tokens cost nothing.

    Each model has its own width, bias, scale and softcap, as in `linear_cross_entropy`.

    Args:
        classes: Only this many leading classes of each head count. It is for models that share a
            tokenizer but pad their heads differently.
        target: [...]. A token whose target is `ignore_index` is dropped.
        cross_entropy_weight: Adds this much of the student's cross-entropy on `target`, which
            has no temperature.
        return_entropy: Also returns the student's entropy at the temperature, for each token. It
            has no gradient.
    """
    check = RowArguments("linear_divergence")
    student = Head(input, linear_weight, linear_bias, softcap, logit_scale)
    teacher = Head(
        teacher_input, teacher_weight, teacher_bias, teacher_softcap, teacher_logit_scale
    )

    def call(shard: Shard) -> Any:
        return ops.linear_divergence.default(
            *check.head(STUDENT, student),
            *check.head(TEACHER, teacher),
            check.optional_tensor("target", target),
            check.optional_tensor("mask", mask),
            check.integer("ignore_index", ignore_index),
            check.constant("beta", beta),
            check.constant("temperature", temperature),
            check.reduction(reduction),
            check.normalizer(normalizer, input),
            None if classes is None else check.integer("classes", classes),
            check.constant("cross_entropy_weight", cross_entropy_weight),
            check.flag("return_entropy", return_entropy),
            *shard,
            check.byte_count("max_workspace_bytes", max_workspace_bytes),
        )

    own = linear_weight
    if isinstance(classes, int) and isinstance(own, Tensor) and own.dim() > 0:
        own = own.detach()[:classes]
    loss, entropy, _ = call_on_shard(call, own, 0, process_group, shard_sizes)
    return (loss, entropy) if return_entropy else loss
