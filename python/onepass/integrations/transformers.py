"""Makes a Hugging Face causal language model train without ever holding its logits."""

# A model's forward has arguments and results of every type.
# ruff: noqa: ANN401

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from onepass._torch_private import REPLICATE_METHOD
from onepass.integrations._deferred_logits import Deferral

__all__ = ["patch", "unpatch"]

_Model = TypeVar("_Model", bound=nn.Module)
_Forward = Callable[..., Any]
_STATE = "_onepass_patch"
_depths: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_deferring_heads: dict[int, Deferral] = {}


@dataclass(frozen=True)
class _Patch:
    """It lives on the model, so that a deep copy of one is patched on its own."""

    replaced: tuple[_Forward | None, ...]
    """What each wrapper replaced on the instance. One that another library has wrapped in turn
    cannot be taken out, so there may be several, and only the last acts."""
    max_workspace_bytes: float | None = None
    is_on: bool = True


def patch(model: _Model, *, max_workspace_bytes: float | None = None) -> _Model:
    """Makes training forwards with `labels` use `linear_cross_entropy`, and returns `model`.

    Args:
        model: A causal LM, alone or inside PEFT, DDP or another wrapper. It is changed in place.
        max_workspace_bytes: As in `linear_cross_entropy`.
    """
    inner = _causal_lm(model)
    _remove(inner)
    earlier = getattr(inner, _STATE).replaced if hasattr(inner, _STATE) else ()
    current = vars(inner).get("forward")
    setattr(inner, _STATE, _Patch((*earlier, current), max_workspace_bytes))
    inner.forward = MethodType(_wrapper(type(inner).forward, current, len(earlier)), inner)
    setattr(inner, REPLICATE_METHOD, MethodType(_replicate, inner))
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, if it was applied, and returns `model`."""
    _remove(_causal_lm(model))
    return model


def _causal_lm(model: nn.Module) -> Any:
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is None or not inner.can_generate() or inner.get_output_embeddings() is None:
        raise TypeError(
            f"onepass.integrations.transformers: {type(inner or model).__name__} has no causal "
            "language-model head; expected a model from AutoModelForCausalLM"
        )
    return inner


def _remove(model: Any) -> None:
    own = vars(model)
    if _STATE not in own:
        return
    replaced, function = own[_STATE].replaced, getattr(model.forward, "__func__", None)
    if function is not None and function in _depths:
        _set_forward(model, replaced[_depths[function]])
        replaced = replaced[: _depths[function]]
    own[_STATE] = _Patch(replaced, is_on=False)
    if not replaced:
        del own[_STATE], own[REPLICATE_METHOD]


def _replicate(model: Any) -> Any:
    """A replica would share the wrapper, which is bound to the original."""
    replica = getattr(type(model), REPLICATE_METHOD)(model)
    _remove(replica)
    return replica


_replicate.__name__ = REPLICATE_METHOD  # a pickle finds a bound method again by this name


def _set_forward(module: nn.Module, forward: _Forward | None) -> None:
    if forward is None:
        vars(module).pop("forward", None)
    else:
        module.forward = forward


def _wrapper(of_class: _Forward, of_instance: _Forward | None, depth: int) -> _Forward:
    # Not a hook, because PEFT calls `forward` directly.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        state: _Patch = getattr(self, _STATE)
        stock = state.replaced[depth]
        if stock is None:
            stock, args = of_class, (self, *args)
        is_on = state.is_on and depth == len(state.replaced) - 1
        is_training = kwargs.get("labels") is not None and torch.is_grad_enabled()
        if torch.compiler.is_compiling() or not (is_on and is_training):
            return stock(*args, **kwargs)
        # The head is looked up each time, as PEFT and a new vocabulary replace it.
        with _deferring(self.get_output_embeddings(), state.max_workspace_bytes):
            return stock(*args, **kwargs)

    # Trainer and generate read the signature, and Accelerate looks for its own wrapper underneath.
    vars(forward)["__signature__"] = inspect.signature(of_class)
    if isinstance(of_instance, MethodType):
        vars(forward)["__wrapped__"] = of_instance.__func__
    _depths[forward] = depth
    return forward


@contextmanager
def _deferring(head: nn.Module, max_workspace_bytes: float | None) -> Iterator[None]:
    deferral = Deferral(head, max_workspace_bytes)
    # One forward at a time borrows the head. Those of other threads take the stock path meanwhile.
    if _deferring_heads.setdefault(id(head), deferral) is not deferral:
        yield
        return
    replaced, stock, thread = vars(head).get("forward"), head.forward, threading.get_ident()

    def forward(*args: Any, **kwargs: Any) -> Any:
        with deferral if threading.get_ident() == thread else nullcontext():
            return stock(*args, **kwargs)

    head.forward = forward
    try:
        yield
    finally:
        _set_forward(head, replaced)
        del _deferring_heads[id(head)]
    deferral.finish()
