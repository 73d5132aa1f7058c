"""What is particular to Hopper, where some passes run inside their products."""

import math
from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from onepass._native import _C
from onepass.losses import linear_divergence, linear_token_logprobs, linear_topk
from support import assert_near, in_own_process
from tests.distillation import reference
from tests.distillation.cases import EVERY_OPTION, assert_finds_the_top, make_head, make_heads
from tests.losses.heads import step

pytestmark = pytest.mark.gpu

# It keeps none of 28 million logits or more, and is about the least that the fused backward takes.
CAP = {"max_workspace_bytes": 2**25}
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}
BETAS = [0.0, 0.05, 0.3, 0.5, 1.0]  # one for each kind of formula

capped = partial(linear_divergence, **CAP)


@pytest.fixture(autouse=True)
def _needs_the_fused_head():
    if not _C.has_fused_head(torch.cuda.current_device()):
        pytest.skip("needs a Hopper GPU, and a build with CUTLASS")


def in_float64(value):
    if not torch.is_tensor(value) or not value.is_floating_point():
        return value
    return value.detach().double().requires_grad_(value.requires_grad)


def assert_exact(*tensors, **options):
    assert_same(linear_divergence, *tensors, **{"reduction": "none", "cap": CAP} | options)


def assert_same(function, *tensors, cap=None, loss_tolerance=None, **options):
    loss, *gradients = step(function, *tensors, **cap or {}, **options)
    options = {name: in_float64(value) for name, value in options.items()}
    wanted, *expected = step(
        getattr(reference, function.__name__), *map(in_float64, tensors), **options
    )
    assert_near(loss, wanted, loss_tolerance)
    for gradient, of_reference in zip(gradients, expected, strict=True):
        assert_near(gradient, of_reference, 4e-3)


def names_of_kernels():
    tensors, _ = make_heads(1500, 64, classes=20_003, **ON_GPU)
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        capped(*tensors).backward()
        linear_topk(*tensors[2:], 8)
        linear_token_logprobs(*tensors[2:], torch.arange(3000, device="cuda").view(-1, 2))
        torch.cuda.synchronize()
    return " ".join(event.key for event in recorded.key_averages())


def test_the_fused_kernels_run_and_no_other_passes_over_logits():
    names = in_own_process(names_of_kernels)
    assert "StoringEpilogue" in names
    assert "StudentEpilogue" in names
    assert "BoxesEpilogue" in names
    assert "PickingEpilogue" in names
    assert not any(name in names for name in ("write_segments", "sum_boxes", "run_held_rows"))


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize(
    "shape", [(1, 8, 2), (3, 24, 193), (700, 61, 9001), (130, 72, 150_001)], ids=str
)
def test_forward_alone_matches_float64(shape, beta):
    tokens, width, classes = shape
    tensors, options = make_heads(tokens, width, classes=classes, **ON_GPU)
    mask = torch.arange(tokens, device="cuda") % 5 != 1
    options |= EVERY_OPTION | {"cross_entropy_weight": 0, "mask": mask, "beta": beta}
    options["reduction"] = "none"
    with torch.no_grad():
        loss, entropy = linear_divergence(*tensors, return_entropy=True, **options)
        exact = [in_float64(each) for each in tensors]
        options = {name: in_float64(value) for name, value in options.items()}
        assert_near(loss, reference.linear_divergence(*exact, **options))
        own = ("linear_bias", "temperature", "softcap", "logit_scale")
        logprobs = reference.logprobs_of(*exact[:2], **{name: options[name] for name in own})
        assert_near(entropy, -(logprobs.exp() * logprobs).sum(-1) * mask)


@pytest.mark.parametrize("beta", BETAS)
def test_a_backward_with_no_room_to_fuse_is_precise_at_every_distance(beta):
    """The heads are the identity. The teacher's is there twice, to add a little to each logit."""
    student = (3 * torch.randn(256, 1024)).clamp(-15, 15).to(**ON_GPU)
    noise = torch.randn(256, 1024) * torch.logspace(-5, 1, 256)[:, None]
    noise = ((noise * 2**20).round() / 2**20).to(**ON_GPU)  # so that float32 holds each sum
    head = torch.eye(1024, **ON_GPU)
    teacher = torch.cat([student, noise], 1), head.repeat(1, 2)
    exact = in_float64(student.requires_grad_())
    options = {"beta": beta, "reduction": "none", "max_workspace_bytes": 2**21}
    loss = linear_divergence(student, head, *teacher, **options)
    wanted = reference.without_cancellation(exact, exact.detach() + noise, beta)
    gradient, of_wanted = torch.autograd.grad([loss.sum(), wanted.sum()], [student, exact])
    assert ((gradient - of_wanted).norm(dim=-1) / of_wanted.norm(dim=-1)).max() < 2**-8 + 1e-3
    assert (loss / wanted - 1).abs().max() < 1e-3


@pytest.mark.huge
def test_forward_alone_past_two_to_the_31_logits():
    tensors, _ = make_heads(61, 64, classes=50_264, **ON_GPU)
    block, head, teacher_block, teacher_head = (each.detach() for each in tensors)
    copies = 2**31 // (61 * 50_264) + 2
    many = [each.repeat(copies, 1, 1) for each in (block, teacher_block)]
    options = {"beta": 0.5, "reduction": "none", "max_workspace_bytes": 2**35}
    loss = linear_divergence(many[0], head, many[1], teacher_head, **options)
    expected = linear_divergence(block, head, teacher_block, teacher_head, **options)
    assert_near(loss, expected.expand_as(loss))


def test_a_nan_stays_in_its_tokens_divergence():
    tensors, _ = make_heads(300, 64, classes=2003, **ON_GPU)
    with torch.no_grad():
        tensors[0][7] = tensors[2][299] = math.nan
        loss = linear_divergence(*tensors, reduction="none")
    assert loss.isnan().nonzero().flatten().tolist() == [7, 299]


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(("classes", "cap"), [(128_256, 2**28), (50_257, 2**25), (100, 2**22)])
def test_the_workspace_stays_within_its_cap_in_forward_alone(classes, cap, is_masked):
    tensors, _ = make_heads(8192, 512, classes=classes, **ON_GPU)
    mask = torch.rand(8192, device="cuda") < 0.9 if is_masked else None
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        linear_divergence(*tensors, mask=mask, max_workspace_bytes=cap)
    assert torch.cuda.max_memory_allocated() - before <= cap


@pytest.mark.parametrize("has_options", [False, True], ids=["plain", "options"])
@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize(
    "shape", [(1500, 64, 20_003), (300, 61, 100_000), (9000, 264, 4001)], ids=str
)
def test_backward_matches_float64(shape, beta, has_options):
    tokens, width, classes = shape
    tensors, options = make_heads(tokens, width, classes=classes, **ON_GPU)
    options |= EVERY_OPTION | {"mask": torch.rand(tokens, device="cuda") + 0.5}
    options["target"] = torch.randint(classes, (tokens,), device="cuda")
    options["target"][:9] = -100
    options["target"][9:11] = torch.tensor([0, classes - 1])
    cap = {"max_workspace_bytes": 2**25 + 2**21}
    assert_exact(*tensors, cap=cap, beta=beta, **(options if has_options else {}))


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_some_classes_are_kept_and_a_transposed_teacher_is_copied(beta):
    (*tensors, teacher_head), biases = make_heads(3000, 64, classes=20_003, **ON_GPU)
    cap = {"max_workspace_bytes": 2**27}
    assert_exact(*tensors, teacher_head.T.contiguous().T, cap=cap, beta=beta, **biases)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_a_student_at_its_teacher_and_one_rounding_from_it(beta):
    hidden, head, bias = make_head(1500, 64, classes=20_003, **ON_GPU)
    teacher = hidden.detach(), head.detach().clone()
    options = {"linear_bias": bias, "teacher_bias": bias.detach(), "beta": beta}
    caps = {"softcap": 7.0, "teacher_softcap": 7.0, "temperature": 0.7}
    assert not any(each.any() for each in step(capped, hidden, head, *teacher, **options, **caps))
    teacher[1][:, 0] *= 1 + 2**-6
    assert_exact(hidden, head, *teacher, normalizer=1e-3, loss_tolerance=1e-3, **options)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_classes_that_a_bias_rules_out(beta):
    tensors, biases = make_heads(1500, 64, classes=20_003, **ON_GPU)
    for bias in biases.values():
        bias.detach()[5000:9000] = -math.inf
    biases["linear_bias" if beta else "teacher_bias"].detach()[:40] = -math.inf
    assert_exact(*tensors, beta=beta, **biases)


def test_an_infinite_reverse_divergence_has_no_gradient():
    tensors, biases = make_heads(1500, 64, classes=20_003, **ON_GPU)
    biases["teacher_bias"][7] = -math.inf
    loss, *gradients = step(capped, *tensors, beta=1.0, **biases)
    assert loss == math.inf
    assert not any(each.any() for each in gradients)


def test_a_captured_backward_follows_the_mask():
    tensors, _ = make_heads(1500, 64, classes=20_003, **ON_GPU)
    mask = torch.ones(1500, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(capped, *tensors, mask=mask, beta=0.5)
    mask[::3] = 0
    tensors[2][::3] = math.nan
    graph.replay()
    expected = step(linear_divergence, *tensors, mask=mask, beta=0.5)
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted, 6e-3)


@pytest.mark.parametrize("cap", [None, 2**24, 2**22], ids=["all kept", "some", "none"])
@pytest.mark.parametrize(
    "case", ["crowded", "a class far above", "the first are impossible", "a small rest", "no rest"]
)
def test_picks_wherever_they_and_the_maximum_lie(case, cap):
    hidden, head, bias = make_head(700, 64, classes=9001, **ON_GPU)
    picks = torch.randint(-1, 9001, (700, 40), device="cuda")
    picks[:, :2] = torch.tensor([0, 9000])
    if case == "crowded":  # with repeats, across the edges of boxes and tiles
        picks[:, 2:] = torch.randint(170, 210, (700, 38))
    elif case == "a class far above":  # for a few tokens, in some of the strips
        hidden.detach()[:, 0] = head.detach()[:, 0] = 0
        hidden.detach()[[3, 600], 0] = 10
        head.detach()[7777, 0] = 20
    elif case == "the first are impossible":
        bias.detach()[:1000] = -math.inf
        picks = picks.clamp(min=1000)
    elif case == "a small rest":
        bias.detach()[[0, 9000]] = 100
    else:
        bias.detach()[1:9000] = -math.inf
        picks = picks[:, :2]
    options = {"linear_bias": bias, "cap": {"max_workspace_bytes": cap}}
    assert_same(linear_token_logprobs, hidden, head, picks, **options)


def test_a_nan_stays_in_its_tokens_picks():
    hidden, head, _ = make_head(300, 64, classes=2003, **ON_GPU)
    hidden.detach()[299] = math.nan
    logprobs = linear_token_logprobs(hidden, head, torch.randint(2003, (300, 3), device="cuda"))
    assert logprobs[299].isnan().all()
    assert logprobs[:299].isfinite().all()


def test_every_kernel_at_a_size_that_a_sanitizer_can_follow():
    hidden, head, bias = make_head(130, 72, classes=2003, learns=False, **ON_GPU)
    assert_finds_the_top(hidden, head, bias, 9, max_workspace_bytes=400_000)
    bias[1500] = 50
    picks = torch.randint(-1, 2003, (130, 9), device="cuda")
    assert_same(linear_token_logprobs, hidden.requires_grad_(), head, picks, linear_bias=bias)
    # So wide that none is kept. Blocks of 128 classes leave no thread of torch's sum idle, and
    # initcheck reports the scratch memory that idle ones read.
    tensors, biases = make_heads(1300, 1024, classes=20 * 128 + 7, **ON_GPU)
    assert_exact(*tensors, beta=0.5, **biases)
