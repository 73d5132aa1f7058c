"""One forward and backward pass of a row's call."""

import torch


def leaves(args):
    return [arg for arg in args if arg.requires_grad]


def copies(args, layout=torch.clone):
    return [layout(arg.detach()).requires_grad_(arg.requires_grad) for arg in args]


def upstream_for(out):
    """Not constant, free of the random generator, and exact in every dtype."""
    steps = torch.arange(out.numel(), device=out.device).view(out.shape)
    return (steps % 7 + 1).to(out.dtype) / 4


def gradients(out, args, upstream):
    return torch.autograd.grad(out, leaves(args), upstream) if leaves(args) else ()


def step(call, args, layout=torch.clone):
    """The result, then the gradients."""
    out = call(*args)
    return [out.detach(), *gradients(out, args, layout(upstream_for(out)))]


def assert_identical(actual, expected):
    assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))
