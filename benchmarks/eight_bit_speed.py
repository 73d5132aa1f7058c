"""Memory and speed of AdamW with 8-bit state, beside bitsandbytes and FlashOptim if installed."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

import onepass
from benchmarks.harness import OURS, markdown, median_wall_seconds
from benchmarks.optimizers import weights_with_gradients

# Large enough for a first step to show in bfloat16.
_RATE = 1e-2
_CODE_BYTES = 2 + 2 / 32


@dataclass(frozen=True)
class Contender:
    name: str
    make: Callable[..., torch.optim.Optimizer]
    state_bytes: float | None = None
    """For each weight, which gives the floor. The peers have none, since they do not clip."""


def llama_shapes(hidden: int, layers: int, vocabulary: int) -> list[tuple[int, ...]]:
    """With 2,048, 16 and 128,256 these are Llama-3.2-1B's 146."""
    keys, inner = hidden // 4, hidden * 4
    attention = [(hidden, hidden), (keys, hidden), (keys, hidden), (hidden, hidden)]
    layer = [*attention, (inner, hidden), (inner, hidden), (hidden, inner), (hidden,), (hidden,)]
    return [(vocabulary, hidden), *layer * layers, (hidden,)]


def contenders(device: torch.device) -> list[Contender]:
    ours = partial(onepass.optim.AdamW, max_grad_norm=1)
    known = [
        Contender(OURS, ours, 4),
        Contender(f"{OURS}, state_bits=8", partial(ours, state_bits=8), _CODE_BYTES),
        Contender(
            f"{OURS}, state_bits=8, weight_bits=24",
            partial(ours, state_bits=8, weight_bits=24),
            _CODE_BYTES + 1,
        ),
    ]
    if find_spec("bitsandbytes"):
        known.append(Contender("bitsandbytes", import_module("bitsandbytes").optim.AdamW8bit))
    if device.type == "cuda" and find_spec("flashoptim"):
        flash = import_module("flashoptim").FlashAdamW
        known.append(Contender("FlashOptim", partial(flash, master_weight_bits=None)))
        known.append(Contender("FlashOptim, 24-bit weights", partial(flash, master_weight_bits=24)))
    return known


def _bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written by a large copy, per second of wall time."""
    source = torch.rand(2**29 if device.type == "cuda" else 2**24, device=device)
    target = source.clone()
    return 2 * source.nbytes / median_wall_seconds(lambda: target.copy_(source), device, 0.2)


def _held_bytes(optimizer: torch.optim.Optimizer, device: torch.device) -> int:
    """On a GPU this is all that is allocated, since a peer may wrap its tensors in objects."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    states = optimizer.state.values()
    tensors = {own for state in states for own in state.values() if isinstance(own, Tensor)}
    return sum(tensor.nbytes for tensor in tensors)


def measure(
    contender: Contender, shapes: Sequence[tuple[int, ...]], device: torch.device, bandwidth: float
) -> list[str]:
    torch.manual_seed(0)
    weights = weights_with_gradients(shapes, device, torch.bfloat16)
    weights = [weight.requires_grad_() for weight in weights]
    count, checked = sum(weight.numel() for weight in weights), weights[1]
    assert checked.grad is not None
    # Adam's first step moves each weight by the rate, against its gradient.
    expected = checked.detach().float() - _RATE * checked.grad.sign()

    optimizer = contender.make(weights, lr=_RATE, weight_decay=0)
    before = _held_bytes(optimizer, device)
    optimizer.step()
    total_bytes = 4 + (_held_bytes(optimizer, device) - before) / count
    error = (checked.detach() - expected).square().mean().sqrt().item() / _RATE

    seconds = median_wall_seconds(optimizer.step, device, 0.5)
    over_floor = ""
    if contender.state_bytes is not None:
        # The gradient is read twice. The weight and the state are read and written.
        floor_bytes = count * (2 * 2 + 2 * (2 + contender.state_bytes))
        over_floor = f"{seconds * bandwidth / floor_bytes:.3f}"
    return [
        contender.name,
        f"{total_bytes:.3f}",
        f"{seconds * 1e3:.2f}",
        over_floor,
        f"{error:.0e}",
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.eight_bit_speed", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--vocabulary", type=int, default=128_256)
    args = parser.parse_args(arguments)
    device = torch.device(args.device)
    shapes = llama_shapes(args.hidden, args.layers, args.vocabulary)
    bandwidth = _bandwidth(device)
    print(
        f"{len(shapes)} bfloat16 tensors; a copy moves {bandwidth / 1e9:,.0f} GB/s. Only ours clip."
    )
    header = ["Optimiser", "Bytes a weight", "Step, ms", "Over floor", "First step's error"]
    rows = [measure(contender, shapes, device, bandwidth) for contender in contenders(device)]
    print(markdown([header, *rows]))


if __name__ == "__main__":
    main()
