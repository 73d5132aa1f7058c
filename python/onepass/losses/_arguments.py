"""Turns what a caller gives into the operators' types, or names the argument that is wrong."""

# A wrong argument may have any type.
# ruff: noqa: ANN401

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from onepass._arguments import (
    as_flag,
    as_integer,
    as_number,
    check_optional_tensor,
    check_tensor,
    number_as_tensor,
    wrong_type,
)
from onepass.losses._dtensor import whole

Number: TypeAlias = float | Tensor

_LARGEST = torch.finfo(torch.float32).max
_RANGES = {
    "label_smoothing": (0.0, 1.0),
    "z_loss": (0.0, _LARGEST),
    "softcap": (1e-30, _LARGEST),
    "logit_scale": (-_LARGEST, _LARGEST),
    "temperature": (1e-30, _LARGEST),
}
"""In the order of the operators' `numbers`."""


class Settings(NamedTuple):
    """As the caller gave them, in the order of the operators' arguments."""

    ignore_index: int
    reduction: str
    label_smoothing: Number
    z_loss: Number
    softcap: Number | None
    logit_scale: Number
    temperature: Number = 1.0
    logprobs: bool = False
    detailed: bool = False


class Arguments:
    """Those of one function of `onepass.losses`."""

    def __init__(self, function: str) -> None:
        self._op = f"losses.{function}"

    def tensor(self, name: str, value: Tensor) -> Tensor:
        check_tensor(self._op, name, value)
        return value

    def optional_tensor(self, name: str, value: Tensor | None) -> Tensor | None:
        check_optional_tensor(self._op, name, value)
        return value

    def integer(self, name: str, value: Any) -> int:
        is_whole = isinstance(value, float) and value.is_integer()
        integer = int(value) if is_whole else as_integer(self._op, name, value)
        if not -(2**63) <= integer < 2**63:
            raise wrong_type(self._op, name, value, "an integer of 64 bits")
        return integer

    def constant(self, name: str, value: Any) -> float:
        return as_number(self._op, name, value)

    def flag(self, name: str, value: Any) -> bool:
        return as_flag(self._op, name, value)

    def byte_count(self, name: str, value: Any) -> int | None:
        if isinstance(value, (float, int)) and value >= 0:
            return int(min(value, 2**62))
        return None if value is None else self.integer(name, value)

    def reduction(self, value: Any) -> str:
        if not isinstance(value, str):
            raise wrong_type(self._op, "reduction", value, "'mean', 'sum' or 'none'")
        return value

    def normalizer(self, value: Any, input: Tensor) -> Tensor | None:
        if isinstance(value, Tensor) and value.is_cpu and input.is_cuda and not value.requires_grad:
            return value.to(input.device, non_blocking=True)
        if value is None or isinstance(value, Tensor):
            return value
        return _as_tensor(self._number("normalizer", value, input), input)

    def settings(self, given: Settings, input: Tensor) -> tuple[Tensor | None, tuple[Any, ...]]:
        """The operators' `numbers`, and their arguments from `ignore_index` to `learns_numbers`."""
        cap = 1.0 if given.softcap is None else given.softcap
        five = given.label_smoothing, given.z_loss, cap, given.logit_scale, given.temperature
        values = [
            self._number(name, value, input) for name, value in zip(_RANGES, five, strict=True)
        ]
        # A float would be compiled into the graph. One out of range stays, for the error.
        is_compiling = torch.compiler.is_compiling()
        is_stored = [
            isinstance(value, Tensor) or (is_compiling and least <= value <= most)
            for value, (least, most) in zip(values, _RANGES.values(), strict=True)
        ]
        # The operators do less where they can see that there is no smoothing.
        is_stored[0] = is_stored[0] and (isinstance(values[0], Tensor) or values[0] != 0)
        numbers = None
        if any(is_stored):
            numbers = torch.stack([_as_tensor(value, input) for value in values])
            values = [1.0 if flag else value for value, flag in zip(values, is_stored, strict=True)]
        smoothing, z_loss, cap, scale, temperature = values
        return numbers, (
            self.integer("ignore_index", given.ignore_index),
            self.reduction(given.reduction),
            smoothing,
            z_loss,
            None if given.softcap is None else cap,
            scale,
            temperature,
            given.logprobs,
            self.flag("return_entropy" if given.logprobs else "return_stats", given.detailed),
            numbers is not None and numbers.requires_grad,
        )

    def _number(self, name: str, value: Any, input: Tensor) -> Number:
        if not isinstance(value, Tensor):
            return as_number(self._op, name, value)
        if value.numel() != 1 or value.is_complex():
            raise ValueError(
                f"onepass.{self._op}: {name} is a {value.dtype} tensor of shape "
                f"{list(value.shape)}, expected a single real number"
            )
        tensor: Tensor = whole(value)
        # A CUDA graph cannot capture a copy from the CPU.
        is_constant = tensor.is_cpu and input.is_cuda and not tensor.requires_grad
        return float(tensor) if is_constant and not torch.compiler.is_compiling() else tensor


def _as_tensor(value: Number, input: Tensor) -> Tensor:
    """A float32 scalar beside `input`."""
    if isinstance(value, Tensor):
        return value.reshape(()).to(input.device, torch.float32, non_blocking=input.is_cuda)
    if torch.compiler.is_compiling():
        return number_as_tensor(value, input)
    return torch.full((), float(value), dtype=torch.float32, device=input.device)
