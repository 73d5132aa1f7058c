"""The losses' formulas in plain torch, for the modules that share them.

In float64 they are the tests' reference; in float32, what benchmarks compare against.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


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
) -> Tensor:
    """`onepass.losses.cross_entropy`. Like it, this computes in float32 at least."""
    logits = input.reshape(-1, input.shape[-1]).to(torch.promote_types(input.dtype, torch.float32))
    labels = target.reshape(-1).long()
    if logit_scale != 1:
        logits = logits * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    loss = functional.cross_entropy(
        logits,
        labels,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    if z_loss:
        is_kept = labels != ignore_index
        penalty = z_loss * logits.logsumexp(-1).square() * is_kept
        if reduction == "mean":
            penalty = penalty / is_kept.sum()
        loss = loss + (penalty if reduction == "none" else penalty.sum())
    return loss.view(target.shape) if reduction == "none" else loss


def _shifted_logits(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, shift: int
) -> Tensor:
    return functional.linear(input[..., :-shift, :] if shift else input, linear_weight, linear_bias)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    token_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    shift: int = 0,
    **options: Any,
) -> Tensor:
    """`onepass.losses.linear_cross_entropy`, with all of the logits at once."""
    logits = _shifted_logits(input, linear_weight, linear_bias, shift)
    target = target[..., shift:] if shift else target
    if token_weight is None and normalizer is None:
        return cross_entropy(logits, target, **options)

    reduction, weight = options.pop("reduction", "mean"), options.get("weight")
    is_kept = target != options.get("ignore_index", -100)
    counted = is_kept * (1 if token_weight is None else token_weight[..., shift:])
    total: Tensor = cross_entropy(logits, target, reduction="none", **options) * counted
    options["z_loss"] = 0
    plain: Tensor = cross_entropy(logits, target, reduction="none", **options) * counted
    penalty = total - plain
    if normalizer is not None:
        plain, penalty = plain / normalizer, penalty / normalizer
    elif reduction == "mean":
        weighted = counted if weight is None else counted * weight[target * is_kept]
        plain, penalty = plain / weighted.sum(), penalty / counted.sum()
    return plain + penalty if reduction == "none" else (plain + penalty).sum()


def token_logprobs(
    input: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`onepass.losses.token_logprobs`, with the entropy."""
    logits = input.to(torch.promote_types(input.dtype, torch.float32)) * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logprobs, is_kept = (logits / temperature).log_softmax(-1), target != ignore_index
    chosen = logprobs.gather(-1, (target * is_kept)[..., None])[..., 0]
    return chosen * is_kept, -(logprobs.exp() * logprobs).sum(-1) * is_kept


def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    shift: int = 0,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    logits = _shifted_logits(input, linear_weight, linear_bias, shift)
    return token_logprobs(logits, target[..., shift:], **options)


def real_looking_head(
    tokens: int, width: int, classes: int, shared: float, device: torch.device | str
) -> tuple[Tensor, Tensor, Tensor]:
    """Logits of deviation 2.5, each target's raised by 0 to 20, and all by `shared`, in bfloat16.

    That last comes from a direction that all of the head's rows have, and all hidden states.
    """
    direction = functional.normalize(torch.randn(width, device=device), dim=0)
    hidden, head = (torch.randn(rows, width, device=device) for rows in (tokens, classes))
    hidden, head = (rows - torch.outer(rows @ direction, direction) for rows in (hidden, head))
    head *= 2.5 / width**0.5
    target = torch.randint(classes, (tokens,), device=device)
    own = head[target]
    hidden += 20 * torch.rand(tokens, 1, device=device) * own / own.square().sum(1, keepdim=True)
    hidden += 6 * direction
    head += shared / 6 * direction
    return hidden.bfloat16().requires_grad_(), head.bfloat16().requires_grad_(), target
