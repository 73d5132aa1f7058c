"""The contract suite's row for each operator."""

import torch

import onepass
from benchmarks import plain_torch
from contract_row import Row, assert_all_blocks_equal, repeated, replaced
from contract_rows_isp import ISP_ROWS
from contract_rows_linear import LINEAR_ROWS
from contract_rows_photometric import LOSS_ROWS

LOSS_OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 8.0, "logit_scale": 0.7}


def make_loss(size, device, dtype):
    target = torch.randint(1001, (size, 3))
    target[::2, 1] = -100
    logits = (3 * torch.randn(size, 3, 1001)).to(device, dtype).requires_grad_()
    return [logits, target.to(device), (0.5 + torch.rand(1001)).to(device)]


def call_loss(logits, target, weight):
    return onepass.losses.cross_entropy(
        logits, target, weight=weight, reduction="none", **LOSS_OPTIONS
    )


def reference_loss(logits, target, weight):
    return plain_torch.cross_entropy(
        logits, target, weight=weight.detach(), reduction="none", **LOSS_OPTIONS
    )


def call_loss_in_place(logits, target, weight):
    return onepass.losses.cross_entropy(
        logits, target, weight=weight, reduction="sum", inplace_backward=True
    )


def reference_loss_in_place(logits, target, weight):
    return plain_torch.cross_entropy(logits, target, weight=weight.detach(), reduction="sum")


def bad_loss(args):
    logits, target, weight = args
    return [
        (replaced(args, 0, logits.double()), TypeError, "input has dtype float64, expected"),
        (replaced(args, 0, logits[..., :0]), ValueError, r"input has shape \[5, 3, 0\], expected"),
        (replaced(args, 0, logits.mT), ValueError, r"target .* \[5, 3\], expected \[5, 1001\]"),
        (replaced(args, 1, target.float()), TypeError, "target has dtype float32, expected int"),
        (replaced(args, 1, target.to("meta")), ValueError, "target is on meta, expected"),
        (replaced(args, 2, weight[:7]), ValueError, r"weight has shape \[7\], expected \[1001\]"),
        (replaced(args, 2, weight.clone().requires_grad_()), ValueError, "weight requires a grad"),
    ]


def huge_loss(elements, device):
    block = torch.randn(61, 50_264, device=device, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(50_264, (61,), device=device)
    expected = onepass.losses.cross_entropy(block, labels, reduction="none")
    (expected_grad,) = torch.autograd.grad(expected.sum(), block)

    logits = repeated(block.detach(), elements).requires_grad_()
    loss = onepass.losses.cross_entropy(logits, labels.expand(len(logits), -1), reduction="none")
    # Rows start at other alignments within a cache line, which reorders their sums.
    torch.testing.assert_close(loss, expected.expand_as(loss), rtol=1e-6, atol=0)
    for grad in torch.autograd.grad(loss.sum(), logits)[0]:
        assert (grad - expected_grad).abs().max() <= 2**-8
    assert (grad.float() - expected_grad).norm() <= 1e-3 * expected_grad.float().norm()


def huge_single_row(elements, device):
    logits = torch.zeros(elements + 77, device=device, dtype=torch.bfloat16)
    logits[-2] = 22.0
    target = torch.tensor(elements + 76, device=device)
    loss = onepass.losses.cross_entropy(logits.requires_grad_(), target, inplace_backward=True)
    total = torch.tensor(22.0, dtype=torch.float64).exp() + elements + 76
    torch.testing.assert_close(loss.item(), total.log().item(), rtol=1e-5, atol=0)
    (grad,) = torch.autograd.grad(loss, logits)
    expected = torch.stack([1 / total, 1 / total, 1 - (elements + 76) / total, 1 / total - 1])
    torch.testing.assert_close(grad[[0, -3, -2, -1]].cpu().double(), expected, rtol=4e-3, atol=0)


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


def make_adam(size, device, dtype):
    values = torch.randn(4, size, 37)
    values[3] = values[3].abs() + 0.1
    return [*(part.to(device, dtype) for part in values), torch.tensor(2.0, device=device)]


def call_adam(parameter, grad, mean, mean_square, steps):
    # Copies with the same layout, so that the suite's inputs stay as they were.
    state = [[tensor.clone()] for tensor in (parameter, mean, mean_square, steps)]
    torch.ops.onepass.adam_(state[0], [grad], *state[1:], 0.5, None, 0.8, 0.9, 1e-3)
    return torch.cat([tensor for (tensor,) in state[:3]], dim=1)


def reference_adam(parameter, grad, mean, mean_square, steps):
    mean, mean_square = 0.8 * mean + 0.2 * grad, 0.9 * mean_square + 0.1 * grad**2
    size = (mean_square / (1 - 0.9 ** (steps + 1))).sqrt() + 1e-3
    change = 0.5 * mean / (1 - 0.8 ** (steps + 1)) / size
    return torch.cat([parameter - change, mean, mean_square], dim=1)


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
    # One tensor stands for all four, or they would not fit. The last value written stays.
    block = torch.rand(3_000_017, device=device, dtype=torch.bfloat16)
    tensor, steps = repeated(block, elements), torch.zeros(2, device=device)
    for values, count in zip((block, tensor), steps, strict=True):
        torch.ops.onepass.adam_(*[[values]] * 4, [count], 0.5, None, 0.8, 0.9, 1e-3)
    assert_all_blocks_equal(tensor, block)
    assert steps.tolist() == [1, 1]


ROWS = [
    *ISP_ROWS,
    *LOSS_ROWS,
    *LINEAR_ROWS,
    Row(
        "adam_",
        ("adam_",),
        make_adam,
        call_adam,
        reference_adam,
        bad_adam,
        huge_adam,
        differentiable=False,
    ),
    Row(
        "cross_entropy",
        ("cross_entropy", "cross_entropy_backward"),
        make_loss,
        call_loss,
        reference_loss,
        bad_loss,
        huge_loss,
        loss_like=True,
    ),
    Row(
        "cross_entropy in place",
        ("cross_entropy", "cross_entropy_backward_"),
        make_loss,
        call_loss_in_place,
        reference_loss_in_place,
        bad_loss,
        huge_single_row,
        loss_like=True,
        overwrites_first=True,
    ),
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
]
