"""An offset that all of a row's logits share changes nothing, however large."""

import math
from functools import partial

import pytest
import torch

from onepass import losses
from support import as_float64, assert_near, product_tolerance
from tests.losses import reference as loss_reference

LOGPROBS = {"return_entropy": True}


def step(function, leaves, target):
    results = function(*leaves, target.to(leaves[0].device))
    out = torch.stack(results) if isinstance(results, tuple) else results
    upstream = 100 + 50 * (torch.arange(out.numel()).view(out.shape) % 3)
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out))]


def steps_around(offset, dtype, shape):
    """Values near the offset that the dtype holds exactly, and the distance between two of them."""
    spacing = 2.0 ** math.floor(math.log2(abs(offset))) * torch.finfo(dtype).eps
    return offset + spacing * torch.randint(8, shape, dtype=torch.float64), spacing


def test_two_equal_logits_far_from_zero(device):
    logits = torch.full((1, 2), -1e9, device=device, requires_grad=True)
    logprob = losses.token_logprobs(logits, torch.tensor([0], device=device), temperature=0.7)
    assert logprob.item() == pytest.approx(-math.log(2))
    (grad,) = torch.autograd.grad(logprob.sum(), logits)
    assert grad.tolist() == [pytest.approx([0.5 / 0.7, -0.5 / 0.7])]


@pytest.mark.parametrize("level", [-3e38, -1e9, 1e9, 3e38])
@pytest.mark.parametrize("scale", [0.7, -1.3, 100.0])
def test_equal_logits_at_any_level(level, scale, device):
    logits = torch.full((3, 40_003), level, device=device, requires_grad=True)
    target = torch.tensor([0, 5, 40_002])
    options = {"logit_scale": scale, "label_smoothing": 0.1}
    expected = step(
        partial(loss_reference.cross_entropy, **options), [as_float64(0 * logits)], target
    )
    actual = step(partial(losses.cross_entropy, **options), [logits], target)
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted)


@pytest.mark.parametrize("classes", [5, 300, 70_001])
@pytest.mark.parametrize("offset", [-1.5 * 2**15, 1.5 * 2**15, -1.5 * 2**30])
def test_every_loss_of_logits(offset, classes, device, dtype):
    offset = max(offset, -1.5 * 2**14) if dtype == torch.float16 else offset
    exact, spacing = steps_around(offset, dtype, (6, classes))
    logits, target = exact.to(device, dtype).requires_grad_(), torch.randint(classes, (6,))
    weight = 0.5 + torch.rand(classes)
    for scale in (0.7 / spacing, -0.3 / spacing):
        loss = {"logit_scale": scale, "label_smoothing": 0.2, "reduction": "none"}
        logprobs = {"logit_scale": scale, "temperature": 0.9}
        cases = [
            ("cross_entropy", loss, {}, {}),
            ("cross_entropy", loss, {"weight": weight.to(device)}, {"weight": weight.double()}),
            ("token_logprobs", logprobs, LOGPROBS, {}),
        ]
        for name, options, ours, theirs in cases:
            reference = partial(getattr(loss_reference, name), **options, **theirs)
            expected = step(reference, [as_float64(exact - offset)], target)
            actual = step(partial(getattr(losses, name), **options, **ours), [logits], target)
            for result, wanted in zip(actual, expected, strict=True):
                assert_near(result, wanted)


def test_only_the_z_loss_sees_the_offset(device):
    exact, spacing = steps_around(1.5 * 2**30, torch.float32, (4, 300))
    logits, target = exact.float().to(device).requires_grad_(), torch.randint(300, (4,))
    options = {"logit_scale": 0.7 / spacing, "label_smoothing": 0.1, "z_loss": 1e-14}
    expected = step(partial(loss_reference.cross_entropy, **options), [as_float64(exact)], target)
    actual = step(partial(losses.cross_entropy, **options), [logits], target)
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted)


@pytest.mark.parametrize(
    ("classes", "cap"), [(300, None), (70_001, None), (70_001, 2**20), (400_003, None)]
)
def test_every_loss_of_a_head(cap, classes, device, dtype):
    """The bias brings the offset, and the product adds whole steps to it."""
    offset = -1.5 * 2.0 ** (30 if dtype == torch.float32 else 10)
    _, spacing = steps_around(offset, dtype, ())
    hidden = torch.randint(-1, 2, (6, 8)).to(device, dtype)
    head = (spacing * torch.randint(-1, 2, (classes, 8))).to(device, dtype)
    bias = torch.full((classes,), offset, device=device, dtype=dtype)
    target, scale = torch.randint(classes, (6,)), {"logit_scale": 0.7 / spacing}

    def call(function, hidden, head, bias, target, **options):
        return function(hidden.to(head.device), head, target, linear_bias=bias, **options)

    cases = [
        ("linear_cross_entropy", scale | {"label_smoothing": 0.2}, {}),
        ("linear_token_logprobs", scale | {"temperature": 0.9}, LOGPROBS),
    ]
    for name, options, ours in cases:
        leaves = [head.requires_grad_(), bias.requires_grad_()]
        centred = [as_float64(head), as_float64(0 * bias)]
        reference = partial(call, getattr(loss_reference, name), hidden.double(), **options)
        function = partial(call, getattr(losses, name), hidden, **options, **ours)
        actual = step(partial(function, max_workspace_bytes=cap), leaves, target)
        for result, wanted in zip(actual, step(reference, centred, target), strict=True):
            assert_near(result, wanted, product_tolerance(head, result))


def test_a_masked_class_of_weight_zero_adds_no_smoothing(device):
    logits, weight = torch.randn(4, 1000, device=device), torch.ones(1000, device=device)
    logits[:, :300], weight[:300] = -math.inf, 0
    target = torch.randint(300, 1000, (4,), device=device)
    options = {"weight": weight, "label_smoothing": 0.1}
    expected = loss_reference.cross_entropy(logits.clamp(min=-1e3), target, **options)
    assert_near(losses.cross_entropy(logits, target, **options), expected)
