"""Checks the Python types of arguments, which torch's own errors do not name.

Shapes, dtypes and devices are checked in C++. Each `op` is a name below `onepass.`.
"""

import operator
from collections.abc import Sequence
from numbers import Real
from reprlib import repr as briefly
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling


def wrong_type(op: str, name: str, value: object, expected: str) -> TypeError:
    return TypeError(f"onepass.{op}: {name} is {briefly(value)}, expected {expected}")


def check_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise wrong_type(op, name, value, "a tensor")


def check_optional_tensor(op: str, name: str, value: object) -> None:
    if value is not None and not isinstance(value, Tensor):
        raise wrong_type(op, name, value, "a tensor or None")


def check_constant(op: str, name: str, value: object) -> None:
    """A number, or a tensor in its place from which no gradient is expected."""
    if not isinstance(value, Real) and not (isinstance(value, Tensor) and value.numel() == 1):
        raise wrong_type(op, name, value, "a number")
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"onepass.{op}: {name} requires a gradient, but gets none; detach it")


def as_integer(op: str, name: str, value: Any, expected: str = "an integer") -> int:  # noqa: ANN401
    if isinstance(value, int):  # a compiler's symbol too, which operator.index would fix
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise wrong_type(op, name, value, expected) from None


def as_index(op: str, name: str, value: object) -> int | Tensor:
    """None becomes -1."""
    if isinstance(value, (int, Tensor)):
        return value
    return -1 if value is None else as_integer(op, name, value, "an integer, a tensor or None")


def as_resolution(op: str, pixel_coords: object, resolution: Any) -> Sequence[int]:  # noqa: ANN401
    """Checks the pair of arguments that place pixels on the sensor. None becomes ()."""
    if pixel_coords is not None and not isinstance(pixel_coords, Tensor):
        expected = "a tensor or None; pass camera_idx and frame_idx by keyword"
        raise wrong_type(op, "pixel_coords", pixel_coords, expected)
    if resolution is None:
        return ()
    try:
        width, height = resolution
        return as_integer(op, "width", width), as_integer(op, "height", height)
    except (TypeError, ValueError):
        raise wrong_type(op, "resolution", resolution, "two integers: (width, height)") from None


def number_as_tensor(number: float, beside: Tensor) -> Tensor:
    """Unlike torch.tensor and torch.full, this leaves a compiled graph free of the value."""
    return torch.ones((), dtype=torch.float32, device=beside.device) * number


def as_prior(op: str, name: str, prior: object, rgb: Tensor) -> Tensor | None:
    if prior is None or isinstance(prior, Tensor):
        return prior
    if not isinstance(prior, (float, int, Real)):
        raise wrong_type(op, name, prior, "a number, a tensor or None")
    return number_as_tensor(float(prior), rgb)


def as_ssim_weight(op: str, weight: object, image: Tensor) -> tuple[float, Tensor | None]:
    """As the operators take it: a number, and a tensor that replaces it.

    A compiler would make a new graph for each number that an operator is given.
    """
    if not isinstance(weight, (float, int, Real)):
        if isinstance(weight, Tensor):
            return 0.0, weight
        raise wrong_type(op, "ssim_weight", weight, "a number from 0 to 1")
    # The operator names a number that is out of range, where a tensor on a GPU could only give NaN.
    if is_compiling() and 0 <= float(weight) <= 1:
        return 0.0, number_as_tensor(float(weight), image)
    return float(weight), None
