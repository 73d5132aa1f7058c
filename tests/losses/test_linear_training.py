"""The linear loss in a training loop: half precision, checkpoints, graphs and memory."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from onepass.losses import LinearCrossEntropyLoss, linear_cross_entropy, linear_token_logprobs
from support import TOLERANCE, assert_near, product_tolerance
from tests.losses import reference
from tests.losses.heads import (
    KEEPS_GRADIENT,
    KEEPS_LOGITS,
    KEEPS_SUMS,
    Plans,
    assert_matches_reference,
    cap_for,
    expected_step,
    is_fused,
    make,
    step,
    widened,
)


def test_half_gradients_are_rounded_once(batch):
    """A second rounding, or a sum in bfloat16, would give 2.3e-3 or more.

    The fused head does round once more, since it scales an operand and a product by rows.
    """
    tensors, cap = batch(torch.bfloat16, ignored=0.1)
    actual = step(linear_cross_entropy, *tensors, upstream=1 / 3, **cap)
    for result, expected in zip(actual, expected_step(*tensors, upstream=1 / 3), strict=True):
        assert_near(result, expected, 3.5e-3 if is_fused(tensors[0]) else 2e-3)


@pytest.mark.parametrize("hidden_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_float32_parameters_under_autocast(hidden_dtype, batch, device):
    (hidden, head, target), cap = batch(ignored=0.1)
    hidden = hidden.detach().to(hidden_dtype).requires_grad_()
    bias = torch.randn(1003, device=device, requires_grad=True)
    with torch.autocast(device, dtype=torch.bfloat16):
        actual = step(linear_cross_entropy, hidden, head, target, linear_bias=bias, **cap)
    assert [grad.dtype for grad in actual[1:]] == [hidden_dtype, torch.float32, torch.float32]
    expected = expected_step(hidden, head, target, linear_bias=bias)
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted, 1.5 * TOLERANCE[torch.bfloat16])  # as in product_tolerance
    # A GPU multiplies in autocast's dtype, and a CPU always in float32.
    assert ((actual[2].cpu() - expected[2]).norm() > 1e-4 * expected[2].norm()) == (
        device == "cuda"
    )


@pytest.mark.parametrize("cap", [None, 2**20])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_scale_rescues_small_float16_gradients(reduction, cap, device):
    hidden = torch.ones(1024, 8, device=device, dtype=torch.float16)
    # Every class but the first has a probability of about 2^-26, which float16 cannot hold.
    head = hidden.new_zeros(4096, 8).index_fill(0, torch.tensor(0, device=device), 2.25)
    target = torch.zeros(1024, dtype=torch.int64, device=device)
    loss = linear_cross_entropy(
        hidden, head.requires_grad_(), target, reduction=reduction, max_workspace_bytes=cap
    )
    (grad,) = torch.autograd.grad(loss.mean() * 2**16, head)
    assert_near(grad[1:], torch.full((4095, 8), 2**16 * math.exp(-18)), 2e-3)


def test_large_weights_do_not_overflow_float16(device):
    tensors = make(20, 8, classes=50, device=device, dtype=torch.float16)
    heavy = {"weight": torch.full((50,), 1e4).to(device), "token_weight": 1e4 * tensors[2] + 1}
    assert_matches_reference(*tensors, reduction="sum", z_loss=10.0, upstream=1e-9, **heavy)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_statistics(softcap, batch, dtype):
    (hidden, head, target), cap = batch(dtype, ignored=0.2)
    # Small whole numbers: every dtype finds the same logits, and many of them tie.
    hidden, head = (
        torch.randint_like(leaf, -1, 2).mul(scale).requires_grad_()
        for leaf, scale in ((hidden, 1), (head, 0.25))
    )
    logits, is_kept = hidden.double() @ head.double().T, target != -100
    last_best = 1002 - logits.flip(-1).argmax(-1)
    target = torch.where(is_kept, torch.where(target % 2 == 0, logits.argmax(-1), last_best), -100)
    options = {"z_loss": 0.01, "softcap": softcap}
    loss, stats = linear_cross_entropy(hidden, head, target, return_stats=True, **options, **cap)

    assert stats.tokens == is_kept.sum()
    assert stats.correct == (logits.argmax(-1) == target).sum() < is_kept.sum()
    entropy = reference.token_logprobs(logits, target, softcap=softcap)[1]
    assert_near(stats.entropy, entropy[is_kept].mean())
    assert_near(stats.z_loss, loss - reference.cross_entropy(logits, target, softcap=softcap), 1e-4)
    assert not any(value.requires_grad for value in stats)
    expected = step(linear_cross_entropy, hidden, head, target, upstream=64.0, **options, **cap)
    assert_near(torch.autograd.grad(64 * loss, head)[0], expected[2])


def test_the_module_passes_on_every_option(device):
    hidden, head, target = make(2, 9, 8, classes=50, device=device)
    options = {"ignore_index": 3, "reduction": "sum", "label_smoothing": 0.1, "z_loss": 0.1}
    options |= {"softcap": 4.0, "logit_scale": 2.0, "shift": 1, "return_stats": True}
    extras = {"linear_bias": head[:, 0], "token_weight": target % 3, "normalizer": 5}
    module = LinearCrossEntropyLoss(torch.rand(50), max_workspace_bytes=2**14, **options).to(device)
    assert list(module.state_dict()) == ["weight"]
    expected = linear_cross_entropy(hidden, head, target, weight=module.weight, **options, **extras)
    torch.testing.assert_close(module(hidden, head, target, **extras), expected)


def test_a_head_stored_transposed_and_tied_to_the_embedding(device, dtype):
    table = torch.randn(16, 200).div(4).to(device, dtype).requires_grad_()
    tokens = torch.randint(200, (2, 30), device=device)

    def tied(function, table):
        return function(table.T[tokens.to(table.device)], table.T, tokens.to(table.device), shift=1)

    expected = step(partial(tied, reference.linear_cross_entropy), widened(table))
    for result, wanted in zip(
        step(partial(tied, linear_cross_entropy), table), expected, strict=True
    ):
        assert_near(result, wanted, 2 * product_tolerance(table, result))


def test_checkpointing_and_offloading(batch):
    tensors, cap = batch(ignored=0.2)
    loss = partial(linear_cross_entropy, **cap)
    expected = step(loss, *tensors)
    torch.testing.assert_close(
        step(partial(checkpoint, loss, use_reentrant=False), *tensors), expected
    )
    with torch.autograd.graph.save_on_cpu():
        torch.testing.assert_close(step(loss, *tensors), expected)


def test_one_compiled_graph_serves_every_strategy_and_count(device):
    def loss(hidden, head, target, normalizer):
        cap = cap_for(KEEPS_SUMS, head)
        return linear_cross_entropy(
            hidden, head, target, shift=1, normalizer=normalizer, max_workspace_bytes=cap
        )

    with Plans() as plans:
        for length in (30, 500, 3000):
            loss(*make(5, length, 16, classes=1003, device=device), 1)
    assert plans.strategies == [KEEPS_GRADIENT, KEEPS_SUMS, KEEPS_LOGITS]
    # The second round takes its graphs from Inductor's cache, and their guards along with them.
    for _ in range(2):
        torch._dynamo.reset()
        compiled = torch.compile(loss, fullgraph=True, dynamic=True)
        with (
            torch._dynamo.config.patch(error_on_recompile=True),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            for length, ignored in ((30, 0.0), (500, 0.5), (3000, 0.1), (40, 1.0)):
                tensors = make(5, length, 16, classes=1003, device=device, ignored=ignored)
                actual, expected = (step(each, *tensors, length + 7) for each in (compiled, loss))
                torch.testing.assert_close(actual, expected)


def test_the_public_operator_passes_opcheck(device):
    hidden, head, target = make(2, 9, 8, classes=50, device=device, ignored=0.2)
    settings = -100, "mean", 0.1, 0.0, None, 1.0, 1.0, False, True, False, "", 0, 0
    args = hidden, head, None, target, None, None, None, None, 1, None, *settings
    outcomes = torch.library.opcheck(torch.ops.onepass.linear_cross_entropy.default, args)
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shift": -1}, ValueError, "shift is -1, expected 0 up to"),
        ({"shift": 4}, ValueError, r"shift is 4, expected .* \[2, 3\]"),
        ({"max_workspace_bytes": 100}, ValueError, r"is 100, expected at least \d+"),
        ({"token_weight": torch.ones(6)}, ValueError, r"token_weight .* expected \[2, 3\] like"),
        ({"token_weight": torch.ones(2, 3).requires_grad_()}, ValueError, "requires a gradient"),
        ({"normalizer": torch.ones(2)}, ValueError, "normalizer .* expected a single element"),
        ({"weight": torch.ones(4)}, ValueError, r"weight has shape \[4\], expected \[5\]"),
        ({"reduction": "avg"}, ValueError, "reduction is 'avg'"),
        ({"shard_sizes": [5]}, ValueError, "shard_sizes needs a process_group"),
        ({"process_group": -100}, TypeError, "process_group is -100, expected a group"),
        ({"ignore_index": 0}, IndexError, "target is -100 at token 4, expected .* 0 to 4"),
    ],
)
def test_bad_options(options, error, message):
    hidden, head, target = make(2, 3, 8, classes=5, device="cpu")
    target[1, 1] = -100
    with pytest.raises(error, match=message):
        linear_cross_entropy(hidden, head, target, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_graph_follows_the_number_of_ignored_tokens(batch):
    (hidden, head, target), cap = batch(torch.bfloat16)
    run = partial(step, linear_cross_entropy, hidden, head, target, shift=1, **cap)
    graph = torch.cuda.CUDAGraph()
    run()
    with torch.cuda.graph(graph):
        results = run()
    for ignored in (0, 10, 400, 500):
        target[:, :ignored] = -100
        hidden.detach()[:, : max(ignored - 1, 0)] = math.nan
        graph.replay()
        for result, expected in zip(results, run(), strict=True):
            assert_near(result, expected)


@pytest.mark.gpu
def test_compiled_graphs_follow_the_number_of_ignored_tokens():
    def loss(hidden, head, target):
        return 2 * linear_cross_entropy(hidden.sin(), head, target)

    torch._dynamo.reset()
    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
    for ignored in (0.5, 0.5, 0.5, 0.0, 0.9, 0.2):
        tensors = make(300, 16, classes=1003, device="cuda", ignored=ignored)
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(step(compiled, *tensors), step(loss, *tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [None, 2**29, 2**27])
def test_products_large_enough_for_their_own_kernels(cap):
    hidden, head, target = make(6000, 520, classes=50_257, device="cuda", dtype=torch.bfloat16)
    bias = torch.randn(50_257).cuda().bfloat16().requires_grad_()
    actual = step(
        linear_cross_entropy, hidden, head, target, linear_bias=bias, max_workspace_bytes=cap
    )
    hidden, head, bias = (leaf.detach().float().requires_grad_() for leaf in (hidden, head, bias))
    expected = step(reference.linear_cross_entropy, hidden, head, target, linear_bias=bias)
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted, 3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_backward_never_waits(batch):
    tensors, cap = batch(torch.bfloat16, ignored=0.3)
    step(linear_cross_entropy, *tensors, **cap)
    loss, done_sleeping = linear_cross_entropy(*tensors, **cap), torch.cuda.Event()
    torch.cuda._sleep(1_000_000_000)
    done_sleeping.record()
    loss.backward()
    assert not done_sleeping.query()


def peak_beside_gradients(function, *tensors, **options):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients = step(function, *tensors, **options)[1:]
    return torch.cuda.max_memory_allocated() - before - sum(grad.nbytes for grad in gradients)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [linear_cross_entropy, linear_token_logprobs])
@pytest.mark.parametrize("tokens", [300, 4000, 40_000])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_the_workspace_stays_within_its_cap(is_autocast, tokens, function):
    dtype = torch.float32 if is_autocast else torch.bfloat16
    hidden, head = (torch.randn(size, 512, device="cuda", dtype=dtype) for size in (tokens, 50_257))
    target = torch.randint(50_257, (tokens,), device="cuda")
    targets = target, target.masked_fill(target % 5 == 0, -100)
    for labels, mib in itertools.product(targets, (48, 128, 512, 1024)):
        tensors = hidden.requires_grad_(), head.requires_grad_(), labels
        with torch.autocast("cuda", torch.bfloat16, enabled=is_autocast):
            peak = peak_beside_gradients(function, *tensors, max_workspace_bytes=mib * 2**20)
        assert peak <= mib * 2**20


@pytest.mark.gpu
def test_a_shift_copies_nothing():
    tensors = make(4, 512, 4096, classes=1000, device="cuda", dtype=torch.bfloat16)
    plain, shifted = (
        peak_beside_gradients(linear_cross_entropy, *tensors, shift=n) for n in (0, 1)
    )
    assert shifted <= plain + 2**20 < tensors[0].nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_sum_that_cublas_splits_keeps_its_last_terms(dtype):
    for tokens in (size + more for size in range(1024, 9000, 64) for more in (1, 3)):
        hidden, head, target = make(tokens, 64, classes=192, device="cuda", dtype=dtype)
        hidden.detach()[:-1] = 0
        of_head = step(linear_cross_entropy, hidden, head, target, reduction="sum")[2]
        assert of_head[target[-1]].any(), tokens
