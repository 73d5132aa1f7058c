"""The contract suite's rows for Adam's operator. tests/optim checks the optimisers that call it."""

import torch

from contract_row import Row, assert_all_blocks_equal, repeated, replaced


def make_adam(size, device, dtype):
    values = torch.randn(4, size, 37)
    values[3] = values[3].abs() + 0.1
    return [*(part.to(device, dtype) for part in values), torch.tensor(2.0, device=device)]


def adam_(parameter, grad, mean, mean_square, steps):
    lists = [parameter], [grad], [steps], [mean], [mean_square], [], [], [], [], [], []
    torch.ops.onepass.adam_(*lists, 0.5, None, 0.8, 0.9, 1e-3, 0.25, True)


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


def make_packed(size, device, dtype):
    """Sizes that, with the codes below, give new moments that need no rounding."""
    signs = torch.randn(size, 37).sign()
    values = torch.randn(size, 37), signs * 2.0 ** torch.randint(0, 2, (size, 37))
    return [*(part.to(device, dtype) for part in values), torch.tensor(2.0, device=device)]


def packed_adam_(parameter, grad, steps, codes, scales):
    lists = [parameter], [grad], [steps], codes[:1], codes[1:], [], [], [], scales[:1], scales[1:]
    torch.ops.onepass.adam_(*lists, [], 0.5, None, 0.5, 0.5, 1e-3, 0.25, True)


def bytes_like(parameter, shape, values):
    return [parameter.new_full(shape, value, dtype=torch.uint8) for value in values]


def decoded(codes, scales, sign_bit, dtype):
    """Every moment is 0, or has the exponent that a normal code would.

    It works in place, since the test of a graph's pool counts these temporaries too.
    """
    bits = scales[:, None].expand(-1, 32).int().flatten()[: codes.numel()].view(codes.shape)
    bits.mul_(8).add_(codes & (255 - sign_bit)).mul_(2**20).mul_(codes & (255 - sign_bit) > 0)
    return bits.add_(codes & sign_bit > 0, alpha=-(2**31)).view(torch.float32).to(dtype)


def call_packed(parameter, grad, steps, scales=None):
    """Both moments start as 1. The result has the new parameter, and then the new moments."""
    parameter, blocks = parameter.clone(), (parameter.numel() + 31) // 32
    codes = bytes_like(parameter, parameter.shape, [120, 248])
    scales = scales or bytes_like(parameter, [blocks], [112, 96])
    packed_adam_(parameter, grad, steps.clone(), codes, scales)
    moments = map(decoded, codes, scales, [128, 0], [parameter.dtype] * 2)
    return torch.cat([parameter, *moments], dim=1)


def reference_packed(parameter, grad, steps):
    mean, mean_square, unbias = 0.5 + 0.5 * grad, 0.5 + 0.5 * grad**2, 1 - 0.5 ** (steps + 1)
    change = mean / unbias / ((mean_square / unbias).sqrt() + 1e-3) + 0.25 * parameter
    return torch.cat([parameter - 0.5 * change, mean, mean_square], dim=1)


def bad_packed(args):
    (scales,) = bytes_like(args[0], [12], [0])
    return [
        ([*args, [scales[:6]]], ValueError, "there are 0 of exp_avg_sq_scales"),
        ([*args, [scales[:5]] * 2], ValueError, r"avg_scales\[0\] .* \[5\], expected 6 elements"),
        ([*args, [scales[:6].float()] * 2], TypeError, r"avg_scales\[0\] .* expected uint8"),
        ([*args, [scales[::2]] * 2], ValueError, r"scales\[0\] has strides .* be contiguous"),
    ]


def huge_packed(elements, device):
    # From zeros, a power of two gives moments that need no rounding, so the noise has no effect.
    powers = torch.randint(-3, 4, (93_751, 32)) + torch.randint(-9, 9, (93_751, 1))
    block = (2.0**powers).flatten().to(device, torch.bfloat16)
    results = []
    for parameter in repeated(block, elements), block:
        # A CPU has room for one tensor of codes, which stands for both. The last written stays.
        count = 2 if device == "cuda" else 1
        codes = bytes_like(parameter, parameter.shape, [0] * count)
        scales = bytes_like(parameter, [*parameter.shape[:-1], len(powers)], [0, 0])
        steps = torch.zeros((), device=device)
        packed_adam_(parameter, parameter, steps, codes * (2 // count), scales)
        results.append([parameter, *codes, *scales])
    for tensor, expected in zip(*results, strict=True):
        assert_all_blocks_equal(tensor, expected)


ROWS = [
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
    Row(
        "adam_ with 8-bit state",
        ("adam_",),
        make_packed,
        call_packed,
        reference_packed,
        bad_packed,
        huge_packed,
        differentiable=False,
    ),
]
