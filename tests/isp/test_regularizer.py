"""The regulariser's row for the contract suite. test_module.py checks each of its terms."""

import torch

from contract_row import Row, replaced
from support import REGULARIZER_WEIGHTS, assert_near, camera_tables
from tests.isp import reference


def make_regularizer(size, device, dtype):
    tables = camera_tables(device, frames=size, cameras=size)
    return [(table.detach() + 0.2).to(dtype).requires_grad_() for table in tables]


def call_regularizer(*tables):
    return torch.ops.onepass.isp_regularizer(*tables, REGULARIZER_WEIGHTS)


def bad_regularizer(args):
    exposure, vignetting, color, crf = args
    return [
        (replaced(args, 0, exposure.double()), TypeError, "exposure has dtype float64, expected"),
        (replaced(args, 1, vignetting[:, :2]), ValueError, r"vignetting .* \[cameras, 3, 5\]"),
        (replaced(args, 2, color[:3]), ValueError, r"color .* \[3, 8\], expected \[5, 8\]"),
        (replaced(args, 3, crf.to("meta")), ValueError, "crf is on meta, expected .* exposure"),
    ]


def huge_regularizer(elements, device):
    _, vignetting, _, crf = make_regularizer(2, device, torch.bfloat16)
    frames = elements // 8 + 3
    color = torch.zeros(frames, 8, device=device, dtype=torch.bfloat16)
    color[-1] = 2.0**26  # all of the mean is in the last row
    exposure = color.new_full((), 0.5).expand(frames)
    loss = call_regularizer(exposure, vignetting, color.requires_grad_(), crf)
    mean = torch.full((1, 8), 2.0**26 / frames, device=device, requires_grad=True)
    expected = call_regularizer(exposure[:1], vignetting, mean, crf)
    torch.testing.assert_close(loss, expected, rtol=1e-6, atol=0)
    (grad,) = torch.autograd.grad(loss, color)
    assert_near(grad[-1:], torch.autograd.grad(expected, mean)[0] / frames)
    assert all(torch.equal(part, grad[:1].expand_as(part)) for part in grad.split(2**24))


ROWS = [
    Row(
        "regularizer",
        ("isp_regularizer", "isp_regularizer_backward"),
        make_regularizer,
        call_regularizer,
        lambda *tables: reference.regularizer(tables, REGULARIZER_WEIGHTS),
        bad_regularizer,
        huge_regularizer,
        loss_like=True,
    ),
]
