"""torch's Adam and AdamW, with their arguments and state, in one pass over the model."""

import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from onepass._arguments import wrong_type
from onepass.optim import _checkpoint, _options, _state
from onepass.optim._groups import DECOUPLED, Group, check_numbers, check_options_in
from onepass.optim._step import FusedStep

# The oldest torches have no such setting: their AdamW is a class apart.
_TORCH_DECOUPLES = DECOUPLED in inspect.signature(torch.optim.Adam).parameters
# Newer torches warn of the casts that loading makes, unless asked for them. Adam mends those.
_preserving_dtypes = getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)


class _Unset(Enum):
    """Tells `None`, which turns off a checkpoint's clipping or 8-bit state, from no argument."""

    UNSET = "unset"


def _option(name: str) -> Any:  # noqa: ANN401
    return property(
        lambda self: getattr(self._options, name), lambda self, value: self._choose(name, value)
    )


class Adam(FusedStep):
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
        state_bits: 8 keeps each moment in a byte. `None` keeps them in full precision.
        weight_bits: 24 adds a byte to each bfloat16 weight, in place of a master weight.
    """

    max_grad_norm: float | None = _option("max_grad_norm")
    skip_nonfinite: bool | None = _option("skip_nonfinite")
    stochastic_rounding: bool | None = _option("stochastic_rounding")
    seed: int | None = _option("seed")
    master_weights: bool | None = _option("master_weights")
    state_bits: int | None = _option("state_bits")
    weight_bits: int | None = _option("weight_bits")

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
        state_bits: int | _Unset | None = _Unset.UNSET,
        weight_bits: int | _Unset | None = _Unset.UNSET,
    ) -> None:
        if not isinstance(params, Iterable):
            raise wrong_type("optim", "params", params, "tensors or groups of them")
        check_numbers({"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        given = {
            "skip_nonfinite": skip_nonfinite,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
            "master_weights": master_weights,
        }
        self._chosen: dict[str, Any] = {
            name: value for name, value in given.items() if value is not None
        }
        nullable = {
            "max_grad_norm": max_grad_norm,
            "state_bits": state_bits,
            "weight_bits": weight_bits,
        }
        self._chosen |= {name: own for name, own in nullable.items() if own is not _Unset.UNSET}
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
            **({DECOUPLED: decoupled_weight_decay} if _TORCH_DECOUPLES else {}),
        )
        self.defaults[DECOUPLED] = decoupled_weight_decay

    def __getstate__(self) -> dict[str, Any]:
        own = "_chosen", "_options", "_was_given_plain_tensors", "skipped_steps"
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def _choose(self, name: str, value: object) -> None:
        chosen = self._chosen | {name: value}
        self._options, before = self._options.overridden_by(chosen), self._options
        self._chosen = chosen
        if self._options.precision is not before.precision:
            self._convert_state()

    def _convert_state(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if self.state.get(parameter):
                    self._complete_state(parameter, group)

    def add_param_group(self, param_group: Group) -> None:
        settings = self.defaults | param_group
        check_options_in(param_group, self._options)
        check_numbers(settings)
        if settings["differentiable"]:
            raise ValueError("onepass.optim: a step is not differentiable; use torch's optimiser")
        super().add_param_group(param_group)
        if not all(isinstance(own, nn.Parameter) for own in self.param_groups[-1]["params"]):
            self._was_given_plain_tensors = True

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        _checkpoint.record_options(saved, self.param_groups, self._options)
        if self._options.state_bits is not None:
            _checkpoint.make_shardable(saved, self.param_groups)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        rates = [group["lr"] for group in self.param_groups]
        saved: dict[str, Any] = {}
        packed: dict[Tensor, dict[str, Tensor]] = {}
        options = self._options

        def read(_: object, final: dict[str, Any]) -> None:
            nonlocal options
            options = _checkpoint.options_after_loading(final, self.param_groups, self._chosen)
            packed.update(_checkpoint.take_packed_states(final, self.param_groups, options))
            saved.update(final)

        def mend(_: object) -> None:
            self._options = options
            _checkpoint.remove_options(self.param_groups, self.defaults["fused"])
            _checkpoint.keep_rate_tensors(self.param_groups, rates)
            for parameter, state in _checkpoint.saved_states(saved, self.param_groups):
                _state.restore_dtypes(self.state[parameter], state, parameter, options)
            for parameter, tensors in packed.items():
                self.state[parameter].update(tensors)
            self._convert_state()

        # Between the caller's own hooks, which may rewrite what is loaded or read the result.
        with (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(mend, prepend=True),
            _preserving_dtypes(False),
        ):
            super().load_state_dict(state_dict)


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
        state_bits: int | _Unset | None = _Unset.UNSET,
        weight_bits: int | _Unset | None = _Unset.UNSET,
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
            state_bits=state_bits,
            weight_bits=weight_bits,
        )
