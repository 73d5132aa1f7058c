"""Gives a trainer onepass's AdamW in place of the one it asks for, with clipping folded in."""

# transformers is optional, so its types are not known.
# ruff: noqa: ANN401

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from onepass import optim
from onepass._native import _C
from onepass.integrations._replacing import replace
from onepass.integrations._trainer_models import uses_fsdp1
from onepass.integrations._trainer_report import Report

_PART = "optimiser"
_FULL = {"adamw_torch", "adamw_torch_fused"}
_EIGHT_BIT = {"adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"}
_CHOOSE, _CLIP, _FIND_NORM = "get_optimizer_cls_and_kwargs", "_clip_grad_norm", "_get_grad_norm"


def take_over_optimizer(trainer: Any, undo: ExitStack, report: Report) -> None:
    name, given = trainer.args.optim.value, trainer.optimizer_cls_and_kwargs
    kind = trainer.args.device.type
    if trainer.optimizer is not None and not isinstance(_inner(trainer.optimizer), optim.Adam):
        report.add(_PART, f"the trainer's own {type(_inner(trainer.optimizer)).__name__}")
    elif given is not None and given[0] not in (torch.optim.AdamW, optim.AdamW):
        report.add(_PART, f"the script's own {getattr(given[0], '__name__', given[0])}")
    elif given is None and not _is_stock(trainer, _CHOOSE):
        report.add(_PART, f"whatever this trainer's own {_CHOOSE} chooses")
    elif trainer.optimizer is None and given is None and name not in _FULL | _EIGHT_BIT:
        report.add(_PART, f"the script's own {name}")
    elif trainer.is_deepspeed_enabled:
        report.fall_back(_PART, "DeepSpeed runs the optimiser itself")
    elif kind != "cpu" and not (kind == "cuda" and _C.has_cuda_kernels()):
        report.fall_back(_PART, f"this build of onepass has no kernels for {kind}")
    else:
        bits = 8 if given is None and name in _EIGHT_BIT else None
        _choose_adamw(trainer, undo, bits)
        folds = _Clipping(trainer, report).fold(undo)
        state = " with 8-bit state" if bits and trainer.optimizer is None else ""
        report.add(_PART, f"onepass's AdamW{state}" + (", which also clips" if folds else ""))


def _is_stock(trainer: Any, method: str) -> bool:
    from transformers import Trainer

    stock = getattr(Trainer, method, None)
    return (
        stock is not None
        and getattr(type(trainer), method) is stock
        and method not in vars(trainer)
    )


def _reader_of_gradients(trainer: Any) -> str | None:
    from transformers import TrainerCallback

    for callback in trainer.callback_handler.callbacks:
        for event in "on_pre_optimizer_step", "on_optimizer_step":
            if getattr(type(callback), event, None) is not getattr(TrainerCallback, event):
                return f"{type(callback).__name__}.{event} may read the clipped gradients"
    return None


def _inner(optimizer: Any) -> Any:
    """Without Accelerate's wrappers."""
    return _inner(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def _choose_adamw(trainer: Any, undo: ExitStack, state_bits: int | None) -> None:
    given = trainer.optimizer_cls_and_kwargs
    if given is not None and given[0] is torch.optim.AdamW:
        replace(undo, trainer, "optimizer_cls_and_kwargs", (optim.AdamW, given[1]))
        return

    # It reads the arguments when it is called, since a search of hyperparameters changes them.
    def choose(args: Any, model: object = None) -> tuple[type, dict[str, Any]]:
        settings = {
            "lr": args.learning_rate,
            "betas": (args.adam_beta1, args.adam_beta2),
            "eps": args.adam_epsilon,
        }
        bits = {} if state_bits is None else {"state_bits": state_bits}
        return optim.AdamW, settings | bits | ({} if given is None else given[1])

    replace(undo, trainer, "optimizer_cls_and_kwargs", None)
    replace(undo, trainer, _CHOOSE, choose)


class _Clipping:
    """The trainer gets an empty norm to log, which the optimiser's step then fills."""

    def __init__(self, trainer: Any, report: Report) -> None:
        self._trainer, self._report = trainer, report
        self._checked: Any = None
        self._is_folded = False

    def fold(self, undo: ExitStack) -> bool:
        if (reason := self._obstacle()) is not None:
            self._report.fall_back("clipping", reason)
            return False
        clip, find_norm = (getattr(self._trainer, name) for name in (_CLIP, _FIND_NORM))

        def clip_unless_folded(model: Any) -> Any:
            return None if self._can_fold(model) else clip(model)

        def promise_norm(model: Any, grad_norm: Any = None) -> Any:
            return self._promise() if self._can_fold(model) else find_norm(model, grad_norm)

        replace(undo, self._trainer, _CLIP, clip_unless_folded)
        replace(undo, self._trainer, _FIND_NORM, promise_norm)
        return True

    def _obstacle(self) -> str | None:
        if uses_fsdp1(self._trainer):
            return "only FSDP1 knows the norm of its shards"
        for name in _CLIP, _FIND_NORM:
            if not _is_stock(self._trainer, name):
                return f"this trainer's {name} is not the one that onepass knows"
        return _reader_of_gradients(self._trainer)

    def _can_fold(self, model: Any) -> bool:
        if (optimizer := _inner(self._trainer.optimizer)) is not self._checked:
            self._checked, self._is_folded = optimizer, False
            trained = {own for own in model.parameters() if own.requires_grad}
            held = {own for group in optimizer.param_groups for own in group["params"]}
            if not isinstance(optimizer, optim.Adam):
                self._report.fall_back(_PART, f"the trainer made a {type(optimizer).__name__}")
            elif not trained <= held:
                self._report.fall_back("clipping", "the optimiser holds only some of the weights")
            elif (reader := _reader_of_gradients(self._trainer)) is not None:  # one added since
                self._report.fall_back("clipping", reader)
            else:
                self._is_folded = True
        return self._is_folded

    def _promise(self) -> Tensor:
        optimizer, args = self._checked, self._trainer.args
        norm = torch.zeros((), device=args.device)
        before = optimizer.max_grad_norm
        limit = args.max_grad_norm if args.max_grad_norm > 0 else math.inf

        # The limit is set only for the step, so that checkpoints are like the stock trainer's.
        def fill(*_: Any) -> None:
            hook.remove()
            optimizer.max_grad_norm = before
            norm.copy_(optimizer.grad_norm)

        optimizer.max_grad_norm = min(limit, before or math.inf)
        hook = optimizer.register_step_post_hook(fill)
        return norm
