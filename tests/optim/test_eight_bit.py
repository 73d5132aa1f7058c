"""Steps with 8-bit moments and 24-bit weights."""

import copy
import math

import pytest
import torch

from onepass import optim
from support import LAYOUTS, assert_near
from tests.optim.byte_formats import MOMENTS, moment_of, whole_weight
from tests.optim.runs import (
    PACKED_STORAGES,
    SHAPES,
    assert_identical,
    joined,
    make_weights,
    run,
    set_gradients,
    snapshot,
    weights_of,
)

BOTH = {"state_bits": 8, "weight_bits": 24}


def single(values, device, dtype=torch.float32, **options):
    weight = values.to(device, dtype)
    optimizer = optim.AdamW([weight], **{"weight_decay": 0, "state_bits": 8} | options)

    def step(gradient):
        weight.grad = gradient.to(weight)
        optimizer.step()

    return weight, optimizer.state[weight], step


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("storage", PACKED_STORAGES)
def test_a_step_rounds_each_exact_result_to_a_neighbour_without_bias(storage, amsgrad, device):
    dtype, options = PACKED_STORAGES[storage]
    weights = make_weights(device, dtype, [*SHAPES, (3, 8192), (8192 + 256 + 31,)])
    ours = run(optim.AdamW(weights, 0.01, (0.8, 0.9), amsgrad=amsgrad, **options), range(3))
    keys = MOMENTS[: 2 + amsgrad]

    def stored():
        pairs = [(weight, ours.state[weight]) for weight in weights]
        moments = [torch.cat([moment_of(state, key) for _, state in pairs]) for key in keys]
        return [torch.cat([whole_weight(*pair) for pair in pairs]), *moments]

    exact, *moments = stored()
    theirs = torch.optim.AdamW([exact], 0.01, (0.8, 0.9), amsgrad=amsgrad)
    theirs.state[exact] = {"step": torch.tensor(3.0), **dict(zip(keys, moments, strict=True))}
    run(ours, [3])
    exact.grad = joined(weight.grad for weight in weights)
    theirs.step()

    state = ours.state[weights[0]]
    weight_place = 2**-15 if "weight_low_byte" in state else torch.finfo(dtype).eps
    moment_place = 2**-3 if "state_bits" in options else 2**-7
    places = [2**-22 if "master_weight" in state else weight_place, *[moment_place] * len(keys)]
    for actual, expected, place in zip(stored(), [exact, *moments], places, strict=True):
        # The constants allow for a mean that nearly cancels, and for float32's own rounding.
        last_place = place * expected.abs() + (2e-5 if place == 2**-3 else 3e-7)
        errors = (actual - expected) * expected.sign() / last_place
        assert errors.abs().max() <= 1
        assert abs(errors.mean()) < 0.01 or place < 2**-20


@pytest.mark.parametrize("options", [{"state_bits": 8}, {"weight_bits": 24}, BOTH], ids=str)
def test_the_state_has_the_promised_size(options, device):
    weights = make_weights(device, torch.bfloat16, [(64, 1024), (100_003,)])
    optimizer = run(optim.AdamW(weights, **options), [0])
    tensors = [tensor for state in optimizer.state.values() for tensor in state.values()]
    size = sum(tensor.untyped_storage().nbytes() for tensor in tensors) / (64 * 1024 + 100_003)
    expected = (2 + 1 / 16 if "state_bits" in options else 4) + ("weight_bits" in options)
    assert size == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("options", "tolerance"), [({"weight_bits": 24}, 0.03), (BOTH, 0.1)])
def test_a_long_run_of_small_steps_follows_float32(options, tolerance, device):
    start = torch.randn(4096).bfloat16() / 8
    weight, state, step = single(
        start.clone(), device, start.dtype, lr=1e-5, **{"state_bits": None} | options
    )
    exact = start.double()
    theirs = torch.optim.AdamW([exact], 1e-5, weight_decay=0)
    sizes, drift = 10 ** torch.empty(4096).uniform_(-5, -2), 0.3 * torch.randn(4096)
    for _ in range(1000):
        step(sizes * (drift + torch.randn(4096)))
        exact.grad = weight.grad.cpu().double()
        theirs.step()
    moved, expected = whole_weight(weight, state) - start, exact - start
    assert (moved - expected).norm() < tolerance * expected.norm()
    assert (moved @ expected / (expected @ expected)).item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("ratio", [1e-2, 1e-4, 1e-6, 1e-12])
def test_a_small_second_moment_beside_a_large_one_never_throws_its_weight(ratio, device):
    weight, state, step = single(torch.zeros(64), device, lr=1, eps=1e-30)
    gradient = torch.full((64,), ratio).index_fill(0, torch.tensor([3, 40]), 1)
    for number in range(60):
        before = weight.clone()
        step(gradient * (number < 40))  # only the stored moments decide the last steps
        assert (weight - before).abs().max() < 1.5
    assert (moment_of(state, "exp_avg_sq") > 0).all()
    if ratio >= 1e-4:
        assert_near(weight, weight[3].expand(64), 0.1)


def test_a_second_moment_decays_while_its_blocks_largest_stays(device):
    _, state, step = single(torch.zeros(1024), device)
    step(torch.ones(1024))
    first = moment_of(state, "exp_avg_sq")
    is_busy = torch.arange(1024) % 32 == 0
    for _ in range(2000):
        step(is_busy.float())
    rates = (moment_of(state, "exp_avg_sq") / first)[~is_busy].log() / (2000 * math.log(0.999))
    assert rates.mean().item() == pytest.approx(1, abs=0.1)
    assert 0.7 < rates.min() <= rates.max() < 1.3


@pytest.mark.parametrize("width", [64, 8])
def test_a_rarely_seen_row_comes_to_rest_and_then_steps_as_in_float32(width, device):
    """With a width of 8, it shares its block with rows that are always seen."""
    weight, state, step = single(torch.zeros(4, width), device, lr=1)
    exact = torch.zeros(4, width)
    theirs = torch.optim.AdamW([exact], 1, weight_decay=0)
    history = []
    for number in range(1102):
        exact.grad = torch.randn(4, width)
        exact.grad[1] *= number in (0, 1100)
        exact.grad[2] = 0
        step(exact.grad)
        theirs.step()
        history.append((weight[1].to("cpu", copy=True), exact[1].clone()))
    assert_near(*history[1099], 0.15)
    assert (history[1099][0] - history[300][0]).abs().max() < 1e-6
    assert_near(*(new - old for new, old in zip(history[1101], history[1099], strict=True)), 0.1)
    assert not weight[2].any()
    assert not moment_of(state, "exp_avg").view(4, width)[2].any()


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan, 1e30])
@pytest.mark.parametrize("storage", PACKED_STORAGES)
def test_one_bad_gradient_leaves_its_neighbours_alone(bad, storage, device):
    dtype, options = PACKED_STORAGES[storage]
    places = torch.tensor([5, 290])
    results = []
    for value in bad, 0:
        (weight,) = make_weights(device, dtype, [(300,)])
        optimizer = run(optim.AdamW([weight], 0.01, amsgrad=True, **options), [0])
        set_gradients(optimizer, 1)
        weight.grad[places] = torch.tensor(value).to(weight)
        is_finite = weight.grad.isfinite().all()
        optimizer.step()
        state = run(optimizer, [2, 3]).state[weight]
        assert weight[places].isfinite().all() if is_finite else weight[places].isnan().all()
        stored = [whole_weight(weight, state), *(moment_of(state, key) for key in MOMENTS)]
        results.append([values.index_fill(0, places, 0) for values in stored])
    assert_identical(*results)


@pytest.mark.parametrize("size", [1e-17, 1e-9, 1e9, 1e18])
def test_gradients_of_any_size_give_the_same_steps(size, device):
    gradients, weights = torch.randn(20, 200), []
    for factor in 1, 2.0 ** round(math.log2(size)):
        weight, _, step = single(torch.zeros(200), device, eps=0.0, betas=(0.9, 0.9))
        for gradient in gradients:
            step(factor * (gradient + gradient.sign()))
        weights.append(weight)
    assert_near(*weights, 1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("of_gradient", [False, True])
def test_any_layout_gives_the_same_bits(layout, of_gradient, device):
    plain = optim.AdamW(make_weights(device, torch.bfloat16, [(5, 7, 301)]), 0.1, **BOTH)
    (weight,) = weights_of(plain)
    other = weight.detach().clone() if of_gradient else layout(weight.detach())
    optimizer = optim.AdamW([other], 0.1, **BOTH)
    for step in range(2):
        run(plain, [step])
        other.grad = layout(weight.grad) if of_gradient else weight.grad
        optimizer.step()
    assert_identical(snapshot(optimizer), snapshot(plain))


def test_more_tensors_than_a_launch_takes_in_mixed_dtypes(device):
    weights = [
        weight
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        for weight in make_weights(device, dtype, [(0,), (5,), (130,)] * 60 + [(40_000,)])
    ]
    groups = [{"params": [weight]} for weight in copy.deepcopy(weights)]
    pair = [run(optim.AdamW(own, 0.1, **BOTH), range(2)) for own in (weights, groups)]
    assert_identical(*map(snapshot, pair))


def test_a_grad_scaler_with_clipping_groups_and_a_scheduler(device):
    def train(package, **options):
        weights = make_weights(device)
        groups = [{"params": weights[:4], "weight_decay": 0.5}, {"params": weights[4:], "lr": 0.2}]
        optimizer = package.Adam(groups, 0.1, eps=0.01, maximize=True, **options)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
        scaler = torch.amp.GradScaler(device, growth_interval=2)
        for step in range(6):
            set_gradients(optimizer, step)
            loss = sum((weight * weight.grad).sum() for weight in weights)
            optimizer.zero_grad()
            scaler.scale(loss * (math.inf if step == 2 else 1)).backward()
            if package is not optim:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(weights, 2)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        return joined(weights) - joined(make_weights(device))

    assert_near(train(optim, max_grad_norm=2, state_bits=8), train(torch.optim), 0.05)


def test_24_bits_keep_a_decay_far_below_their_last_place(device):
    options = {"lr": 1e-5, "weight_decay": 0.1, **BOTH}
    weight, state, step = single(torch.full((1024,), 1.5), device, torch.bfloat16, **options)
    exact = torch.full((1024,), 1.5)
    for _ in range(500):
        step(torch.zeros(1024))
        exact *= 1 - 1e-6
    assert_near(1.5 - whole_weight(weight, state), 1.5 - exact, 0.05)
    assert (weight == 1.5).all()


@pytest.mark.parametrize("value", [0.0, -0.0, 1.0, -3.0])
def test_a_weight_that_is_set_keeps_that_value_whatever_its_low_byte(value, device):
    weight, state, step = single(torch.randn(4096), device, torch.bfloat16, lr=0.0, **BOTH)
    step(torch.ones(4096))
    state["weight_low_byte"].copy_(torch.arange(4096) % 256 - 128)
    weight.fill_(value)
    step(torch.ones(4096))
    assert (weight == value).all()


def test_the_seed_chooses_the_noise_and_both_devices_agree_on_it(device):
    def codes(device, seed):
        weights = make_weights(device, shapes=[(20_001,)])
        optimizer = run(optim.AdamW(weights, state_bits=8, seed=seed), [0])
        return optimizer.state[weights[0]]["exp_avg_sq_codes"].cpu()

    assert (codes(device, 1) != codes("cpu", 1)).float().mean() < 1e-3
    assert (codes(device, 1) != codes(device, 2)).float().mean() > 0.1


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        ({"state_bits": 4}, ValueError, "state_bits is 4, expected 8 or None"),
        ({"state_bits": "8"}, TypeError, "state_bits is '8', expected an integer"),
        ({"weight_bits": 32}, ValueError, "weight_bits is 32, expected 24 or None"),
        ({"weight_bits": 24, "master_weights": True}, ValueError, "weight_bits=24 or master_w"),
        ({"weight_bits": 24, "stochastic_rounding": False}, ValueError, "24 or stochastic_r"),
    ],
)
def test_bad_options_are_refused(options, error, pattern):
    with pytest.raises(error, match=pattern):
        optim.AdamW(make_weights("cpu"), **options)


@pytest.mark.gpu
@pytest.mark.huge
def test_a_clipped_step_is_right_at_both_ends_of_a_huge_weight():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 34 * 2**30:
        pytest.skip("needs 34 GiB free on cuda")
    weight = torch.ones(2**32 + 1001, device="cuda", dtype=torch.bfloat16)
    weight.grad = torch.zeros_like(weight)
    weight.grad[0], weight.grad[-1] = 3, -4
    optimizer = optim.AdamW([weight], 0.25, weight_decay=1, max_grad_norm=1, **BOTH)
    optimizer.step()
    state = optimizer.state[weight]
    end = {key: state[key][-size:] for key, size in [("exp_avg_codes", 9), ("exp_avg_scales", 1)]}
    assert [weight[0].item(), weight[-1].item()] == [0.5, 1]
    assert moment_of(end, "exp_avg").tolist() == pytest.approx([0] * 8 + [-0.08], rel=0.125)
    assert weight[1:-1].min() == weight[1:-1].max() == 0.75
