"""The contract suite's row for each operator."""

import torch

import onepass
from benchmarks import plain_torch
from contract_row import Row, repeated, replaced
from contract_rows_isp import ISP_ROWS
from contract_rows_linear import LINEAR_ROWS
from contract_rows_lists import LIST_ROWS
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


ROWS = [
    *ISP_ROWS,
    *LOSS_ROWS,
    *LINEAR_ROWS,
    *LIST_ROWS,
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
]
