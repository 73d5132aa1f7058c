"""Operators over lists of tensors of any length, sizes and mix of float dtypes."""

from collections.abc import Iterable
from typing import Literal, overload

from torch import Tensor
from torch.compiler import is_compiling

from onepass._arguments import as_number, as_tensors, number_as_tensor
from onepass._native import ops

__all__ = ["l2_norm", "scale_"]

_Tensors = Tensor | Iterable[Tensor]


@overload
def l2_norm(
    tensors: _Tensors, *, per_tensor: Literal[False] = False, found_inf: Tensor | None = None
) -> Tensor: ...
@overload
def l2_norm(
    tensors: _Tensors, *, per_tensor: Literal[True], found_inf: Tensor | None = None
) -> tuple[Tensor, Tensor]: ...
def l2_norm(
    tensors: _Tensors, *, per_tensor: bool = False, found_inf: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """The float32 L2 norm of all the tensors' elements together.

    Args:
        tensors: Tensors on one device.
        per_tensor: Also return a vector of each tensor's own norm.
        found_inf: A float32 or int32 element on that device. It is set to 1 if the norm is
            infinite or NaN, and otherwise left alone.
    """
    total: Tensor
    total, each = ops.l2_norm.default(
        as_tensors("multi_tensor.l2_norm", "tensors", tensors), found_inf
    )
    return (total, each) if per_tensor else total


def scale_(tensors: _Tensors, factor: float | Tensor, *, found_inf: Tensor | None = None) -> None:
    """Multiplies every tensor by `factor`, in place.

    Args:
        tensors: Tensors on one device that share no memory.
        factor: A number or a one-element tensor. One on a GPU is never read back.
        found_inf: A float32 or int32 element on that device. It is set to 1 if any result is
            infinite or NaN, and otherwise left alone.
    """
    op = "multi_tensor.scale_"
    listed = as_tensors(op, "tensors", tensors)
    if not isinstance(factor, Tensor):
        factor = as_number(op, "factor", factor)
        if is_compiling() and listed:  # or each value would get a graph of its own
            factor = number_as_tensor(factor, listed[0])
    if isinstance(factor, Tensor):
        ops.scale_.default(listed, 1.0, factor, found_inf)
    else:
        ops.scale_.default(listed, factor, None, found_inf)
