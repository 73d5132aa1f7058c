"""What is particular to the head on Hopper, whose softmax runs inside its product."""

import math
from functools import partial

import pytest
import torch

from onepass._native import _C
from onepass.losses import linear_cross_entropy, linear_token_logprobs
from support import assert_near
from tests.losses import reference
from tests.losses.heads import Plans, make, step

pytestmark = pytest.mark.gpu

GRADIENT_TOLERANCE = 3.5e-3
# For 1,700 tokens, 20,003 classes and a hidden size of 72. Unless the head is frozen, a loss for
# each token takes the middle two as the last.
WORKSPACES = {"whole": None, "halves": 55 * 2**20, "chunks": 43 * 2**20, "tiles": 2**21}

make_half = partial(make, device="cuda", dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def _needs_the_fused_head():
    if not _C.has_fused_head(torch.cuda.current_device()):
        pytest.skip("needs a Hopper GPU, and a build with CUTLASS")


@pytest.fixture(params=WORKSPACES)
def cap(request):
    return {"max_workspace_bytes": WORKSPACES[request.param]}


def in_float64(value):
    if not torch.is_tensor(value) or not value.is_floating_point():
        return value
    return value.detach().double().requires_grad_(value.requires_grad)


def expected_step(*tensors, max_workspace_bytes=None, **options):
    options = {name: in_float64(value) for name, value in options.items()}
    return step(reference.linear_cross_entropy, *map(in_float64, tensors), **options)


def assert_exact(*tensors, tolerance=GRADIENT_TOLERANCE, **options):
    loss, *gradients = step(linear_cross_entropy, *tensors, **options)
    expected_loss, *expected = expected_step(*tensors, **options)
    assert_near(loss, expected_loss)
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert_near(gradient, wanted, tolerance)


def test_the_workspaces_reach_each_strategy():
    tensors = make_half(1700, 72, classes=20_003)
    logits, head = 1700 * 20_003 * 2, tensors[1].nbytes
    kept = {}
    for name, cap in WORKSPACES.items():
        with Plans() as plans:
            linear_cross_entropy(*tensors, max_workspace_bytes=cap)
        kept[name] = plans.kept_bytes[0]
    assert kept["whole"] > logits > kept["halves"] > logits / 2 + head
    assert 3 * head > kept["chunks"] > 2 * head > kept["tiles"]


@pytest.mark.parametrize("shared", [0, 10, 30])
def test_a_direction_that_the_heads_rows_share_costs_no_accuracy(shared, cap):
    hidden, head, target = reference.real_looking_head(1700, 72, 20_003, shared, "cuda")
    assert_exact(hidden, head, target, **cap)
    assert_exact(hidden, head, target, reduction="none", **cap)
    actual = linear_token_logprobs(hidden, head, target, **cap)
    expected, _ = reference.linear_token_logprobs(hidden.double(), head.double(), target)
    assert (actual - expected).abs().max() < 1e-4


@pytest.mark.parametrize("shared", [0, 10, 30])
@pytest.mark.parametrize("scale", [1.0, -1.0])
def test_a_softcap_costs_no_accuracy(shared, scale):
    hidden, head, target = reference.real_looking_head(1700, 72, 20_003, shared, "cuda")
    options = {"softcap": 30.0, "logit_scale": scale}
    assert_exact(hidden, head, target, **options)
    expected, _ = reference.linear_token_logprobs(hidden.double(), head.double(), target, **options)
    for has_gradient in (False, True):
        with torch.set_grad_enabled(has_gradient):
            actual = linear_token_logprobs(hidden, head, target, **options)
        assert (actual - expected).abs().max() < 1e-4


def test_logits_far_past_a_softcap_count_as_the_cap():
    hidden, head, target = make_half(700, 72, classes=5003)
    bias = torch.zeros(5003).cuda().bfloat16()
    bias[[70, 1000]], bias[[300, 2000]], bias[4000:4500] = math.inf, 1e4, -math.inf
    assert_exact(hidden, head, target, linear_bias=bias.requires_grad_(), softcap=3.0)


@pytest.mark.parametrize("tokens", [1, 64, 127, 129, 256, 257, 385, 4225])
@pytest.mark.parametrize(
    ("width", "classes"), [(8, 191), (64, 192), (65, 193), (328, 385), (1032, 13_001)]
)
def test_every_edge_of_a_tile(tokens, width, classes):
    hidden, head, target = make_half(tokens, width, classes=classes)
    target[-1] = classes - 1
    # One token's few roundings do not average out, and each can be 2^-8.
    assert_exact(hidden, head, target, tolerance=GRADIENT_TOLERANCE if tokens > 1 else 2**-7)
    with torch.no_grad():
        loss = linear_cross_entropy(hidden, head, target)
    assert_near(loss, expected_step(hidden, head, target)[0])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "names",
    [
        "linear_bias",
        "label_smoothing",
        "label_smoothing weight linear_bias",
        "label_smoothing linear_bias z_loss logit_scale",
        "softcap z_loss linear_bias token_weight",
        "softcap label_smoothing weight",
    ],
)
def test_each_option_in_each_workspace(names, reduction, cap):
    choices = {
        "linear_bias": torch.randn(20_003).cuda().bfloat16().requires_grad_(),
        "weight": 0.1 + torch.rand(20_003).cuda(),
        "token_weight": torch.rand(1700).cuda(),
        "label_smoothing": 0.2,
        "z_loss": 0.01,
        "softcap": 3.0,
        "logit_scale": -1.7,
    }
    options = {name: choices[name] for name in names.split()}
    for ignored, is_frozen in ((0.0, False), (0.02, False), (0.02, True)):
        hidden, head, target = make_half(1700, 72, classes=20_003, ignored=ignored)
        head.requires_grad_(not is_frozen)
        assert_exact(hidden, head, target, reduction=reduction, **options, **cap)


@pytest.mark.parametrize("ignored", [0.0, 0.1])
@pytest.mark.parametrize("scale", [1.0, 40.0])
def test_keeping_only_some_classes(scale, ignored):
    hidden, head, target = make_half(4000, 64, classes=50_257, ignored=ignored)
    options = {"reduction": "none", "logit_scale": scale, "max_workspace_bytes": 370 * 2**20}
    bias = torch.randn(50_257).cuda().bfloat16().requires_grad_()
    assert_exact(hidden, head, target, linear_bias=bias, label_smoothing=0.1, **options)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("gap", [50, 60, 200, 3000])
def test_a_target_far_below_the_largest_logit(gap, reduction, cap):
    hidden, head, target = make_half(1700, 72, classes=20_003)
    head.detach()[:, 0] = 0
    head.detach()[[11, 19_000], 0] = 1
    hidden.detach()[:, 0] = 0
    hidden.detach()[700:900:2, 0] = gap
    assert_exact(hidden, head, target, reduction=reduction, **cap)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_row_far_out_of_range(reduction, cap):
    tensors = make_half(1700, 72, classes=20_003)
    assert_exact(*tensors, logit_scale=50.0, reduction=reduction, **cap)


def test_a_row_of_minus_infinity_but_for_the_target(cap):
    hidden, head, target = make_half(1700, 72, classes=20_003)
    bias = torch.full((20_003,), -math.inf).cuda().bfloat16()
    bias[777] = 0
    results = step(linear_cross_entropy, hidden, head, target.fill_(777), linear_bias=bias, **cap)
    assert not any(result.any() for result in results)


def test_a_masked_target_has_an_infinite_loss_and_a_finite_gradient(cap):
    hidden, head, target = make_half(1700, 72, classes=20_003)
    bias = torch.zeros(20_003).cuda().bfloat16().index_fill(0, target[:1], -math.inf)
    loss, *gradients = step(linear_cross_entropy, hidden, head, target, linear_bias=bias, **cap)
    assert loss == math.inf
    expected = expected_step(hidden, head, target, linear_bias=bias)[1:]
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert_near(gradient, wanted, GRADIENT_TOLERANCE)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_hidden_state_spoils_only_its_own_token(value, cap):
    hidden, head, target = make_half(1700, 72, classes=20_003)
    hidden.detach()[600, 3] = value
    loss, of_hidden, _ = step(linear_cross_entropy, hidden, head, target, reduction="none", **cap)
    assert loss.isnan().nonzero().tolist() == [[600]]
    assert of_hidden.isnan().any(-1).nonzero().tolist() == [[600]]


def test_a_z_loss_that_cancels_the_other_classes_gradient():
    hidden = torch.ones(1, 8).cuda().bfloat16().requires_grad_()
    head = torch.full((2, 8), -0.125).cuda().bfloat16().requires_grad_()
    z_loss = 0.5 / (1 - math.log(2))
    assert_exact(hidden, head, torch.tensor([0]).cuda(), z_loss=z_loss)


def test_a_rescue_needs_no_wait_and_no_new_graph():
    hidden, head, target = make_half(700, 72, classes=5003)
    run = partial(step, linear_cross_entropy, hidden, head, target)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    for factor in (64, 1 / 64):
        hidden.detach()[300:305] *= factor
        graph.replay()
        for result, wanted in zip(results, expected_step(hidden, head, target), strict=True):
            assert_near(result, wanted, GRADIENT_TOLERANCE)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("entropy_weight", [None, 0.3])
def test_entropies_with_and_without_a_gradient(entropy_weight, is_frozen, cap):
    hidden, head, target = reference.real_looking_head(1700, 72, 20_003, 10, "cuda")
    head.requires_grad_(not is_frozen)

    def objective(function, *tensors):
        logprobs, entropy = function(*tensors, temperature=0.7)
        return logprobs + (entropy.detach() if entropy_weight is None else entropy_weight * entropy)

    ours = partial(linear_token_logprobs, return_entropy=True, **cap)
    actual = step(partial(objective, ours), hidden, head, target)
    exact = partial(objective, reference.linear_token_logprobs)
    expected = step(exact, in_float64(hidden), in_float64(head), target)
    assert_near(actual[0], expected[0])
    for result, wanted in zip(actual[1:], expected[1:], strict=True):
        assert_near(result, wanted, GRADIENT_TOLERANCE)


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("source", ["bias", "head"])
def test_masked_classes_add_nothing_to_an_entropy(source, mask, softcap):
    hidden, head, target = make_half(700, 72, classes=5003)
    bias = torch.zeros(5003).cuda().bfloat16()
    hidden.detach()[:, 0] = 1
    masked = bias if source == "bias" else head.detach()[:, 0]
    masked[[70, 1000]] = masked[4000:4500] = mask
    target = target.remainder(900) + 100
    options = {"linear_bias": bias, "softcap": softcap, "return_entropy": True}
    logits = hidden.double() @ head.double().T + bias
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    expected = torch.special.entr(logits.softmax(-1)).sum(-1)
    for has_gradient in (False, True):
        with torch.set_grad_enabled(has_gradient):
            assert_near(linear_token_logprobs(hidden, head, target, **options)[1], expected)


@pytest.mark.parametrize("upstream", [1e-12, 1e12])
def test_any_size_of_upstream_gradient(upstream, cap):
    tensors = make_half(1700, 72, classes=20_003)
    assert_exact(*tensors, reduction="none", upstream=upstream, logit_scale=8.0, **cap)


def test_backward_for_only_some_of_the_gradients(cap):
    hidden, head, target = make_half(1700, 72, classes=20_003)
    bias = torch.randn(20_003).cuda().bfloat16().requires_grad_()
    options = {"linear_bias": bias, "label_smoothing": 0.1}
    expected = expected_step(hidden, head, target, **options)[1:]
    loss = linear_cross_entropy(hidden, head, target, **options, **cap)
    for leaf, wanted in zip((hidden, head, bias), expected, strict=True):
        (gradient,) = torch.autograd.grad(loss, leaf, retain_graph=True)
        assert_near(gradient, wanted, GRADIENT_TOLERANCE)


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_any_dtypes_under_autocast(weight_dtype, cap):
    hidden, head, target = make_half(1700, 72, classes=20_003)
    bias = torch.randn(20_003).cuda().bfloat16()
    hidden, bias = (leaf.detach().float().requires_grad_() for leaf in (hidden, bias))
    head = head.detach().to(weight_dtype).requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        assert_exact(
            hidden, head, target, linear_bias=bias, reduction="sum", label_smoothing=0.1, **cap
        )


@pytest.mark.parametrize("needs_input", [False, True])
@pytest.mark.parametrize("ignored", [0.0, 0.5, 0.9])
def test_halves_with_fewer_tokens_than_were_planned_for(ignored, needs_input):
    hidden, head, target = make_half(1700, 72, classes=20_003, ignored=ignored)
    tensors = hidden.requires_grad_(needs_input), head, target
    loss = partial(linear_cross_entropy, max_workspace_bytes=WORKSPACES["halves"])
    torch._dynamo.reset()
    actual = step(torch.compile(loss, backend="aot_eager", dynamic=True), *tensors, upstream=0.3)
    for result, wanted in zip(actual, expected_step(*tensors, upstream=0.3), strict=True):
        assert_near(result, wanted, GRADIENT_TOLERANCE)


def test_forward_alone_stores_no_logits():
    hidden, head, target = make_half(16_384, 64, classes=151_936)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        linear_cross_entropy(hidden, head, target, label_smoothing=0.1, return_stats=True)
    assert torch.cuda.max_memory_allocated() - before <= 64 * 2**20


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((250, 392, 387), {}),
        ((256, 64, 54_000), {}),  # more tiles than blocks
        ((300, 64, 200), {"logit_scale": 60.0}),
        ((130, 72, 387), {"softcap": 3.0}),
        ((130, 72, 387), {"softcap": 3.0, "label_smoothing": 0.1}),
        ((130, 72, 387), {"max_workspace_bytes": 40_000}),
        ((1700, 16, 1003), {"max_workspace_bytes": 2_900_000, "label_smoothing": 0.1}),
        ((1700, 16, 1003), {"max_workspace_bytes": 2_200_000, "label_smoothing": 0.1}),
    ],
)
def test_every_kernel_at_a_size_that_a_sanitizer_can_follow(shape, options):
    hidden, head, target = make_half(*shape[:2], classes=shape[2], ignored=0.01)
    bias = torch.randn(shape[2]).cuda().bfloat16().requires_grad_()
    assert_exact(hidden, head, target, linear_bias=bias, **options)
