"""A check that test_other_gpus.py runs both in its own process and in another."""

from functools import partial

import torch

from onepass import losses
from support import TOLERANCE, as_float64, assert_near
from tests.losses import reference


def check_half_products(device):
    """Every kind of product: with a bias, scaled, added to, transposed and of an odd width."""
    for dtype, cap, reduction in (
        (torch.bfloat16, None, "mean"),
        (torch.bfloat16, 2_600_000, "mean"),
        (torch.bfloat16, 400_000, "mean"),
        (torch.bfloat16, None, "none"),
        (torch.float16, None, "mean"),
    ):
        leaves = torch.randn(5, 400, 48), torch.randn(1003, 48) / 7, torch.randn(1003)
        leaves = [leaf.to(device, dtype).requires_grad_() for leaf in leaves]
        target = torch.randint(1003, (5, 400))

        def step(function, hidden, head, bias, target=target, reduction=reduction):
            loss = function(
                hidden, head, target.to(head.device), linear_bias=bias, reduction=reduction
            )
            return loss, *torch.autograd.grad(37 * loss.sum(), (hidden, head, bias))

        actual = step(partial(losses.linear_cross_entropy, max_workspace_bytes=cap), *leaves)
        expected = step(reference.linear_cross_entropy, *map(as_float64, leaves))
        for result, wanted in zip(actual, expected, strict=True):
            assert_near(result, wanted, 1.5 * TOLERANCE[dtype])
