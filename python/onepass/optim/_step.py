"""Adam's step: it finds the gradients' norm, and hands batches of parameters to the operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onepass._dtensor import local_part
from onepass._native import _C
from onepass._torch_private import SHARD_ATTRIBUTE, TakesGradScale, disable_dynamo, is_step_watched
from onepass.optim import _state
from onepass.optim._clip import scale_gradients
from onepass.optim._groups import DECOUPLED, Group, check_options_in
from onepass.optim._hidden_shards import refuse_hidden_shards
from onepass.optim._norm import combined, is_distributed, mesh_norms
from onepass.optim._options import NAMES, Options

_Closure = Callable[[], float] | None


def is_captured(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class FusedStep(TakesGradScale, torch.optim.Adam):
    """The base of `onepass.optim.Adam`, which sets the attributes that have no value here."""

    grad_norm: Tensor | None = None
    """The last step's norm before clipping, with `max_grad_norm` or `skip_nonfinite`."""

    skipped_steps: Tensor
    """How many steps were skipped as not finite. It is counted on the weights' device."""

    _options: Options
    _was_given_plain_tensors: bool
    _leaves_frozen = False
    _rate_advice = "make lr a tensor on the GPU"
    _warm_up_advice = "take one step before capture"

    def _step(self, closure: _Closure = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    # torch's wrappers of step and zero_grad take longer than a small model's work, so they run only
    # where something needs them. A compiler has nothing to gain inside a step.
    _watched_step = disable_dynamo(torch.optim.Optimizer.profile_hook_step(_step))

    def step(self, closure: _Closure = None) -> float | None:  # type: ignore[override]
        # Spelt out, since the compiler passes over a function that names neither torch nor a
        # tensor, and then traces what that calls.
        is_watched = torch.compiler.is_compiling() or is_step_watched(self)
        return self._watched_step(closure) if is_watched else self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(False)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _update(self) -> None:
        options = self._options
        maybe_sharded = []
        if options.needs_norm and is_distributed():
            maybe_sharded = self._all_parameters()
            refuse_hidden_shards(
                maybe_sharded, expects_parameters=not self._was_given_plain_tensors
            )
        batches = _C.Batches(
            self.param_groups,
            self.state,
            self._complete_state,
            _placed_gradient,
            SHARD_ATTRIBUTE,
            options.precision,
            self._leaves_frozen,
        )
        places = [(device, self._settings(group, device)) for group, device in batches.places()]
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        norm = counter = None
        if options.needs_norm:
            norms = batches.plain_norms()
            norms += mesh_norms(maybe_sharded, batches.sharded_gradients(), is_max=False)
            norm = combined(norms, is_max=False)
            norm = self.grad_norm = norm if scale is None else norm / scale.to(norm.device)
        if places and (options.skips or found_inf is not None):
            counter = self._counter_on(places[0][0])
        for index, (device, settings) in enumerate(places):
            batches.step(
                index,
                *settings,
                options.signed_seed,
                _on(device, norm),
                options.max_grad_norm,
                options.skips,
                _on(device, scale),
                _on(device, found_inf),
                None if index else counter,
            )
        if scale is not None:
            # As torch leaves them. Only now, since small float16 gradients round to 0 in this.
            gradients = [grad for own in self._all_parameters() if (grad := own.grad) is not None]
            scale_gradients(gradients, scale.reciprocal())

    def _all_parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _counter_on(self, device: torch.device) -> Tensor:
        if self.skipped_steps.device != device:
            self._refuse_capture(device)
            self.skipped_steps = self.skipped_steps.to(device)
        return self.skipped_steps

    def _settings(self, group: Group, device: torch.device) -> tuple[Any, ...]:
        if not group.keys().isdisjoint(NAMES):
            check_options_in(group, self._options)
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
            group.get(DECOUPLED, self.defaults[DECOUPLED]),
            group["maximize"],
        )

    def _refuse_capture(self, device: torch.device) -> None:
        if is_captured(device):
            raise RuntimeError(
                "onepass.optim: a CUDA graph would reset the optimiser at every replay; "
                + self._warm_up_advice
            )

    def _complete_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        self._refuse_capture(local_part(parameter).device)
        state: dict[str, Any] = self.state[parameter]
        _state.complete(state, parameter, self._options, group["amsgrad"])
        return state


def _on(device: torch.device, tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.device == device else tensor.to(device)


def _placed_gradient(parameter: Any) -> Any:  # noqa: ANN401, a DTensor
    gradient = parameter.grad
    if gradient.placements == parameter.placements:
        return gradient
    return gradient.detach().redistribute(placements=parameter.placements)
