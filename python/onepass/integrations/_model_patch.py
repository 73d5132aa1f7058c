"""Wraps a language model's forward, so that its loss never holds its logits."""

# A model's forward has arguments and results of every type.
# ruff: noqa: ANN401

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from onepass._torch_private import REPLICATE_METHOD
from onepass.integrations._deferral import Deferral
from onepass.integrations._weak_method import WeakMethod

_Model = TypeVar("_Model", bound=nn.Module)
_Forward = Callable[..., Any]
_STATE = "_onepass_patch"
_depths: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Patch:
    """It lives on the model, so that a deep copy of one is patched on its own."""

    replaced: tuple[_Forward | None, ...]
    """What each wrapper replaced on the instance. One that another library has wrapped in turn
    cannot be taken out, so there may be several, and only the last acts."""
    max_workspace_bytes: float | None = None
    is_on: bool = True


def patch(model: _Model, *, max_workspace_bytes: float | None = None) -> _Model:
    """Makes forwards with `labels` use `linear_cross_entropy`, and returns `model`.

    Args:
        model: A language model, alone or in PEFT, DDP or another wrapper. It is changed in place.
        max_workspace_bytes: As in `linear_cross_entropy`.
    """
    inner = _language_model(model)
    _remove(inner)
    earlier = getattr(inner, _STATE).replaced if hasattr(inner, _STATE) else ()
    current = vars(inner).get("forward")
    setattr(inner, _STATE, _Patch((*earlier, current), max_workspace_bytes))
    inner.forward = _bound_wrapper(inner, len(earlier), current)
    setattr(inner, REPLICATE_METHOD, _bound_replicate(inner))
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, if it was applied, and returns `model`."""
    _remove(_language_model(model))
    return model


def pretrained_model_in(model: object) -> Any:
    """The outermost model of transformers' own, or None."""
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((module for module in modules if isinstance(module, PreTrainedModel)), None)


def _language_model(model: nn.Module) -> Any:
    inner = pretrained_model_in(model)
    if inner is None or inner.get_output_embeddings() is None:
        raise TypeError(
            f"onepass.integrations.transformers: {type(inner or model).__name__} has no "
            "language-model head; expected a model such as those of AutoModelForCausalLM"
        )
    return inner


def _remove(model: Any) -> None:
    own = vars(model)
    if _STATE not in own:
        return
    replaced, function = own[_STATE].replaced, getattr(model.forward, "__func__", None)
    if function is not None and function in _depths:
        if (forward := replaced[_depths[function]]) is None:
            del own["forward"]
        else:
            own["forward"] = forward
        replaced = replaced[: _depths[function]]
    own[_STATE] = _Patch(replaced, is_on=False)
    if not replaced:
        del own[_STATE], own[REPLICATE_METHOD]


def _bound_replicate(owner: Any) -> WeakMethod:
    def replicate(model: Any) -> Any:
        """A replica would share the wrapper, which is bound to the original."""
        replica = getattr(type(model), REPLICATE_METHOD)(model)
        _remove(replica)
        return replica

    return WeakMethod(replicate, owner, _bound_replicate)


def _bound_wrapper(owner: Any, depth: int, of_instance: Any = None) -> WeakMethod:
    of_class = type(owner).forward

    # Not a hook, because PEFT calls `forward` directly.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        state: _Patch = getattr(self, _STATE)
        stock = state.replaced[depth]
        if stock is None:
            stock, args = of_class, (self, *args)
        is_on = state.is_on and depth == len(state.replaced) - 1
        if torch.compiler.is_compiling() or not is_on or kwargs.get("labels") is None:
            return stock(*args, **kwargs)
        # The head is looked up each time, as PEFT and a new vocabulary replace it.
        with Deferral(self.get_output_embeddings(), state.max_workspace_bytes).borrowing_head():
            return stock(*args, **kwargs)

    # Trainer and generate read the signature, and Accelerate looks for its own wrapper underneath.
    vars(forward)["__signature__"] = inspect.signature(of_class)
    if hasattr(of_instance, "__func__"):
        vars(forward)["__wrapped__"] = of_instance.__func__
    _depths[forward] = depth
    return WeakMethod(forward, owner, _bound_wrapper, depth)
