"""The contract suite's rows for the operators on lists of tensors."""

import torch

import onepass
from contract_row import Row, assert_all_blocks_equal, repeated, replaced

ops = torch.ops.onepass


def make_list(size, device, dtype):
    tensors = [torch.randn(size, 4099).to(device, dtype), torch.randn(size, 7).to(device)]
    return [tensor.requires_grad_() for tensor in tensors]


def call_norm(*tensors):
    total, each = onepass.multi_tensor.l2_norm(tensors, per_tensor=True)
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
    norm = onepass.multi_tensor.l2_norm([tensor.requires_grad_()])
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
    onepass.multi_tensor.scale_(copies, factor)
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
    onepass.multi_tensor.scale_([tensor], 3.0)
    assert_all_blocks_equal(tensor, block * 3)


def make_gradients(size, device, dtype):
    return [tensor.detach() for tensor in make_list(size, device, dtype)]


def call_total_norm(*tensors):
    return torch.stack([ops.total_norm(tensors, is_max) for is_max in (False, True)])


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
    ops.scale_into_(targets, [first, second], 1.0, factor, None)
    return torch.cat(targets, dim=1)


def huge_scale_into(elements, device):
    block = torch.randn(3_000_017, device=device, dtype=torch.bfloat16)
    source = repeated(block, elements)
    target = torch.empty_like(source, dtype=torch.float16)
    ops.scale_into_([target], [source], 3.0, None, None)
    assert_all_blocks_equal(target, (block.float() * 3).half())


def make_adam(size, device, dtype):
    values = torch.randn(4, size, 37)
    values[3] = values[3].abs() + 0.1
    return [*(part.to(device, dtype) for part in values), torch.tensor(2.0, device=device)]


def adam_(parameter, grad, mean, mean_square, steps):
    lists = [parameter], [grad], [steps], [mean], [mean_square], [], []
    ops.adam_(*lists, 0.5, None, 0.8, 0.9, 1e-3, 0.25, True)


def call_adam(parameter, grad, *state):
    # Copies with the same layout, so that the suite's inputs stay as they were.
    parameter, *state = (tensor.clone() for tensor in (parameter, *state))
    adam_(parameter, grad, *state)
    return torch.cat([parameter, *state[:2]], dim=1)


def reference_adam(parameter, grad, mean, mean_square, steps):
    mean, mean_square = 0.8 * mean + 0.2 * grad, 0.9 * mean_square + 0.1 * grad**2
    size = (mean_square / (1 - 0.9 ** (steps + 1))).sqrt() + 1e-3
    change = mean / (1 - 0.8 ** (steps + 1)) / size + 0.25 * parameter
    return torch.cat([parameter - 0.5 * change, mean, mean_square], dim=1)


def bad_adam(args):
    parameter, grad, mean, _, steps = args
    return [
        (replaced(args, 0, parameter.double()), TypeError, r"params\[0\] has dtype float64"),
        (replaced(args, 1, grad[:3]), ValueError, r"grads\[0\] .* \[3, 37\], expected \[5, 37\]"),
        (replaced(args, 1, grad.to_sparse()), TypeError, r"grads\[0\] has layout Sparse"),
        (replaced(args, 2, mean.half()), TypeError, r"exp_avgs\[0\] .* expected that of its"),
        (replaced(args, 4, steps.to("meta")), ValueError, r"steps\[0\] is on meta, expected"),
    ]


def huge_adam(elements, device):
    # A CPU has room for one tensor, which stands for all four. The last value written stays.
    count = 4 if device == "cuda" else 1
    blocks = list(torch.rand(count, 3_000_017, device=device, dtype=torch.bfloat16))
    tensors, steps = [repeated(block, elements) for block in blocks], torch.zeros(2, device=device)
    for values, taken in zip((blocks, tensors), steps, strict=True):
        adam_(*values * (4 // count), taken)
    for tensor, block in zip(tensors, blocks, strict=True):
        assert_all_blocks_equal(tensor, block)
    assert steps.tolist() == [1, 1]


LIST_ROWS = [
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
    Row(
        "adam_",
        ("adam_",),
        make_adam,
        call_adam,
        reference_adam,
        bad_adam,
        huge_adam,
        differentiable=False,
        gpu_gib=34,
    ),
]
