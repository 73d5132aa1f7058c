"""Log-probabilities and entropies, from logits and from a head."""

import math
from functools import partial

import pytest
import torch

from contract_row import Row, repeated, replaced
from onepass import losses
from onepass.losses import linear_token_logprobs, token_logprobs
from support import (
    as_float64,
    assert_near,
    product_tolerance,
)
from tests.losses import reference as loss_reference

OPTIONS = [
    {},
    {"temperature": 0.6, "ignore_index": 7},
    {"temperature": 1.7, "softcap": 4.0, "logit_scale": 1.3},
]


def make_logits(size, device, dtype):
    target = torch.randint(1001, (size, 3))
    target[1::2, 1] = -100
    return [(3 * torch.randn(size, 3, 1001)).to(device, dtype).requires_grad_(), target.to(device)]


def with_entropy(module, logits, target, **options):
    logprobs, entropy = module.token_logprobs(
        logits, target, temperature=0.8, softcap=8.0, logit_scale=0.7, **options
    )
    return torch.stack([logprobs, entropy], dim=-1)


def make_learnt(size, device, dtype):
    return [*make_logits(size, device, dtype), torch.tensor(0.8, device=device).requires_grad_()]


def learnt_logprobs(logits, target, temperature):
    return losses.token_logprobs(logits, target, temperature=temperature)


def reference_learnt(logits, target, temperature):
    return loss_reference.token_logprobs(logits, target, temperature=temperature)[0]


def huge_learnt(elements, device):
    block = torch.randn(61, 50_264, device=device, dtype=torch.bfloat16)
    labels = torch.randint(50_264, (61,), device=device)
    temperature = torch.tensor(0.8, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(
        learnt_logprobs(block, labels, temperature).sum(), temperature
    )
    logits = repeated(block, elements)
    target = labels.new_full(logits.shape[:2], -100)
    target[[0, len(target) // 2 + 1, -1]] = labels
    (actual,) = torch.autograd.grad(learnt_logprobs(logits, target, temperature).sum(), temperature)
    assert_near(actual, 3 * expected)


def bad_logits(args):
    return [(replaced(args, 1, args[1][1:]), ValueError, "token_logprobs: target has shape")]


ROWS = [
    Row(
        "token_logprobs",
        ("cross_entropy", "cross_entropy_backward"),
        make_logits,
        partial(with_entropy, losses, return_entropy=True),
        partial(with_entropy, loss_reference),
        bad_logits,
        None,
        loss_like=True,
    ),
    Row(
        "learnt temperature",
        ("cross_entropy", "cross_entropy_backward", "cross_entropy_numbers_backward"),
        make_learnt,
        learnt_logprobs,
        reference_learnt,
        bad_logits,
        huge_learnt,
        loss_like=True,
    ),
]


def step(function, leaves, target, upstreams):
    """Both results, then the gradients. An upstream gradient of None leaves its result unused."""
    results = function(*leaves, target.to(leaves[0].device))
    used = zip(results, upstreams, strict=True)
    total = sum((result * each.to(result)).sum() for result, each in used if each is not None)
    return [*results, *torch.autograd.grad(total, leaves)]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("classes", [9, 1000, 70_001])
def test_any_upstream_gradient_of_either_result(classes, options, device, dtype):
    logits = (3 * torch.randn(2, 5, classes)).to(device, dtype).requires_grad_()
    target = torch.randint(classes, (2, 5))
    target[0, 1] = options.get("ignore_index", -100)
    first, second = 100 * torch.randn(2, 2, 5)
    ours = partial(token_logprobs, return_entropy=True, **options)
    reference = partial(loss_reference.token_logprobs, **options)
    for upstreams in ((first, second), (first, None), (None, second)):
        expected = step(reference, [as_float64(logits)], target, upstreams)
        for result, wanted in zip(step(ours, [logits], target, upstreams), expected, strict=True):
            assert_near(result, wanted)
    assert_near(token_logprobs(logits, target.to(device), **options), expected[0])


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("cap", [None, 2**17])
def test_from_a_head(cap, options, device, dtype):
    # Logits that every dtype holds exactly. Rounding them moves the entropy's gradient by 1%.
    whole = partial(torch.randint, -2, 3, dtype=torch.float32)
    leaves = whole((3, 40, 16)), whole((3001, 16)) / 8, whole((3001,)) / 2
    leaves = [leaf.to(device, dtype).requires_grad_() for leaf in leaves]
    target = torch.randint(3001, (3, 40))
    target[:, :9] = options.get("ignore_index", -100)
    first, second = 10 * torch.randn(2, 3, 39)

    def call(function, hidden, head, bias, target, **extra):
        return function(hidden, head, target, linear_bias=bias, shift=1, **options, **extra)

    ours = partial(call, linear_token_logprobs, return_entropy=True, max_workspace_bytes=cap)
    reference = partial(call, loss_reference.linear_token_logprobs)
    for upstreams in ((first, second), (None, second)):
        expected = step(reference, [as_float64(leaf) for leaf in leaves], target, upstreams)
        for result, wanted in zip(step(ours, leaves, target, upstreams), expected, strict=True):
            assert_near(result, wanted, product_tolerance(leaves[0], result))


def test_a_head_that_keeps_only_some_of_its_logits(device):
    """Above the room for a tile, the cap goes to kept logits, and backward finds the rest again."""
    leaves = torch.randn(64, 8), torch.randn(3001, 8) / 3
    leaves = [leaf.to(device).requires_grad_() for leaf in leaves]
    target, upstreams = torch.randint(3001, (64,)), torch.randn(2, 64)
    cap = (512 * 2**20 + 400_000) * 16 // 15
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        ours = partial(linear_token_logprobs, return_entropy=True, max_workspace_bytes=cap)
        actual = step(ours, leaves, target, upstreams)
    assert 64 * 1024 * 4 < max(tensor.nbytes for tensor in kept) < 64 * 2048 * 4
    exact = [as_float64(leaf) for leaf in leaves]
    expected = step(loss_reference.linear_token_logprobs, exact, target, upstreams)
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted)


def test_masked_logits_add_no_entropy(device):
    logits = torch.full((2, 50_000), -math.inf, device=device)
    logits[:, 40_000:40_004] = 5
    target = torch.tensor([40_000, 40_003], device=device)
    logprobs, entropy = token_logprobs(logits.requires_grad_(), target, return_entropy=True)
    assert entropy.tolist() == (-logprobs).tolist() == pytest.approx([math.log(4)] * 2)
    assert torch.autograd.grad(entropy.sum(), logits)[0].abs().max() < 1e-6


def test_in_place_reuses_the_logits_memory(device):
    logits = 2 * torch.randn(8, 100, device=device, requires_grad=True)
    logprobs = token_logprobs(logits, torch.arange(8, device=device), inplace_backward=True)
    assert torch.autograd.grad(logprobs.sum(), logits)[0].data_ptr() == logits.data_ptr()


@pytest.mark.parametrize("temperature", [0, -1, math.inf, math.nan])
def test_a_bad_temperature(temperature):
    with pytest.raises(ValueError, match=f"token_logprobs: temperature is {temperature}, expected"):
        token_logprobs(torch.zeros(2, 5), torch.tensor([0, 1]), temperature=temperature)
