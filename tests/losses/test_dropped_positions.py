"""A position that does not count cannot affect a loss, whatever it holds."""

import math
from functools import partial

import pytest
import torch

from onepass import losses
from support import assert_near, product_tolerance

CLASSES = 203
POISONS = [math.nan, math.inf, -math.inf]
CAPS = [None, 2**20, 2**15]


def step(function, *leaves):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(64 * out.sum(), leaves)]


def make(device, dtype, length=400):
    leaves = torch.randn(4, length, 16), torch.randn(CLASSES, 16) / 4, torch.randn(CLASSES)
    target = torch.randint(CLASSES, (4, length), device=device)
    return [leaf.to(device, dtype) for leaf in leaves], target


def dropping(way, target):
    """The options, and the positions of the input that they drop."""
    some = torch.rand(target.shape, device=target.device) < 0.2
    positions = torch.arange(target.shape[1], device=target.device).expand_as(target)
    last = target.shape[1] - 1
    weights = (1 + torch.rand_like(some, dtype=torch.float32)) * ~some
    return {
        "shift": ({"target": target, "shift": 1}, positions == last),
        "long shift": ({"target": target, "shift": 100}, positions > last - 100),
        "ignore_index": ({"target": target.masked_fill(some, -100)}, some),
        "token_weight": ({"target": target, "token_weight": weights}, some),
        "mask and shift": (
            {"target": target.masked_fill(some, 10**6), "token_weight": ~some, "shift": 1},
            some.roll(-1, 1) | (positions == last),
        ),
    }[way]


WAYS = ["shift", "long shift", "ignore_index", "token_weight", "mask and shift"]


def head_loss(hidden, head, bias, **options):
    return losses.linear_cross_entropy(hidden, head, linear_bias=bias, z_loss=0.01, **options)


def assert_same(actual, expected, operand):
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted, product_tolerance(operand, result))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_in_the_hidden_states(way, reduction, device, dtype):
    (hidden, *others), target = make(device, dtype)
    options, is_dropped = dropping(way, target)
    for poison, cap in zip(POISONS, CAPS, strict=True):
        loss = partial(head_loss, reduction=reduction, max_workspace_bytes=cap, **options)
        actual = step(loss, hidden.masked_fill(is_dropped[..., None], poison), *others)
        assert_same(actual, step(loss, hidden, *others), hidden)
        assert not actual[1][is_dropped].any()


@pytest.mark.parametrize("poison", [*POISONS, 1e38])
def test_one_element_that_a_shift_drops(poison, device):
    """Autocast to float16 makes an infinity of the last."""
    (hidden, head, _), target = make(device, torch.float32, length=16)
    spoilt = hidden.clone()
    spoilt[2, -1, 7] = poison
    for function in (losses.linear_cross_entropy, losses.linear_token_logprobs):
        with torch.autocast(device, torch.float16):
            loss = partial(function, target=target, shift=1)
            assert_same(step(loss, spoilt, head), step(loss, hidden, head), head.half())


@pytest.mark.parametrize("poison", POISONS)
@pytest.mark.parametrize("function", [losses.cross_entropy, losses.token_logprobs])
def test_in_the_logits(function, poison, device, dtype):
    logits = torch.randn(6, 40_003).to(device, dtype)
    target = torch.tensor([3, -100, 7, 40_002, -100, 0], device=device)
    scale = torch.tensor(0.7, device=device)

    def loss(logits, scale):
        return function(logits, target, logit_scale=scale)

    actual = step(loss, logits.masked_fill(target[:, None] == -100, poison), scale)
    torch.testing.assert_close(actual, step(loss, logits, scale), rtol=0, atol=0)


def test_a_weight_that_does_not_count_may_be_nan(device):
    leaves, target = make(device, torch.float32, length=16)
    target[:, 5] = -100
    weights = torch.rand(4, 16, device=device)
    loss = partial(head_loss, target=target, shift=1)
    expected = step(partial(loss, token_weight=weights), *leaves)
    weights[:, [0, 5]] = math.nan
    torch.testing.assert_close(step(partial(loss, token_weight=weights), *leaves), expected)


def test_statistics_leave_out_tokens_of_weight_zero(device):
    (hidden, head, _), target = make(device, torch.float32)
    mask = target % 3 > 0
    loss = partial(losses.linear_cross_entropy, return_stats=True)
    spoilt = hidden.masked_fill(~mask[..., None], math.nan)
    expected = loss(hidden, head, target.masked_fill(~mask, -100))
    torch.testing.assert_close(loss(spoilt, head, target, token_weight=mask), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_weights_that_cancel_have_a_sum_but_no_mean(reduction, device):
    leaves, target = make(device, torch.float32, length=2)
    weights = torch.tensor([1.0, -1.0], device=device).expand(4, 2)
    loss = partial(head_loss, target=target, reduction=reduction)
    for result in step(partial(loss, token_weight=weights), *leaves):
        assert result.isnan().any() == (reduction == "mean")
    assert not any(
        result.any() for result in step(partial(loss, token_weight=0 * weights), *leaves)
    )


@pytest.mark.parametrize("way", ["shift", "mask and shift"])
def test_under_torch_compile(way, device):
    (hidden, *others), target = make(device, torch.float32)
    options, is_dropped = dropping(way, target)
    loss = partial(head_loss, **options)
    torch._dynamo.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for each in (hidden, hidden.masked_fill(is_dropped[..., None], math.nan)):
        assert_same(step(compiled, each, *others), step(loss, hidden, *others), hidden)


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cap", CAPS[:2])
def test_in_a_graph(way, cap):
    leaves, target = make("cuda", torch.bfloat16)
    options, is_dropped = dropping(way, target)
    run = partial(step, partial(head_loss, max_workspace_bytes=cap, **options), *leaves)
    expected, graph = run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    leaves[0].masked_fill_(is_dropped[..., None], math.nan)
    graph.replay()
    assert_same(results, expected, leaves[0])
