"""What is particular to cross-entropy. tests/contract has what all operators share."""

import itertools
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from contract_row import Row, repeated, replaced
from onepass.losses import CrossEntropyLoss, cross_entropy
from support import (
    as_float64,
    assert_near,
    run_python,
)
from tests.losses import reference

LOSS_OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 8.0, "logit_scale": 0.7}


def make_loss(size, device, dtype):
    target = torch.randint(1001, (size, 3))
    target[::2, 1] = -100
    logits = (3 * torch.randn(size, 3, 1001)).to(device, dtype).requires_grad_()
    return [logits, target.to(device), (0.5 + torch.rand(1001)).to(device)]


def call_loss(logits, target, weight):
    return cross_entropy(logits, target, weight=weight, reduction="none", **LOSS_OPTIONS)


def reference_loss(logits, target, weight):
    return reference.cross_entropy(
        logits, target, weight=weight.detach(), reduction="none", **LOSS_OPTIONS
    )


def call_loss_in_place(logits, target, weight):
    return cross_entropy(logits, target, weight=weight, reduction="sum", inplace_backward=True)


def reference_loss_in_place(logits, target, weight):
    return reference.cross_entropy(logits, target, weight=weight.detach(), reduction="sum")


def bad_loss(args):
    logits, target, weight = args
    return [
        (replaced(args, 0, logits.double()), TypeError, "input has dtype float64, expected"),
        (replaced(args, 0, logits[..., :0]), ValueError, r"input has shape \[5, 3, 0\], expected"),
        (replaced(args, 0, logits.mT), ValueError, r"target .* \[5, 3\], expected \[5, 1001\]"),
        (replaced(args, 1, target.float()), TypeError, "target has dtype float32, expected int"),
        (replaced(args, 1, target.to("meta")), ValueError, "target is on meta, expected"),
        (replaced(args, 2, weight[:7]), ValueError, r"weight has shape \[7\], expected \[1001\]"),
        (replaced(args, 2, weight.clone().requires_grad_()), ValueError, "weight requires a grad"),
    ]


def huge_loss(elements, device):
    block = torch.randn(61, 50_264, device=device, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(50_264, (61,), device=device)
    expected = cross_entropy(block, labels, reduction="none")
    (expected_grad,) = torch.autograd.grad(expected.sum(), block)

    logits = repeated(block.detach(), elements).requires_grad_()
    loss = cross_entropy(logits, labels.expand(len(logits), -1), reduction="none")
    # Rows start at other alignments within a cache line, which reorders their sums.
    torch.testing.assert_close(loss, expected.expand_as(loss), rtol=1e-6, atol=0)
    for grad in torch.autograd.grad(loss.sum(), logits)[0]:
        assert (grad - expected_grad).abs().max() <= 2**-8
    assert (grad.float() - expected_grad).norm() <= 1e-3 * expected_grad.float().norm()


def huge_single_row(elements, device):
    logits = torch.zeros(elements + 77, device=device, dtype=torch.bfloat16)
    logits[-2] = 22.0
    target = torch.tensor(elements + 76, device=device)
    loss = cross_entropy(logits.requires_grad_(), target, inplace_backward=True)
    total = torch.tensor(22.0, dtype=torch.float64).exp() + elements + 76
    torch.testing.assert_close(loss.item(), total.log().item(), rtol=1e-5, atol=0)
    (grad,) = torch.autograd.grad(loss, logits)
    expected = torch.stack([1 / total, 1 / total, 1 - (elements + 76) / total, 1 / total - 1])
    torch.testing.assert_close(grad[[0, -3, -2, -1]].cpu().double(), expected, rtol=4e-3, atol=0)


ROWS = [
    Row(
        "cross_entropy",
        ("cross_entropy", "cross_entropy_backward"),
        make_loss,
        call_loss,
        reference_loss,
        bad_loss,
        huge_loss,
        loss_like=True,
    ),
    Row(
        "cross_entropy in place",
        ("cross_entropy", "cross_entropy_backward_"),
        make_loss,
        call_loss_in_place,
        reference_loss_in_place,
        bad_loss,
        huge_single_row,
        loss_like=True,
        overwrites_first=True,
    ),
]


def make(*shape, device, dtype=torch.float32):
    logits = (3 * torch.randn(shape)).to(device, dtype).requires_grad_()
    return logits, torch.randint(shape[-1], shape[:-1]).to(device)


def assert_matches_reference(logits, target, weight=None, inplace_backward=False, **options):
    exact = as_float64(logits)
    exact_weight = None if weight is None else weight.cpu().double()
    expected = reference.cross_entropy(exact, target.cpu(), weight=exact_weight, **options)
    upstream = 100 + 100 * torch.rand(expected.shape)  # keeps float16 gradients out of subnormals
    loss = cross_entropy(
        logits, target, weight=weight, inplace_backward=inplace_backward, **options
    )
    assert_near(loss, expected, 2e-6)
    (grad,) = torch.autograd.grad(loss, logits, upstream.to(loss))
    assert_near(grad, torch.autograd.grad(expected, exact, upstream.double())[0])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_combination_of_options(reduction, device, dtype):
    choices = {
        "weight": (None, (0.1 + torch.rand(8205)).to(device)),
        "label_smoothing": (0.0, 0.2),
        "z_loss": (0.0, 0.01),
        "softcap": (None, 5.0),
        "logit_scale": (1.0, 0.6),
        "inplace_backward": (False, True),
    }
    for values in itertools.product(*choices.values()):
        logits, target = make(5, 8205, device=device, dtype=dtype)
        target[1] = 7
        options = dict(zip(choices, values, strict=True))
        assert_matches_reference(logits, target, ignore_index=7, reduction=reduction, **options)


@pytest.mark.parametrize(
    "classes", [2, 3, 7, 8, 9, 33, 100, 255, 1000, 4097, 8192, 32000, 50257, 128256, 262147]
)
def test_any_vocabulary_size(classes, device, dtype):
    logits, target = make(min(2500, 1_500_000 // classes), classes, device=device, dtype=dtype)
    target[:3] = torch.tensor([0, classes - 1, -100])
    assert_matches_reference(logits, target, label_smoothing=0.1)


def test_one_class_has_no_loss(device):
    logits, target = make(70, 1, device=device)
    loss = cross_entropy(logits, target)
    assert loss == 0
    assert not torch.autograd.grad(loss, logits)[0].any()


@pytest.mark.parametrize("shape", [(50,), (2, 3, 4, 50)])
@pytest.mark.parametrize("target_type", [torch.int64, torch.int32, torch.uint8])
def test_any_rank_and_integer_type(shape, target_type, device):
    logits, target = make(*shape, device=device)
    assert_matches_reference(logits, target.to(target_type), reduction="none")


def test_more_strided_dimensions_than_a_view_describes(device):
    logits, target = make(*[3] * 8, 5, device=device)
    corner = (slice(2),) * 8
    assert_matches_reference(logits[corner], target[corner], inplace_backward=True)


def test_a_negative_scale(device):
    assert_matches_reference(*make(9, 300, device=device), logit_scale=-1.5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_target_ignored(reduction, device):
    logits = torch.full((6, 300), math.nan, device=device, requires_grad=True)
    target = torch.full((6,), -100, device=device)
    loss = cross_entropy(logits, target, reduction=reduction, z_loss=0.1)
    assert not loss.any()
    assert not torch.autograd.grad(loss.sum(), logits)[0].any()


@pytest.mark.parametrize("level", [-20.0, -3e38, 3e4, 1e30])
def test_equal_logits_give_log_v(level, device):
    logits = torch.full((3, 129_920), level, device=device, dtype=torch.bfloat16)
    loss = cross_entropy(logits, torch.tensor([0, 5, 129_919], device=device))
    assert loss.item() == pytest.approx(math.log(129_920), rel=1e-6)


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_logits(mask, device):
    logits, target = make(4, 70_001, device=device)
    logits.detach()[:, :66_000] = mask
    assert_matches_reference(logits, target.clamp(min=66_000), logit_scale=0.7)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("column", [0, 1000, 40_002])
def test_a_non_finite_logit_spoils_its_own_token(value, column, device):
    logits, target = make(3, 40_003, device=device)
    logits.detach()[1, column] = value
    assert cross_entropy(logits, target, reduction="none").isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("inplace_backward", [False, True])
def test_shifted_logits(inplace_backward, device, dtype):
    logits, target = make(3, 6, 9001, device=device, dtype=dtype)
    last = logits[:, -1].clone()
    assert_matches_reference(logits[:, :-1], target[:, 1:], inplace_backward=inplace_backward)
    assert torch.equal(logits[:, -1], last)


def test_shifted_logits_are_not_copied(device):
    # In its own process: once the profiler has run, CUPTI may leak on every kernel launch.
    result = run_python(f"""
import onepass, torch
logits = torch.randn(4, 65, 5000, device="{device}")
target = torch.randint(5000, (4, 65), device="{device}")
only_host = [torch.profiler.ProfilerActivity.CPU]
with torch.profiler.profile(activities=only_host, profile_memory=True) as profile:
    onepass.losses.cross_entropy(logits[:, :-1], target[:, 1:])
largest = max(max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events())
print(largest / logits.nbytes)
""")
    assert 0 < float(result.stdout) < 0.01


def test_upstream_weights_pick_a_token(device):
    logits, target = make(2, 100, device=device)
    loss = cross_entropy(logits, target, reduction="none")
    (grad,) = torch.autograd.grad(loss, logits, torch.tensor([0.0, 1.0], device=device))
    assert not grad[0].any()
    assert_near(grad[1], logits[1].softmax(0) - (torch.arange(100, device=device) == target[1]) * 1)


def test_a_retained_graph_does_not_compound_scales(device):
    logits, target = make(8, 100, device=device)
    loss = cross_entropy(logits, target)
    once, twice, thrice = (
        torch.autograd.grad(scale * loss, logits, retain_graph=True)[0] for scale in (1, 2, 3)
    )
    assert_near(twice, 2 * once)
    assert_near(thrice, 3 * once)


def test_a_loss_scale_rescues_small_float16_gradients(device):
    logits = torch.zeros(1024, 65_536, device=device, dtype=torch.float16, requires_grad=True)
    loss = cross_entropy(logits, torch.zeros(1024, dtype=torch.int64, device=device))
    (grad,) = torch.autograd.grad(loss * 2**16, logits)
    assert (grad[:, 1:] == 2**-10).all()  # 2^-26 before the scale, which float16 cannot hold


def test_float32_parameters_under_autocast(device):
    head = torch.nn.Linear(16, 300, device=device)
    hidden, target = torch.randn(32, 16, device=device), torch.randint(300, (32,), device=device)
    grads = []
    for function in (cross_entropy, torch.nn.functional.cross_entropy):
        with torch.autocast(device, dtype=torch.bfloat16):
            grads += torch.autograd.grad(function(head(hidden), target), head.weight)
    assert grads[0].dtype == torch.float32
    assert_near(*grads, 1e-2)


def test_in_place_reuses_the_logits_memory(device):
    source, target = make(8, 100, device=device)
    logits = source * 2
    (grad,) = torch.autograd.grad(cross_entropy(logits, target, inplace_backward=True), logits)
    assert grad.data_ptr() == logits.data_ptr()


def test_in_place_raises_if_autograd_still_needs_the_logits(device):
    source, target = make(8, 100, device=device)
    loss = cross_entropy(source.tanh(), target, inplace_backward=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: lambda x: checkpoint(function, x, use_reentrant=False),
        lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
    ],
    ids=["checkpoint", "compile"],
)
def test_in_place_steps_aside_where_versions_are_not_checked(wrap, device):
    source, target = make(8, 100, device=device)
    loss = wrap(lambda x: cross_entropy(x.tanh(), target, inplace_backward=True))(source)
    expected = reference.cross_entropy(source.tanh(), target)
    assert_near(*(torch.autograd.grad(value, source)[0] for value in (loss, expected)))


@pytest.mark.parametrize("row_stride", [0, 10])
def test_in_place_steps_aside_for_overlapping_rows(row_stride, device):
    source, _ = make(200, device=device)
    logits, target = source.as_strided((4, 100), (row_stride, 1)), torch.arange(4, device=device)
    assert_matches_reference(logits, target, inplace_backward=True)


def test_the_module_passes_on_every_option(device):
    logits, target = make(12, 50, device=device)
    target[0] = 3
    options = {"ignore_index": 3, "reduction": "none", "label_smoothing": 0.1, "z_loss": 0.1}
    options |= {"softcap": 4.0, "logit_scale": 2.0, "inplace_backward": True}
    module = CrossEntropyLoss(torch.rand(50), **options).to(device)
    assert list(module.state_dict()) == ["weight"]
    loss = module(logits, target)
    assert torch.equal(loss, cross_entropy(logits, target, weight=module.weight, **options))
    assert torch.autograd.grad(loss.sum(), logits)[0].data_ptr() == logits.data_ptr()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reduction", "avg"),
        ("label_smoothing", 1.5),
        ("label_smoothing", math.nan),
        ("z_loss", -1),
        ("softcap", 0),
        ("logit_scale", math.inf),
    ],
)
def test_bad_options(name, value):
    with pytest.raises(ValueError, match=f"{name} is '?{value}'?, expected"):
        cross_entropy(*make(2, 5, device="cpu"), **{name: value})


@pytest.mark.parametrize("bad", [-1, 5])
def test_a_bad_target_on_the_host(bad):
    with pytest.raises(IndexError, match=f"target is {bad} at token 1, expected .* 0 to 4"):
        cross_entropy(torch.zeros(2, 5), torch.tensor([0, bad]))


@pytest.mark.gpu
def test_a_graph_follows_the_number_of_ignored_tokens():
    logits, target = make(64, 500, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = cross_entropy(logits, target)
        (grad,) = torch.autograd.grad(loss, logits)
    for ignored in (10, 40, 64):
        target[:ignored] = -100
        graph.replay()
        eager = logits.detach().requires_grad_()
        expected = cross_entropy(eager, target)
        assert torch.equal(loss, expected)
        assert torch.equal(grad, torch.autograd.grad(expected, eager)[0])


@pytest.mark.gpu
@pytest.mark.huge
def test_a_whole_batch_past_2_to_the_31_equals_its_slices():
    logits = torch.randn(18423, 131072, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    target = torch.randint(131072, (18423,), device="cuda")
    loss = cross_entropy(logits, target, reduction="none")
    (grad,) = torch.autograd.grad(loss.sum(), logits)
    for start in range(0, 18423, 4096):
        rows = slice(start, start + 4096)
        part = logits[rows].detach().requires_grad_()
        part_loss = cross_entropy(part, target[rows], reduction="none")
        assert torch.equal(part_loss, loss[rows])
        assert torch.equal(torch.autograd.grad(part_loss.sum(), part)[0], grad[rows])
