"""What is particular to the linear loss. tests/contract has what all operators share."""

import itertools
import math
import random
from functools import partial

import pytest
import torch

from contract_row import Row, repeated, replaced
from onepass import losses
from onepass.losses import linear_cross_entropy
from support import (
    assert_near,
    product_tolerance,
)
from tests.losses import reference
from tests.losses.heads import (
    Plans,
    assert_matches_reference,
    expected_step,
    make,
    step,
)

LINEAR_OPERATORS = (
    "linear_cross_entropy_forward",
    "linear_cross_entropy_backward",
    "count_rows",
)


OPTIONS = {"softcap": 8.0, "logit_scale": 0.7}


LOSS_OPTIONS = OPTIONS | {"label_smoothing": 0.1, "z_loss": 0.01, "reduction": "sum"}


def make_head(size, device, dtype, classes=1001):
    target = torch.randint(classes, (size, 3))
    target[1::2, 1] = -100
    leaves = torch.randn(size, 3, 24), 0.3 * torch.randn(classes, 24), torch.randn(classes)
    return [*(leaf.to(device, dtype).requires_grad_() for leaf in leaves), target.to(device)]


def head_loss(module, hidden, head, bias, target, **options):
    return module.linear_cross_entropy(
        hidden, head, target, linear_bias=bias, **LOSS_OPTIONS, **options
    )


def head_logprobs(module, hidden, head, bias, target, **options):
    logprobs, entropy = module.linear_token_logprobs(
        hidden, head, target, linear_bias=bias, temperature=0.8, **OPTIONS, **options
    )
    return torch.stack([logprobs, entropy], dim=-1)


def bad_head(args):
    hidden, head, bias, target = args
    return [
        (replaced(args, 0, hidden.double()), TypeError, "input has dtype float64, expected"),
        (replaced(args, 0, hidden[..., :0]), ValueError, r"input has shape \[5, 3, 0\], expected"),
        (replaced(args, 1, None), TypeError, "linear_weight is None, expected a tensor"),
        (replaced(args, 1, head.T), ValueError, r"linear_weight .*, expected \[classes, 24\]"),
        (
            replaced(args, 0, hidden.half()),
            TypeError,
            "float32, expected that of the hidden states, or else auto",
        ),
        (replaced(args, 1, head.to("meta")), ValueError, "linear_weight is on meta, expected"),
        (replaced(args, 2, bias[:7]), ValueError, r"linear_bias has shape \[7\], expected \["),
        (replaced(args, 3, target[:, 1:]), ValueError, r"target .* \[5, 2\], expected \[5, 3\]"),
        (replaced(args, 3, target.float()), TypeError, "target has dtype float32, expected int"),
    ]


def gradients_of(hidden, head, target, **options):
    leaves = [hidden.requires_grad_(), head.requires_grad_()]
    loss = losses.linear_cross_entropy(*leaves, target, **options)
    return loss.detach(), *torch.autograd.grad(loss, leaves)


def huge_input(elements, device):
    random = partial(torch.randn, device=device, dtype=torch.bfloat16)
    tokens = elements // 4104 + 50
    few, head, labels = random(9, 4104), random(72, 4104) / 64, torch.arange(9, device=device)
    places = torch.linspace(0, tokens - 1, 9, device=device).long()
    hidden = few.new_empty(tokens, 4104).index_copy_(0, places, few)
    target = labels.new_full([tokens], -100).index_copy_(0, places, labels)
    loss, of_hidden, of_head = gradients_of(hidden, head, target)
    # With an ignored token too, so that both round alike.
    few, labels = torch.cat([few, few[:1]]), torch.cat([labels, labels.new_tensor([-100])])
    few_loss, of_few, few_of_head = gradients_of(few, head, labels)
    expected = few_loss, of_few[:9], few_of_head
    torch.testing.assert_close((loss, of_hidden[places], of_head), expected, rtol=1e-6, atol=0)
    assert torch.equal(of_hidden[:, -1].nonzero()[:, 0], places)
    if device == "cuda":
        del hidden, of_hidden
        huge_logits(elements)
        huge_head(elements)


def huge_logits(elements):
    block, head = (
        torch.randn(61, 64).bfloat16().cuda(),
        torch.randn(50_264, 64).bfloat16().cuda() / 8,
    )
    labels = torch.randint(50_264, (61,), device="cuda")
    loss, of_block, of_head = gradients_of(block, head, labels, reduction="sum")
    copies = elements // (61 * 50_264) + 2
    hidden, target = block.detach().repeat(copies, 1, 1), labels.repeat(copies, 1)
    actual = gradients_of(hidden, head, target, reduction="sum", max_workspace_bytes=2**34)
    assert_near(actual[0], copies * loss)
    assert_near(actual[1], of_block.expand_as(hidden))
    assert_near(actual[2], copies * of_head.float(), 6e-3)


def huge_head(elements):
    hidden, block = (
        torch.randn(8, 4096).bfloat16().cuda(),
        torch.randn(1000, 4096).bfloat16().cuda(),
    )
    head = repeated(block / 64, elements)
    copies, labels = len(head), torch.arange(8, device="cuda")
    loss = losses.linear_cross_entropy(hidden, block / 64, labels)
    for cap in (None, 2**24):
        target = labels + 1000 * (copies - 1)
        actual, _, of_head = gradients_of(
            hidden, head.detach().flatten(0, 1), target, max_workspace_bytes=cap
        )
        assert_near(actual, loss + torch.tensor(copies).log(), 1e-3)
        of_head = of_head.view(head.shape)
        assert of_head[0].any()
        for part in of_head[1:-1].split(64):
            assert (part - of_head[0]).abs().max() <= of_head[0].abs().max() / 64
        assert_near(of_head[-1, :8], -hidden / 8, 1e-2)
        del of_head, part


head_row = partial(
    Row, operators=LINEAR_OPERATORS, bad_calls=bad_head, loss_like=True, is_linear=True
)


ROWS = [
    head_row(
        "linear_cross_entropy",
        make=make_head,
        call=partial(head_loss, losses),
        reference=partial(head_loss, reference),
        check_huge=huge_input,
        gpu_gib=20,
    ),
    head_row(
        "linear_token_logprobs",
        make=make_head,
        call=partial(head_logprobs, losses, return_entropy=True, max_workspace_bytes=2**24),
        reference=partial(head_logprobs, reference),
        check_huge=None,
    ),
]


def test_the_caps_of_these_tests_reach_each_strategy(batch, strategy, dtype):
    tensors, cap = batch(dtype)
    with Plans() as plans:
        linear_cross_entropy(*tensors, **cap)
    assert plans.strategies == [strategy]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mixes_of_all_options(batch, reduction, device, dtype):
    choices = {
        "linear_bias": torch.randn(1003).to(device, dtype).requires_grad_(),
        "weight": (0.1 + torch.rand(1003)).to(device),
        "token_weight": torch.rand(5, 500).to(device),
        "normalizer": torch.tensor(777, device=device),
        "shift": 1,
        "label_smoothing": 0.2,
        "z_loss": 0.01,
        "softcap": 3.0,
        "logit_scale": 0.6,
    }
    chance = random.Random(reduction)
    some = [chance.sample(list(choices), 4) for _ in range(3)]
    for names, ignored in zip([[], list(choices), *some], itertools.cycle([0.0, 0.2])):
        tensors, cap = batch(dtype, ignored)
        options = {name: choices[name] for name in names}
        assert_matches_reference(*tensors, reduction=reduction, upstream=3.7, **cap, **options)


@pytest.mark.parametrize("classes", [2, 7, 8, 65, 257, 4097, 32_000, 50_257, 128_256, 262_147])
def test_any_vocabulary_size(classes, device, dtype):
    hidden, head, target = make(9, 8, classes=classes, device=device, dtype=dtype)
    target[:3] = torch.tensor([0, classes - 1, -100])
    assert_matches_reference(hidden, head, target, label_smoothing=0.1, upstream=4096.0)


def test_rows_too_wide_to_stay_on_the_chip(device, dtype):
    tensors = make(9, 8, classes=800_001, device=device, dtype=dtype, ignored=0.2)
    actual = step(linear_cross_entropy, *tensors, upstream=4096.0)
    for result, expected in zip(actual, expected_step(*tensors, upstream=4096.0), strict=True):
        # A BLAS adds all 800,001 terms of the input's gradient one after another.
        assert_near(result, expected, max(product_tolerance(tensors[0], result), 2e-4))


@pytest.mark.parametrize("shape", [(1,), (33,), (1, 5), (3, 1), (2, 3, 4, 13)])
def test_any_rank_and_hidden_size(shape, device, dtype):
    assert_matches_reference(*make(*shape, classes=50, device=device, dtype=dtype))


@pytest.mark.parametrize("frozen", [None, 0, 1])
@pytest.mark.parametrize(("tokens", "classes"), [(700, 90), (90, 700), (500, 501)])
def test_every_size_of_workspace(tokens, classes, frozen, device, dtype):
    tensors = make(tokens, 16, classes=classes, device=device, dtype=dtype, ignored=0.1)
    bias = torch.randn(classes).to(device, dtype).requires_grad_()
    if frozen is not None:
        tensors[frozen].requires_grad_(False)
    for cap in (8192, 20_000, 70_000, 300_000, 2**62):
        assert_matches_reference(*tensors, linear_bias=bias, max_workspace_bytes=cap)


@pytest.mark.parametrize("shift", [1, 2, 9])
@pytest.mark.parametrize("ignored", [0.0, 0.3])
def test_a_shift_is_slicing(shift, ignored, device):
    hidden, head, target = make(3, 16, 8, classes=40, device=device, ignored=ignored)
    target[:, 0] = 10**6  # predicted by no position, so never looked at
    options = {"shift": shift, "reduction": "none", "token_weight": torch.rand(3, 16).to(device)}
    assert_matches_reference(hidden, head, target, **options)


def test_a_shift_of_the_whole_sequence_leaves_nothing(device):
    results = step(linear_cross_entropy, *make(3, 1, 8, classes=40, device=device), shift=1)
    assert not any(result.any() for result in results)


def test_every_target_ignored(batch):
    tensors, cap = batch(ignored=1.0)
    assert not any(result.any() for result in step(linear_cross_entropy, *tensors, z_loss=1, **cap))


def test_ignored_tokens_never_reach_a_product(batch):
    (hidden, head, target), cap = batch(ignored=0.3)
    expected = step(linear_cross_entropy, hidden, head, target, **cap)
    hidden.detach()[target == -100] = math.nan
    actual = step(linear_cross_entropy, hidden, head, target, **cap)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_equal_logits_give_log_v(device):
    hidden = torch.full((3, 8), -2.5, device=device, dtype=torch.bfloat16, requires_grad=True)
    head, target = hidden.new_ones(129_921, 8), torch.tensor([0, 5, 129_920], device=device)
    for cap in (None, 2**16):
        loss = linear_cross_entropy(hidden, head, target, max_workspace_bytes=cap)
        assert loss.item() == pytest.approx(math.log(129_921), rel=1e-6)


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("scale", [1.0, 0.7, -0.7])
def test_a_bias_can_mask_classes(scale, mask, batch, device):
    (hidden, head, target), cap = batch()
    bias = torch.zeros(1003, device=device)
    bias[:600] = math.copysign(1, scale) * mask
    options = {"linear_bias": bias, "logit_scale": scale}
    assert_matches_reference(hidden, head, target.clamp(min=600), **options, **cap)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_a_negative_scale(softcap, device, dtype):
    tensors = make(9, 8, classes=40_003, device=device, dtype=dtype)
    assert_matches_reference(*tensors, logit_scale=-0.8, softcap=softcap, upstream=4096.0)


def test_a_nan_spoils_its_own_token(batch):
    (hidden, head, target), cap = batch(torch.bfloat16)
    hidden.detach()[2, 7, 3] = math.nan
    loss, of_hidden, _ = step(linear_cross_entropy, hidden, head, target, **cap)
    assert loss.isnan()
    assert of_hidden.isnan().any(-1).nonzero().tolist() == [[2, 7]]


def test_accumulation_with_a_normalizer_is_one_batch(device):
    hidden, head, target = make(4, 9, 8, classes=50, device=device, ignored=0.3)
    count = (target[:, 1:] != -100).sum()
    expected = step(linear_cross_entropy, hidden, head, target, shift=1, z_loss=0.1)
    for normalizer in (count, count.cpu(), count.item(), float(count)):

        def accumulated(hidden, head, normalizer=normalizer):
            each = partial(linear_cross_entropy, shift=1, z_loss=0.1, normalizer=normalizer)
            return sum(
                each(part, head, labels) for part, labels in zip(hidden, target, strict=True)
            )

        torch.testing.assert_close(step(accumulated, hidden, head), expected)


def test_a_mask_as_token_weights_is_ignoring(device):
    hidden, head, target = make(30, 8, classes=50, device=device, ignored=0.4)
    masked = step(linear_cross_entropy, hidden, head, target.clamp(min=0), token_weight=target >= 0)
    torch.testing.assert_close(masked, step(linear_cross_entropy, hidden, head, target))


def test_a_retained_graph_does_not_compound_scales(batch):
    tensors, cap = batch()
    loss = linear_cross_entropy(*tensors, **cap)
    once, twice, thrice = (
        torch.autograd.grad(scale * loss, tensors[:2], retain_graph=True) for scale in (1, 2, 3)
    )
    for index in range(2):
        assert_near(twice[index], 2 * once[index])
        assert_near(thrice[index], 3 * once[index])
    assert_near(torch.autograd.grad(loss, tensors[1])[0], once[1])


def test_upstream_weights_pick_a_token(device):
    hidden, head, target = make(2, 8, classes=100, device=device)
    loss = linear_cross_entropy(hidden, head, target, reduction="none")
    picked = torch.autograd.grad(loss, (hidden, head), torch.tensor([0.0, 1.0], device=device))
    alone = torch.autograd.grad(linear_cross_entropy(hidden[1], head, target[1]), (hidden, head))
    assert not picked[0][0].any()
    torch.testing.assert_close(picked, alone)


def test_only_needed_gradients_are_planned(device):
    hidden, head, target = make(9, 8, classes=50, device=device)
    with Plans() as plans:
        for tensors in ((hidden, head), (hidden, head.detach()), (hidden.detach(), head)):
            expected = linear_cross_entropy(*tensors, target)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_near(linear_cross_entropy(hidden, head, target), expected)
    assert plans.wanted[:4] == [3, 1, 2, 0]
