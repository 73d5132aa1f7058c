"""After a run of batches with no ignored token, a GPU starts the next before it has the count."""

import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from onepass.losses import linear_cross_entropy
from support import in_own_process

pytestmark = pytest.mark.gpu


def batches(dtype, classes):
    """A full one, one with ignored tokens, and one whose last positions are not finite."""
    hidden = torch.randn(2, 150, 64, device="cuda", dtype=dtype)
    head = torch.randn(classes, 64, device="cuda", dtype=dtype)
    target = torch.randint(classes, (2, 150), device="cuda")
    masked, spoilt = target.clone(), hidden.clone()
    masked[:, 40:] = -100
    spoilt[:, -1] = math.nan
    return (hidden, head, target), (spoilt, head, masked), (spoilt, head, target)


def forget_the_run():
    linear_cross_entropy(*batches(torch.float32, 3)[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize(("shift", "last"), [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)])
def test_the_bits_do_not_depend_on_earlier_batches(dtype, is_checkpointed, shift, last):
    def step(hidden, head, target):
        leaves = hidden.detach().requires_grad_(), head.detach().requires_grad_()
        if is_checkpointed:
            loss = checkpoint(
                linear_cross_entropy, *leaves, target, shift=shift, use_reentrant=False
            )
        else:
            loss = linear_cross_entropy(*leaves, target, shift=shift)
        return loss, *torch.autograd.grad(loss, leaves)

    every = batches(dtype, 1000)
    forget_the_run()
    expected = step(*every[last])
    for _ in range(6):
        step(*every[0])
    torch.testing.assert_close(step(*every[last]), expected, rtol=0, atol=0)


def count_wrong_guesses():
    full, masked, _ = batches(torch.bfloat16, 1000)
    calls = [*[full] * 5, masked] * 10
    forget_the_run()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for batch in calls:
            linear_cross_entropy(*batch)
        torch.cuda.synchronize()
    return sum("AssignRows" in event.name for event in trace.events()) - len(calls)


def test_wrong_guesses_stay_few():
    assert in_own_process(count_wrong_guesses) == 1
