"""Random cases for the property tests. ONEPASS_SEEDS sets how many each test draws."""

import math
import os
import random

import pytest
import torch

from support import LAYOUTS, TOLERANCE, assert_near

SEEDS = int(os.environ.get("ONEPASS_SEEDS", 40))
F32 = torch.float32
DTYPES = list(TOLERANCE)


def seeded(test):
    """Turns a function of a `Draw` into a test for each seed and device."""

    @pytest.mark.parametrize("seed", range(SEEDS))
    def run(seed, device):
        draw = Draw(seed, device)
        try:
            test(draw)
        except Exception as error:
            case = "".join(f"\n  {note}" for note in draw.notes)
            raise AssertionError(f"{error!r}\nSeed {seed} on {device} drew:{case}") from error

    return run


class Draw:
    """Makes a case's choices, and notes them for the message of a failure."""

    def __init__(self, seed, device):
        self.random, self.device, self.notes = random.Random(seed), device, []
        torch.manual_seed(seed)

    def note(self, name, value):
        self.notes.append(f"{name}: {value}")
        return value

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, name, choices):
        return self.note(name, self.random.choice(choices))

    def options(self, **choices):
        """About half of them. The others keep their defaults."""
        chosen = {name: self.random.choice(own) for name, own in choices.items()}
        return self.note("options", {name: own for name, own in chosen.items() if self.chance(0.5)})

    def size(self, most, *edges, least=0):
        """The least, one next to a power of two or to a multiple of an edge, or any."""
        choose = self.random.choice
        if self.chance(0.04):
            return least
        if self.chance(0.08):
            size = 1
        elif self.chance(0.3):
            size = round(max(most, 1) ** self.random.random())
        elif edges and self.chance(0.5):
            size = choose(edges) * choose([1, 1, 2, 3]) + choose([-1, 0, 1])
        else:
            size = 2 ** self.random.randint(1, max(most.bit_length() - 1, 1)) + choose([-1, 0, 1])
        return max(least, min(size, most))

    def shape(self, rank, most, *edges):
        """With at most `most` elements, which any one dimension may take."""
        sizes = []
        for _ in range(rank):
            sizes.append(self.size(most // max(math.prod(sizes), 1), *edges))
        return tuple(self.random.sample(sizes, rank))

    def tensor(self, name, values, dtype=None, trains=False, is_written=False):
        """The values on the device, in any layout."""
        layouts = [torch.clone] * 3 + [*LAYOUTS, self._shifted, self._permuted, self._padded]
        if values.is_floating_point() and not is_written:
            layouts.append(self._broadcast)
        tensor = self.random.choice(layouts)(values.detach().to(self.device, dtype))
        where = f"strides {tensor.stride()} from {tensor.storage_offset()}"
        self.note(name, f"{list(tensor.shape)} {tensor.dtype}, {where}{', trains' * trains}")
        return tensor.detach().requires_grad_(trains)

    def leaf(self, name, values, dtype=None, **options):
        """In any dtype unless one is given, and now and then frozen."""
        dtype = dtype or self.random.choice(DTYPES)
        return self.tensor(name, values, dtype, trains=self.chance(0.85), **options)

    def _shifted(self, tensor):
        offset = self.random.choice([2, 3, 4, 7, 8, 16, 33])
        storage = tensor.new_full([offset + tensor.numel() + 9], 99)
        return storage[offset:-9].view(tensor.shape).copy_(tensor)

    def _permuted(self, tensor):
        order = self.random.sample(range(tensor.dim()), tensor.dim())
        return tensor.permute(order).contiguous().permute([*map(order.index, range(len(order)))])

    def _padded(self, tensor):
        """A gap after one dimension only, so that the others may still merge."""
        if tensor.dim() == 0:
            return tensor.clone()
        dim, shape = self.random.randrange(tensor.dim()), list(tensor.shape)
        shape[dim] += self.random.choice([1, 4, 8])
        return tensor.new_full(shape, 99).narrow(dim, 0, tensor.shape[dim]).copy_(tensor)

    def _broadcast(self, tensor):
        if tensor.numel() < 2:
            return tensor.clone()
        return tensor.narrow(self.random.randrange(tensor.dim()), 0, 1).clone().expand_as(tensor)

    def check(self, ours, reference, tensors, **accuracy):
        """Compares results, and gradients under drawn upstream ones, and returns our results.

        Both functions take `tensors` by name, and give a tensor or a sequence of them.
        """
        before = {name: copy_of(tensor) for name, tensor in tensors.items()}
        results = _as_list(ours(**tensors))
        trained = [name for name, own in tensors.items() if getattr(own, "requires_grad", False)]
        used = [index for index, result in enumerate(results) if result.requires_grad]
        used = [index for index in used if self.chance(0.75)] or used
        upstreams = [
            self.tensor(f"upstream {index}", _upstream(results[index]), results[index].dtype)
            for index in used
        ]
        gradients = _gradients([results[i] for i in used], upstreams, map(tensors.get, trained))

        def expected(*values):
            named = dict(zip(tensors, values, strict=False))
            leaves = [named[name].requires_grad_() for name in trained]
            wanted = _as_list(reference(**named))
            # If we had cut the graph, all of our gradients would pass as the zeros that they are.
            assert used or not any(own.requires_grad for own in wanted), "there is no backward"
            return wanted + _gradients([wanted[i] for i in used], values[len(tensors) :], leaves)

        names = [f"result {index}" for index in range(len(results))]
        names += [f"the gradient of {name}" for name in trained]
        actual = dict(zip(names, results + gradients, strict=True))
        assert_accurate(actual, expected, [*before.values(), *upstreams], **accuracy)
        return results


def _as_list(results):
    return [results] if torch.is_tensor(results) else list(results)


def _upstream(result):
    """A scalar's is large, as under a loss scale, or a mean's float16 gradients would vanish."""
    return (torch.randn(result.shape) + 1) * (1 if result.dim() else 16)


def _gradients(results, upstreams, leaves):
    leaves = list(leaves)
    pairs = [pair for pair in zip(results, upstreams, strict=True) if pair[0].requires_grad]
    if not (pairs and leaves):
        return [torch.zeros_like(leaf) for leaf in leaves]
    results, upstreams = zip(*pairs, strict=True)
    return list(torch.autograd.grad(results, leaves, upstreams, materialize_grads=True))


def copy_of(value):
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value


def _converted(value, dtype, nudge=0.0):
    if not (torch.is_tensor(value) and value.is_floating_point()):
        return copy_of(value)
    value = value.detach().cpu().double()
    return (value * (1 + nudge * torch.randn(value.shape, dtype=torch.float64))).to(dtype)


def _error(actual, expected):
    error = (actual.detach().cpu().double() - expected.detach()).abs()
    # Below 6e-5 float16 has steps of 2^-24, and no relative precision.
    return (error - 2**-24).clamp(min=0) if actual.dtype == torch.float16 else error


def assert_accurate(actual, reference, inputs, tolerance=None, nudge=5e-7):
    """Each of the named tensors is near what `reference` gives for `inputs` in float64.

    Among random cases some are ill-conditioned: a small tensor's terms cancel, or a value lies
    within rounding of a kink such as a ReLU's. No float32 code meets a relative tolerance there.
    So a tensor that misses its tolerance is also allowed what the reference itself strays by in
    float32, on inputs that move by the share `nudge`. Elsewhere that adds next to nothing.
    """
    exact = reference(*(_converted(value, torch.float64) for value in inputs))
    rough = []
    for index, ((name, result), wanted) in enumerate(zip(actual.items(), exact, strict=True)):
        assert result.shape == wanted.shape, f"{name} has shape {list(result.shape)}"
        allowed = tolerance(result) if tolerance else TOLERANCE[result.dtype]
        wanted, error = wanted.detach(), _error(result, wanted)
        if _is_near(error, wanted, allowed):
            continue
        rough = rough or [
            reference(*(_converted(value, F32, nudge) for value in inputs)) for _ in range(16)
        ]
        strays = torch.stack([_error(own[index], wanted) for own in rough]).amax(0)
        assert _is_near((error - 2 * strays).clamp(min=0), wanted, allowed), (
            f"{name} is off by {error.norm():.2e} in a norm of {wanted.norm():.2e}, with a "
            f"tolerance of {allowed}; the reference strays by {strays.norm():.2e}"
        )


def _is_near(error, wanted, tolerance):
    try:
        assert_near(wanted + error, wanted, tolerance)
    except AssertionError:
        return False
    return True
