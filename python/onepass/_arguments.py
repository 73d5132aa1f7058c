"""Checks the Python types of arguments, which torch's own errors do not name.

Shapes, dtypes and devices are checked in C++. Each `op` is a name below `onepass.`.
"""

# A wrong argument may have any type.
# ruff: noqa: ANN401

import operator
from collections.abc import Iterable
from reprlib import repr as briefly
from typing import Any

import torch
from torch import Tensor


def wrong_type(op: str, name: str, value: object, expected: str) -> TypeError:
    return TypeError(f"onepass.{op}: {name} is {briefly(value)}, expected {expected}")


def check_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise wrong_type(op, name, value, "a tensor")


def check_optional_tensor(op: str, name: str, value: object) -> None:
    if value is not None and not isinstance(value, Tensor):
        raise wrong_type(op, name, value, "a tensor or None")


def as_tensors(op: str, name: str, tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    if not isinstance(tensors, Iterable):
        raise wrong_type(op, name, tensors, "tensors")
    listed = list(tensors)
    for index, tensor in enumerate(listed):
        if not isinstance(tensor, Tensor):
            raise wrong_type(op, f"{name}[{index}]", tensor, "a tensor")
    return listed


def _is_number(value: Any) -> bool:
    """NumPy's scalars count, and so do one-element tensors."""
    if isinstance(value, (float, int)):  # a compiler's symbols too
        return True
    if isinstance(value, Tensor):
        return value.numel() == 1
    return hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0


def check_constant(op: str, name: str, value: object) -> None:
    """A number, or a tensor in its place from which no gradient is expected."""
    if not _is_number(value):
        raise wrong_type(op, name, value, "a number")
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"onepass.{op}: {name} requires a gradient, but gets none; detach it")


def as_number(op: str, name: str, value: Any) -> float:
    if isinstance(value, (float, int)):
        return value
    check_constant(op, name, value)
    return float(value)


def as_integer(op: str, name: str, value: Any, expected: str = "an integer") -> int:
    if isinstance(value, int):  # a compiler's symbol too, which operator.index would fix
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise wrong_type(op, name, value, expected) from None


def as_flag(op: str, name: str, value: object) -> bool:
    if isinstance(value, bool) or value is None or (_is_number(value) and value in (0, 1)):
        return bool(value)
    raise wrong_type(op, name, value, "True or False")


def number_as_tensor(number: float, beside: Tensor) -> Tensor:
    """Unlike torch.tensor and torch.full, this leaves a compiled graph free of the value."""
    return torch.ones((), dtype=torch.float32, device=beside.device) * number
