"""What is particular to lists of tensors. tests/contract has what all operators share."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from contract_row import Row, assert_all_blocks_equal, repeated, replaced
from onepass.multi_tensor import l2_norm, scale_
from support import (
    LAYOUTS,
    assert_near,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def make_list(size, device, dtype):
    tensors = [torch.randn(size, 4099).to(device, dtype), torch.randn(size, 7).to(device)]
    return [tensor.requires_grad_() for tensor in tensors]


def call_norm(*tensors):
    total, each = l2_norm(tensors, per_tensor=True)
    return torch.cat([total[None], each])


def reference_norm(*tensors):
    each = torch.stack([tensor.norm() for tensor in tensors])
    return torch.cat([each.norm()[None], each])


def bad_list(args):
    return [
        (replaced(args, 1, args[1].long()), TypeError, r"tensors\[1\] has dtype int64, expected"),
        (replaced(args, 1, args[1].to("meta")), ValueError, r"tensors\[1\] is on meta, expected"),
    ]


def huge_norm(elements, device):
    tensor = torch.ones(elements + 5, device=device, dtype=torch.bfloat16)
    tensor[-1] = 2**16
    norm = l2_norm([tensor.requires_grad_()])
    torch.testing.assert_close(norm.item(), (elements + 4 + 2**32) ** 0.5, rtol=2e-7, atol=0)
    (grad,) = torch.autograd.grad(norm, tensor)
    share = (1 / norm).bfloat16()
    assert grad[:-1].min() == grad[:-1].max() == share
    assert grad[-1] == 2**16 * share


def make_scale(size, device, dtype):
    return [*make_list(size, device, dtype), torch.tensor(0.3, device=device)]


def call_scale(first, second, factor):
    # Copies with the same layout, so that the suite's inputs stay as they were.
    copies = [tensor.clone() for tensor in (first, second)]
    scale_(copies, factor)
    return torch.cat([copies[0], copies[1].to(first.dtype)], dim=1)


def reference_scale(first, second, factor):
    return torch.cat([first, second], dim=1) * factor.detach()


def bad_scale(args):
    factor = args[2]
    return [
        *bad_list(args),
        (replaced(args, 2, factor.repeat(2)), ValueError, r"factor .* \[2\], expected a single"),
        (replaced(args, 2, factor.clone().requires_grad_()), ValueError, "factor requires a grad"),
    ]


def huge_scale(elements, device):
    block = torch.randn(3_000_017, device=device, dtype=torch.bfloat16)
    tensor = repeated(block, elements)
    scale_([tensor], 3.0)
    assert_all_blocks_equal(tensor, block * 3)


def make_gradients(size, device, dtype):
    return [tensor.detach() for tensor in make_list(size, device, dtype)]


def call_total_norm(*tensors):
    return torch.stack([torch.ops.onepass.total_norm(tensors, is_max) for is_max in (False, True)])


def reference_total_norm(*tensors):
    joined = torch.cat(tensors, dim=1)
    return torch.stack([joined.norm(), joined.abs().max()])


def huge_total_norm(elements, device):
    tensor = torch.ones(elements + 5, device=device, dtype=torch.bfloat16)
    tensor[-1] = -(2**16)
    expected = [(elements + 4 + 2**32) ** 0.5, 2.0**16]
    torch.testing.assert_close(call_total_norm(tensor).tolist(), expected, rtol=2e-7, atol=0)


def make_scale_into(size, device, dtype):
    return [tensor.detach() for tensor in make_scale(size, device, dtype)]


def call_scale_into(first, second, factor):
    targets = [torch.empty_like(first), first.new_empty(second.shape)]
    torch.ops.onepass.scale_into_(targets, [first, second], 1.0, factor, None)
    return torch.cat(targets, dim=1)


def huge_scale_into(elements, device):
    block = torch.randn(3_000_017, device=device, dtype=torch.bfloat16)
    source = repeated(block, elements)
    target = torch.empty_like(source, dtype=torch.float16)
    torch.ops.onepass.scale_into_([target], [source], 3.0, None, None)
    assert_all_blocks_equal(target, (block.float() * 3).half())


ROWS = [
    Row(
        "l2_norm",
        ("l2_norm", "l2_norm_backward"),
        make_list,
        call_norm,
        reference_norm,
        bad_list,
        huge_norm,
        loss_like=True,
    ),
    Row("scale_", ("scale_",), make_scale, call_scale, reference_scale, bad_scale, huge_scale),
    Row(
        "total_norm",
        ("total_norm",),
        make_gradients,
        call_total_norm,
        reference_total_norm,
        bad_list,
        huge_total_norm,
        loss_like=True,
        differentiable=False,
    ),
    Row(
        "scale_into_",
        ("scale_into_",),
        make_scale_into,
        call_scale_into,
        reference_scale,
        lambda args: bad_scale(args)[:3],
        huge_scale_into,
        differentiable=False,
    ),
]


def mixed_list(count, device):
    sizes = [0, 1, 7, 1000, 0, 16384, 16385, 70_001, 33, 2]
    return [torch.randn(sizes[i % 10]).to(device, DTYPES[i % 3]) for i in range(count)]


def test_mixed_dtypes(device):
    three, four = torch.tensor([3.0], device=device), torch.tensor([4.0], device=device).bfloat16()
    assert l2_norm([three, four]) == 5


@pytest.mark.parametrize("count", [1, 10, 433, 434, 619, 620, 1300])
def test_norms_and_their_gradients_for_any_length(count, device):
    tensors = [tensor.requires_grad_() for tensor in mixed_list(count, device)]
    total, each = l2_norm(tensors, per_tensor=True)
    expected = torch.stack([tensor.double().norm() for tensor in tensors])
    torch.testing.assert_close(each.double(), expected, rtol=1e-6, atol=0)
    assert_near(total, expected.norm(), 1e-6)
    weights = torch.rand(count, device=device)
    actual = torch.autograd.grad(total + each @ weights, tensors)
    wanted = torch.autograd.grad(expected.norm() + expected @ weights.double(), tensors)
    for ours, theirs in zip(actual, wanted, strict=True):
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("count", [1, 10, 619, 620, 1300])
def test_scaling_is_exact_for_any_length(count, device):
    tensors = mixed_list(count, device)
    expected = [(tensor.float() * 0.3).to(tensor.dtype) for tensor in tensors]
    assert scale_(tensors, 0.3) is None
    assert all(map(torch.equal, tensors, expected))


def test_empty_lists(device):
    flag = torch.zeros((), device=device)
    total, each = l2_norm([], per_tensor=True, found_inf=flag)
    scale_([], 2.0, found_inf=flag)
    scale_([], torch.tensor(2.0, device=device))
    assert (total.item(), total.device, each.shape, flag.item()) == (0, flag.device, (0,), 0)
    assert l2_norm([]) == 0


def test_a_single_tensor_or_any_iterable():
    tensor = torch.full((4,), 2.0)
    scale_(tensor, 2)
    scale_((item for item in [tensor]), 0.25)
    assert l2_norm(tensor) == l2_norm({"a": tensor}.values()) == 2


def test_the_norm_of_zeros_has_zero_gradient(device):
    tensor = torch.zeros(9, device=device, requires_grad=True)
    assert not torch.autograd.grad(l2_norm([tensor]), tensor)[0].any()


def test_squares_may_overflow_float32(device):
    tensor = torch.ones(40_000, device=device)
    tensor[[5, 30_000]] = torch.tensor([3e30, -4e30], device=device)
    flag = torch.zeros((), device=device)
    assert l2_norm([tensor], found_inf=flag).item() == pytest.approx(5e30, rel=1e-6)
    assert flag == 0


@pytest.mark.parametrize("flag_type", [torch.float32, torch.int32])
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("position", [0, 20_000, -1])
def test_a_non_finite_value_raises_the_flag(position, value, flag_type, device, dtype):
    tensors = [torch.ones(size, device=device, dtype=dtype) for size in (5, 40_003)]
    flags = torch.zeros(2, device=device, dtype=flag_type)
    for expected in (0, 1):
        total, each = l2_norm(tensors, per_tensor=True, found_inf=flags[0])
        scale_(tensors, 0.5, found_inf=flags[1])
        assert flags.tolist() == [expected, expected]
        tensors[1][position] = value
    assert [total.isfinite().item(), *each.isfinite().tolist()] == [False, True, False]
    l2_norm(tensors[:1], found_inf=flags[0])
    scale_(tensors[:1], 0.5, found_inf=flags[1])
    assert flags.tolist() == [1, 1]


@pytest.mark.parametrize("factor", [1.0, 1.0002, 1.0003, 1.001, 1.002, 1.004, 2.0])
def test_the_flag_follows_the_stored_result(factor, device, dtype):
    tensor = torch.full((50,), torch.finfo(dtype).max, device=device, dtype=dtype)
    flag = torch.zeros((), device=device)
    scale_([tensor], factor, found_inf=flag)
    assert bool(flag) == bool(tensor.isinf().any())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scaling_a_view_touches_nothing_else(layout, device, dtype):
    view = layout(torch.randn(37, 501).to(device, dtype))
    base = view if view._base is None else view._base
    expected = base.clone()
    expected.as_strided(view.shape, view.stride(), view.storage_offset()).mul_(2)
    scale_([view], 2.0)
    torch.testing.assert_close(base, expected, rtol=0, atol=0, equal_nan=True)


def test_interleaved_views_do_not_count_as_overlapping(device):
    matrix = torch.ones(9, 2, device=device)
    scale_(matrix.unbind(1), 3.0)
    assert (matrix == 3).all()


@pytest.mark.parametrize("factor_type", [*DTYPES, torch.float64])
def test_the_factor_may_be_a_tensor_on_either_device(factor_type, device):
    tensor = torch.ones(100, device=device)
    scale_([tensor], torch.tensor([0.5], dtype=factor_type, device=device))
    scale_([tensor], torch.tensor(6.0, dtype=factor_type))
    assert (tensor == 3).all()


def test_the_factor_may_be_an_element_of_the_list(device):
    tensor = torch.full((20_000_000,), 2.0, device=device)
    scale_([tensor], tensor[0])
    assert (tensor == 4).all()


def test_shared_memory_is_refused_before_anything_changes(device):
    tensor, other = torch.ones(100, device=device), torch.ones(3, device=device)
    with pytest.raises(ValueError, match=r"tensors\[0\] and tensors\[2\] share memory"):
        scale_([tensor[:60], other, tensor[50:]], 2.0)
    with pytest.raises(ValueError, match=r"tensors\[1\] has strides \[0, 1\]"):
        scale_([tensor, other.expand(2, 3)], 2.0)
    with pytest.raises(ValueError, match="share memory"):
        scale_([torch.ones(3, requires_grad=True).clone()] * 2, 2.0)
    assert (tensor == 1).all()
    assert (other == 1).all()


def test_autograd_hears_of_scaling(device):
    weight = torch.ones(5, device=device, requires_grad=True)
    loss = (weight * weight).sum()
    with pytest.raises(RuntimeError, match="a leaf Variable that requires grad"):
        scale_([weight], 2.0)
    assert (weight == 1).all()
    with torch.no_grad():
        scale_([weight], 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(device):
    with torch.inference_mode():
        tensor = torch.ones(4, device=device)
        scale_([tensor], 3.0)
        assert l2_norm([tensor]) == 6


def test_bad_lists_and_flags():
    with pytest.raises(TypeError, match=r"tensors\[0\] has layout Sparse, expected a dense"):
        l2_norm([torch.eye(3).to_sparse()])
    with pytest.raises(TypeError, match="found_inf has dtype int64, expected float32 or int32"):
        l2_norm([torch.ones(3)], found_inf=torch.tensor(0))
    with pytest.raises(ValueError, match=r"found_inf has shape \[2\], expected a single"):
        scale_([torch.ones(3)], 1.0, found_inf=torch.zeros(2))


def clip(tensors, flag):
    norm = l2_norm(tensors, found_inf=flag)
    scale_(tensors, 1 / norm.clamp(min=1), found_inf=flag)
    return norm


def test_none_for_a_tensor_or_a_number_is_named():
    with pytest.raises(TypeError, match=r"l2_norm: tensors\[1\] is None, expected a tensor"):
        l2_norm([torch.ones(1), None])
    with pytest.raises(TypeError, match="scale_: tensors is None"):
        scale_(None, 2)
    with pytest.raises(TypeError, match="scale_: factor is None, expected a number"):
        scale_(torch.ones(1), None)


def test_a_changing_factor_compiles_once():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(scale_, backend=counter, fullgraph=True, dynamic=True)
    tensor = torch.ones(3)
    for factor in 2.0, 3.0, 0.25, 5.0:
        compiled([tensor], factor)
    assert (counter.frame_count, tensor[0]) == (1, 7.5)


def test_clipping_compiles(device):
    tensors, flag = mixed_list(10, device), torch.zeros((), device=device)
    expected = [tensor.clone() for tensor in tensors]
    compiled = torch.compile(clip, backend="aot_eager", fullgraph=True)
    assert compiled(tensors, flag) == clip(expected, flag)
    assert all(map(torch.equal, tensors, expected))
    assert flag == 0
    tensors[3][0] = math.inf
    compiled(tensors, flag)
    assert flag == 1


@pytest.mark.gpu
def test_a_list_of_several_launches_is_captured():
    tensors, flag = mixed_list(1000, "cuda"), torch.zeros((), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        norm = clip(tensors, flag)
    for _ in range(2):
        for tensor in tensors:
            tensor.normal_()
        expected = [tensor.clone() for tensor in tensors]
        graph.replay()
        assert norm == clip(expected, flag)
        assert all(map(torch.equal, tensors, expected))
