"""An operator as the contract suite sees it: a function from tensors to a tensor."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Row:
    name: str
    operators: tuple[str, ...]
    """The registered operators that `call` and its backward reach."""
    make: Callable
    """(size, device, dtype) to the tensor arguments. The first has about `size` rows."""
    call: Callable
    reference: Callable
    bad_calls: Callable
    """Good arguments to a list of (bad arguments, exception, message pattern)."""
    check_huge: Callable | None
    """(elements, device). Runs on at least that many bfloat16 elements, within 4 bytes each.
    None where other rows cover all of its kernels."""
    loss_like: bool = False
    """The result is float32 whatever the input."""
    overwrites_first: bool = False
    """Backward may overwrite the first argument."""
    differentiable: bool = True
    is_linear: bool = False
    """It has matrix products and reads a count back: docs/reference.md lists what that changes."""
    gpu_gib: int = 18
    """What `check_huge` needs on a GPU, where it may check more."""


def replaced(args, position, value):
    return [value if index == position else arg for index, arg in enumerate(args)]


def repeated(block, elements):
    """Copies of `block`, stacked until they pass `elements`. The block's size is no power of two,
    so an offset that wraps lands on other values."""
    return block.expand(elements // block.numel() + 2, *block.shape).contiguous()


def assert_all_blocks_equal(stack, expected):
    assert all(torch.equal(block, expected) for block in stack)
