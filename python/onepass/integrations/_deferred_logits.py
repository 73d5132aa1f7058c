"""Follows a head's logits through a model, and fuses the cross-entropy that they end in."""

# torch's overrides pass arguments of every type.
# ruff: noqa: ANN401

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onepass._native import _C
from onepass._torch_private import (
    DisableTorchFunctionSubclass,
    has_forward_hooks,
    is_fsdp_backward_hook,
    is_fsdp_managed,
)
from onepass.integrations._formula import Formula, Term
from onepass.integrations._head_product import HeadProduct, Postponed
from onepass.integrations._lazy import LazyTensor

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_SAME_VALUES = {Tensor.clone, Tensor.contiguous, Tensor.float, Tensor.to, Tensor.type_as}
_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}


class Deferral(TorchFunctionMode):
    """One forward of a model. While it is entered, products as wide as the head are put off."""

    def __init__(self, head: nn.Module, max_workspace_bytes: float | None) -> None:
        super().__init__()
        self.max_workspace_bytes = max_workspace_bytes
        self.may_fuse = True
        self._classes = getattr(head, "out_features", None)
        # Sharding and offloading take a weight away through hooks, as soon as its module returns.
        self._weight_may_go = any(
            has_forward_hooks(module) or "forward" in vars(module) for module in head.modules()
        )
        self._is_sharded = is_fsdp_managed(head)
        self._borrowers: list[HeadProduct] = []
        self._formulas: dict[Any, Formula] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and not kwargs and self.may_fuse:
            logits = self._put_off(*args)
            if logits is not None:
                return logits
        return func(*args, **(kwargs or {}))

    def finish(self) -> None:
        """The caller may read the logits at any time, even after the optimiser's step."""
        self.may_fuse = False
        self._formulas.clear()
        while self._borrowers:
            self._borrowers.pop().copy_weight()

    def formula_of(self, logits: Any) -> Formula | None:
        is_pending = isinstance(logits, DeferredLogits) and logits.value.is_pending
        if is_pending and self.may_fuse and torch.is_grad_enabled():
            return self._formulas.get(_identity(logits))
        return None

    def note(self, logits: "DeferredLogits", formula: Formula | None) -> None:
        logits.deferral = self
        if formula is not None:
            self._formulas[_identity(logits)] = formula

    def _put_off(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        tensors, kind = [input, weight, *([] if bias is None else [bias])], input.device.type
        is_cast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if is_cast else input.dtype
        if not (
            (kind == "cpu" or (kind == "cuda" and _C.has_cuda_kernels()))
            and all(_is_ordinary(own) and own.device == input.device for own in tensors)
            and all(own.dtype in (_DTYPES if is_cast else [dtype]) for own in tensors)
            and dtype in _DTYPES
            and input.numel() > 0
            and weight.shape == (self._classes, *input.shape[-1:])
        ):
            return None
        is_steady = isinstance(weight, nn.Parameter) and not self._weight_may_go
        term = Term(
            input.to(dtype, copy=True),
            weight.to(dtype, copy=not is_steady),
            None if bias is None else bias.to(dtype, copy=True),
        )
        product = HeadProduct(term)
        if term.weight is weight and (weight.requires_grad or self._is_sharded):
            self._borrowers.append(product)
        logits: DeferredLogits = Postponed.apply(
            term.hidden, term.weight, term.bias, product, DeferredLogits
        )
        self.note(logits, Formula((term,)))
        return logits


class DeferredLogits(LazyTensor):
    deferral: Deferral | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            deferral = next((own.deferral for own in args if isinstance(own, cls)), None)
            if deferral is None:
                return super().__torch_function__(func, types, args, kwargs)
            formula = deferral.formula_of(args[0])
            if func is nn.functional.cross_entropy and formula and _is_plain_loss(*args, **kwargs):
                options = "ignore_index", "reduction", "label_smoothing"
                return formula.cross_entropy(
                    args[1],
                    max_workspace_bytes=deferral.max_workspace_bytes,
                    **{name: kwargs[name] for name in options},
                ).to(_loss_dtype(args[0]))
            if func is Tensor.register_hook and formula and is_fsdp_backward_hook(*args[1:]):
                _also_hook(formula, args[1])
            elif func in (Tensor.register_hook, Tensor.retain_grad):
                deferral.may_fuse = False  # a fused loss has no gradient of the logits to show
            result = super().__torch_function__(func, types, args, kwargs)
            if isinstance(result, cls) and result is not args[0]:
                step = formula and _after_step(formula, func, args, kwargs, result, deferral)
                deferral.note(result, step)
            return result


def _after_step(
    formula: Formula, func: Any, args: Any, kwargs: Any, result: Tensor, deferral: Deferral
) -> Formula | None:
    logits, other = args[0], args[1] if len(args) == 2 and not kwargs else None
    if result.dtype not in _DTYPES or result.shape[-1:] != logits.shape[-1:]:
        return None
    if func in _SAME_VALUES:
        return formula
    if func in _RESHAPES:
        return formula.with_tokens(lambda own: own.reshape(*result.shape[:-1], own.shape[-1]))
    if func is Tensor.__getitem__ and _slices_tokens(other, logits.dim()):
        return formula.with_tokens(lambda own: own[other])
    if func in (torch.tanh, Tensor.tanh):
        return formula.tanh()
    if func in (torch.mul, Tensor.mul) and isinstance(other, int | float):
        return formula.times(other)
    if func in (torch.div, Tensor.div) and isinstance(other, int | float) and other:
        return formula.times(1 / other)
    if func in (torch.add, Tensor.add) and (addend := deferral.formula_of(other)):
        return formula.plus(addend) if args[1].shape == logits.shape else None
    return None


def _identity(logits: DeferredLogits) -> object:
    """A custom function gives its result another history, for which no formula holds."""
    return logits.value, logits.grad_fn, logits.requires_grad


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def _slices_tokens(index: Any, dims: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is ... or isinstance(part, slice) for part in parts):
        return False
    return (len(parts) < dims and ... not in parts) or parts[-1] in (..., slice(None))


def _is_plain_loss(logits: Tensor, target: Tensor, **options: Any) -> bool:
    return (
        logits.dim() == 2
        and _is_ordinary(target)
        and (target.shape, target.dtype, target.device)
        == (logits.shape[:1], torch.int64, logits.device)
        and all(options[name] is None for name in ("weight", "size_average", "reduce"))
    )


def _loss_dtype(logits: Tensor) -> torch.dtype:
    return torch.float32 if torch.is_autocast_enabled(logits.device.type) else logits.dtype


def _also_hook(formula: Formula, hook: Callable[[Tensor], Tensor]) -> None:
    """FSDP gathers a module's weights when a gradient arrives, and takes no interest in which."""
    for term in formula.terms:
        for tensor in term.hidden, term.weight, term.bias:
            if tensor is not None and tensor.grad_fn is not None:
                tensor.register_hook(hook)
