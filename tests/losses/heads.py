"""Inputs for the linear loss, its comparison with the reference, and its strategies."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from onepass._native import _C
from onepass.losses import linear_cross_entropy
from support import as_float64, assert_near, product_tolerance
from tests.losses import reference

KEEPS_LOGITS, KEEPS_SUMS, KEEPS_GRADIENT = range(3)


def make(*shape, classes, device, dtype=torch.float32, ignored=0.0):
    hidden, head = torch.randn(shape), torch.randn(classes, shape[-1]) / math.sqrt(shape[-1])
    target = torch.randint(classes, shape[:-1]).masked_fill(torch.rand(shape[:-1]) < ignored, -100)
    leaves = (leaf.to(device, dtype).requires_grad_() for leaf in (hidden, head))
    return *leaves, target.to(device)


def is_fused(tensor):
    return (
        tensor.is_cuda and tensor.dtype == torch.bfloat16 and _C.has_fused_head(tensor.device.index)
    )


def widened(value):
    return (
        as_float64(value).requires_grad_(value.requires_grad) if torch.is_tensor(value) else value
    )


def step(function, *tensors, upstream=1.0, **options):
    """The loss, then the gradients."""
    loss = function(*tensors, **options)
    leaves = [x for x in (*tensors, *options.values()) if torch.is_tensor(x) and x.requires_grad]
    weights = 1 + torch.arange(loss.numel(), device=loss.device).view(loss.shape) % 3
    return [loss.detach(), *torch.autograd.grad(loss, leaves, upstream * weights.to(loss))]


def expected_step(*tensors, max_workspace_bytes=None, **options):
    options = {name: widened(value) for name, value in options.items()}
    return step(reference.linear_cross_entropy, *map(widened, tensors), **options)


def assert_matches_reference(*tensors, **options):
    options.setdefault("upstream", 37.0)  # keeps float16 gradients out of subnormals
    actual = step(linear_cross_entropy, *tensors, **options)
    for result, expected in zip(actual, expected_step(*tensors, **options), strict=True):
        assert_near(result, expected, product_tolerance(tensors[0], result))


class Plans(TorchDispatchMode):
    """Records the strategy of each call, and the gradients that it was asked for."""

    def __init__(self):
        super().__init__()
        self.strategies, self.wanted, self.kept_bytes = [], [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        if func is torch.ops.onepass.linear_cross_entropy_forward.default:
            self.wanted.append(args[11])
            self.kept_bytes.append(len(results[-1]))
            self.strategies.append(
                self.strategy_that_keeps(results[-1], args[1], args[10], args[12], args[15])
            )
        return results

    @staticmethod
    def strategy_that_keeps(kept, head, precision, rows, is_fused):
        classes, width = head.shape
        sums = 4 * (rows + classes) * width
        if is_fused:  # whose input's part is in bfloat16, with a few numbers beside it
            sums += 8 * rows - 2 * rows * width
        if 0 <= len(kept) - sums <= 16:
            return KEEPS_SUMS
        return KEEPS_GRADIENT if len(kept) >= rows * classes * precision.itemsize else KEEPS_LOGITS


def cap_for(strategy, tensor):
    """For about 2,500 tokens, 1,003 classes and a hidden size of 16."""
    element = tensor.element_size() if tensor.is_cuda else 4
    return {KEEPS_GRADIENT: None, KEEPS_SUMS: element * 900_000 + 800_000, KEEPS_LOGITS: 400_000}[
        strategy
    ]
