"""A target that has nearly all of the probability, as is common late in RL."""

import math
from functools import partial

import pytest
import torch

from onepass import losses
from support import TOLERANCE, assert_near, product_tolerance

CLASSES = 1003


def confident_logits(doubt, classes=CLASSES):
    """Values that every dtype holds, where the targets' probabilities are about 1 - doubt."""
    logits, target = torch.randint(-8, 9, (6, classes)) / 4, torch.randint(classes, (6,))
    lead = round(math.log(2 * classes / doubt))
    return logits.double().scatter(1, target[:, None], lead), target


def exact(logits, target):
    """The losses, their entropies and the gradient of each, with no 1 - p anywhere."""
    is_target = torch.nn.functional.one_hot(target, logits.shape[1]).bool()
    below = logits - logits[is_target][:, None]
    odds = below.exp().masked_fill(is_target, 0)
    loss = odds.sum(1).log1p()
    others = odds / loss.exp()[:, None]
    mean = (others * below).sum(1, keepdim=True)
    of_entropy = torch.where(is_target, (-loss).exp()[:, None], others) * (mean - below)
    return loss, loss - mean[:, 0], others - is_target * others.sum(1, keepdim=True), of_entropy


@pytest.mark.parametrize("classes", [5, CLASSES, 70_001])
@pytest.mark.parametrize("doubt", [2e-6, 1e-7, 1e-20])
def test_losses_of_logits(doubt, classes, device, dtype):
    values, target = confident_logits(doubt, classes)
    loss, entropy, of_loss, of_entropy = exact(values, target)
    logits, target = values.to(device, dtype).requires_grad_(), target.to(device)
    results = losses.token_logprobs(logits, target, return_entropy=True)
    results = *results, losses.cross_entropy(logits, target, reduction="none")
    for result, value, slope in zip(
        results, (-loss, entropy, loss), (-of_loss, of_entropy, of_loss), strict=True
    ):
        assert_near(result, value)
        (grad,) = torch.autograd.grad(result.sum() / doubt, logits, retain_graph=True)
        assert_near(grad, slope / doubt)


@pytest.mark.parametrize("cap", [None, 2**14])
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("doubt", [2e-6, 1e-7])
def test_losses_of_a_head(doubt, reduction, cap, device, dtype):
    values, target = confident_logits(doubt)
    loss, _, of_logits, _ = exact(values, target)
    hidden = torch.eye(6, 8).to(device, dtype).requires_grad_()
    head = torch.nn.functional.pad(values.T, (0, 2)).to(device, dtype).contiguous().requires_grad_()
    function = partial(losses.linear_cross_entropy, reduction=reduction, max_workspace_bytes=cap)
    actual = function(hidden, head, target.to(device)).sum()
    assert_near(actual, loss.sum())
    if device == "cuda" and dtype == torch.float16:
        return  # whose range ends before these gradients begin
    of_hidden, of_head = torch.autograd.grad(actual / doubt, (hidden, head))
    assert_near(of_head[:, :6], of_logits.T / doubt, product_tolerance(head, of_head))
    assert_near(of_hidden[:, :6], of_logits @ values.T / doubt, product_tolerance(head, of_hidden))


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [None, 2**16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_targets_logit_is_not_rounded(dtype, cap):
    hidden = torch.ones(4, 8, device="cuda", dtype=dtype, requires_grad=True)
    head = hidden.new_zeros(CLASSES, 8)
    head[7, :2] = torch.tensor([8, 2**-9])  # a sum that neither dtype holds
    target = torch.full((4,), 7, device="cuda")
    expected = math.log1p((CLASSES - 1) * math.exp(-8 - 2**-9))
    for function in (losses.linear_cross_entropy, losses.linear_token_logprobs):
        actual = function(hidden, head, target, max_workspace_bytes=cap).abs().mean()
        assert actual.item() == pytest.approx(expected, rel=TOLERANCE[torch.float32])
