"""torch's Adam and AdamW, with their arguments and state, in one pass over the model."""

import inspect
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    ParamsT,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from onepass._dtensor import local_part
from onepass._native import _C
from onepass.optim import _state
from onepass.optim._norm import combined, mesh_norms

_Closure = Callable[[], float] | None
_Group = dict[str, Any]
_OWN_OPTIONS = "max_grad_norm", "skip_nonfinite", "stochastic_rounding", "seed", "master_weights"
# The oldest torches have no such setting: their AdamW is a class apart.
_DECOUPLED = "decoupled_weight_decay"
_TORCH_DECOUPLES = _DECOUPLED in inspect.signature(torch.optim.Adam).parameters


def is_captured(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Adam(torch.optim.Adam):
    """`torch.optim.Adam`. The further options apply to all groups, and no state dict holds them.

    `foreach`, `fused` and `capturable` change nothing: a CUDA graph can capture any step.

    Args:
        max_grad_norm: Clips the gradients to this total 2-norm as they are read.
        skip_nonfinite: Leaves everything as it is if that norm is infinite or NaN.
        stochastic_rounding: Rounds bfloat16 weights and moments up or down at random.
        seed: For that rounding. Replicas of a weight need the same seed.
        master_weights: Keeps half-precision weights and their moments in float32.
    """

    grad_norm: Tensor | None = None
    """The last step's norm before clipping, with `max_grad_norm` or `skip_nonfinite`."""

    # A GradScaler then sets the attributes grad_scale and found_inf, and never waits for the GPU.
    _step_supports_amp_scaling = True

    _leaves_frozen = False
    _rate_advice = "make lr a tensor on the GPU"
    _warm_up_advice = "take one step before capture"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        stochastic_rounding: bool = False,
        seed: int = 0,
        master_weights: bool = False,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(
                f"onepass.optim: max_grad_norm is {max_grad_norm}, expected more than 0, "
                "or None for no clipping"
            )
        if stochastic_rounding and master_weights:
            raise ValueError("onepass.optim: choose stochastic_rounding or master_weights")
        self.max_grad_norm = max_grad_norm
        self._skip_nonfinite = skip_nonfinite
        # As torch.manual_seed does, this takes signed and unsigned seeds.
        self._rounding_seed = (seed + 2**63) % 2**64 - 2**63 if stochastic_rounding else None
        self._master_weights = master_weights
        torch.optim.Adam.__init__(
            self,
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            **({_DECOUPLED: decoupled_weight_decay} if _TORCH_DECOUPLES else {}),
        )
        self.defaults[_DECOUPLED] = decoupled_weight_decay

    def __getstate__(self) -> dict[str, Any]:
        own = "max_grad_norm", "_skip_nonfinite", "_rounding_seed", "_master_weights"
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def add_param_group(self, param_group: _Group) -> None:
        for option in _OWN_OPTIONS:
            if option in param_group:
                raise ValueError(
                    f"onepass.optim: a parameter group has {option}, which is an argument of the "
                    "optimiser and applies to all groups"
                )
        if (self.defaults | param_group)["differentiable"]:
            raise ValueError("onepass.optim: a step is not differentiable; use torch's optimiser")
        super().add_param_group(param_group)

    def _step(self, closure: _Closure = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    # torch's wrappers of step and zero_grad take longer than a small model's work, so they run only
    # where something needs them. A compiler has nothing to gain inside a step.
    _watched_step = _disable_dynamo(torch.optim.Optimizer.profile_hook_step(_step))

    def step(self, closure: _Closure = None) -> float | None:  # type: ignore[override]
        is_watched = (
            is_compiling()
            or self._optimizer_step_pre_hooks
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
        saved = super().state_dict()
        for group, own in zip(saved["param_groups"], self.param_groups, strict=False):
            # torch's unfused kernels would read each step count back from the GPU.
            is_on_gpu = own["params"] and all(parameter.is_cuda for parameter in own["params"])
            if is_on_gpu and not (own["capturable"] or own["foreach"]) and own["fused"] is None:
                group["fused"] = True
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        rates = [group["lr"] for group in self.param_groups]
        saved: dict[str, Any] = {}
        # Between the caller's own hooks, which may rewrite what is loaded or read the result.
        with (
            self.register_load_state_dict_pre_hook(lambda _, final: saved.update(final)),
            self.register_load_state_dict_post_hook(lambda _: self._restore(saved, rates), True),
        ):
            super().load_state_dict(state_dict)

    def _restore(self, saved: dict[str, Any], rates: list[float | Tensor]) -> None:
        for group, rate in zip(self.param_groups, rates, strict=True):
            if isinstance(rate, Tensor):  # a graph or a scheduler may hold on to it
                is_shared = sum(other is rate for other in rates) > 1
                differs = any(
                    old is rate and float(other["lr"]) != float(group["lr"])
                    for other, old in zip(self.param_groups, rates, strict=True)
                )
                own = rate.clone() if is_shared and differs else rate
                group["lr"] = own.fill_(float(group["lr"]))
        keys = chain.from_iterable(group["params"] for group in saved["param_groups"])
        parameters = chain.from_iterable(group["params"] for group in self.param_groups)
        for key, parameter in zip(keys, parameters, strict=True):
            if state := self.state.get(parameter):
                _state.restore(state, saved["state"][key], parameter, self._master_weights)

    def _update(self) -> None:
        batches = _C.Batches(
            self.param_groups,
            self.state,
            self._complete_state,
            _placed_gradient,
            self._master_weights,
            self._rounding_seed is not None,
            self._leaves_frozen,
        )
        places = [(device, self._options(group, device)) for group, device in batches.places()]
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        norm = None
        if self.max_grad_norm is not None or self._skip_nonfinite:
            norms = batches.plain_norms() + mesh_norms(batches.sharded_gradients(), is_max=False)
            norm = combined(norms, is_max=False)
            norm = self.grad_norm = norm if scale is None else norm / scale.to(norm.device)
        for index, (device, options) in enumerate(places):
            batches.step(
                index,
                *options,
                self._rounding_seed,
                _on(device, norm),
                self.max_grad_norm,
                self._skip_nonfinite,
                _on(device, scale),
                _on(device, found_inf),
            )

    def _options(self, group: _Group, device: torch.device) -> tuple[Any, ...]:
        rate, (first_beta, second_beta) = group["lr"], group["betas"]
        is_tensor = isinstance(rate, Tensor)
        if is_tensor and not rate.is_cpu:
            rates = 1.0, _on(device, rate)
        elif (is_tensor or "initial_lr" in group) and is_captured(device):
            raise RuntimeError(
                "onepass.optim: a CUDA graph would replay one learning rate for good; "
                + self._rate_advice
            )
        else:
            rates = float(rate), None
        if isinstance(first_beta, Tensor) and is_captured(device):
            raise RuntimeError("onepass.optim: a CUDA graph cannot follow betas; make them numbers")
        return (
            *rates,
            float(first_beta),
            float(second_beta),
            float(group["eps"]),
            float(group["weight_decay"]),
            group.get(_DECOUPLED, self.defaults[_DECOUPLED]),
            group["maximize"],
        )

    def _complete_state(self, parameter: Tensor, group: _Group) -> dict[str, Any]:
        if is_captured(local_part(parameter).device):
            raise RuntimeError(
                "onepass.optim: a CUDA graph would reset the optimiser at every replay; "
                + self._warm_up_advice
            )
        state: dict[str, Any] = self.state[parameter]
        _state.complete(state, parameter, group["amsgrad"], self._master_weights)
        return state


# Where torch's AdamW is a class apart, the last base keeps it out of the super() calls of its Adam.
class AdamW(Adam, torch.optim.AdamW, torch.optim.Adam):
    """`torch.optim.AdamW`, with the further options of `onepass.optim.Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        stochastic_rounding: bool = False,
        seed: int = 0,
        master_weights: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
            skip_nonfinite=skip_nonfinite,
            stochastic_rounding=stochastic_rounding,
            seed=seed,
            master_weights=master_weights,
        )


def _on(device: torch.device, tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.device == device else tensor.to(device)


def _placed_gradient(parameter: Any) -> Any:  # noqa: ANN401, a DTensor
    gradient = parameter.grad
    if gradient.placements == parameter.placements:
        return gradient
    return gradient.detach().redistribute(placements=parameter.placements)
