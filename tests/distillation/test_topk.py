"""A head's top classes, and training from them."""

import math
from functools import partial

import pytest
import torch

from contract_row import Row, replaced
from onepass import losses
from onepass.losses import linear_topk, linear_topk_divergence
from support import assert_near
from tests.distillation import reference
from tests.distillation.cases import (
    PLANS,
    assert_finds_the_top,
    assert_matches,
    make_head,
    planned,
    some_classes,
)
from tests.losses.heads import step

HEAD_OPTIONS = {"temperature": 0.8, "softcap": 7.0, "logit_scale": -1.3}


def stored_teacher(*shape, classes, device):
    """Its classes hold most of the probability, and some tokens have fewer of them."""
    logprobs = torch.randn(*shape[:-1], shape[-1] + 1).log_softmax(-1)[..., :-1]
    indices = some_classes(*shape, classes=classes, device=device)
    indices[1::2, ..., -2:] = -1
    return logprobs.to(device), indices


def make_training(size, device, dtype):
    logprobs, indices = stored_teacher(size, 3, 6, classes=1001, device=device)
    return [*make_head(size, 3, 24, classes=1001, device=device, dtype=dtype), logprobs, indices]


def train(module, hidden, head, bias, logprobs, indices):
    options = {"linear_bias": bias, "beta": 0.3, "reduction": "none", **HEAD_OPTIONS}
    return module.linear_topk_divergence(hidden, head, logprobs, indices, **options)


def bad_training(args):
    *_, logprobs, indices = args
    learnt = logprobs.clone().requires_grad_()
    return [
        (replaced(args, 3, logprobs[..., 1:]), ValueError, "teacher_logprobs has shape"),
        (replaced(args, 3, learnt), ValueError, "teacher_logprobs requires a gradient"),
        (replaced(args, 4, indices[1:]), ValueError, r"teacher_indices has shape \[4, 3, 6\]"),
        (replaced(args, 4, indices.float()), TypeError, "teacher_indices has dtype float32"),
    ]


def huge_training(elements, device):
    """On a GPU the kept gradient is that large, and on a CPU the input."""
    classes, width = (50_264, 64) if device == "cuda" else (72, 4104)
    block, head, _ = make_head(61, width, classes=classes, device=device, dtype=torch.bfloat16)
    teacher = stored_teacher(61, 6, classes=classes, device=device)
    loss, of_block, of_head = step(linear_topk_divergence, block, head, *teacher, reduction="sum")
    copies = elements // (61 * max(classes, width)) + 2
    places = slice(None) if device == "cuda" else [0, copies // 2 + 1, -1]
    hidden, mask = block.new_empty(copies, 61, width), block.new_zeros(copies, 61)
    hidden[places], mask[places] = block.detach(), 1
    teacher = [each.expand(copies, -1, -1) for each in teacher]
    options = {"mask": mask, "reduction": "sum", "max_workspace_bytes": 2**34}
    actual = step(linear_topk_divergence, hidden.requires_grad_(), head, *teacher, **options)
    count = len(mask[places])
    assert_near(actual[0], count * loss)
    assert_near(actual[1][places], of_block.expand(count, -1, -1))
    assert_near(actual[2], count * of_head.float(), 6e-3)


def make_search(size, device, dtype):
    return make_head(size, 3, 24, classes=1001, device=device, dtype=dtype, learns=False)


def search(hidden, head, bias):
    return linear_topk(hidden, head, 5, linear_bias=bias, **HEAD_OPTIONS)[0]


def search_in_torch(hidden, head, bias):
    return reference.logprobs_of(hidden, head, bias, **HEAD_OPTIONS).topk(5).values


def bad_search(args):
    hidden, head, bias = args
    return [
        ([hidden, head[:4], bias[:4]], ValueError, "k is 5, expected no more than the 4 classes"),
        ([hidden, head.clone().requires_grad_(), bias], ValueError, "weight requires a gradient"),
    ]


def huge_search(elements, device):
    few, head, _ = make_head(9, 4104, classes=72, device=device, dtype=torch.bfloat16, learns=False)
    tokens = elements // 4104 + 50
    places = torch.linspace(0, tokens - 1, 9, device=device).long()
    hidden = few.new_empty(tokens, 4104).index_copy_(0, places, few)
    mask = torch.zeros(tokens, device=device).index_fill_(0, places, 1)
    actual = [each[places] for each in linear_topk(hidden, head, 3, mask=mask)]
    torch.testing.assert_close(actual, list(linear_topk(few, head, 3)))


ROWS = [
    Row(
        "linear_topk_divergence",
        (
            "linear_picks_forward",
            "linear_picks_backward",
            "teacher_buckets",
            "divergence",
            "divergence_backward",
        ),
        make_training,
        partial(train, losses),
        partial(train, reference),
        bad_training,
        huge_training,
        loss_like=True,
        is_linear=True,
    ),
    Row(
        "linear_topk",
        ("linear_topk_forward",),
        make_search,
        search,
        search_in_torch,
        bad_search,
        huge_search,
        loss_like=True,
        differentiable=False,
        is_linear=True,
    ),
]


@pytest.mark.parametrize("options", [{}, HEAD_OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize(
    ("classes", "k"), [(1, 1), (7, 7), (1030, 1024), (9001, 1), (50_257, 64), (140_000, 1000)]
)
def test_finds_the_top_classes(classes, k, options, device, dtype):
    tensors = make_head(2, 3, 16, classes=classes, device=device, dtype=dtype, learns=False)
    assert_finds_the_top(*tensors, k, **options)


@pytest.mark.parametrize("k", [3, 64, 1024])
@pytest.mark.parametrize("pattern", ["equal", "rising", "falling", "few levels", "few possible"])
@pytest.mark.parametrize("tokens", [2, 70], ids=["one tile", "several"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_finds_them_among_ties_and_runs(dtype, tokens, pattern, k, device):
    steps = torch.arange(70_001.0, device=device)
    bias = {
        "equal": 0 * steps,
        "rising": steps / 1000,
        "falling": -steps / 1000,
        "few levels": steps % 3,
        "few possible": torch.where(steps % 9000 == 17, steps / 9000, -math.inf),
    }[pattern]
    zeros = partial(torch.zeros, device=device, dtype=dtype)
    tensors = zeros(tokens, 8), zeros(70_001, 8), bias.to(dtype)
    assert_finds_the_top(*tensors, k, max_workspace_bytes=10_000_000)


def test_tiles_masks_and_nans(device, dtype):
    hidden, head, bias = make_head(500, 16, classes=2003, device=device, dtype=dtype, learns=False)
    for k in 9, 700:  # the second is wider than a tile
        assert_finds_the_top(hidden, head, bias, k, max_workspace_bytes=400_000, **HEAD_OPTIONS)
    whole = linear_topk(hidden, head, 9)
    mask = torch.rand(500, device=device) < 0.5
    mask[7] = True
    hidden[7] = math.nan
    logprobs, indices = linear_topk(hidden, head, 9, mask=mask, max_workspace_bytes=400_000)
    assert not logprobs[~mask].any()
    assert (indices[~mask] == -1).all()
    assert logprobs[7].isnan().all()
    assert (indices[7] >= 0).all()
    mask[7] = False
    assert_near(logprobs[mask], whole[0][mask])


@pytest.mark.parametrize("k", [0, 1025])
def test_k_has_limits(k):
    with pytest.raises(ValueError, match=f"k is {k}, expected 1 to 1024"):
        linear_topk(torch.randn(2, 4), torch.randn(2000, 4), k)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("plan", PLANS)
def test_training_matches_float64_whatever_is_kept(plan, beta, renormalize, device, dtype):
    hidden, head, bias = make_head(4, 150, 16, classes=2003, device=device, dtype=dtype)
    tensors = hidden, head, *stored_teacher(4, 150, 9, classes=2003, device=device)
    cap, kept, is_as_planned = planned(plan, hidden)
    options = {"beta": beta, "renormalize": renormalize, "max_workspace_bytes": cap}
    with kept:
        linear_topk_divergence(*tensors, **options)
    can_keep = not renormalize and (device, dtype) != ("cuda", torch.float16)
    assert is_as_planned(kept.share) if can_keep else kept.share < 0.001
    assert_matches(linear_topk_divergence, *tensors, **options)
    options |= {"mask": torch.rand(4, 150, device=device) < 0.9, "reduction": "none"}
    assert_matches(linear_topk_divergence, *tensors, linear_bias=bias, **HEAD_OPTIONS, **options)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_all_classes_give_the_full_divergence(beta, device):
    student = make_head(20, 16, classes=300, device=device)[:2]
    teacher = make_head(20, 24, classes=300, device=device, learns=False)[:2]
    options = {"beta": beta, "temperature": 1.5}
    stored = linear_topk(*teacher, 300, temperature=1.5)
    actual = step(linear_topk_divergence, *student, *stored, **options)
    expected = step(losses.linear_divergence, *student, *teacher, **options)
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted)


@pytest.mark.parametrize("sharpness", [1.0, 30.0])
@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_a_copy_of_the_teacher_has_only_its_rounding_to_learn(beta, sharpness, device, dtype):
    hidden, head, _ = make_head(50, 32, classes=5000, device=device, dtype=dtype)
    stored = linear_topk(hidden.detach(), head.detach(), 16, logit_scale=sharpness)
    options = {"beta": beta, "logit_scale": sharpness, "reduction": "none"}
    loss, of_hidden, _ = step(linear_topk_divergence, hidden, head, *stored, **options)
    assert 0 <= loss.min() <= loss.max() < 3e-7
    assert of_hidden.abs().max() < 1e-5 * sharpness


def test_a_small_remainder_keeps_its_relative_accuracy(device):
    hidden = torch.eye(2, device=device).requires_grad_()
    head = torch.randn(900, 2, device=device)
    head[:3] += 40
    logprobs = torch.tensor([0.5, 0.3, 0.1], device=device).log().expand(2, 3)
    indices = torch.arange(3, device=device).expand(2, 3)
    assert_matches(linear_topk_divergence, hidden, head.requires_grad_(), logprobs, indices)


def test_a_teacher_whose_own_probabilities_are_renormalized(device):
    hidden, head, _ = make_head(20, 16, classes=300, device=device)
    indices = some_classes(20, 5, classes=300, device=device)
    logprobs = torch.randn(20, 5, device=device).log_softmax(-1)
    student = reference.logprobs_of(hidden, head).gather(-1, indices)
    expected = (logprobs.exp() * (logprobs - student)).sum(-1).mean()
    assert_near(linear_topk_divergence(hidden, head, logprobs, indices), expected)


@pytest.mark.parametrize("mistake", ["repeat", "range", "logits"])
def test_a_bad_teacher_is_refused_or_gives_nan(mistake, device):
    hidden, head, _ = make_head(3, 16, classes=300, device=device)
    logprobs, indices = stored_teacher(3, 5, classes=300, device=device)
    if mistake == "logits":
        logprobs[2] += 3
    else:
        indices[2, 0] = indices[2, 3] if mistake == "repeat" else 300
    call = partial(linear_topk_divergence, hidden, head, logprobs, indices, reduction="none")
    assert call(mask=torch.tensor([1, 1, 0], device=device)).isfinite().all()
    if device == "cuda":
        assert call().isnan().tolist() == [False, False, True]
        return
    exception, pattern = {
        "repeat": (IndexError, r"teacher_indices has \d+ twice at token 2"),
        "range": (IndexError, "has 300 at token 2, expected different classes from 0 to 299"),
        "logits": (ValueError, "teacher_logprobs has probabilities that sum to"),
    }[mistake]
    with pytest.raises(exception, match=pattern):
        call()
