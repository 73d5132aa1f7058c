"""clip_grad_norm_ beside torch's."""

import math

import pytest
import torch

from onepass.optim import clip_grad_norm_
from support import assert_near, reversed_dims


def with_gradients(*gradients):
    weights = [torch.zeros_like(gradient) for gradient in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    return weights


@pytest.mark.parametrize("norm_type", [2, 2.0, math.inf, "inf"])
@pytest.mark.parametrize("limit", [0, 0.5, 1e6, math.inf])
def test_it_matches_torch(norm_type, limit, device, dtype):
    gradients = [torch.randn(shape).to(device, dtype) for shape in ((), (70_001,), (33, 5))]
    gradients[2] = reversed_dims(gradients[2])
    exact = with_gradients(*(gradient.double() for gradient in gradients))
    weights = [*with_gradients(*gradients, gradients[1][:0]), torch.ones(3)]
    norm = clip_grad_norm_(iter(weights), limit, norm_type, foreach=True)
    assert (norm.dtype, norm.device.type) == (torch.float32, device)
    assert_near(norm, torch.nn.utils.clip_grad_norm_(exact, limit, norm_type), 1e-6)
    for gradient, expected in zip(gradients, exact, strict=True):
        torch.testing.assert_close(gradient, expected.grad.to(dtype))


def test_mixed_dtypes_and_devices(device):
    weights = with_gradients(torch.tensor([3.0], device=device), torch.tensor([4.0]).bfloat16())
    assert clip_grad_norm_(weights, 2.5) == 5
    assert [weight.grad.item() for weight in weights] == pytest.approx([1.5, 2])
    assert clip_grad_norm_(weights[1], 10, math.inf) == 2


def test_no_gradients():
    assert clip_grad_norm_([], 1) == clip_grad_norm_(torch.ones(3), 1, math.inf) == 0
    with pytest.warns(UserWarning, match="empty generator"):
        clip_grad_norm_(torch.nn.ReLU().parameters(), 1)


@pytest.mark.parametrize("norm_type", [2, math.inf])
@pytest.mark.parametrize("value", [-math.inf, math.nan])
@pytest.mark.parametrize("position", [0, 20_000, -1])
def test_a_non_finite_gradient(norm_type, value, position, device):
    ours, theirs = (
        with_gradients(*(torch.ones(size, device=device) for size in (5, 40_003, 9))) for _ in "ab"
    )
    ours[1].grad[position] = theirs[1].grad[position] = value
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(ours, 1, norm_type, error_if_nonfinite=True)
    assert (ours[0].grad == 1).all()
    results = [
        [clip(weights, 1, norm_type), *(weight.grad for weight in weights)]
        for clip, weights in ((clip_grad_norm_, ours), (torch.nn.utils.clip_grad_norm_, theirs))
    ]
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize(
    ("odd", "pattern"), [(torch.eye(3).to_sparse(), "Sparse"), (torch.ones(3) * 1j, "complex64")]
)
def test_a_bad_gradient_is_refused_before_anything_changes(odd, pattern, device):
    weights = with_gradients(torch.ones(9, device=device), odd.to(device))
    with pytest.raises(TypeError, match=pattern):
        clip_grad_norm_(weights, 1)
    assert (weights[0].grad == 1).all()


def test_other_norms_are_refused():
    with pytest.raises(ValueError, match="norm_type is 1, expected 2 or inf"):
        clip_grad_norm_(with_gradients(torch.ones(3)), 1, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "pattern"),
    [
        ({"max_norm": -1}, ValueError, "max_norm is -1, expected 0 or more"),
        ({"max_norm": math.nan}, ValueError, "max_norm is nan"),
        ({"max_norm": None}, TypeError, "max_norm is None, expected a number"),
        ({"max_norm": torch.ones((), requires_grad=True)}, ValueError, "max_norm requires a grad"),
        ({"norm_type": None}, ValueError, "norm_type is None"),
        ({"parameters": None}, TypeError, "parameters is None"),
        ({"parameters": [torch.ones(1), None]}, TypeError, r"parameters\[1\] is None"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, pattern):
    weights = with_gradients(torch.ones(3))
    with pytest.raises(error, match=pattern):
        clip_grad_norm_(**{"parameters": weights, "max_norm": 1} | arguments)
    assert (weights[0].grad == 1).all()


def test_a_weight_that_is_listed_twice_is_refused(device):
    weights = with_gradients(torch.ones(9, device=device))
    with pytest.raises(ValueError, match="share memory"):
        clip_grad_norm_(weights * 2, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("norm_type", [2, math.inf])
def test_a_graph_clips_each_replay(norm_type):
    weights = with_gradients(*torch.ones(900, 9, device="cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        norm = clip_grad_norm_(weights, 1, norm_type)
    for value in 2, 3:
        for weight in weights:
            weight.grad.fill_(value)
        graph.replay()
        length = 90 if norm_type == 2 else 1
        assert (norm.item(), weights[-1].grad[0].item()) == pytest.approx(
            (length * value, 1 / length)
        )
