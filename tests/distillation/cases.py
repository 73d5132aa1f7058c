"""Heads for these tests, and their comparison with the reference."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from onepass.losses import linear_topk
from support import assert_near, product_tolerance
from tests.distillation import reference
from tests.losses.heads import step, widened

EVERY_OPTION = {
    "temperature": 1.6,
    "softcap": 6.0,
    "logit_scale": 0.8,
    "teacher_softcap": 9.0,
    "teacher_logit_scale": -1.2,
    "cross_entropy_weight": 0.4,
}


def make_head(*shape, classes, device, dtype=torch.float32, learns=True):
    """Hidden states, a weight and a bias. The logits have a standard deviation of about 2."""
    width = shape[-1]
    tensors = torch.randn(shape), 2 * torch.randn(classes, width) / math.sqrt(width)
    return [
        tensor.to(device, dtype).requires_grad_(learns)
        for tensor in (*tensors, torch.randn(classes))
    ]


def make_heads(*shape, classes, device, dtype=torch.float32, teacher_classes=None):
    """The four tensors, and the biases as options."""
    where = {"device": device, "dtype": dtype}
    hidden, head, bias = make_head(*shape, classes=classes, **where)
    *teacher, teacher_bias = make_head(
        *shape[:-1], shape[-1] + 8, classes=teacher_classes or classes, learns=False, **where
    )
    return [hidden, head, *teacher], {"linear_bias": bias, "teacher_bias": teacher_bias}


def some_classes(*shape, classes, device):
    """Different ones for each token."""
    return torch.rand(*shape[:-1], classes).topk(shape[-1]).indices.to(device)


def assert_matches(function, *tensors, max_workspace_bytes=None, tolerance=None, **options):
    """The result and every gradient, against the reference of the same name."""
    upstream = 37.0  # keeps float16 gradients out of subnormals
    cap = {} if max_workspace_bytes is None else {"max_workspace_bytes": max_workspace_bytes}
    actual = step(function, *tensors, upstream=upstream, **options, **cap)
    expected = step(
        getattr(reference, function.__name__),
        *map(widened, tensors),
        upstream=upstream,
        **{name: widened(value) for name, value in options.items()},
    )
    # The logits are float32 whatever the operands are, so only the gradients are rounded.
    assert_near(actual[0], expected[0], tolerance)
    for result, wanted in zip(actual[1:], expected[1:], strict=True):
        assert_near(result, wanted, max(tolerance or 0, product_tolerance(tensors[0], result)))


def assert_finds_the_top(hidden, head, bias, k, **options):
    logprobs, indices = linear_topk(hidden, head, k, linear_bias=bias, **options)
    options.pop("max_workspace_bytes", None)
    exact = reference.logprobs_of(*map(widened, (hidden, head, bias)), **options)
    # Classes that float32 cannot tell apart may come in either order.
    for expected in exact.topk(k).values, exact.gather(-1, indices.cpu()):
        torch.testing.assert_close(logprobs.cpu().double(), expected, rtol=1e-5, atol=3e-5)
    assert indices.sort().values.diff().all()


class KeptShare(TorchDispatchMode):
    """Records how much of the logits' gradient a forward keeps."""

    def __init__(self, all_bytes):
        super().__init__()
        self.all_bytes, self.share = all_bytes, None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        if func.namespace == "onepass" and func.name().endswith("_forward"):
            self.share = len(results[-1]) / self.all_bytes
        return results


# For 600 tokens of 2,003 classes and a width of 16: the cap for each byte of the gradient's dtype,
# and the share of that gradient that it lets forward keep.
PLANS = {"all": (None, 1, 2), "some": (2_000_000, 0.3, 0.9), "none": (300_000, 0, 0.001)}


def planned(plan, hidden):
    """The cap, and a check of the share that a KeptShare has seen."""
    per_byte, least, most = PLANS[plan]
    element = hidden.element_size() if hidden.is_cuda else 4
    cap = per_byte and max(per_byte * element, 600_000)
    return cap, KeptShare(600 * 2003 * element), lambda share: least <= share <= most
