"""A head's matrix product and its gradients, for whoever needs the logits after all."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from onepass._torch_private import version_of
from onepass.integrations._formula import Term
from onepass.integrations._lazy import LazyTensor, Value


def _changes_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


class HeadProduct:
    def __init__(self, term: Term) -> None:
        self._hidden, self._weight = term.hidden.detach(), term.weight.detach()
        self._bias = None if term.bias is None else term.bias.detach()
        self._known_version = _changes_of(self._weight)
        self._logits: Tensor | None = None
        self._is_computed = False

    def let_go_of_weight(self, *, must_copy: bool) -> None:
        """Keeps a copy of it or else the logits, whichever is smaller."""
        if must_copy or self._hidden.numel() >= self._weight.shape[1] ** 2:
            self._weight = self._weight.clone()
            self._known_version = _changes_of(self._weight)
        elif not self._is_computed:
            self._logits = self.logits()

    def logits(self) -> Tensor:
        """It is called once, apart from the call above."""
        logits, self._logits, self._is_computed = self._logits, None, True
        if logits is not None:
            return logits
        with torch.autocast(self._hidden.device.type, enabled=False):
            return torch.nn.functional.linear(self._hidden, self._checked_weight(), self._bias)

    def gradients(self, upstream: Tensor, needed: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
        rows = upstream.reshape(-1, upstream.shape[-1])
        with torch.autocast(upstream.device.type, enabled=False):
            return (
                upstream @ self._checked_weight() if needed[0] else None,
                rows.T @ self._hidden.reshape(len(rows), -1) if needed[1] else None,
                rows.sum(0) if needed[2] else None,
            )

    def _checked_weight(self) -> Tensor:
        if (
            _changes_of(self._weight) != self._known_version
            or not self._weight.untyped_storage().nbytes()
        ):
            raise RuntimeError(
                "onepass.integrations.transformers: the head's weight has changed since these "
                "logits were put off; read them before changing it"
            )
        return self._weight


class Postponed(torch.autograd.Function):
    """Takes the product's tensors, so that autograd links them to a lazy tensor of type `kind`."""

    @staticmethod
    def forward(
        ctx: Any,  # noqa: ANN401
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        product: HeadProduct,
        kind: type[LazyTensor],
    ) -> Tensor:
        ctx.product = product
        ctx.set_materialize_grads(False)
        like = hidden.new_empty((*hidden.shape[:-1], len(weight)), device="meta")
        return kind(Value(product.logits), like, hidden.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        if upstream is None:
            return (None,) * 5
        return *ctx.product.gradients(upstream, ctx.needs_input_grad), None, None
