"""The head and its loss, beside the bare matrix products: three, or one for forward alone.

Products this large run at the GPU's power limit, and its clock wanders by a tenth. So contenders
take turns, and ratios are taken within a round.
"""

import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.harness import COMPILED, EAGER, OURS, markdown, wall_seconds
from onepass.losses import linear_cross_entropy, linear_token_logprobs
from tests.losses import reference as loss_reference

FLOOR = "bare products"
FORWARD = ", forward alone"
LOGPROBS = ", log-probabilities"
LEAN = f"{OURS}, lean"
TENFOLD = ", ten times the tokens"
LEAN_BYTES = 256 * 2**20
SHAPES = (
    (8192, 4096, 128_256),
    (8192, 2048, 128_256),
    (8192, 2304, 256_000),
    (16_384, 896, 151_936),
    (16_384, 768, 50_304),
    (16_384, 768, 50_257),
    (16_384, 576, 49_152),
    (2048, 4096, 128_256),
    (300, 2048, 128_256),
)
ACCURACY = "linear loss accuracy"
_ACCURACY_SHAPE = 4096, 2048, 128_256
_ROUNDS = 7
_TURN_SECONDS = 0.15


@dataclass(frozen=True)
class Contender:
    loss: Callable[..., Tensor]
    ignores_half: bool = False
    is_frozen: bool = False
    is_forward: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    """Those that change the result, which the reference needs too."""


@dataclass(frozen=True)
class HeadMeasurement:
    case: str
    contender: str
    wall_seconds: float
    over_floor: float
    over_ours: float
    peak_bytes: int
    error: float
    """The gradients' largest relative error in norm, against float32, or else the loss's."""


@dataclass(frozen=True)
class Accuracy:
    contender: str
    shared: int
    """What a direction that the head's rows share adds to every logit."""
    logprob_error: float | None
    """The largest, for a contender that gives them."""
    gradient_error: float


def _mean_of(logprobs: Callable[..., Tensor], *tensors: Tensor, **options: object) -> Tensor:
    return -logprobs(*tensors, **options).mean()


def _with_statistics(*tensors: Tensor) -> Tensor:
    return linear_cross_entropy(*tensors, return_stats=True)[0]


def contenders(shape: tuple[int, int, int], device: torch.device) -> dict[str, Contender]:
    bias = torch.randn(shape[2], device=device, dtype=torch.bfloat16, requires_grad=True)
    options: dict[str, dict[str, Any]] = {
        "bias": {"linear_bias": bias},
        "smoothing": {"label_smoothing": 0.1},
        "z-loss": {"z_loss": 1e-4},
        "softcap": {"softcap": 30.0},
        "softcap and smoothing": {"softcap": 30.0, "label_smoothing": 0.1},
    }
    logprobs = partial(_mean_of, linear_token_logprobs)
    with_quack = peers.quack_losses(*shape)
    any_quack = next(iter(with_quack.values()), None)  # its forward alone has no chunks
    return (
        {
            OURS: Contender(linear_cross_entropy),
            LEAN: Contender(partial(linear_cross_entropy, max_workspace_bytes=LEAN_BYTES)),
            OURS + FORWARD: Contender(linear_cross_entropy, is_forward=True),
            OURS + LOGPROBS: Contender(logprobs),
            f"{OURS}{LOGPROBS}, all kept": Contender(partial(logprobs, max_workspace_bytes=2**34)),
            f"{OURS}, half ignored": Contender(linear_cross_entropy, ignores_half=True),
            f"{OURS}, frozen head": Contender(linear_cross_entropy, is_frozen=True),
            f"{OURS}, statistics": Contender(_with_statistics),
            COMPILED: Contender(torch.compile(loss_reference.linear_cross_entropy, dynamic=False)),
            EAGER: Contender(loss_reference.linear_cross_entropy),
        }
        | {
            f"{OURS}, {name}": Contender(linear_cross_entropy, options=each)
            for name, each in options.items()
        }
        | {name: Contender(loss) for name, loss in (peers.LINEAR_LOSS | with_quack).items()}
        | ({"quack" + FORWARD: Contender(any_quack, is_forward=True)} if any_quack else {})
        | {
            name + LOGPROBS: Contender(partial(_mean_of, each))
            for name, each in peers.LINEAR_LOGPROBS.items()
        }
    )


def make_inputs(tokens: int, hidden: int, classes: int, device: torch.device) -> list[Tensor]:
    """The logits have a standard deviation of 1."""
    random = partial(torch.randn, device=device, dtype=torch.bfloat16)
    target = torch.randint(classes, (tokens,), device=device)
    return [random(tokens, hidden), random(classes, hidden) / math.sqrt(hidden), target]


def step_of(contender: Contender, inputs: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
    hidden, head, target = (tensor.detach() for tensor in inputs)
    if contender.is_forward:
        return lambda: [contender.loss(hidden, head, target)]
    leaves = [hidden.requires_grad_()] + ([] if contender.is_frozen else [head.requires_grad_()])
    leaves += [value for value in contender.options.values() if isinstance(value, Tensor)]
    if contender.ignores_half:
        target = target.clone()
        target[::2] = -100
    return lambda: torch.autograd.grad(
        contender.loss(hidden, head, target, **contender.options), leaves
    )


def _floors(inputs: Sequence[Tensor]) -> dict[str, Callable[[], object]]:
    hidden, head, _ = inputs
    # An odd vocabulary is padded, or the floor would be several times too high.
    head = torch.nn.functional.pad(head, (0, 0, 0, -len(head) % 64))
    # Values like a real gradient's, since a product's power, and so its speed, depends on them.
    gradient = (hidden @ head.T).softmax(-1)
    return {
        FLOOR: lambda: (hidden @ head.T, gradient @ head, gradient.T @ hidden),
        FLOOR + FORWARD: lambda: hidden @ head.T,
    }


def peak_bytes(step: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def _in_float32(contender: Contender, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    def widened(value: object) -> Any:  # noqa: ANN401
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    options = {name: widened(value) for name, value in contender.options.items()}
    reference = Contender(
        loss_reference.linear_cross_entropy,
        contender.ignores_half,
        is_forward=contender.is_forward,
        options=options,
    )
    return step_of(reference, [widened(tensor) for tensor in inputs])()


def largest_error(gradients: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = zip(gradients, expected, strict=False)  # a frozen head has no gradient
    return max(float((actual - wanted).norm() / wanted.norm()) for actual, wanted in pairs)


def _tenfold(
    contender: Contender, inputs: Sequence[Tensor], expected: Sequence[Tensor]
) -> tuple[float, int, float]:
    """The seconds, peak and error of one step on ten copies of the tokens."""
    hidden, head, target = inputs
    step = step_of(contender, [hidden.repeat(10, 1), head, target.repeat(10)])
    error = largest_error(step(), [expected[0].repeat(10, 1) / 10, expected[1]])
    return wall_seconds(step, 1, hidden.device), peak_bytes(step), error


def take_turns(
    steps: Mapping[str, Callable[[], object]], device: torch.device
) -> list[dict[str, float]]:
    """Each step's seconds, in each round."""
    calls = {
        name: math.ceil(_TURN_SECONDS / min(wall_seconds(step, 1, device) for _ in range(2)))
        for name, step in steps.items()
    }
    table, names = [], list(steps)
    for _ in range(_ROUNDS):
        # In a new order each time: a turn inherits the clock that the last one left.
        order = [names[index] for index in torch.randperm(len(names))]
        table.append({name: wall_seconds(steps[name], calls[name], device) for name in order})
    return table


def name_of(shape: Sequence[int]) -> str:
    return f"linear loss {'x'.join(map(str, shape))}"


def measure(
    shape: tuple[int, int, int], device: torch.device, wanted_peers: re.Pattern[str]
) -> Iterator[HeadMeasurement]:
    torch.manual_seed(0)
    inputs = make_inputs(*shape, device)
    chosen = {
        name: contender
        for name, contender in contenders(shape, device).items()
        if name == OURS or wanted_peers.search(name)
    }
    plain = _in_float32(chosen[OURS], inputs)
    errors = {
        name: largest_error(
            step_of(each, inputs)(),
            _in_float32(each, inputs)
            if each.options or each.ignores_half or each.is_forward
            else plain,
        )
        for name, each in chosen.items()
    }
    steps = _floors(inputs) | {name: step_of(each, inputs) for name, each in chosen.items()}
    # Batches with ignored tokens go last, or they would stop onepass from expecting full ones.
    mixed = [name for name, each in chosen.items() if each.ignores_half]
    usual = take_turns({name: steps[name] for name in steps if name not in mixed}, device)
    last = (
        take_turns({name: steps[name] for name in (FLOOR, OURS, *mixed)}, device) if mixed else []
    )
    for name, step in steps.items():
        table = last if name in mixed else usual
        floor = FLOOR + FORWARD if name.endswith(FORWARD) else FLOOR
        yield HeadMeasurement(
            name_of(shape),
            name,
            statistics.median(row[name] for row in table),
            statistics.median(row[name] / row[floor] for row in table),
            statistics.median(row[name] / row[OURS] for row in table),
            peak_bytes(step),
            errors.get(name, 0.0),
        )
    bare, ours = (10 * statistics.median(row[name] for row in usual) for name in (FLOOR, OURS))
    for name in [
        name for name in (OURS, LEAN) if name in chosen and wanted_peers.search(name + TENFOLD)
    ]:
        seconds, peak, error = _tenfold(chosen[name], inputs, plain)
        label = name + TENFOLD
        yield HeadMeasurement(
            name_of(shape), label, seconds, seconds / bare, seconds / ours, peak, error
        )


def measure_accuracy(device: torch.device, wanted_peers: re.Pattern[str]) -> Iterator[Accuracy]:
    """On a trained-looking head, against float32 products of the same bfloat16 inputs."""

    def in_torch(*tensors: Tensor) -> Tensor:
        return loss_reference.linear_token_logprobs(*tensors)[0]

    logprobs: dict[str, Callable[..., Tensor]] = {
        OURS: linear_token_logprobs,
        LEAN: partial(linear_token_logprobs, max_workspace_bytes=LEAN_BYTES),
        EAGER: in_torch,
    }
    for shared in (0, 10, 30):
        torch.manual_seed(0)
        inputs = hidden, head, target = loss_reference.real_looking_head(
            *_ACCURACY_SHAPE, shared, device
        )
        every = contenders(_ACCURACY_SHAPE, device)
        gradients = _in_float32(every[OURS], inputs)
        with torch.no_grad():
            exact = in_torch(hidden.float(), head.float(), target)
            errors = {
                name: float((each(*inputs) - exact).abs().max()) for name, each in logprobs.items()
            }
        for name, each in every.items():
            if name in logprobs or (name == "quack, chunks of 4096" and wanted_peers.search(name)):
                yield Accuracy(
                    name,
                    shared,
                    errors.get(name),
                    largest_error(step_of(each, inputs)(), gradients),
                )


def accuracy_table(measurements: Sequence[Accuracy]) -> str:
    header = (
        "Contender|Shared by all logits|Log-probability, largest error|Gradients, relative error"
    )
    rows = [
        [
            row.contender,
            str(row.shared),
            "" if row.logprob_error is None else f"{row.logprob_error:.1e}",
            f"{row.gradient_error:.2e}",
        ]
        for row in measurements
    ]
    return markdown([header.split("|"), *rows])


def as_table(measurements: Sequence[HeadMeasurement]) -> str:
    header = "Work|Contender|Wall, ms|Over floor|Over onepass|Peak, MiB|Error"
    rows = [
        [
            row.case,
            row.contender,
            f"{row.wall_seconds * 1e3:.2f}",
            f"{row.over_floor:.3f}",
            f"{row.over_ours:.3f}",
            f"{row.peak_bytes / 2**20:,.0f}",
            f"{row.error:.2e}",
        ]
        for row in measurements
    ]
    return markdown([header.split("|"), *rows])
