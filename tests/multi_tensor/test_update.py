"""The contract suite's row for Adam's operator. tests/optim checks the optimisers that call it."""

import torch

from contract_row import Row, assert_all_blocks_equal, repeated, replaced


def make_adam(size, device, dtype):
    values = torch.randn(4, size, 37)
    values[3] = values[3].abs() + 0.1
    return [*(part.to(device, dtype) for part in values), torch.tensor(2.0, device=device)]


def adam_(parameter, grad, mean, mean_square, steps):
    lists = [parameter], [grad], [steps], [mean], [mean_square], [], []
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
]
