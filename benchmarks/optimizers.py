"""A clipped step of AdamW, as onepass and as torch take it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import onepass
from benchmarks.harness import OURS

ClippedStep = Callable[[], list[Tensor]]
"""Returns what to check: the weights, then the first one's mean gradient, which shows the clip."""
Maker = Callable[[list[Tensor]], ClippedStep]

# Large enough for a step to show in bfloat16.
_RATE, _DECAY = 1e-2, 0.1


def lora_sizes(layers: int = 32, hidden: int = 4096, rank: int = 16) -> list[int]:
    """Adapters on every projection. The defaults give Llama-3-8B's 448."""
    keys, inner = hidden // 4, hidden * 7 // 2
    attention = [hidden, hidden, hidden, keys, hidden, keys, hidden, hidden]
    layer = [*attention, hidden, inner, hidden, inner, inner, hidden]
    return [rank * width for width in layer * layers]


def weights_with_gradients(
    sizes: Sequence[int | tuple[int, ...]], device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    weights = [torch.empty(size, device=device, dtype=dtype).normal_(0, 0.02) for size in sizes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights


def first_step(weights: list[Tensor]) -> list[Tensor]:
    gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
    norm = torch.stack([gradient.double().norm() for gradient in gradients]).norm().item()
    stepped = []
    for weight, gradient in zip(weights, gradients, strict=True):
        clipped = gradient.float() / norm
        change = clipped / (clipped.abs() + 1e-8) + _DECAY * weight.float()
        stepped.append(weight - _RATE * change)
    return [*stepped, 0.1 * gradients[0].float() / norm]


def _folded(weights: list[Tensor], **options: Any) -> ClippedStep:  # noqa: ANN401
    optimizer = onepass.optim.AdamW(weights, _RATE, weight_decay=_DECAY, max_grad_norm=1, **options)

    def step() -> list[Tensor]:
        optimizer.step()
        return [*weights, optimizer.state[weights[0]]["exp_avg"]]

    return step


def _clipping_first(
    clip: Callable[[list[Tensor], float], Tensor],
    make: Callable[..., torch.optim.Optimizer],
    weights: list[Tensor],
) -> ClippedStep:
    optimizer, limit = make(weights, _RATE, weight_decay=_DECAY), 1.0

    def step() -> list[Tensor]:
        nonlocal limit
        clip(weights, limit)
        limit *= 0.99  # or clipped gradients would need no more clipping
        optimizer.step()
        return [*weights, optimizer.state[weights[0]]["exp_avg"]]

    return step


def makers(dtype: torch.dtype) -> dict[str, Maker]:
    ours = onepass.optim.clip_grad_norm_, onepass.optim.AdamW
    torch_clip = partial(torch.nn.utils.clip_grad_norm_, foreach=True)
    known: dict[str, Maker] = {
        OURS: _folded,
        f"{OURS}, clip_grad_norm_ first": partial(_clipping_first, *ours),
        "torch fused": partial(_clipping_first, torch_clip, partial(torch.optim.AdamW, fused=True)),
    }
    if dtype == torch.bfloat16:
        known[f"{OURS}, rounding to nearest"] = partial(_folded, stochastic_rounding=False)
        known[f"{OURS}, master_weights"] = partial(_folded, master_weights=True)
    return known
