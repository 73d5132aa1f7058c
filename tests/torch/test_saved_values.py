"""Numbers that an operator saves for backward, and that change from step to step."""

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters

import onepass


def captures_of(losses):
    torch._dynamo.reset()
    before = counters["compiled_autograd"]["captures"]
    for loss in losses:
        with compiled_autograd._enable(lambda graph: graph):
            loss.backward()
    return counters["compiled_autograd"]["captures"] - before


def test_a_new_count_of_kept_tokens_captures_no_new_backward(device):
    hidden, head = torch.randn(16, 8, device=device), torch.randn(11, 8, device=device)

    def loss(ignored):
        target = torch.arange(16, device=device) % 11
        target[:ignored] = -100
        return onepass.losses.linear_cross_entropy(hidden.clone().requires_grad_(), head, target)

    # Sizes become dynamic at the second capture.
    assert 1 <= captures_of(loss(ignored) for ignored in range(3, 10)) <= 2


def test_a_new_factor_captures_no_new_backward(device):
    leaves = [torch.ones(4, device=device, requires_grad=True) for _ in range(5)]

    def loss(leaf, factor):
        scaled = leaf.clone()
        onepass.multi_tensor.scale_([scaled], factor)
        return scaled.sum()

    assert captures_of(loss(leaf, 2.0 + index) for index, leaf in enumerate(leaves)) == 1
    assert [leaf.grad[0].item() for leaf in leaves] == [2, 3, 4, 5, 6]
