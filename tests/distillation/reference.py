"""The formulas of docs/distillation.md in plain torch.

In float64 they are the tests' reference; in float32, what benchmarks compare against.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def logits_of(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    softcap: float | None = None,
    scale: float = 1.0,
) -> Tensor:
    logits = functional.linear(input, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    is_possible = log_p > -math.inf
    gap = log_p.where(is_possible, 0) - log_q.where(is_possible, 0)
    return (log_p.exp() * gap).sum(-1)


def of_logprobs(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    is_empty = (student == -math.inf) & (teacher == -math.inf)
    mixture = torch.logaddexp(
        teacher.masked_fill(is_empty, 0) + math.log(beta),
        student.masked_fill(is_empty, 0) + math.log1p(-beta),
    )
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def reduced(
    values: Tensor,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    weights = torch.ones_like(values) if mask is None else mask.to(values)
    values = (values * weights).where(weights != 0, 0)
    values = values if reduction == "none" else values.sum()
    if normalizer is not None:
        return values / normalizer
    return values / weights.sum() if reduction == "mean" and weights.any() else values


def divergence(
    input: Tensor,
    teacher_input: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    **reduction: Any,
) -> Tensor:
    student, teacher = ((each / temperature).log_softmax(-1) for each in (input, teacher_input))
    return reduced(of_logprobs(student, teacher.detach(), beta), **reduction)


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
    softcap: float | None = None,
    logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    classes: int | None = None,
    target: Tensor | None = None,
    ignore_index: int = -100,
    cross_entropy_weight: float = 0.0,
    mask: Tensor | None = None,
    **reduction: Any,
) -> Tensor:
    student = logits_of(input, linear_weight, linear_bias, softcap, logit_scale)[..., :classes]
    teacher = logits_of(
        teacher_input, teacher_weight, teacher_bias, teacher_softcap, teacher_logit_scale
    )[..., :classes]
    values = divergence(student, teacher, beta=beta, temperature=temperature, reduction="none")
    if target is not None:
        mask = (target != ignore_index) * (1 if mask is None else mask)
        chosen = student.log_softmax(-1).gather(-1, target.clamp(min=0)[..., None])[..., 0]
        values = values - cross_entropy_weight * chosen if cross_entropy_weight else values
    return reduced(values, mask, **reduction)


def logprobs_of(
    input: Tensor,
    weight: Tensor,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    logits = logits_of(input, weight, linear_bias, softcap, logit_scale)
    return (logits / temperature).log_softmax(-1)


def _among(indices: Tensor, classes: int) -> Tensor:
    """[..., classes]: which are among the indices. Negative ones are padding."""
    chosen = indices.new_zeros(*indices.shape[:-1], classes + 1, dtype=torch.bool)
    return chosen.scatter(-1, indices.where(indices >= 0, classes), True)[..., :classes]


def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    support: Tensor | None = None,
    **head: Any,
) -> Tensor:
    """`target` is [..., K]."""
    logprobs = logprobs_of(input, linear_weight, **head)
    if support is not None:
        is_allowed = _among(torch.cat([target, support], -1), len(linear_weight))
        is_allowed |= ~is_allowed.any(-1, keepdim=True)
        logprobs = logprobs.masked_fill(~is_allowed, -math.inf).log_softmax(-1)
    return logprobs.gather(-1, target.clamp(min=0)).where(target >= 0, 0)


def linear_topk_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_logprobs: Tensor,
    teacher_indices: Tensor,
    *,
    beta: float = 0.0,
    renormalize: bool = False,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    **head: Any,
) -> Tensor:
    logprobs = logprobs_of(input, linear_weight, **head)
    is_padding = teacher_indices < 0
    student = logprobs.gather(-1, teacher_indices.clamp(min=0)).masked_fill(is_padding, -math.inf)
    teacher = teacher_logprobs.detach().to(student).masked_fill(is_padding, -math.inf)
    if renormalize:
        student, teacher = student.log_softmax(-1), teacher.log_softmax(-1)
    else:
        others = logprobs.masked_fill(_among(teacher_indices, len(linear_weight)), -math.inf)
        student = torch.cat([student, others.logsumexp(-1, keepdim=True)], -1)
        teacher = torch.cat([teacher, (1 - teacher.exp().sum(-1, keepdim=True)).log()], -1)
    return reduced(of_logprobs(student, teacher, beta), mask, reduction, normalizer)


def without_cancellation(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Each token's divergence. Even in float64, the usual formula rounds the smallest away."""

    def kl(base: Tensor, log_ratio: Tensor) -> Tensor:
        return (base * (log_ratio * log_ratio.exp() - log_ratio.expm1())).sum(-1)

    gap = teacher.detach() - student
    gap = gap - gap.detach().gather(-1, student.argmax(-1, keepdim=True))
    s = student.softmax(-1)
    log_ratio = gap - (s * gap.expm1()).sum(-1, keepdim=True).log1p()
    if beta in (0, 1):
        return kl(s * log_ratio.exp(), -log_ratio) if beta else kl(s, log_ratio)
    of_mixture = (beta * log_ratio.expm1()).log1p()
    mixture = s * of_mixture.exp()
    return beta * kl(mixture, log_ratio - of_mixture) + (1 - beta) * kl(mixture, -of_mixture)
