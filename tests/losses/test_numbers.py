"""The losses' real-valued options as tensors, and as numbers that change under torch.compile."""

import math
from functools import partial

import pytest
import torch

from onepass import losses
from support import as_float64, assert_near
from tests.losses import reference as loss_reference

LOSS = {"logit_scale": 0.7, "softcap": 3.0, "label_smoothing": 0.2, "z_loss": 0.01}
LOGPROBS = {"logit_scale": -0.7, "softcap": 3.0, "temperature": 0.8}


def make(device, dtype=torch.float32, classes=1003):
    """Logits that every dtype holds exactly."""
    hidden, head = torch.randint(-2, 3, (3, 40, 16)), torch.randint(-2, 3, (classes, 16)) / 4
    target = torch.randint(classes, (3, 40), device=device)
    target[:, 3:9] = -100
    return hidden.to(device, dtype), head.to(device, dtype), target


def total_of(results):
    out = torch.stack(results) if isinstance(results, tuple) else results
    return (out * (1 + torch.arange(out.numel()).view(out.shape) % 3).to(out)).sum()


def reference_loss(logits, target, label_smoothing=0.0, logit_scale=1.0, **options):
    """torch takes the smoothing as a number, and the loss is linear in it."""
    loss = partial(loss_reference.cross_entropy, logits * logit_scale, target, **options)
    return torch.lerp(loss(), loss(label_smoothing=1.0), torch.as_tensor(label_smoothing).double())


def assert_learns(function, reference, tensors, numbers, exact_logits=lambda logits: logits):
    """`tensors` ends in the target."""
    *leaves, target = tensors
    learnt = {name: torch.tensor(value).to(target.device) for name, value in numbers.items()}
    exact = {name: as_float64(value) for name, value in learnt.items()}
    exact_leaves = [as_float64(leaf) for leaf in leaves]
    total = total_of(function(*tensors, **{k: v.requires_grad_() for k, v in learnt.items()}))
    expected = total_of(reference(exact_logits(*exact_leaves), target.cpu(), **exact))
    total.backward()
    expected.backward()
    assert_near(total, expected)
    for name, value in learnt.items():
        assert_near(value.grad, exact[name].grad, 1e-4)
    for leaf, wanted in zip(leaves, exact_leaves, strict=True):
        if leaf.requires_grad:
            assert_near(leaf.grad, wanted.grad, 2e-5 if leaf.dtype == torch.float32 else 1e-2)
            leaf.grad = None


def without_cap(numbers):
    return {name: value for name, value in numbers.items() if name != "softcap"}


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("numbers", [LOSS, without_cap(LOSS), {"logit_scale": 0.0}], ids=str)
def test_cross_entropy_gives_their_gradients(numbers, reduction, device, dtype):
    hidden, head, target = make(device, dtype)
    weight = 0.5 + torch.rand(1003)
    for is_frozen, in_place in ((True, False), (False, False), (False, True)):
        ours = {"weight": weight.to(device), "inplace_backward": in_place}
        assert_learns(
            partial(losses.cross_entropy, reduction=reduction, **ours),
            partial(reference_loss, reduction=reduction, weight=weight.double()),
            [(hidden @ head.T).requires_grad_(not is_frozen), target],
            numbers,
        )


@pytest.mark.parametrize("numbers", [LOGPROBS, without_cap(LOGPROBS)], ids=str)
def test_logprobs_give_their_gradients(numbers, device, dtype):
    hidden, head, target = make(device, dtype)
    function = partial(losses.token_logprobs, return_entropy=True)
    assert_learns(function, loss_reference.token_logprobs, [hidden @ head.T, target], numbers)


@pytest.mark.parametrize("cap", [None, 2**17, 2**15])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_linear_losses_give_their_gradients(is_frozen, cap, device, dtype):
    hidden, head, target = make(device, dtype)
    tensors = [hidden.requires_grad_(not is_frozen), head.requires_grad_(not is_frozen), target]
    loss = partial(losses.linear_cross_entropy, max_workspace_bytes=cap)
    logprobs = partial(losses.linear_token_logprobs, max_workspace_bytes=cap, return_entropy=True)
    product = torch.nn.functional.linear
    assert_learns(loss, reference_loss, tensors, without_cap(LOSS), product)
    assert_learns(logprobs, loss_reference.token_logprobs, tensors, LOGPROBS, product)


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_logits_do_not_spoil_the_scale(mask, softcap, device):
    logits, target = torch.randn(8, 100, device=device), torch.randint(50, (8,), device=device)
    scale = torch.tensor(0.7, device=device, requires_grad=True)
    loss = partial(losses.cross_entropy, target=target, logit_scale=scale, softcap=softcap)
    (expected,) = torch.autograd.grad(loss(logits[:, :50]), scale)
    logits[:, 50:] = mask
    assert_near(torch.autograd.grad(loss(logits), scale)[0], expected)


def test_a_shared_offset_does_not_reach_the_scale(device):
    logits = 128.0 * torch.randint(8, (8, 100), device=device)
    target = torch.randint(100, (8,), device=device)
    scale = torch.tensor(0.007, device=device, requires_grad=True)
    loss = partial(losses.cross_entropy, target=target, logit_scale=scale, label_smoothing=0.1)
    assert_near(*(torch.autograd.grad(loss(logits + add), scale)[0] for add in (2.0**30, 0)))


def test_clip_learns_its_scale_in_a_module(device):
    features = torch.nn.functional.normalize(torch.randn(32, 16, device=device))
    loss = losses.LinearCrossEntropyLoss(logit_scale=torch.nn.Parameter(torch.ones(1))).to(device)
    optimizer = torch.optim.SGD(loss.parameters(), lr=2.0)
    for _ in range(20):
        optimizer.zero_grad()
        value = loss(features, features, torch.arange(32, device=device))
        value.backward()
        optimizer.step()
    assert loss.logit_scale > 5
    assert value < 0.2


def test_tensors_give_the_bits_that_numbers_do(device):
    hidden, head, target = make(device)
    for place, dtype in ((device, torch.float32), ("cpu", torch.float64)):
        tensors = {k: torch.tensor([v], device=place, dtype=dtype) for k, v in LOGPROBS.items()}
        logprobs = partial(losses.linear_token_logprobs, hidden, head, target)
        assert torch.equal(logprobs(**tensors), logprobs(**LOGPROBS))


@pytest.mark.parametrize(
    ("name", "value"),
    [("label_smoothing", 1.5), ("z_loss", -1.0), ("softcap", 0.0), ("logit_scale", math.inf)],
)
def test_a_tensor_out_of_range(name, value, device):
    hidden, head, target = make(device)
    option = {name: torch.tensor(value, device=device, requires_grad=True)}
    if device == "cuda":
        assert losses.linear_cross_entropy(hidden, head, target, **option).isnan()
    else:
        with pytest.raises(ValueError, match=f"{name} is {value:g}, expected"):
            losses.linear_cross_entropy(hidden, head, target, **option)


@pytest.mark.parametrize("name", ["weight", "token_weight", "normalizer"])
def test_what_gets_no_gradient_is_refused(name):
    hidden, head, target = make("cpu")
    shape = {"weight": [1003], "token_weight": target.shape, "normalizer": []}[name]
    option = {name: torch.ones(shape, requires_grad=True)}
    with pytest.raises(ValueError, match=f": {name} requires a gradient"):
        losses.linear_cross_entropy(hidden, head, target, **option)


def every_number(hidden, head, target, number, count):
    logits, half = hidden @ head.T, number / 2
    loss = {"label_smoothing": half, "z_loss": half, "softcap": count, "logit_scale": number}
    return (
        losses.cross_entropy(logits, target, **loss)
        + losses.linear_cross_entropy(hidden, head, target, normalizer=count, **loss)
        + losses.linear_cross_entropy(hidden, head, target, normalizer=number)
        + losses.token_logprobs(logits, target, temperature=number).mean()
        + losses.linear_token_logprobs(hidden, head, target, temperature=number).mean()
    )


@pytest.mark.parametrize(
    ("backend", "dynamic", "kind", "compilations"),
    [
        ("inductor", True, float, 1),
        ("aot_eager", None, torch.tensor, 1),
        # By default torch compiles for a number's first value, and then once for any value.
        ("aot_eager", None, float, 2),
    ],
)
def test_changing_numbers_do_not_recompile(backend, dynamic, kind, compilations, device):
    hidden, head, target = make(device, classes=50)
    hidden.requires_grad_()
    torch._dynamo.reset()
    compiled = torch.compile(every_number, backend=backend, dynamic=dynamic, fullgraph=True)
    for call, number in enumerate([1.0, 0.9, 0.7, 1.3, 0.5]):
        count = 7 + call if kind is float else kind(7 + call)
        with torch._dynamo.config.patch(error_on_recompile=call >= compilations):
            actual = compiled(hidden, head, target, kind(number), count)
        expected = every_number(hidden, head, target, kind(number), count)
        assert_near(actual, expected)
        assert_near(*(torch.autograd.grad(loss, hidden)[0] for loss in (actual, expected)))


def test_a_compiled_loss_still_refuses_a_bad_number(device):
    hidden, head, target = make(device)
    torch._dynamo.reset()
    compiled = torch.compile(losses.linear_token_logprobs, backend="aot_eager", dynamic=True)
    compiled(hidden, head, target, temperature=0.5)
    with pytest.raises(Exception, match="temperature is -0.5, expected"):  # noqa: RUF043
        compiled(hidden, head, target, temperature=-0.5)


@pytest.mark.gpu
def test_a_graph_follows_a_learnt_scale():
    hidden, head, target = make("cuda")
    scale = torch.tensor(0.7, device="cuda")

    def run():
        leaf = scale.detach().requires_grad_()
        loss = losses.linear_cross_entropy(hidden, head, target, logit_scale=leaf)
        return loss.detach(), *torch.autograd.grad(loss, leaf)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    for value in (0.3, 1.1):
        scale.fill_(value)
        graph.replay()
        torch.testing.assert_close(results, run())
