"""The options that onepass adds to Adam, as arguments and attributes, and steps that overflow."""

import math

import pytest
import torch

from onepass import optim
from tests.optim.runs import (
    SHAPES,
    STORAGES,
    assert_identical,
    make_weights,
    run,
    set_gradients,
    snapshot,
    weights_of,
)

LEARNT = torch.tensor(0.5, requires_grad=True)
BAD_OPTIONS = [
    ({"max_grad_norm": 0}, ValueError, "max_grad_norm is 0, expected more than 0"),
    ({"max_grad_norm": -1}, ValueError, "max_grad_norm is -1"),
    ({"max_grad_norm": math.nan}, ValueError, "max_grad_norm is nan"),
    ({"max_grad_norm": "1"}, TypeError, "max_grad_norm is '1', expected a number"),
    ({"max_grad_norm": LEARNT}, ValueError, "max_grad_norm requires a gradient"),
    ({"skip_nonfinite": "no"}, TypeError, "skip_nonfinite is 'no'"),
    ({"seed": 0.5}, TypeError, "seed is 0.5, expected an integer"),
    ({"stochastic_rounding": True}, ValueError, "choose stochastic_rounding"),
]


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        *BAD_OPTIONS,
        ({"params": None}, TypeError, "params is None"),
        ({"lr": -1}, ValueError, "learning rate"),
        ({"lr": None}, TypeError, "lr is None, expected a number"),
        ({"lr": LEARNT}, ValueError, "lr requires a gradient"),
        ({"betas": None}, TypeError, "betas is None"),
        ({"betas": (0.9, None)}, TypeError, r"betas\[1\] is None"),
        ({"eps": "1e-8"}, TypeError, "eps is '1e-8'"),
        ({"weight_decay": None}, TypeError, "weight_decay is None"),
        ({"differentiable": True}, ValueError, "not differentiable"),
    ],
)
def test_a_bad_argument_is_named(options, error, pattern):
    with pytest.raises(error, match=pattern):
        optim.AdamW(**{"params": make_weights("cpu"), "master_weights": True} | options)


@pytest.mark.parametrize(("options", "error", "pattern"), BAD_OPTIONS)
def test_an_attribute_is_checked_as_its_argument_is(options, error, pattern):
    optimizer = optim.AdamW(make_weights("cpu"), master_weights=True)
    ((name, value),) = options.items()
    with pytest.raises(error, match=pattern):
        setattr(optimizer, name, value)
    assert getattr(optimizer, name) is None


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("max_grad_norm", None, 0.5),
        ("max_grad_norm", 0.5, None),
        ("stochastic_rounding", None, False),
        ("seed", None, 3),
        ("master_weights", None, True),
        ("master_weights", True, False),
    ],
)
def test_an_attribute_is_obeyed_as_its_argument_is(name, before, after, device):
    changed, built, unchanged = (
        run(optim.AdamW(make_weights(device, torch.bfloat16), eps=0.1, **{name: before}), [0])
        for _ in "abc"
    )
    setattr(changed, name, after)
    saved, built = built.state_dict(), optim.AdamW(weights_of(built), **{name: after})
    built.load_state_dict(saved)
    results = [snapshot(run(optimizer, [1, 2])) for optimizer in (changed, built, unchanged)]
    assert_identical(results[0], results[1])
    with pytest.raises(AssertionError):
        assert_identical(results[0], results[2])


@pytest.mark.parametrize("option", ["max_grad_norm", "skip_nonfinite", "master_weights", "seed"])
def test_a_group_cannot_have_its_own(option):
    with pytest.raises(ValueError, match=f"a parameter group has {option}"):
        optim.AdamW([{"params": make_weights("cpu"), option: 1}])
    optimizer = optim.AdamW(make_weights("cpu"))
    optimizer.param_groups[0][option] = 1
    with pytest.raises(ValueError, match=f"a parameter group has {option}"):
        run(optimizer, [0])
    assert_identical(weights_of(optimizer), make_weights("cpu"))


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("option", [{"max_grad_norm": 1}, {"skip_nonfinite": True}], ids=str)
def test_a_non_finite_step_is_skipped_and_counted(value, storage, option, device):
    dtype, options = STORAGES[storage]
    pair = [optim.AdamW(make_weights(device, dtype), **option, **options) for _ in "ab"]
    before = snapshot(run(pair[0], [0]))
    weights_of(pair[0])[-1].grad[-1] = value
    pair[0].step()
    assert not pair[0].grad_norm.isfinite()
    assert_identical(snapshot(pair[0]), before)
    assert_identical(snapshot(run(pair[0], [1])), snapshot(run(pair[1], [0, 1])))
    assert [optimizer.skipped_steps.item() for optimizer in pair] == [1, 0]


@pytest.mark.parametrize("shapes", [[(3,)], [(3,)] * 700, [(0,)], SHAPES * 140], ids=len)
def test_a_skipped_step_counts_once_however_many_launches_it_has(shapes, device):
    last = make_weights(device, torch.float16, [(5,)])
    optimizer = optim.AdamW([{"params": make_weights(device, shapes=shapes)}, {"params": last}])
    optimizer.skip_nonfinite = True
    run(optimizer, [0])
    last[0].grad[0] = math.nan
    for _ in range(3):
        optimizer.step()
    assert (optimizer.skipped_steps.item(), optimizer.skipped_steps.device.type) == (3, device)


def test_without_skipping_a_nan_spreads_as_in_torch(device):
    optimizer = optim.AdamW(make_weights(device), max_grad_norm=1, skip_nonfinite=False)
    set_gradients(optimizer, 0)
    weights_of(optimizer)[0].grad.fill_(math.nan)
    optimizer.step()
    assert weights_of(optimizer)[-1].isnan().all()
    assert optimizer.skipped_steps == 0


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.5}, {"maximize": True}], ids=str)
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_grad_scaler_leaves_gradients_unscaled(options, unscales_first, device):
    optimizer = optim.AdamW(make_weights(device), **options)
    scaler = torch.amp.GradScaler(device)
    scaler.scale(sum(3 * weight.sum() for weight in weights_of(optimizer))).backward()
    if unscales_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert all((weight.grad == 3).all() for weight in weights_of(optimizer))


def test_a_float16_gradient_that_only_its_scale_holds_still_counts(device):
    weight = torch.ones(4, device=device, dtype=torch.float16, requires_grad=True)
    optimizer = optim.AdamW([weight], 0.25, eps=1e-15, weight_decay=0)
    scaler = torch.amp.GradScaler(device)
    scaler.scale(1e-8 * weight.float().sum()).backward()
    scaler.step(optimizer)
    assert weight.tolist() == [0.75] * 4
