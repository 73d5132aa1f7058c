"""torch's Adam and AdamW, with their arguments and state, in one pass over the model."""

import inspect
from collections.abc import Callable, Iterable, Sized
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    ParamsT,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from onepass._arguments import check_constant, wrong_type
from onepass._dtensor import local_part
from onepass._native import _C
from onepass.optim import _checkpoint, _options, _state
from onepass.optim._checkpoint import Group
from onepass.optim._clip import scale_gradients
from onepass.optim._hidden_shards import refuse_hidden_shards
from onepass.optim._norm import combined, is_distributed, mesh_norms

_Closure = Callable[[], float] | None
# The oldest torches have no such setting: their AdamW is a class apart.
_DECOUPLED = "decoupled_weight_decay"
_TORCH_DECOUPLES = _DECOUPLED in inspect.signature(torch.optim.Adam).parameters


def is_captured(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class _Unset(Enum):
    """Tells `max_grad_norm=None`, which overrides a checkpoint's clipping, from no argument."""

    UNSET = "unset"


def _option(name: str) -> Any:  # noqa: ANN401
    return property(
        lambda self: getattr(self._options, name), lambda self, value: self._choose(name, value)
    )


class Adam(torch.optim.Adam):
    """`torch.optim.Adam`. The further options apply to all groups, and are attributes too.

    A state dict holds them, and loading it sets those that you have not chosen yourself.
    `foreach`, `fused` and `capturable` change nothing: a CUDA graph can capture any step.

    Args:
        max_grad_norm: Clips the gradients to this total 2-norm as they are read.
        skip_nonfinite: Leaves everything as it is if that norm is infinite or NaN. By default it
            does so wherever it clips.
        stochastic_rounding: Rounds bfloat16 weights and moments up or down at random. By default
            it does so unless they have master weights.
        seed: For that rounding, by default 0. Replicas of a weight need the same seed.
        master_weights: Keeps half-precision weights and their moments in float32. By default it
            does so for float16 alone.
    """

    max_grad_norm: float | None = _option("max_grad_norm")
    skip_nonfinite: bool | None = _option("skip_nonfinite")
    stochastic_rounding: bool | None = _option("stochastic_rounding")
    seed: int | None = _option("seed")
    master_weights: bool | None = _option("master_weights")

    grad_norm: Tensor | None = None
    """The last step's norm before clipping, with `max_grad_norm` or `skip_nonfinite`."""

    skipped_steps: Tensor
    """How many steps were skipped as not finite. It is counted on the weights' device."""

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
        max_grad_norm: float | _Unset | None = _Unset.UNSET,
        skip_nonfinite: bool | None = None,
        stochastic_rounding: bool | None = None,
        seed: int | None = None,
        master_weights: bool | None = None,
    ) -> None:
        if not isinstance(params, Iterable):
            raise wrong_type("optim", "params", params, "tensors or groups of them")
        _check_numbers({"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        given = {
            "skip_nonfinite": skip_nonfinite,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
            "master_weights": master_weights,
        }
        self._chosen: dict[str, Any] = {
            name: value for name, value in given.items() if value is not None
        }
        if max_grad_norm is not _Unset.UNSET:
            self._chosen["max_grad_norm"] = max_grad_norm
        self._options = _options.Options(**self._chosen)
        self._was_given_plain_tensors = False
        self.skipped_steps = torch.zeros((), dtype=torch.int64, device="cpu")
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
        own = "_chosen", "_options", "_was_given_plain_tensors", "skipped_steps"
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def _choose(self, name: str, value: object) -> None:
        chosen = self._chosen | {name: value}
        self._options, before = self._options.overridden_by(chosen), self._options
        self._chosen = chosen
        if self._options.precision != before.precision:
            self._convert_state()

    def add_param_group(self, param_group: Group) -> None:
        settings = self.defaults | param_group
        self._check_options_in(param_group)
        _check_numbers(settings)
        if settings["differentiable"]:
            raise ValueError("onepass.optim: a step is not differentiable; use torch's optimiser")
        super().add_param_group(param_group)
        if not all(isinstance(own, nn.Parameter) for own in self.param_groups[-1]["params"]):
            self._was_given_plain_tensors = True

    def _check_options_in(self, group: Group) -> None:
        """ZeroRedundancyOptimizer copies the constructor's arguments into every group."""
        for name in group.keys() & _options.NAMES:
            if name in ("max_grad_norm", "skip_nonfinite") and group[name]:
                raise ValueError(
                    f"onepass.optim: a parameter group has {name}, which needs the norm of all the "
                    "gradients. Pass it to the optimiser. ZeroRedundancyOptimizer gives each rank "
                    "only some of them, so there call clip_grad_norm_ on the model's parameters"
                )
            if group[name] != getattr(self._options, name):
                raise ValueError(
                    f"onepass.optim: a parameter group has {name}={group[name]}, but the optimiser "
                    f"has {getattr(self._options, name)}. It applies to all groups, so pass it to "
                    "the optimiser"
                )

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
        _checkpoint.record_options(saved, self.param_groups, self._options)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        rates = [group["lr"] for group in self.param_groups]
        saved: dict[str, Any] = {}
        options = self._options

        def read(_: object, final: dict[str, Any]) -> None:
            nonlocal options
            options = _checkpoint.options_after_loading(final, self.param_groups, self._chosen)
            saved.update(final)

        def mend(_: object) -> None:
            self._options = options
            _checkpoint.remove_options(self.param_groups, self.defaults["fused"])
            _checkpoint.keep_rate_tensors(self.param_groups, rates)
            for parameter, state in _checkpoint.saved_states(saved, self.param_groups):
                if options.has_master(parameter.dtype):
                    _state.restore_float32(self.state[parameter], state, parameter)
            self._convert_state()

        # Between the caller's own hooks, which may rewrite what is loaded or read the result.
        with (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(mend, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _update(self) -> None:
        options = self._options
        maybe_sharded = []
        if options.needs_norm and is_distributed():
            maybe_sharded = self._parameters()
            refuse_hidden_shards(
                maybe_sharded, expects_parameters=not self._was_given_plain_tensors
            )
        batches = _C.Batches(
            self.param_groups,
            self.state,
            self._complete_state,
            _placed_gradient,
            *options.precision,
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
            gradients = [grad for own in self._parameters() if (grad := own.grad) is not None]
            scale_gradients(gradients, scale.reciprocal())

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _counter_on(self, device: torch.device) -> Tensor:
        if self.skipped_steps.device != device:
            self._refuse_capture(device)
            self.skipped_steps = self.skipped_steps.to(device)
        return self.skipped_steps

    def _settings(self, group: Group, device: torch.device) -> tuple[Any, ...]:
        if not group.keys().isdisjoint(_options.NAMES):
            self._check_options_in(group)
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

    def _refuse_capture(self, device: torch.device) -> None:
        if is_captured(device):
            raise RuntimeError(
                "onepass.optim: a CUDA graph would reset the optimiser at every replay; "
                + self._warm_up_advice
            )

    def _complete_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        self._refuse_capture(local_part(parameter).device)
        state: dict[str, Any] = self.state[parameter]
        has_master = self._options.has_master(parameter.dtype)
        _state.complete(state, parameter, group["amsgrad"], has_master)
        return state

    def _convert_state(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if self.state.get(parameter):
                    self._complete_state(parameter, group)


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
        max_grad_norm: float | _Unset | None = _Unset.UNSET,
        skip_nonfinite: bool | None = None,
        stochastic_rounding: bool | None = None,
        seed: int | None = None,
        master_weights: bool | None = None,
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


def _check_numbers(group: Group) -> None:
    betas = group["betas"]
    if not isinstance(betas, Sized) or len(betas) != 2:
        raise wrong_type("optim", "betas", betas, "two numbers")
    for name in "lr", "eps", "weight_decay":
        check_constant("optim", name, group[name])
    for index, beta in enumerate(group["betas"]):
        check_constant("optim", f"betas[{index}]", beta)


def _on(device: torch.device, tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.device == device else tensor.to(device)


def _placed_gradient(parameter: Any) -> Any:  # noqa: ANN401, a DTensor
    gradient = parameter.grad
    if gradient.placements == parameter.placements:
        return gradient
    return gradient.detach().redistribute(placements=parameter.placements)
