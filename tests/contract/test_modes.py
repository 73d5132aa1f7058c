"""No operator's result depends on memory that another call was expected to fill.

Selective checkpointing, and any other dispatch mode, may skip a call and reuse its result. A call
that worked by writing into its argument would then leave that argument as it found it.
"""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from onepass.multi_tensor import l2_norm, scale_
from tests.contract.rows import ROWS

F32 = torch.float32
aten = torch.ops.aten
EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}

every_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
with_gradients = pytest.mark.parametrize(
    "row", [row for row in ROWS if row.differentiable], ids=lambda row: row.name
)


def step(call, args, during_backward=nullcontext):
    args = [arg.detach().clone().requires_grad_(arg.requires_grad) for arg in args]
    out, leaves = call(*args), [arg for arg in args if arg.requires_grad]
    upstream = (torch.arange(out.numel(), device=out.device).view(out.shape) % 7 + 1).to(out.dtype)
    with during_backward():
        return [out.detach(), *(torch.autograd.grad(out, leaves, upstream) if leaves else ())]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Suspicious(TorchDispatchMode):
    """Spoils all new memory, and runs an operator that changes nothing on copies of its inputs."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "onepass" and not func._schema.is_mutable:
            args = tree_map_only(torch.Tensor, torch.clone, args)
        out = func(*args, **(kwargs or {}))
        if func.overloadpacket in EMPTY:
            out.fill_(math.nan if out.is_floating_point() else 1)
        return out


@every_row
def test_results_come_from_nothing_but_the_arguments(row, device):
    args = row.make(5, device, F32)
    expected = step(row.call, args)
    with Suspicious():
        assert_identical(step(row.call, args), expected)


def saving(is_saved):
    return partial(
        create_selective_checkpoint_contexts,
        lambda _, operator, *args, **kwargs: is_saved(operator),
    )


@with_gradients
def test_any_checkpointing_policy_gives_the_plain_gradients(row, device):
    def used(*tensors):
        """Backward needs the sine's input, so the operator's recomputed result matters."""
        return row.call(*tensors).sin()

    args = row.make(5, device, F32)
    expected = step(used, args)
    policies = [lambda operator: False, lambda operator: operator.namespace == "onepass"]
    for name in row.operators:
        policies.append(lambda operator, name=name: operator.name() == f"onepass::{name}")
    for is_saved in policies:
        call = partial(checkpoint, used, use_reentrant=False, context_fn=saving(is_saved))
        with Suspicious():
            assert_identical(step(call, args), expected)


def test_a_write_to_a_constant_is_made_again(device):
    def scaled_by_a_flag(values):
        factor, flag = torch.ones(3, device=device), torch.zeros((), device=device)
        scale_([factor], 3)
        l2_norm(factor / 0, found_inf=flag)
        return values * (factor + flag)

    policy = saving(lambda operator: operator.namespace == "onepass")
    call = partial(checkpoint, scaled_by_a_flag, use_reentrant=False, context_fn=policy)
    _, gradient = step(call, [torch.ones(3, device=device, requires_grad=True)])
    assert gradient.tolist() == [4, 8, 12]


@with_gradients
def test_a_mode_may_watch_only_the_recomputation(row, device):
    args = row.make(5, device, F32)
    call = partial(checkpoint, row.call, use_reentrant=False)
    assert_identical(
        step(call, args, partial(FlopCounterMode, display=False)), step(row.call, args)
    )


@every_row
def test_a_traced_graph_keeps_nothing_of_the_values_it_saw(row, device):
    seen, args = ([arg.detach() for arg in row.make(5, device, F32)] for _ in range(2))
    if "count_rows" in row.operators:
        next(arg for arg in seen if not arg.is_floating_point())[1:] = -100
    graph = make_fx(lambda *tensors: row.call(*tensors))(*seen)
    torch.testing.assert_close(graph(*args), row.call(*args))


@every_row
def test_inference_mode_gives_the_same(row, device):
    args = row.make(5, device, F32)
    with torch.no_grad():
        expected = row.call(*args)
    with torch.inference_mode():
        assert_identical(row.call(*[arg.clone() for arg in args]), expected)
