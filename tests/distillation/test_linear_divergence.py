"""The divergence of two heads."""

import math
from functools import partial

import pytest
import torch

from contract_row import Row, replaced
from onepass import losses
from onepass.losses import linear_divergence
from support import assert_near
from tests.distillation import reference
from tests.distillation.cases import (
    EVERY_OPTION,
    PLANS,
    assert_matches,
    make_head,
    make_heads,
    planned,
)
from tests.losses.heads import step, widened


def make_row(size, device, dtype):
    tensors, biases = make_heads(size, 3, 24, classes=1001, device=device, dtype=dtype)
    target = torch.randint(1001, (size, 3), device=device)
    target[1::2, 1] = -100
    return [*tensors, biases["linear_bias"], target]


def call_row(module, hidden, head, teacher_hidden, teacher_head, bias, target):
    options = {"linear_bias": bias, "target": target, "beta": 0.3, "reduction": "none"}
    return module.linear_divergence(
        hidden, head, teacher_hidden, teacher_head, **options, **EVERY_OPTION
    )


def bad_row(args):
    hidden, head, teacher_hidden, teacher_head, _, target = args
    return [
        (replaced(args, 1, head.T), ValueError, r"linear_weight has shape \[24, 1001\]"),
        (replaced(args, 2, teacher_hidden[1:]), ValueError, "teacher_input has shape .* for each"),
        (replaced(args, 2, hidden.detach()), ValueError, r"teacher_weight .* \[classes, 24\]"),
        (replaced(args, 3, teacher_head[:900]), ValueError, "1001 classes and teacher_w.* has 900"),
        (replaced(args, 2, teacher_hidden.half()), TypeError, "teacher_weight has dtype float32"),
        (replaced(args, 3, None), TypeError, "teacher_weight is None"),
        (
            replaced(args, 3, teacher_head.clone().requires_grad_()),
            ValueError,
            "teacher_weight requires a gradient",
        ),
        (replaced(args, 5, target[:, 1:]), ValueError, r"target has shape \[5, 2\]"),
        (replaced(args, 5, None), ValueError, "target is None, expected the labels"),
    ]


def huge_row(elements, device):
    random = partial(torch.randn, device=device, dtype=torch.bfloat16)
    few, head, teacher_head = random(9, 4104), random(72, 4104) / 64, random(72, 4104) / 64
    tokens = elements // 4104 + 50
    places = torch.linspace(0, tokens - 1, 9, device=device).long()
    hidden = few.new_empty(tokens, 4104).index_copy_(0, places, few).requires_grad_()
    mask = torch.zeros(tokens, device=device).index_fill_(0, places, 1)
    loss, of_hidden = step(
        linear_divergence, hidden, head, hidden.detach(), teacher_head, mask=mask
    )
    expected = step(linear_divergence, few.requires_grad_(), head, few.detach(), teacher_head)
    assert_near(loss, expected[0])
    assert_near(of_hidden[places], expected[1])
    assert torch.equal(of_hidden[:, -1].nonzero()[:, 0], places)
    if device == "cuda":
        del hidden, of_hidden
        huge_gradient_of_logits(elements)


def huge_gradient_of_logits(elements):
    tensors, _ = make_heads(61, 64, classes=50_264, device="cuda", dtype=torch.bfloat16)
    block, head, teacher_block, teacher_head = tensors
    loss, of_block, of_head = step(linear_divergence, *tensors, reduction="sum")
    copies = elements // (61 * 50_264) + 2
    hidden = block.detach().repeat(copies, 1, 1).requires_grad_()
    teacher = teacher_block.expand(copies, -1, -1), teacher_head
    actual = step(
        linear_divergence, hidden, head, *teacher, reduction="sum", max_workspace_bytes=2**34
    )
    assert_near(actual[0], copies * loss)
    assert_near(actual[1], of_block.expand_as(hidden))
    assert_near(actual[2], copies * of_head.float(), 6e-3)


ROWS = [
    Row(
        "linear_divergence",
        ("linear_divergence_forward", "linear_divergence_backward", "count_rows"),
        make_row,
        partial(call_row, losses),
        partial(call_row, reference),
        bad_row,
        huge_row,
        loss_like=True,
        is_linear=True,
    )
]


@pytest.mark.parametrize("has_options", [False, True], ids=["plain", "options"])
@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("plan", PLANS)
def test_matches_float64_whatever_is_kept(plan, beta, has_options, device, dtype):
    tensors, options = make_heads(4, 150, 16, classes=2003, device=device, dtype=dtype)
    if has_options:
        options |= EVERY_OPTION | {"mask": torch.rand(4, 150, device=device) + 0.5}
        options["target"] = torch.randint(2003, (4, 150), device=device)
        options["target"][1, :5] = -100
    else:
        options = {}
    cap, kept, is_as_planned = planned(plan, tensors[0])
    with kept:
        linear_divergence(*tensors, max_workspace_bytes=cap, **options)
    assert is_as_planned(kept.share), kept.share
    for reduction in ("none", "mean"):
        assert_matches(
            linear_divergence,
            *tensors,
            beta=beta,
            reduction=reduction,
            max_workspace_bytes=cap,
            **options,
        )


@pytest.mark.parametrize("classes", [1, 7, 50_257, 131_000])
@pytest.mark.parametrize("beta", [0.0, 0.2, 1.0])
def test_any_vocabulary(beta, classes, device, dtype):
    tensors, biases = make_heads(9, 24, classes=classes, device=device, dtype=dtype)
    assert_matches(linear_divergence, *tensors, beta=beta, **biases)


@pytest.mark.parametrize(
    "sizes", [(1024, 1088, 1001), (1088, 1024, 1024), (1024, 1024, 1000)], ids=str
)
def test_heads_may_be_padded_differently(sizes, device, dtype):
    own, teachers, classes = sizes
    tensors, biases = make_heads(
        20, 16, classes=own, teacher_classes=teachers, device=device, dtype=dtype
    )
    assert_matches(linear_divergence, *tensors, classes=classes, **biases)
    with pytest.raises(ValueError, match="classes is 1089, expected 1 or more, and no more than"):
        linear_divergence(*tensors, classes=1089)


@pytest.mark.parametrize("cap", [None, 2**20])
@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_a_copy_of_the_teacher_has_no_loss_and_no_gradient(beta, cap, device, dtype):
    hidden, head, bias = make_head(300, 32, classes=3001, device=device, dtype=dtype)
    options = {"linear_bias": bias, "teacher_bias": bias.detach(), "max_workspace_bytes": cap}
    options |= {"softcap": 7.0, "teacher_softcap": 7.0, "beta": beta, "temperature": 0.7}
    results = step(linear_divergence, hidden, head, hidden.detach(), head.detach(), **options)
    assert not any(each.any() for each in results)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_a_student_one_rounding_from_its_teacher(beta, device, dtype):
    hidden, head, _ = make_head(40, 64, classes=9000, device=device, dtype=dtype)
    teacher_head = head.detach().clone()
    teacher_head[:, 0] *= 1 + 2**-6
    options = {"beta": beta, "reduction": "none", "normalizer": 1e-3, "tolerance": 1e-3}
    assert_matches(linear_divergence, hidden, head, hidden.detach(), teacher_head, **options)


def assert_has_only_its_own_rounding(student, teacher, beta):
    """The heads are the identity, so each token's gradient is that of its logits."""
    head = torch.eye(student.shape[1], device=student.device)
    exact = widened(student.requires_grad_())
    loss = linear_divergence(student, head.bfloat16(), teacher, head, beta=beta, reduction="none")
    wanted = reference.without_cancellation(exact, widened(teacher), beta)
    gradient, of_wanted = torch.autograd.grad([loss.sum(), wanted.sum()], [student, exact])
    errors = (gradient.cpu() - of_wanted).norm(dim=-1) / of_wanted.norm(dim=-1)
    assert errors.max() < 2**-8 + 1e-3
    assert (loss.cpu() / wanted - 1).abs().max() < 1e-3


@pytest.mark.parametrize("lead", [0, 16, 20, 24])
@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_a_bfloat16_gradient_has_only_its_own_rounding_at_every_distance(beta, lead, device):
    logits = 3 * torch.randn(256, 1024)
    logits[:, 17] += lead
    student = logits.to(device, torch.bfloat16)
    noise = torch.randn(256, 1024) * torch.logspace(-5, 0.5, 256)[:, None]
    assert_has_only_its_own_rounding(student, student.float() + noise.to(device), beta)


@pytest.mark.parametrize("classes", [1021, 9000])
def test_a_small_reverse_gradient_far_from_the_teacher_has_only_its_own_rounding(classes, device):
    """The teacher likes a class that the student all but rules out, and has another offset."""
    logits = torch.randn(256, classes)
    logits[:, 17] += 12
    logits[:, -1] = torch.linspace(-4, 11, 32).repeat(8)
    student = logits.to(device, torch.bfloat16)
    teacher = student.float() + 40
    teacher[:, -1] = torch.linspace(45, 47, 8, device=device).repeat_interleave(32)
    assert_has_only_its_own_rounding(student, teacher, 1.0)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_classes_that_a_bias_rules_out(beta, device, dtype):
    tensors, biases = make_heads(12, 16, classes=1003, device=device, dtype=dtype)
    for bias in biases.values():
        bias.detach()[500:] = -math.inf
    biases["linear_bias" if beta else "teacher_bias"].detach()[:40] = -math.inf
    assert_matches(linear_divergence, *tensors, beta=beta, **biases)


def test_the_cross_entropy_of_a_confident_token(device):
    hidden = torch.eye(3, device=device).requires_grad_()
    head = torch.randn(900, 3, device=device)
    head[5] = torch.tensor([15.0, 22.0, 29.0])
    options = {"target": torch.full((3,), 5, device=device), "cross_entropy_weight": 1.0}
    options["reduction"] = "none"
    actual = step(linear_divergence, hidden, head, hidden.detach(), head, temperature=2, **options)
    exact = [widened(each) for each in (hidden, head, hidden.detach(), head)]
    expected = step(
        reference.linear_divergence, *exact, **options | {"target": options["target"].cpu()}
    )
    for result, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(result.cpu().double(), wanted, rtol=1e-4, atol=0)


def test_the_entropy_is_the_students_at_the_temperature(device, dtype):
    tensors, biases = make_heads(3, 7, 16, classes=9001, device=device, dtype=dtype)
    mask = torch.rand(3, 7, device=device) < 0.6
    options = {"mask": mask, "temperature": 0.7, **biases}
    loss, entropy = linear_divergence(*tensors, return_entropy=True, **options)
    assert torch.equal(loss, linear_divergence(*tensors, **options))
    assert not entropy.requires_grad
    logprobs = reference.logprobs_of(*map(widened, (*tensors[:2], biases["linear_bias"])), 0.7)
    assert_near(entropy, -(logprobs.exp() * logprobs).sum(-1) * mask.cpu())


@pytest.mark.parametrize("kept", [0, 5])
def test_dropped_tokens_are_never_multiplied(kept, device):
    tensors, _ = make_heads(40, 16, classes=1003, device=device)
    mask = torch.arange(40, device=device) < kept
    clean = step(linear_divergence, *tensors, mask=mask)
    for hidden in tensors[0], tensors[2]:
        hidden.detach()[kept:] = math.nan
    torch.testing.assert_close(step(linear_divergence, *tensors, mask=mask), clean, rtol=0, atol=0)
    assert bool(clean[0]) == bool(clean[2].any()) == (kept > 0)


def test_each_model_has_its_own_dtype(device):
    (hidden, head, teacher_hidden, teacher_head), _ = make_heads(
        30, 16, classes=1003, device=device
    )
    half_head = head.detach().bfloat16().requires_grad_()
    assert_matches(linear_divergence, hidden, half_head, teacher_hidden.half(), teacher_head.half())


@pytest.mark.parametrize("cap", [None, 2**20])
def test_float32_weights_under_autocast(cap, device):
    tensors, _ = make_heads(300, 64, classes=3001, device=device, dtype=torch.bfloat16)
    wide = [each.detach().float().requires_grad_(each.requires_grad) for each in tensors]
    with torch.autocast(device, torch.bfloat16):
        actual = step(linear_divergence, *wide, max_workspace_bytes=cap)
    expected = step(reference.linear_divergence, *map(widened, tensors))
    for result, wanted in zip(actual, expected, strict=True):
        assert result.dtype == torch.float32
        assert_near(result, wanted, 4e-3 if device == "cuda" else None)


def test_bad_values_are_named():
    tensors, _ = make_heads(4, 16, classes=100, device="cpu")
    with pytest.raises(IndexError, match="target is 100 at token 2, expected a class from 0 to 99"):
        linear_divergence(*tensors, target=torch.tensor([1, -100, 100, 3]))
    with pytest.raises(ValueError, match=r"max_workspace_bytes is 1000, expected at least \d+"):
        linear_divergence(*tensors, max_workspace_bytes=1000)
    with pytest.raises(ValueError, match="teacher_softcap is -1, expected a finite number above"):
        linear_divergence(*tensors, teacher_softcap=-1)


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [2**25, 2**28, 2**30])
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("name", ["linear_divergence", "linear_topk_divergence", "linear_topk"])
def test_the_workspace_stays_within_its_cap(name, is_autocast, cap):
    dtype = torch.float32 if is_autocast else torch.bfloat16
    tensors, _ = make_heads(6000, 512, classes=50_257, device="cuda", dtype=dtype)
    options = {"mask": torch.rand(6000, device="cuda") < 0.9, "max_workspace_bytes": cap}

    def run():
        if name == "linear_topk":
            return losses.linear_topk(*tensors[2:], 8, **options)
        return step(getattr(losses, name), *tensors[:2], *teacher, **options)

    teacher = tensors[2:] if name == "linear_divergence" else losses.linear_topk(*tensors[2:], 8)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16, enabled=is_autocast):
        results = run()
    peak = torch.cuda.max_memory_allocated() - before
    assert peak <= cap + sum(each.nbytes for each in results)
