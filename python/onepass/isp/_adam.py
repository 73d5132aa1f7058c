"""torch's Adam, with its state and results, in one launch that a CUDA graph can capture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from onepass._native import call_directly

_UNSUPPORTED = "weight_decay", "amsgrad", "maximize", "differentiable"


def is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class Adam(torch.optim.Adam):
    """Frozen parameters stay as they are, even with the zeros that `zero_grad` or DDP may leave."""

    is_idle: Callable[[], bool] | None = None
    """While this holds, steps do nothing."""

    def _step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None and p.requires_grad]
            if parameters and not (self.is_idle and self.is_idle()):
                self._update(group, parameters)
        return loss

    # torch's wrappers of these two methods take longer than the work, so they run only when a hook
    # or the profiler needs them.
    _watched_step = torch.optim.Optimizer.profile_hook_step(_step)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        is_watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        return self._watched_step(closure) if is_watched else self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(False)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Its rates are numbers, so that it loads into any Adam."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group["lr"] = float(group["lr"])
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        rates = [group["lr"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, rate in zip(self.param_groups, rates, strict=True):
            if isinstance(rate, Tensor):  # a scheduler goes on writing to it
                group["lr"] = rate.fill_(float(group["lr"]))
            for parameter in group["params"]:
                if state := self.state.get(parameter):
                    state["step"] = state["step"].to(parameter.device, torch.float32, copy=True)

    def _update(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        for option in _UNSUPPORTED:
            if group[option]:
                raise ValueError(f"onepass.isp.PPISP's optimiser has no {option}; use torch's Adam")
        rate, device_rate = group["lr"], None
        if isinstance(rate, Tensor):
            rate, device_rate = (float(rate), None) if rate.is_cpu else (1.0, rate)
        if device_rate is None and "initial_lr" in group and is_captured(parameters[0]):
            raise RuntimeError(
                "onepass.isp.PPISP: a CUDA graph would replay one learning rate for good; "
                "pass capturable=True to create_schedulers"
            )
        states = [self.state[p] or self._start(p) for p in parameters]
        call_directly(
            "adam_",
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["step"] for state in states],
            rate,
            device_rate,
            *group["betas"],
            group["eps"],
        )

    def _start(self, parameter: Tensor) -> dict[str, Tensor]:
        if is_captured(parameter):
            raise RuntimeError(
                "onepass.isp.PPISP: a CUDA graph would reset the optimiser at every replay; "
                "take one step of this phase, with each camera that the graph uses, before capture"
            )
        self.state[parameter] = state = {
            "step": parameter.new_zeros((), dtype=torch.float32),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
        return state
