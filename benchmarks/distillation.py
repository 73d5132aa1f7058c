"""The distillation heads, beside their bare matrix products. They take turns, as the head's do."""

import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.harness import OURS
from benchmarks.linear_loss import (
    FLOOR,
    LEAN,
    LEAN_BYTES,
    HeadMeasurement,
    largest_error,
    make_inputs,
    peak_bytes,
    take_turns,
)
from onepass import losses
from tests.distillation import reference

NAME = "distillation"
_TOKENS, _CLASSES, _STUDENT_WIDTH, _TEACHER_WIDTH = 8192, 128_256, 2048, 4096
_TOP = 64
BETAS = {
    "forward KL": 0.0,
    "reverse KL": 1.0,
    "Jensen-Shannon": 0.5,
    "beta 0.1": 0.1,
    "beta 0.01": 0.01,
}

Step = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Work:
    name: str
    floor: Step
    in_float32: Step
    contenders: dict[str, Step]


def _training(loss: Callable[..., Tensor], tensors: Sequence[Tensor], **options: object) -> Step:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:2]]
    return lambda: torch.autograd.grad(loss(*leaves, *tensors[2:], **options), leaves)


def _in_float32(loss: Callable[..., Tensor], tensors: Sequence[Tensor], **options: object) -> Step:
    def step() -> Sequence[Tensor]:
        wide = [tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors]
        return _training(loss, wide, **options)()

    return step


def _per_token(*tensors: Tensor, beta: float, max_workspace_bytes: int | None = None) -> Tensor:
    return losses.linear_divergence(
        *tensors, beta=beta, reduction="none", max_workspace_bytes=max_workspace_bytes
    ).mean()


def _search(hidden: Tensor, head: Tensor) -> Work:
    def in_torch(hidden: Tensor, head: Tensor) -> Sequence[Tensor]:
        return [reference.logprobs_of(hidden, head).topk(_TOP).values]

    return Work(
        f"finding the top {_TOP}, width {hidden.shape[1]}",
        lambda: [hidden @ head.T],
        lambda: in_torch(hidden.float(), head.float()),
        {
            OURS: partial(losses.linear_topk, hidden, head, _TOP),
            LEAN: partial(losses.linear_topk, hidden, head, _TOP, max_workspace_bytes=LEAN_BYTES),
            "torch eager": partial(in_torch, hidden, head),
        },
    )


def _all_work(device: torch.device) -> Iterator[Work]:
    hidden, head, _ = make_inputs(_TOKENS, _STUDENT_WIDTH, _CLASSES, device)
    teacher_hidden, teacher_head, _ = make_inputs(_TOKENS, _TEACHER_WIDTH, _CLASSES, device)
    tensors = hidden, head, teacher_hidden, teacher_head
    # Values like a real gradient's, since a product's power, and so its speed, depends on them.
    gradient = (hidden @ head.T).softmax(-1) - (teacher_hidden @ teacher_head.T).softmax(-1)

    def three_products() -> list[Tensor]:
        return [hidden @ head.T, gradient @ head, gradient.T @ hidden]

    def divergence(name: str, beta: float, tensors: Sequence[Tensor], others: peers.Peers) -> Work:
        return Work(
            name,
            lambda: [tensors[2] @ tensors[3].T, *three_products()],
            _in_float32(reference.linear_divergence, tensors, beta=beta),
            {
                contender: _training(loss, tensors, beta=beta)
                for contender, loss in ({OURS: _per_token} | others).items()
            },
        )

    lean: peers.Peers = {LEAN: partial(_per_token, max_workspace_bytes=LEAN_BYTES)}
    for name, beta in BETAS.items():
        yield divergence(name, beta, tensors, lean | peers.LINEAR_DIVERGENCE)
    # A teacher that adds a little to the student's logits, so every token takes the careful terms.
    near = (
        torch.cat([hidden, teacher_hidden[:, _STUDENT_WIDTH:] / 8], 1),
        torch.cat([head, teacher_head[:, _STUDENT_WIDTH:]], 1),
    )
    for name, beta in BETAS.items():
        yield divergence(f"{name}, near the teacher", beta, (hidden, head, *near), lean)
    stored = hidden, head, *losses.linear_topk(teacher_hidden, teacher_head, _TOP)
    yield Work(
        f"from the top {_TOP}",
        three_products,
        _in_float32(reference.linear_topk_divergence, stored),
        {OURS: _training(losses.linear_topk_divergence, stored)},
    )
    yield _search(teacher_hidden, teacher_head)
    yield _search(hidden, head)


def measure(device: torch.device, wanted_peers: re.Pattern[str]) -> Iterator[HeadMeasurement]:
    torch.manual_seed(0)
    for work in _all_work(device):
        chosen = {
            name: step
            for name, step in work.contenders.items()
            if name == OURS or wanted_peers.search(name)
        }
        expected = work.in_float32()
        errors = {name: largest_error(step(), expected) for name, step in chosen.items()}
        del expected
        steps = {FLOOR: work.floor} | chosen
        table = take_turns(steps, device)
        for name, step in steps.items():
            yield HeadMeasurement(
                f"{NAME}, {work.name}",
                name,
                statistics.median(row[name] for row in table),
                statistics.median(row[name] / row[FLOOR] for row in table),
                statistics.median(row[name] / row[OURS] for row in table),
                peak_bytes(step),
                errors.get(name, 0.0),
            )
