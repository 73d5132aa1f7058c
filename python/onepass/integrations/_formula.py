"""Logits as a formula in hidden states and weights, in the form that the linear loss takes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from onepass.losses import linear_cross_entropy
from onepass.losses._logprobs import detailed_logprobs
from onepass.losses._rows import Head

# cuBLAS is several times slower when a width is no multiple of 16 bytes.
_WIDTH_MULTIPLE = 8


@dataclass(frozen=True)
class Term:
    """`scale * linear(hidden, weight, bias)`, in one dtype."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0

    def detached(self) -> "Term":
        bias = None if self.bias is None else self.bias.detach()
        return Term(self.hidden.detach(), self.weight.detach(), bias, self.scale)


@dataclass(frozen=True)
class Formula:
    """The terms' sum, or `cap * tanh` of it. A step that leaves this form gives None."""

    terms: tuple[Term, ...]
    cap: float | None = None

    def times(self, factor: float) -> "Formula | None":
        if not 0 < factor < math.inf:
            return None
        if self.cap is not None:
            return replace(self, cap=self.cap * factor)
        return Formula(tuple(replace(term, scale=term.scale * factor) for term in self.terms))

    def tanh(self) -> "Formula | None":
        return replace(self, cap=1.0) if self.cap is None else None

    def plus(self, other: "Formula") -> "Formula | None":
        return Formula(self.terms + other.terms) if self.cap is other.cap is None else None

    def plus_bias(self, bias: Tensor) -> "Formula | None":
        if self.cap is not None:
            return None
        first = self.terms[0]
        bias = (bias / first.scale).to(first.weight)
        total = bias if first.bias is None else first.bias + bias
        return Formula((replace(first, bias=total), *self.terms[1:]))

    def with_tokens(self, arrange: Callable[[Tensor], Tensor]) -> "Formula":
        terms = (replace(term, hidden=arrange(term.hidden)) for term in self.terms)
        return replace(self, terms=tuple(terms))

    def detached(self) -> "Formula":
        return replace(self, terms=tuple(term.detached() for term in self.terms))

    @contextmanager
    def as_head(self) -> Iterator[Head]:
        """Its tensors have their dtype already, so autocast is off inside."""
        with torch.autocast(self.terms[0].weight.device.type, enabled=False):
            term = _as_one(self.terms)
            yield Head(term.hidden, term.weight, term.bias, self.cap, term.scale * (self.cap or 1))

    def cross_entropy(self, target: Tensor, **options: Any) -> Tensor:  # noqa: ANN401
        with self.as_head() as head:
            loss = linear_cross_entropy(
                head.input,
                head.weight,
                target.to(head.input.device),
                return_stats=False,
                linear_bias=head.bias,
                logit_scale=head.logit_scale,
                softcap=head.softcap,
                **options,
            )
        return loss.to(target.device)

    def mean(self, max_workspace_bytes: float | None) -> Tensor:
        """It has no gradient."""
        with torch.no_grad(), self.as_head() as head:
            any_class = head.input.new_zeros(head.input.shape[:-1], dtype=torch.int64)
            return detailed_logprobs(head, any_class, 1.0, max_workspace_bytes).mean_logit.mean()


def _as_one(terms: tuple[Term, ...]) -> Term:
    """Side by side. Merging an adapter into a half-precision weight would round it away."""
    first = terms[0]
    if len(terms) == 1:
        return first
    width = sum(term.weight.shape[1] for term in terms)
    padding = math.ceil(width / _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE - width

    def joined(parts: list[Tensor]) -> Tensor:
        zeros = parts[0].new_zeros(*parts[0].shape[:-1], padding)
        return torch.cat([*(part.to(first.weight.dtype) for part in parts), zeros], dim=-1)

    biases = [term.bias * (term.scale / first.scale) for term in terms if term.bias is not None]
    return Term(
        joined([term.hidden * (term.scale / first.scale) for term in terms]),
        joined([term.weight for term in terms]),
        sum(biases[1:], biases[0]).to(first.weight.dtype) if biases else None,
        first.scale,
    )
