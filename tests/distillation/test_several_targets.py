"""The forms of linear_token_logprobs that RL trainers ask for."""

import math
from functools import partial

import pytest
import torch

from contract_row import Row, replaced
from onepass import losses
from onepass.losses import linear_token_logprobs
from onepass.losses._logprobs import detailed_logprobs
from onepass.losses._rows import Head
from support import assert_near
from tests.distillation import reference
from tests.distillation.cases import PLANS, assert_matches, make_head, planned
from tests.losses.heads import is_fused, step, widened

OPTIONS = {"temperature": 0.8, "softcap": 7.0, "logit_scale": 1.3}


def make_targets(*shape, classes, device):
    """With repeats, both kinds of padding, and tokens that have none."""
    target = torch.randint(classes, shape)
    target[..., -1] = target[..., 0]
    target[1::2, ..., 1] = -1
    target[1::2, 1] = -100
    return target.to(device)


def make_row(size, device, dtype):
    target = make_targets(size, 3, 4, classes=1001, device=device)
    return [*make_head(size, 3, 24, classes=1001, device=device, dtype=dtype), target]


def call_row(module, hidden, head, bias, target):
    return module.linear_token_logprobs(hidden, head, target, linear_bias=bias, **OPTIONS)


def bad_row(args):
    target = args[3]
    return [
        (replaced(args, 3, target[1:]), ValueError, r"target has shape \[4, 3, 4\], expected"),
        (replaced(args, 3, target.float()), TypeError, "target has dtype"),
        (replaced(args, 3, target[..., :0]), ValueError, "expected 1 or more classes"),
    ]


ROWS = [
    Row(
        "several targets",
        ("linear_picks_forward", "linear_picks_backward", "count_rows"),
        make_row,
        partial(call_row, losses),
        partial(call_row, reference),
        bad_row,
        None,
        loss_like=True,
        is_linear=True,
    )
]


@pytest.mark.parametrize("plan", PLANS)
def test_one_token_changes_no_bit_of_the_others_gradients(plan, device):
    hidden, head, _ = make_head(600, 16, classes=2003, device=device, dtype=torch.float32)
    target = torch.randint(2003, (600, 5), device=device)
    cap = planned(plan, hidden)[0]
    logprobs = linear_token_logprobs(hidden, head, target, max_workspace_bytes=cap)
    upstream = torch.randn_like(logprobs)
    (before,) = torch.autograd.grad(logprobs, hidden, upstream, retain_graph=True)
    upstream[0] *= 777
    (after,) = torch.autograd.grad(logprobs, hidden, upstream)
    assert torch.equal(after[1:], before[1:])


@pytest.mark.parametrize("has_support", [False, True])
@pytest.mark.parametrize("plan", PLANS)
def test_matches_float64_whatever_is_kept(plan, has_support, device, dtype):
    hidden, head, bias = make_head(4, 150, 16, classes=2003, device=device, dtype=dtype)
    target = make_targets(4, 150, 5, classes=2003, device=device)
    options = {"max_workspace_bytes": planned(plan, hidden)[0]}
    if has_support:
        options["support"] = torch.randint(-1, 2003, (4, 150, 100), device=device)
        options["support"][..., 7] = target[..., 0]
    assert_matches(linear_token_logprobs, hidden, head, target, **options)
    assert_matches(
        linear_token_logprobs, hidden, head, target, linear_bias=bias, **OPTIONS, **options
    )


def test_upstream_gradients_that_cancel_leave_only_the_targets(device, dtype):
    hidden, head, _ = make_head(6, 16, classes=1003, device=device, dtype=dtype)
    target = torch.arange(12, device=device).view(6, 2)
    logprobs = linear_token_logprobs(hidden, head, target)
    (of_head,) = torch.autograd.grad((logprobs[:, 0] - logprobs[:, 1]).sum(), head)
    assert_near(of_head[:12], torch.stack([hidden, -hidden], 1).flatten(0, 1))
    assert of_head[12:].float().abs().max() < 1e-9


def test_confident_tokens_keep_their_relative_accuracy(device):
    hidden = torch.eye(3, device=device).requires_grad_()
    head = torch.randn(900, 3, device=device)
    head[5] = torch.tensor([15.0, 22.0, 29.0])
    target = torch.tensor([5, -1], device=device).expand(3, 2)
    actual = step(linear_token_logprobs, hidden, head, target)
    expected = step(reference.linear_token_logprobs, *map(widened, (hidden, head, target)))
    for result, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(result.cpu().double(), wanted, rtol=1e-4, atol=0)


def test_an_impossible_target_has_no_probability(device):
    hidden, head, bias = make_head(4, 16, classes=50, device=device)
    bias.detach()[3:] = -math.inf
    target = torch.tensor([0, 1, 2, 9], device=device).expand(4, 4)
    logprobs, *gradients = step(linear_token_logprobs, hidden, head, target, linear_bias=bias)
    assert_near(logprobs[:, :3].exp().sum(1), torch.ones(4))
    assert (logprobs[:, 3] == -math.inf).all()
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("shift", [0, 2])
def test_one_target_with_a_support_and_the_entropy(shift, device):
    hidden, head, _ = make_head(3, 9, 16, classes=500, device=device)
    target = torch.randint(500, (3, 9), device=device)
    target[1, 4:] = -100
    support = torch.randint(-1, 500, (3, 9, 20), device=device)

    def ours(hidden, head):
        options = {"support": support, "shift": shift, "return_entropy": True}
        return torch.stack(linear_token_logprobs(hidden, head, target, **options))

    def expected(hidden, head):
        hidden, labels = hidden[:, : 9 - shift], target[:, shift:, None].cpu()
        chosen = reference.linear_token_logprobs(
            hidden, head, labels, support=support[:, shift:].cpu()
        )
        logprobs = reference.logprobs_of(hidden, head)
        entropy = -(logprobs.exp() * logprobs).sum(-1, keepdim=True) * (labels >= 0)
        return torch.stack([chosen, entropy])[..., 0]

    pairs = zip(
        step(ours, hidden, head), step(expected, widened(hidden), widened(head)), strict=True
    )
    for result, wanted in pairs:
        assert_near(result, wanted)


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("classes", [5, 9001, 70_001])
def test_statistics(classes, options, device, dtype):
    hidden, head, bias = make_head(2, 6, 16, classes=classes, device=device, dtype=dtype)
    exact = [widened(each).detach() for each in (hidden, head, bias)]
    logits = reference.logits_of(*exact, options.get("softcap"), options.get("logit_scale", 1))
    logits /= options.get("temperature", 1)
    target = torch.stack([logits[0].argmax(-1), logits[1].argmin(-1)])
    target[0, 2] = -100
    is_kept, logprobs = target >= 0, logits.log_softmax(-1)
    call = partial(
        linear_token_logprobs, hidden, head, target.to(device), linear_bias=bias, **options
    )
    actual, stats = call(return_stats=True)
    assert_near(actual, logprobs.gather(-1, target.clamp(min=0)[..., None])[..., 0] * is_kept)
    assert_near(stats.entropy, -(logprobs.exp() * logprobs).sum(-1) * is_kept)
    assert_near(stats.log_sum_squares, (2 * logprobs).logsumexp(-1) * is_kept)
    torch.testing.assert_close(stats.mean_logit.cpu(), (logits.mean(-1) * is_kept).float())
    assert torch.equal(stats.is_likeliest.cpu(), target == logits.argmax(-1))
    assert not any(each.requires_grad for each in stats)
    assert [type(each) for each in call(return_stats=True, return_entropy=True)] == [
        torch.Tensor,
        torch.Tensor,
        losses.TokenStats,
    ]


@pytest.mark.parametrize("cap", [None, 400_000])
@pytest.mark.parametrize(("softcap", "scale"), [(None, 1.0), (7.0, -1.3)])
def test_the_details_that_trainers_get_for_one_target(softcap, scale, cap, device, dtype):
    tensors = make_head(3, 50, 16, classes=2003, device=device, dtype=dtype)
    logits = reference.logits_of(*map(widened, tensors), softcap, scale).detach() / 0.8
    target = torch.stack([logits[0].argmax(-1), logits[1].argmin(-1), torch.full((50,), -100)])
    found = detailed_logprobs(Head(*tensors, softcap, scale), target.to(device), 0.8, cap)
    # Logits that are stored in half precision can tie with the largest.
    is_rounded = device == "cuda" and dtype != torch.float32 and not is_fused(tensors[0])
    assert found.is_likeliest[0].sum() >= (40 if is_rounded else 50)
    assert not found.is_likeliest[1:].any()
    expected = (logits.mean(-1) * (target >= 0)).float()
    torch.testing.assert_close(found.mean_logit.cpu(), expected, rtol=0, atol=1e-3)
    assert found.entropy.requires_grad
    assert not found.mean_logit.requires_grad


def test_a_tie_goes_to_the_first_class(device):
    bias = torch.zeros(70_001, device=device)
    bias[[4100, 4101, 60_000]] = 1
    target = torch.tensor([[0, 4101, 4100, 60_000, -1]], device=device)
    zeros = bias.new_zeros(1, 8), bias.new_zeros(70_001, 8)
    _, stats = linear_token_logprobs(*zeros, target, linear_bias=bias, return_stats=True)
    assert stats.is_likeliest.tolist() == [[False, False, True, False, False]]


@pytest.mark.parametrize("targets", [None, 3])
def test_float32_hidden_states_with_a_bfloat16_head(targets, device):
    hidden, head, _ = make_head(40, 64, classes=1003, device=device)
    head = head.detach().bfloat16().requires_grad_()
    target = torch.randint(1003, (40, targets or 1), device=device)
    actual = step(linear_token_logprobs, hidden, head, target if targets else target[:, 0])
    expected = step(reference.linear_token_logprobs, *map(widened, (hidden, head, target)))
    assert [each.dtype for each in actual] == [torch.float32, torch.float32, torch.bfloat16]
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted.view(result.shape))


@pytest.mark.parametrize(
    ("options", "exception", "pattern"),
    [
        ({"support": torch.tensor([[1], [10]])}, IndexError, "support has 10 at token 1"),
        ({"support": torch.tensor([1, 2])}, ValueError, r"support has shape \[2\]"),
        ({"support": torch.ones(2, 10, dtype=torch.bool)}, TypeError, "support has dtype"),
        ({"return_stats": True, "shift": 3}, ValueError, "shift is 3, expected 0 up to"),
        ({"return_stats": "yes"}, TypeError, "return_stats is 'yes'"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(options, exception, pattern):
    with pytest.raises(exception, match=pattern):
        linear_token_logprobs(
            torch.randn(2, 4), torch.randn(10, 4), torch.tensor([1, 2]), **options
        )
