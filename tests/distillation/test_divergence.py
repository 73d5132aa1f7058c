"""The divergence of logits, and the math that the linear one shares."""

import math
from functools import partial

import pytest
import torch

from contract_row import Row, assert_all_blocks_equal, replaced
from onepass.losses import divergence
from support import assert_near
from tests.distillation import reference
from tests.losses.heads import step, widened

BETAS = [0.0, 0.001, 0.1, 0.25, 0.5, 0.9, 0.999, 1.0]
OPTIONS = {"beta": 0.3, "temperature": 1.4, "reduction": "none"}


def make_logits(size, device, dtype):
    student, teacher = (2 * torch.randn(2, size, 3, 1001)).to(device, dtype)
    mask = (torch.rand(size, 3) < 0.8) * torch.tensor([1.0, 0.5, 2.0])
    return [student.clone().requires_grad_(), teacher.clone(), mask.to(device)]


def masked(function, student, teacher, mask):
    return function(student, teacher, mask=mask.detach(), **OPTIONS)


def bad_logits(args):
    _, teacher, mask = args
    return [
        (replaced(args, 1, teacher[..., 1:]), ValueError, r"teacher_input has shape .* padding"),
        (replaced(args, 1, teacher.double()), TypeError, "teacher_input has dtype float64"),
        (replaced(args, 1, None), TypeError, "teacher_input is None"),
        (replaced(args, 1, args[0]), ValueError, "teacher_input requires a gradient"),
        (replaced(args, 2, mask[1:]), ValueError, r"mask has shape \[4, 3\], expected \[5, 3\]"),
    ]


def huge_logits(elements, device):
    block, teacher = torch.randn(2, 61, 50_264, device=device, dtype=torch.bfloat16)
    loss, gradient = step(divergence, block.requires_grad_(), teacher, reduction="sum")
    copies = elements // block.numel() + 2
    # The CPU is spared the rows between those that matter.
    places = slice(None) if device == "cuda" else [0, copies // 2 + 1, -1]
    logits, mask = block.new_empty(copies, *block.shape), block.new_zeros(copies, 61).bool()
    logits[places], mask[places] = block.detach(), True
    logits.requires_grad_()
    actual = step(divergence, logits, teacher.expand_as(logits), mask=mask, reduction="sum")
    assert_near(actual[0], mask[:, 0].sum() * loss)
    assert_all_blocks_equal(actual[1][places], gradient)
    assert torch.equal(actual[1][:, :, 0].any(1), mask[:, 0])


ROWS = [
    Row(
        "divergence",
        ("divergence", "divergence_backward"),
        make_logits,
        partial(masked, divergence),
        partial(masked, reference.divergence),
        bad_logits,
        huge_logits,
        loss_like=True,
    )
]


def assert_matches(student, teacher, **options):
    options = {"reduction": "none", "upstream": 37.0} | options
    exact = {name: widened(value) for name, value in options.items()}
    actual = step(divergence, student.requires_grad_(), teacher, **options)
    expected = step(reference.divergence, widened(student), widened(teacher), **exact)
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted)


def assert_each_token_matches(student, teacher, tolerance, beta):
    loss, gradient = step(
        divergence, student.requires_grad_(), teacher, beta=beta, reduction="none"
    )
    wanted, of_wanted = step(
        reference.without_cancellation, widened(student), widened(teacher), beta=beta
    )
    assert (loss.cpu() / wanted - 1).abs().max() < tolerance
    assert ((gradient.cpu() - of_wanted).norm(dim=-1) / of_wanted.norm(dim=-1)).max() < tolerance


# On a GPU the widths reach one block, clusters of 2 to 16, and rows too wide for any.
@pytest.mark.parametrize("classes", [2, 1001, 9000, 50_257, 151_936, 420_003])
@pytest.mark.parametrize("beta", BETAS)
def test_matches_float64(beta, classes, device):
    assert_matches(*(3 * torch.randn(2, 3, classes)).to(device), beta=beta, temperature=0.9)


def test_the_teacher_may_have_another_dtype(device, dtype):
    student, teacher = (3 * torch.randn(2, 5, 9001)).to(device)
    assert_matches(student.to(dtype), teacher.clone(), beta=0.5)
    assert_matches(student.clone(), teacher.to(dtype), beta=1.0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("normalizer", [None, 7.0, torch.tensor(3)], ids=str)
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.float32], ids=str)
def test_masks_and_reductions(mask_dtype, normalizer, reduction, device):
    student, teacher = torch.randn(2, 4, 5, 33).to(device)
    mask = (2.5 * torch.rand(4, 5) * (torch.rand(4, 5) < 0.7)).to(device, mask_dtype)
    options = {"mask": mask, "reduction": reduction, "normalizer": normalizer}
    assert_matches(student, teacher, **options)
    clean = step(divergence, student, teacher, **options)
    spoilt = (
        each.detach().masked_fill(mask[..., None] == 0, math.nan) for each in (student, teacher)
    )
    actual = step(divergence, next(spoilt).requires_grad_(), next(spoilt), **options)
    torch.testing.assert_close(actual, clean, rtol=0, atol=0)


def test_a_mean_over_no_tokens_is_zero(device):
    student, teacher = torch.randn(2, 4, 33).to(device)
    mask = torch.zeros(4, device=device)
    assert not any(
        each.any() for each in step(divergence, student.requires_grad_(), teacher, mask=mask)
    )


@pytest.mark.parametrize("beta", BETAS)
def test_an_equal_student_has_no_loss_and_no_gradient(beta, device, dtype):
    teacher = (5 * torch.randn(4, 70_001)).to(device, dtype)
    teacher[0, ::3] = -math.inf
    results = step(
        divergence, teacher.clone().requires_grad_(), teacher, beta=beta, temperature=0.7
    )
    assert not any(each.any() for each in results)


@pytest.mark.parametrize("distance", [1e-5, 1e-3, 0.1, 0.4])
@pytest.mark.parametrize("beta", BETAS)
def test_a_near_student_keeps_its_relative_accuracy(beta, distance, device):
    teacher = 3 * torch.randn(6, 20_000)
    teacher[3:, 17] = torch.tensor([20.0, 24.0, 28.0])  # the last leaves the others a millionth
    student = teacher + distance * torch.randn_like(teacher)
    assert_each_token_matches(student.to(device), teacher.to(device), 1e-3, beta)


@pytest.mark.parametrize("beta", BETAS)
def test_every_distance_around_the_change_to_the_usual_terms(beta, device):
    teacher = torch.randn(64, 5000) * torch.linspace(0.1, 8, 8).repeat(8)[:, None]
    student = teacher + torch.randn_like(teacher) * torch.logspace(-0.7, 0.3, 64)[:, None]
    assert_each_token_matches(student.to(device), teacher.to(device), 1e-4, beta)


@pytest.mark.parametrize("beta", [0.1, 0.2, 0.35, 0.5, 0.9])
def test_the_series_hold_where_no_other_class_hides_their_error(beta, device):
    """Each token has two classes, whose log-ratios go past the series' ends on both sides."""
    student, teacher = torch.zeros(2, 3, 400, 2)
    student[..., 0] = torch.tensor([-3.0, -1.0, 0.0])[:, None]
    teacher[..., 0] = student[..., 0] + torch.linspace(-1.2, 1.2, 400)
    assert_each_token_matches(student.to(device), teacher.to(device), 1e-4, beta)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_offsets_that_a_row_shares_do_not_matter(beta, device):
    teacher = 3 * torch.randn(4, 5000)
    student = teacher + 0.05 * torch.randn_like(teacher)
    assert_each_token_matches(
        (student + 3000).to(device), (teacher + 2990).to(device), 1e-4, beta=beta
    )


@pytest.mark.parametrize("masked_as", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("beta", BETAS)
def test_impossible_classes(beta, masked_as, device):
    student, teacher = torch.randn(2, 3, 9000).to(device)
    student[:, 100:8500] = teacher[:, 100:8500] = masked_as
    if beta < 1:
        teacher[:, 5:9] = masked_as
    if beta > 0:
        student[:, 20:30] = masked_as
    assert_matches(student, teacher, beta=beta)


def test_an_infinite_divergence_is_infinite_and_spoils_no_gradient(device):
    possible = torch.randn(2, 50, device=device)
    impossible = possible.roll(1, 1).index_fill(1, torch.tensor([7], device=device), -math.inf)
    impossible[1] = 0
    loss, gradient = step(
        divergence, impossible.clone().requires_grad_(), possible, reduction="sum"
    )
    assert loss == math.inf
    assert_near(gradient, impossible.softmax(-1) - possible.softmax(-1))
    loss, gradient = step(
        divergence, possible.requires_grad_(), impossible, beta=1, reduction="none"
    )
    assert loss.isinf().tolist() == [True, False]
    assert (gradient == 0).all(1).tolist() == [True, False]


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("side", [0, 1])
def test_a_nan_stays_in_its_token(side, beta, device):
    logits = torch.randn(2, 3, 9000, device=device)
    logits[side, 1, 8888] = math.nan
    loss, gradient = step(
        divergence, logits[0].requires_grad_(), logits[1], beta=beta, reduction="none"
    )
    assert loss.isnan().tolist() == gradient.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("options", "exception", "pattern"),
    [
        ({"beta": 1.5}, ValueError, "beta is 1.5, expected a number from 0 to 1"),
        ({"beta": math.nan}, ValueError, "beta is nan"),
        ({"temperature": 0}, ValueError, "temperature is 0, expected a finite number above 0"),
        ({"temperature": torch.ones((), requires_grad=True)}, ValueError, "requires a gradient"),
        ({"reduction": "batchmean"}, ValueError, "reduction is 'batchmean', expected 'mean'"),
        ({"reduction": None}, TypeError, "reduction is None"),
        ({"mask": [1, 0]}, TypeError, r"mask is \[1, 0\], expected a tensor"),
        ({"mask": torch.ones(2, requires_grad=True)}, ValueError, "mask requires a gradient"),
        ({"normalizer": torch.ones(2)}, ValueError, "normalizer has shape"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(options, exception, pattern):
    with pytest.raises(exception, match=pattern):
        divergence(torch.randn(2, 5), torch.randn(2, 5), **options)
