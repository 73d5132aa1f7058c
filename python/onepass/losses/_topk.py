"""Teachers that are stored or served: their top classes, and training from those."""

# torch.ops has no types to import cheaply.
# ruff: noqa: ANN401

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from onepass._native import ops
from onepass.losses._rows import STUDENT, Head, Picks, RowArguments, logprobs_of_picks
from onepass.losses._shards import WHOLE, Group, Shard, call_on_shard


def linear_topk(
    input: Tensor,
    linear_weight: Tensor,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    max_workspace_bytes: float | None = None,
    process_group: Group = None,
    shard_sizes: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """A head's `k` likeliest classes for each token, without its logits. It has no gradient.

    Returns float32 log-probabilities and int64 indices, both [..., k], from the likeliest down. A
    token that `mask` drops gets 0 and -1. `k` is at most 1,024. The other arguments are those of
    `linear_divergence`.
    """
    check = RowArguments("linear_topk")
    head = Head(input, linear_weight, linear_bias, softcap, logit_scale)

    def call(shard: Shard) -> Any:
        return ops.linear_topk.default(
            *check.head(STUDENT, head),
            check.integer("k", k),
            check.optional_tensor("mask", mask),
            check.constant("temperature", temperature),
            *shard,
            check.byte_count("max_workspace_bytes", max_workspace_bytes),
        )

    logprobs, indices, _ = call_on_shard(call, linear_weight, 0, process_group, shard_sizes)
    return logprobs, indices


def linear_topk_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_logprobs: Tensor,
    teacher_indices: Tensor,
    *,
    linear_bias: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    renormalize: bool = False,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    max_workspace_bytes: float | None = None,
    process_group: Group = None,
    shard_sizes: Sequence[int] | None = None,
) -> Tensor:
    """`linear_divergence` from a teacher of which only some classes are known.

    All other classes count as one, which has what each model leaves over.

    Args:
        teacher_logprobs: [..., k], as `linear_topk` gives them.
        teacher_indices: [..., k]. A token's classes differ from each other, and -1 is padding.
        temperature: Divides the student's logits alone. The teacher's log-probabilities must
            already be at the temperature.
        renormalize: Leaves the other classes out instead, and scales both models' probabilities
            of the given ones to sum to 1.
    """
    check = RowArguments("linear_topk_divergence")

    def choose() -> Picks:
        return Picks(
            check.tensor("teacher_indices", teacher_indices),
            check.optional_tensor("mask", mask),
            ignore_index=-1,
            temperature=check.constant("temperature", temperature),
            has_rest=not check.flag("renormalize", renormalize),
            is_teachers=True,
            return_stats=False,
        )

    head = Head(input, linear_weight, linear_bias, softcap, logit_scale)
    student, _ = logprobs_of_picks(
        check, head, choose, max_workspace_bytes, process_group, shard_sizes
    )
    teacher = ops.teacher_buckets.default(
        check.tensor("teacher_logprobs", teacher_logprobs),
        teacher_indices,
        student.detach(),
        mask,
        not renormalize,
    )
    loss: Tensor = ops.divergence.default(
        student,
        teacher,
        mask,
        check.constant("beta", beta),
        1.0,
        check.reduction(reduction),
        check.normalizer(normalizer, input),
        "losses.linear_topk_divergence",
        *WHOLE,
    )[0]
    return loss
