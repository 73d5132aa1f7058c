"""Quick checks of an installation, on torch's default device. Each raises if a result is wrong."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.testing import assert_close

from onepass import isp, losses, optim


def _assert_same(ours: Tensor, theirs: Tensor, *inputs: Tensor) -> None:
    results = [(out, *torch.autograd.grad(out.sum(), inputs)) for out in (ours, theirs)]
    assert_close(*results, rtol=1e-3, atol=1e-4)


def _tables() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return torch.ones(1), torch.zeros(1, 3, 5), torch.zeros(1, 8), torch.zeros(1, 3, 4)


def _camera() -> None:
    rgb = (0.1 + 0.3 * torch.rand(37, 53, 3)).requires_grad_()
    _assert_same(isp.apply(rgb, *_tables(), frame_idx=0), 2 * rgb, rgb)
    photo = isp.apply(rgb, *_tables(), camera_idx=0, frame_idx=0)
    _assert_same(isp.invert(photo, *_tables(), camera_idx=0, frame_idx=0), rgb, rgb)


def _photometric_loss() -> None:
    pred, target = torch.rand(37, 53, 3, requires_grad=True), torch.rand(37, 53, 3)
    loss = isp.photometric_loss(pred, target, ssim_weight=0)
    _assert_same(pred.numel() * loss, (pred - target).abs().sum(), pred)
    assert_close(isp.ssim(target, target), torch.tensor(1.0))


def _cross_entropy() -> None:
    logits, target = torch.randn(9, 1001, requires_grad=True), torch.randint(1001, (9,))
    expected = functional.cross_entropy(logits, target)
    _assert_same(losses.cross_entropy(logits, target), expected, logits)


def _linear_cross_entropy() -> None:
    hidden, head = (torch.randn(rows, 32, requires_grad=True) for rows in (9, 1001))
    target = torch.randint(1001, (9,))
    expected = functional.cross_entropy(hidden @ head.T, target)
    _assert_same(losses.linear_cross_entropy(hidden, head, target), expected, hidden, head)


def _adamw() -> None:
    ours, theirs = torch.ones(2, 1001).unbind()
    ours.grad = torch.randn(1001)
    theirs.grad = ours.grad.clone()
    optimizer = optim.AdamW([ours], lr=0.1, max_grad_norm=1)
    optimizer.step()
    assert_close(optimizer.grad_norm, torch.nn.utils.clip_grad_norm_([theirs], 1))
    torch.optim.AdamW([theirs], lr=0.1).step()
    assert_close(ours, theirs)


def _nothing_is_kept() -> None:
    rgb = torch.rand(8, 8, 3, requires_grad=True)
    photo = isp.apply(rgb, *_tables(), camera_idx=0, frame_idx=0)
    photo.sum().backward()
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (rgb, photo)]
    del rgb, photo
    if any(storage() is not None for storage in storages):
        raise AssertionError("an input or a result outlived its last reference")


CHECKS: dict[str, Callable[[], None]] = {
    "camera model": _camera,
    "photometric loss": _photometric_loss,
    "cross-entropy": _cross_entropy,
    "linear cross-entropy": _linear_cross_entropy,
    "clipping and AdamW": _adamw,
    "freeing of tensors": _nothing_is_kept,
}
