"""Checks of Python types, whose errors from torch would not name the argument."""

from collections.abc import Iterable

import torch
from torch import Tensor


def as_number(op: str, name: str, value: object) -> float:
    """A one-element tensor is read, unless it needs a gradient, which a number cannot carry."""
    if isinstance(value, (float, int)):  # a compiler's symbol too
        return value
    if isinstance(value, Tensor):
        check_constant(op, name, value)
    if not hasattr(value, "__float__"):
        raise TypeError(f"onepass.{op}: {name} is {value!r}, expected a number")
    return float(value)


def check_constant(op: str, name: str, value: object) -> None:
    """For a number or a one-element tensor. It does not wait for the GPU."""
    if not isinstance(value, Tensor):
        as_number(op, name, value)
    elif value.numel() != 1:
        raise ValueError(
            f"onepass.{op}: {name} has shape {list(value.shape)}, expected one element"
        )
    elif value.requires_grad:
        raise ValueError(f"onepass.{op}: {name} requires a gradient, but gets none; detach it")


def number_as_tensor(number: float, beside: Tensor) -> Tensor:
    """Unlike torch.tensor and torch.full, this leaves a compiled graph free of the value."""
    return torch.ones((), dtype=torch.float32, device=beside.device) * number


def as_tensors(op: str, name: str, tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    if not isinstance(tensors, Iterable):
        raise TypeError(f"onepass.{op}: {name} is {tensors!r}, expected tensors")
    listed = list(tensors)
    for index, tensor in enumerate(listed):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"onepass.{op}: {name}[{index}] is {type(tensor).__name__}, expected a tensor"
            )
    return listed
