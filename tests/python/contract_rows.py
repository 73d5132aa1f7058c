"""One row for each operator, as the contract suite sees it: a function from tensors to a tensor."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import onepass
from benchmarks import plain_torch
from support import camera_tables, radiance


@dataclass(frozen=True)
class Row:
    name: str
    operators: tuple[str, ...]
    """The registered operators that `call` and its backward reach."""
    make: Callable
    """(size, device, dtype) to the tensor arguments. The first has about `size` rows."""
    call: Callable
    reference: Callable
    bad_calls: Callable
    """Good arguments to a list of (bad arguments, exception, message pattern)."""
    check_huge: Callable
    """(elements, device). Runs on at least that many bfloat16 elements, within 4 bytes each."""
    loss_like: bool = False
    """The result is float32 whatever the input."""
    overwrites_first: bool = False
    """Backward may overwrite the first argument."""


def replaced(args, position, value):
    return [value if index == position else arg for index, arg in enumerate(args)]


def repeated(block, elements):
    """Copies of `block`, stacked until they pass `elements`. The block's size is no power of two,
    so an offset that wraps lands on other values."""
    return block.expand(elements // block.numel() + 2, *block.shape).contiguous()


def assert_all_blocks_equal(stack, expected):
    assert all(torch.equal(block, expected) for block in stack)


def make_camera(size, device, dtype):
    rgb = radiance(size, 13, 11, 3, device=device, dtype=dtype)
    cameras = torch.arange(size, device=device) % 2
    return [rgb, *camera_tables(device), cameras, torch.tensor(2, device=device)]


def call_camera(rgb, exposure, vignetting, color, crf, cameras, frame):
    return onepass.isp.apply(
        rgb, exposure, vignetting, color, crf, camera_idx=cameras, frame_idx=frame
    )


def reference_camera(rgb, *tables_and_indices):
    *tables, cameras, frame = tables_and_indices
    return torch.stack(
        [
            plain_torch.camera(image, *tables, camera_idx=int(camera), frame_idx=int(frame))
            for image, camera in zip(rgb, cameras, strict=True)
        ]
    )


def bad_camera(args):
    rgb, exposure, vignetting, color, crf, cameras, _ = args
    return [
        (replaced(args, 0, rgb[..., :2]), ValueError, r"rgb has shape \[5, 13, 11, 2\], expected"),
        (replaced(args, 0, rgb.double()), TypeError, "rgb has dtype float64, expected float32"),
        (replaced(args, 1, exposure[:, None]), ValueError, r"exposure .* \[4, 1\], expected \[fra"),
        (replaced(args, 2, vignetting[..., :4]), ValueError, r"vignetting .* \[cameras, 3, 5\]"),
        (replaced(args, 3, color[:3]), ValueError, r"color .* \[3, 8\], expected \[4, 8\]"),
        (replaced(args, 4, crf[:1]), ValueError, r"crf .* \[1, 3, 4\], expected \[2, 3, 4\]"),
        (replaced(args, 4, crf.to("meta")), ValueError, "crf is on meta, expected .* like rgb"),
        (replaced(args, 5, cameras[:3]), ValueError, r"camera_idx has shape \[3\], .*\[5\]"),
        (replaced(args, 5, cameras.float()), TypeError, "camera_idx has dtype float32, expected"),
        (replaced(args, 5, -2), IndexError, "camera_idx is -2, but there are 2 cameras"),
        (replaced(args, 6, 9), IndexError, "frame_idx is 9, but there are 4 frames"),
        (replaced(args, 6, torch.tensor(4)), IndexError, "frame_idx is 4, but there are 4"),
    ]


def huge_camera(elements, device):
    tables = camera_tables(device)
    block = radiance(1021, 1031, 3, device=device, dtype=torch.bfloat16)

    def run(rgb):
        # One image, not a batch: the offsets within it are what could wrap. A frame's stages do
        # not depend on the position, so every block must come out the same.
        out = onepass.isp.apply(rgb, *tables, frame_idx=1)
        edge = torch.autograd.graph.get_gradient_edge(out)
        return out.detach(), lambda: torch.autograd.grad([edge], [rgb, tables[2]], [rgb])

    expected, backward = run(block)
    expected_grad, expected_color = backward()
    rgb = repeated(block.detach(), elements).flatten(0, 1).requires_grad_()
    out, backward = run(rgb)
    assert_all_blocks_equal(out.view(-1, *block.shape), expected)
    del out
    grad, grad_color = backward()
    assert_all_blocks_equal(grad.view(-1, *block.shape), expected_grad)
    blocks = len(rgb) // len(block)
    assert (grad_color / blocks - expected_color).norm() < 1e-3 * expected_color.norm()
    del grad

    # And as a batch with all four stages.
    with torch.no_grad():
        both = {"camera_idx": 1, "frame_idx": 1}
        out = onepass.isp.apply(rgb.view(-1, *block.shape), *tables, **both)
        assert_all_blocks_equal(out, onepass.isp.apply(block, *tables, **both))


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


ROWS = [
    Row(
        "isp.apply",
        ("isp_apply", "isp_apply_backward"),
        make_camera,
        call_camera,
        reference_camera,
        bad_camera,
        huge_camera,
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
