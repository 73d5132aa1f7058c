"""The operators on lists of tensors and the optimisers on random cases, beside float64."""

import math
from functools import partial

import torch

from drawing import DTYPES, F32, assert_accurate, copy_of, seeded
from onepass import multi_tensor, optim
from support import TOLERANCE

CHUNK = 8192


def draw_list(draw, least=0, dtypes=DTYPES, **options):
    """A few tensors around the size of a chunk, or many small ones."""
    is_long = draw.chance(0.08)
    count = draw.random.randint(40, 260) if is_long else draw.size(7, least=least)
    dtypes = dtypes if draw.chance(0.5) else [draw.random.choice(dtypes)]
    tensors = {}
    for index in range(count):
        shape = draw.shape(draw.random.choice([0, 1, 1, 1, 2, 3]), 40 if is_long else 30_000, CHUNK)
        name, dtype = f"tensor {index}", draw.random.choice(dtypes)
        tensors[name] = draw.leaf(name, torch.randn(shape), dtype, **options)
    return tensors


def draw_flag(draw):
    dtype = draw.pick("found_inf", [None, F32, torch.int32])
    return dtype and torch.zeros((), dtype=dtype, device=draw.device)


def norm_of(tensors, order=2):
    return torch.cat([torch.zeros(1), *(tensor.flatten() for tensor in tensors)]).norm(order)


def memory_around(tensor):
    """The rest of its storage, which a write must leave alone."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    rest = tensor.detach().as_strided([count], [1], 0).clone()
    rest.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).zero_()
    return rest


def assert_same_around(tensors, before):
    assert all(map(torch.equal, map(memory_around, tensors), before)), "a neighbour was written"


@seeded
def test_l2_norm(draw):
    tensors, found_inf = draw_list(draw), draw_flag(draw)
    per_tensor = draw.pick("per_tensor", [False, True])

    def ours(**tensors):
        return multi_tensor.l2_norm(tensors.values(), per_tensor=per_tensor, found_inf=found_inf)

    def reference(**tensors):
        each = [tensor.norm()[None] for tensor in tensors.values()]
        total = norm_of(tensors.values())
        return (total, torch.cat([torch.zeros(0), *each])) if per_tensor else total

    assert all(result.dtype == F32 for result in draw.check(ours, reference, tensors))
    assert not found_inf


@seeded
def test_scale(draw):
    tensors = {name: own.detach() for name, own in draw_list(draw, is_written=True).items()}
    number = draw.pick("factor", [0.0, 1.0, -1.0, 0.3, -7.7, 1e-3, 300.0])
    place = draw.pick("factor on", [None, None, "cpu", draw.device])
    factor = number
    if place:
        shape, dtype = draw.random.choice([(), (1,)]), draw.pick("factor's dtype", DTYPES)
        factor = torch.full(shape, number, dtype=dtype, device=place)
    found_inf, filled = draw_flag(draw), [own for own in tensors.values() if own.numel()]
    before = [copy_of(tensor) for tensor in tensors.values()]
    around = [memory_around(tensor) for tensor in tensors.values()]

    multi_tensor.scale_(tensors.values(), factor, found_inf=found_inf)
    assert_accurate(tensors, lambda *values: [own * float(factor) for own in values], before)
    assert_same_around(tensors.values(), around)
    assert not found_inf

    if filled and found_inf is not None:
        spoilt = draw.random.choice(filled)
        index = draw.note("spoilt at", tuple(map(draw.random.randrange, spoilt.shape)))
        spoilt[index] = draw.pick("spoilt with", [math.inf, -math.inf, math.nan])
        multi_tensor.scale_(tensors.values(), 0.5, found_inf=found_inf)
        assert found_inf == 1


@seeded
def test_clip_grad_norm(draw):
    gradients = {name: own.detach() for name, own in draw_list(draw, is_written=True).items()}
    weights = [torch.ones(3, device=draw.device)]  # which has no gradient
    for gradient in gradients.values():
        weights.append(torch.empty_like(gradient))
        weights[-1].grad = gradient
    limit = draw.pick("max_norm", [0, 0.01, 1, 2.5, 50, 1e6, math.inf])
    options = draw.options(
        norm_type=[2, math.inf, "inf"], error_if_nonfinite=[True], foreach=[True]
    )
    before = [copy_of(gradient) for gradient in gradients.values()]
    around = [memory_around(gradient) for gradient in gradients.values()]

    def reference(*values):
        norm = norm_of(values, float(options.get("norm_type", 2)))
        return [norm, *(own * (limit / (norm + 1e-6)).clamp(max=1) for own in values)]

    norm = optim.clip_grad_norm_(weights, limit, **options)
    assert norm.dtype == F32
    assert_accurate({"the norm": norm} | gradients, reference, before)
    assert_same_around(gradients.values(), around)


def adam_step(group, step, factor, weight, gradient, mean, mean_square, largest=None):
    """The algorithm in the documentation of torch.optim.Adam."""
    rate, (first, second), decay = float(group["lr"]), group["betas"], group["weight_decay"]
    gradient = gradient * (-factor if group["maximize"] else factor)
    if group["decoupled_weight_decay"]:
        weight = weight * (1 - rate * decay)
    else:
        gradient = gradient + decay * weight
    mean = first * mean + (1 - first) * gradient
    moments = [mean, second * mean_square + (1 - second) * gradient**2]
    if group["amsgrad"]:
        moments.append(torch.maximum(largest, moments[1]))
    size = (moments[-1] / (1 - second**step)).sqrt() + group["eps"]
    return [weight - rate * mean / (1 - first**step) / size, *moments]


def draw_group_options(draw):
    return draw.options(
        lr=[0.0, 0.5, torch.tensor(0.2), torch.tensor(0.2, device=draw.device)],
        betas=[(0.5, 0.75), (0.0, 0.0), (0.95, 0.5)],
        eps=[1e-3, 0.1],
        weight_decay=[0, 0.3],
        amsgrad=[True, False],
        maximize=[True, False],
    )


def values_of(optimizer, group, weight):
    """The weight at its best precision, then its moments. Missing state counts as zeros."""
    state = optimizer.state.get(weight, {})
    keys = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"]
    moments = {key: state[key] if state else torch.zeros(weight.shape) for key in keys}
    return {"weight": state.get("master_weight", weight)} | moments


def check_adam(draw, make):
    """Each step starts from the optimiser's own state, so that only one rounding separates them."""
    nearest = {"master_weights": False, "stochastic_rounding": False}
    storage = draw.pick("storage", [{}, {"master_weights": True}, nearest])
    weights = draw_list(draw, least=1, is_written=True)
    names, listed = {weight: name for name, weight in weights.items()}, list(weights.values())
    split = draw.note("second group from", draw.random.randint(1, len(listed)))
    groups = [{"params": listed[:split]}, {"params": listed[split:], **draw_group_options(draw)}]
    options = draw.options(max_grad_norm=[0.5, 20.0, 1e6], skip_nonfinite=[True], seed=[-1, 2**40])
    # A large rate, or rounding to bfloat16 would hide the update.
    optimizer = make(groups, **{"lr": 0.1} | draw_group_options(draw) | options | storage)
    around, steps = [memory_around(weight) for weight in listed], dict.fromkeys(listed, 0)

    def tolerance(result):
        # At random, a value may go to the farther of its two neighbours.
        return TOLERANCE[result.dtype] * (
            2 if not storage and result.dtype == torch.bfloat16 else 1
        )

    for _ in range(draw.pick("steps", [1, 2, 3])):
        for name, weight in weights.items():
            gradient = draw.tensor(f"gradient of {name}", torch.randn(weight.shape), weight.dtype)
            weight.grad = gradient if draw.chance(0.85) else draw.note("dropped", None)
        gradients = {weight: copy_of(weight.grad) for weight in listed if weight.grad is not None}
        norm = norm_of(gradient.double() for gradient in gradients.values()).item()
        factor = min(options.get("max_grad_norm", math.inf) / (norm + 1e-6), 1)
        members = [(group, own) for group in optimizer.param_groups for own in group["params"]]
        before = [[*map(copy_of, values_of(optimizer, *own).values())] for own in members]

        optimizer.step()
        if gradients and options.keys() & {"max_grad_norm", "skip_nonfinite"}:
            assert math.isclose(optimizer.grad_norm, norm, rel_tol=TOLERANCE[F32])
        for (group, weight), (value, *moments) in zip(members, before, strict=True):
            after = values_of(optimizer, group, weight)
            assert torch.equal(weight, after["weight"].to(weight.dtype))
            if weight not in gradients:
                assert all(map(torch.equal, map(copy_of, after.values()), [value, *moments]))
                continue
            steps[weight] += 1
            assert optimizer.state[weight]["step"] == steps[weight]
            assert torch.equal(weight.grad.cpu(), gradients[weight])
            assert_accurate(
                {f"{key} of {names[weight]}": tensor for key, tensor in after.items()},
                partial(adam_step, optimizer.defaults | group, steps[weight], factor),
                [value, gradients[weight], *moments],
                tolerance,
            )
    assert_same_around(listed, around)


@seeded
def test_adam(draw):
    check_adam(draw, partial(optim.Adam, **draw.options(decoupled_weight_decay=[True])))


@seeded
def test_adamw(draw):
    check_adam(draw, optim.AdamW)
