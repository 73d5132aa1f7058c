"""AdamW on 16-bit weights: rounding to nearest, stochastic rounding and master weights."""

import math

import pytest
import torch

from onepass import optim
from support import assert_near
from tests.optim.runs import (
    joined,
    make_weights,
    run,
    through_a_file,
    weights_of,
)


def test_half_precision_is_rounded_once(device, dtype):
    nearest = {"stochastic_rounding": False, "master_weights": False}
    ours = run(optim.AdamW(make_weights(device, dtype), 0.1, **nearest), [0])
    assert all(state["exp_avg"].dtype == dtype for state in ours.state.values())
    widened = [weight.detach().double() for weight in make_weights(device, dtype)]
    exact = joined(weights_of(run(torch.optim.AdamW(widened, 0.1), [0])))
    least = (exact.to(dtype) - exact).abs()
    assert ((joined(weights_of(ours)) - exact).abs() <= least + 1e-6).all()


def creep(device, steps=200, **options):
    """Each step is a fortieth of the gap below 1 in bfloat16."""
    weight = torch.ones(20_000, device=device, dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    optimizer = optim.AdamW([weight], 1e-4, weight_decay=0, **options)
    for _ in range(steps):
        optimizer.step()
    return weight, optimizer.state[weight]


def test_updates_below_the_rounding_step_still_move_a_weight(device):
    assert (creep(device, stochastic_rounding=False)[0] == 1).all()
    assert (creep(device, master_weights=True)[0] == torch.tensor(0.98).bfloat16()).all()
    weight, state = creep(device)
    assert weight.double().mean().item() == pytest.approx(0.98, abs=3e-4)
    assert state["exp_avg_sq"].double().mean().item() == pytest.approx(1 - 0.999**200, rel=2e-3)
    # As independent draws would spread, with no link between neighbours.
    chance = 1e-4 / 2**-8
    spread = 2**-8 * math.sqrt(200 * chance * (1 - chance))
    assert weight.double().std().item() == pytest.approx(spread, rel=0.05)
    assert weight.double().view(-1, 2).T.corrcoef()[0, 1].abs() < 0.04


@pytest.mark.parametrize("options", [{}, {"master_weights": False}, {"max_grad_norm": 1}], ids=str)
def test_bfloat16_weights_move_as_float32_ones_do_by_default(options, device):
    weight = (0.02 + 0.002 * torch.randn(20_000)).to(device, torch.bfloat16)
    start, weight.grad = weight.double(), torch.ones_like(weight)
    optimizer = optim.AdamW([weight], 1e-5, **options)
    for _ in range(200):
        optimizer.step()
    moves = start - weight.double()
    assert moves.mean().item() == pytest.approx(0.002, rel=0.01)
    assert (moves > 0).double().mean() > 0.999


@pytest.mark.parametrize("make", [optim.Adam, optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"stochastic_rounding": True}], ids=str)
def test_a_float16_weight_stays_sane_by_default(make, options, device):
    weight = torch.tensor([0.02], device=device, dtype=torch.float16)
    optimizer = make([weight], 1e-4, **options)
    for gradient in 1e-3, 0, 0, 0:
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
    assert weight.item() == pytest.approx(0.01974, abs=2e-5)


def test_each_dtype_of_a_mixed_model_gets_its_own_default(device):
    dtypes = [torch.float16, torch.float32, torch.bfloat16] * 2
    weights = [torch.ones(20_000, device=device, dtype=dtype) for dtype in dtypes]
    optimizer = optim.AdamW(weights, 1e-4, weight_decay=0)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    for _ in range(100):
        optimizer.step()
    for weight in weights:
        assert weight.double().mean().item() == pytest.approx(0.99, abs=3e-4)
        assert ("master_weight" in optimizer.state[weight]) == (weight.dtype == torch.float16)


def test_stochastic_rounding_follows_its_seed_alone(device):
    def rounded(seed, torch_seed):
        torch.manual_seed(torch_seed)
        return creep(device, 20, stochastic_rounding=True, seed=seed)[0]

    assert torch.equal(rounded(2**64 - 1, 0), rounded(-1, 1))
    assert not torch.equal(rounded(0, 0), rounded(1, 0))
    assert not torch.equal(rounded(0, 0), rounded(2**32, 0))


def test_replicas_round_alike_whatever_else_they_hold(device):
    alone = optim.AdamW(make_weights(device, torch.bfloat16)[-1:], stochastic_rounding=True)
    among = optim.AdamW(make_weights(device, torch.bfloat16), stochastic_rounding=True)
    for step in range(3):
        run(among, [step])
        weights_of(alone)[0].grad = weights_of(among)[-1].grad
        alone.step()
    assert torch.equal(weights_of(alone)[0], weights_of(among)[-1])


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, -math.nan])
def test_stochastic_rounding_keeps_what_is_not_finite(value, device):
    weight = torch.full((1000,), value, device=device, dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    optim.AdamW([weight], stochastic_rounding=True).step()
    torch.testing.assert_close(weight, torch.full_like(weight, value), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_master_weights_train_as_float32_weights_do(dtype, device):
    weights = [*make_weights(device, dtype), *make_weights(device)]
    widened = [weight.detach().float().clone() for weight in weights]
    ours = run(optim.AdamW(weights, amsgrad=True, master_weights=True), range(10))
    run(torch.optim.AdamW(widened, amsgrad=True), range(10))
    for weight, expected in zip(weights, widened, strict=True):
        assert ("master_weight" in ours.state[weight]) == (weight.dtype == dtype)
        master = ours.state[weight].get("master_weight", weight)
        torch.testing.assert_close(master, expected)
        assert torch.equal(weight, master.to(weight.dtype))


def test_weights_that_are_set_later_replace_their_masters(device):
    optimizer = run(optim.AdamW(make_weights(device, torch.bfloat16), master_weights=True), [0])
    weight = weights_of(optimizer)[-1]
    weight.detach().fill_(100)
    run(optimizer, [1])
    assert (optimizer.state[weight]["master_weight"] - 100).abs().max() < 0.01


def test_master_weights_switch_on_and_off_at_a_checkpoint(device):
    weights = make_weights(device, torch.bfloat16)
    optimizer = run(torch.optim.AdamW(weights), [0])
    for package, options, dtype in [
        (optim, {"master_weights": True}, torch.float32),
        (torch.optim, {}, torch.bfloat16),
        (optim, {"master_weights": False}, torch.bfloat16),
    ]:
        following = package.AdamW(weights, **options)
        following.load_state_dict(through_a_file(optimizer.state_dict()))
        optimizer = run(following, [0])
        assert optimizer.state[weights[3]]["exp_avg"].dtype == dtype
    state = optimizer.state[weights[3]]
    assert (state["step"], sorted(state)) == (4, ["exp_avg", "exp_avg_sq", "step"])
    assert_near(state["exp_avg"], weights[3].grad * (1 - 0.9**4), 1e-2)
