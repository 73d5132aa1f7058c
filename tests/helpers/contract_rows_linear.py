"""The contract suite's rows for the linear loss and for log-probabilities."""

from functools import partial

import torch

from benchmarks import plain_torch
from contract_row import Row, repeated, replaced
from onepass import losses
from support import assert_near

LINEAR_OPERATORS = (
    "linear_cross_entropy_forward",
    "linear_cross_entropy_backward",
    "count_rows",
)
OPTIONS = {"softcap": 8.0, "logit_scale": 0.7}
LOSS_OPTIONS = OPTIONS | {"label_smoothing": 0.1, "z_loss": 0.01, "reduction": "sum"}


def make_head(size, device, dtype, classes=1001):
    target = torch.randint(classes, (size, 3))
    target[1::2, 1] = -100
    leaves = torch.randn(size, 3, 24), 0.3 * torch.randn(classes, 24), torch.randn(classes)
    return [*(leaf.to(device, dtype).requires_grad_() for leaf in leaves), target.to(device)]


def head_loss(module, hidden, head, bias, target, **options):
    return module.linear_cross_entropy(
        hidden, head, target, linear_bias=bias, **LOSS_OPTIONS, **options
    )


def head_logprobs(module, hidden, head, bias, target, **options):
    logprobs, entropy = module.linear_token_logprobs(
        hidden, head, target, linear_bias=bias, temperature=0.8, **OPTIONS, **options
    )
    return torch.stack([logprobs, entropy], dim=-1)


def bad_head(args):
    hidden, head, bias, target = args
    return [
        (replaced(args, 0, hidden.double()), TypeError, "input has dtype float64, expected"),
        (replaced(args, 0, hidden[..., :0]), ValueError, r"input has shape \[5, 3, 0\], expected"),
        (replaced(args, 1, None), TypeError, "linear_weight is None, expected a tensor"),
        (replaced(args, 1, head.T), ValueError, r"linear_weight .*, expected \[classes, 24\]"),
        (
            replaced(args, 1, head.half()),
            TypeError,
            "float16, expected that of input, or else auto",
        ),
        (replaced(args, 1, head.to("meta")), ValueError, "linear_weight is on meta, expected"),
        (replaced(args, 2, bias[:7]), ValueError, r"linear_bias has shape \[7\], expected \["),
        (replaced(args, 3, target[:, 1:]), ValueError, r"target .* \[5, 2\], expected \[5, 3\]"),
        (replaced(args, 3, target.float()), TypeError, "target has dtype float32, expected int"),
    ]


def gradients_of(hidden, head, target, **options):
    leaves = [hidden.requires_grad_(), head.requires_grad_()]
    loss = losses.linear_cross_entropy(*leaves, target, **options)
    return loss.detach(), *torch.autograd.grad(loss, leaves)


def huge_input(elements, device):
    random = partial(torch.randn, device=device, dtype=torch.bfloat16)
    tokens = elements // 4104 + 50
    few, head, labels = random(9, 4104), random(72, 4104) / 64, torch.arange(9, device=device)
    places = torch.linspace(0, tokens - 1, 9, device=device).long()
    hidden = few.new_empty(tokens, 4104).index_copy_(0, places, few)
    target = labels.new_full([tokens], -100).index_copy_(0, places, labels)
    loss, of_hidden, of_head = gradients_of(hidden, head, target)
    expected = gradients_of(few, head, labels)
    torch.testing.assert_close((loss, of_hidden[places], of_head), expected, rtol=1e-6, atol=0)
    assert torch.equal(of_hidden[:, -1].nonzero()[:, 0], places)
    if device == "cuda":
        del hidden, of_hidden
        huge_logits(elements)
        huge_head(elements)


def huge_logits(elements):
    block, head = (
        torch.randn(61, 64).bfloat16().cuda(),
        torch.randn(50_264, 64).bfloat16().cuda() / 8,
    )
    labels = torch.randint(50_264, (61,), device="cuda")
    loss, of_block, of_head = gradients_of(block, head, labels, reduction="sum")
    copies = elements // (61 * 50_264) + 2
    hidden, target = block.detach().repeat(copies, 1, 1), labels.repeat(copies, 1)
    actual = gradients_of(hidden, head, target, reduction="sum", max_workspace_bytes=2**34)
    assert_near(actual[0], copies * loss)
    assert_near(actual[1], of_block.expand_as(hidden))
    assert_near(actual[2], copies * of_head.float(), 6e-3)


def huge_head(elements):
    hidden, block = (
        torch.randn(8, 4096).bfloat16().cuda(),
        torch.randn(1000, 4096).bfloat16().cuda(),
    )
    head = repeated(block / 64, elements)
    copies, labels = len(head), torch.arange(8, device="cuda")
    loss = losses.linear_cross_entropy(hidden, block / 64, labels)
    for cap in (None, 2**24):
        target = labels + 1000 * (copies - 1)
        actual, _, of_head = gradients_of(
            hidden, head.detach().flatten(0, 1), target, max_workspace_bytes=cap
        )
        assert_near(actual, loss + torch.tensor(copies).log(), 1e-3)
        of_head = of_head.view(head.shape)
        assert of_head[0].any()
        for part in of_head[1:-1].split(64):
            assert (part - of_head[0]).abs().max() <= of_head[0].abs().max() / 64
        assert_near(of_head[-1, :8], -hidden / 8, 1e-2)
        del of_head, part


def make_logits(size, device, dtype):
    target = torch.randint(1001, (size, 3))
    target[1::2, 1] = -100
    return [(3 * torch.randn(size, 3, 1001)).to(device, dtype).requires_grad_(), target.to(device)]


def logprobs(module, logits, target, **options):
    logprobs, entropy = module.token_logprobs(logits, target, temperature=0.8, **OPTIONS, **options)
    return torch.stack([logprobs, entropy], dim=-1)


def make_learnt(size, device, dtype):
    return [*make_logits(size, device, dtype), torch.tensor(0.8, device=device).requires_grad_()]


def learnt_logprobs(logits, target, temperature):
    return losses.token_logprobs(logits, target, temperature=temperature)


def reference_learnt(logits, target, temperature):
    return plain_torch.token_logprobs(logits, target, temperature=temperature)[0]


def huge_learnt(elements, device):
    block = torch.randn(61, 50_264, device=device, dtype=torch.bfloat16)
    labels = torch.randint(50_264, (61,), device=device)
    temperature = torch.tensor(0.8, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(
        learnt_logprobs(block, labels, temperature).sum(), temperature
    )
    logits = repeated(block, elements)
    target = labels.new_full(logits.shape[:2], -100)
    target[[0, len(target) // 2 + 1, -1]] = labels
    (actual,) = torch.autograd.grad(learnt_logprobs(logits, target, temperature).sum(), temperature)
    assert_near(actual, 3 * expected)


def bad_logits(args):
    return [(replaced(args, 1, args[1][1:]), ValueError, "token_logprobs: target has shape")]


head_row = partial(
    Row, operators=LINEAR_OPERATORS, bad_calls=bad_head, loss_like=True, is_linear=True
)
LINEAR_ROWS = [
    head_row(
        "linear_cross_entropy",
        make=make_head,
        call=partial(head_loss, losses),
        reference=partial(head_loss, plain_torch),
        check_huge=huge_input,
        gpu_gib=20,
    ),
    head_row(
        "linear_token_logprobs",
        make=make_head,
        call=partial(head_logprobs, losses, return_entropy=True, max_workspace_bytes=2**24),
        reference=partial(head_logprobs, plain_torch),
        check_huge=None,
    ),
    Row(
        "token_logprobs",
        ("cross_entropy", "cross_entropy_backward"),
        make_logits,
        partial(logprobs, losses, return_entropy=True),
        partial(logprobs, plain_torch),
        bad_logits,
        None,
        loss_like=True,
    ),
    Row(
        "learnt temperature",
        ("cross_entropy", "cross_entropy_backward", "cross_entropy_numbers_backward"),
        make_learnt,
        learnt_logprobs,
        reference_learnt,
        bad_logits,
        huge_learnt,
        loss_like=True,
    ),
]
