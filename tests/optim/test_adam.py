"""Adam and AdamW beside torch's, and the options that onepass adds."""

import copy
import math

import pytest
import torch

from onepass import optim
from onepass.memory import leak_check
from support import LAYOUTS, assert_near
from tests.optim.runs import (
    SHAPES,
    STORAGES,
    assert_identical,
    assert_tracks,
    joined,
    make_weights,
    run,
    set_gradients,
    snapshot,
    through_a_file,
    weights_of,
)


@pytest.fixture(params=STORAGES)
def storage(request):
    return STORAGES[request.param]


def test_a_thousand_steps_are_as_near_float64_as_torchs(device):
    shapes, steps = [(7,), (9000,)], range(1000)
    ours = run(optim.AdamW(make_weights(device, shapes=shapes)), steps)
    theirs = run(torch.optim.AdamW(make_weights(device, shapes=shapes)), steps)
    exact = run(torch.optim.AdamW(make_weights("cpu", torch.float64, shapes)), steps)
    results = [joined(weights_of(optimizer)) for optimizer in (ours, theirs, exact)]
    assert (results[0] - results[2]).norm() <= 1.1 * (results[1] - results[2]).norm()
    assert_near(results[0], results[1], 2e-6)
    for key in "exp_avg", "exp_avg_sq":
        assert_near(*(joined(s[key] for s in o.state.values()) for o in (ours, theirs)), 2e-6)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.3, "betas": (0.5, 0.75), "eps": 0.1},
        {"amsgrad": True, "betas": (0.9, 0.5)},
        {"maximize": True, "weight_decay": 0.3, "eps": 0.01},
        {"betas": (0.0, 0.0), "eps": 0.01},
        {"betas": (torch.tensor(0.5), torch.tensor(0.75)), "foreach": False},
    ],
    ids=str,
)
def test_torchs_options(name, options, device):
    pair = [getattr(of, name)(make_weights(device), 0.05, **options) for of in (optim, torch.optim)]
    assert_tracks(*(run(optimizer, range(6)) for optimizer in pair))
    # torch 2.5 has no such setting, but tells the two apart by class.
    assert pair[0].defaults == {"decoupled_weight_decay": name == "AdamW"} | pair[1].defaults
    assert isinstance(pair[0], type(pair[1]))


@pytest.mark.parametrize("is_tensor", [False, True])
def test_groups_under_a_scheduler(is_tensor, device):
    def train(package, rate):
        weights = make_weights(device)
        groups = [{"params": weights[:3], "weight_decay": 0.5}, {"params": [], "lr": rate(1.0)}]
        optimizer = package.AdamW(groups, rate(0.1))
        optimizer.add_param_group({"params": weights[3:], "lr": rate(0.01), "amsgrad": True})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 1, 0.01], total_steps=9)
        for step in range(8):
            run(optimizer, [step])
            scheduler.step()
        return optimizer

    rate = (lambda value: torch.tensor(value, device=device)) if is_tensor else float
    assert_tracks(train(optim, rate), train(torch.optim, float))


def test_a_weight_without_a_gradient_keeps_its_value_and_count(device):
    ours = optim.AdamW(make_weights(device), 0.1, max_grad_norm=1e9)
    pair = ours, torch.optim.AdamW(make_weights(device), 0.1)
    for optimizer in pair:
        optimizer.step()
        for step in range(5):
            set_gradients(optimizer, step)
            weights_of(optimizer)[step].grad = weights_of(optimizer)[3].grad = None
            optimizer.step()
    assert_tracks(*pair)
    assert weights_of(ours)[3] not in ours.state


def test_more_tensors_than_a_launch_takes_in_mixed_dtypes(device):
    weights = [
        weight
        for dtype in (torch.float32, torch.bfloat16)
        for weight in make_weights(device, dtype, [(0,), (5,), (130,)] * 105 + [(40_000,)])
    ]
    apart = copy.deepcopy(weights)
    optimizer = run(optim.AdamW(weights, 0.1), range(2))
    single = run(optim.AdamW([{"params": [weight]} for weight in apart], 0.1), range(2))
    assert_identical(snapshot(optimizer), snapshot(single))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("of_gradient", [False, True])
def test_any_layout(layout, of_gradient, device):
    plain = optim.AdamW(make_weights(device, shapes=[(5, 7, 301)]), 0.1)
    (weight,) = weights_of(plain)
    other = weight.detach().clone() if of_gradient else layout(weight.detach())
    optimizer = optim.AdamW([other], 0.1)
    for step in range(2):
        run(plain, [step])
        other.grad = layout(weight.grad) if of_gradient else weight.grad
        optimizer.step()
    torch.testing.assert_close(snapshot(optimizer), snapshot(plain), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("fused", [None, True])
def test_a_run_switches_to_torch_and_back(fused, device):
    weights, options = make_weights(device), {"lr": 0.05, "amsgrad": True}
    optimizer = run(optim.AdamW(weights, **options), range(3))
    for following, steps in [
        (torch.optim.AdamW(weights, fused=fused), range(3, 6)),
        (optim.AdamW(weights), range(6, 9)),
    ]:
        following.load_state_dict(through_a_file(optimizer.state_dict()))
        optimizer = run(following, steps)
    unbroken = run(torch.optim.AdamW(make_weights(device), **options), range(9))
    assert_tracks(optimizer, unbroken)
    groups = (own.state_dict()["param_groups"][0] for own in (optimizer, unbroken))
    assert next(groups).keys() == next(groups).keys()


def test_torchs_checkpoint_opens_with_counts_on_the_cpu_or_as_numbers(device):
    theirs = run(torch.optim.AdamW(make_weights(device), 0.05), range(3))
    saved = through_a_file(theirs.state_dict())
    saved["state"][2]["step"] = 3
    ours = optim.AdamW(copy.deepcopy(weights_of(theirs)))
    ours.load_state_dict(saved)
    assert_tracks(run(ours, [3]), run(theirs, [3]))


def test_a_resumed_run_is_bit_identical(storage, device):
    dtype, options = storage

    def make(weights):
        return optim.AdamW(weights, torch.tensor(0.01, device=device), max_grad_norm=1, **options)

    first = run(make(make_weights(device, dtype)), range(4))
    resumed = make(copy.deepcopy(weights_of(first)))
    rate = resumed.param_groups[0]["lr"].zero_()
    resumed.load_state_dict(through_a_file(first.state_dict()))
    assert resumed.param_groups[0]["lr"] is rate
    copied = copy.deepcopy(first)
    unbroken = snapshot(run(first, range(4, 8)))
    assert_identical(snapshot(run(resumed, range(4, 8))), unbroken)
    assert_identical(snapshot(run(copied, range(4, 8))), unbroken)


@pytest.mark.parametrize("limit", [0.5, 1e6])
def test_folded_clipping_leaves_the_gradients(limit, device):
    options = {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.01}
    groups = [{"params": [weight]} for weight in make_weights(device)]
    ours = run(optim.Adam(groups, max_grad_norm=limit, **options), range(4))
    assert_tracks(ours, run(torch.optim.Adam(make_weights(device), **options), range(4), limit))
    gradients = [weight.grad for weight in weights_of(ours)]
    set_gradients(ours, 3)
    assert_identical(gradients, [weight.grad for weight in weights_of(ours)])
    assert ours.grad_norm.device.type == device
    assert_near(ours.grad_norm, joined(gradients).norm(), 1e-6)


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_grad_scaler(unscales_first, device):
    ours = optim.AdamW(make_weights(device), 0.1, eps=1e-3, max_grad_norm=2)
    scaler = torch.amp.GradScaler(device, growth_interval=2)
    for step in range(5):
        set_gradients(ours, step)
        norm = joined(weight.grad for weight in weights_of(ours)).norm()
        loss = sum((weight * weight.grad).sum() for weight in weights_of(ours))
        ours.zero_grad()
        scaler.scale(loss * (math.inf if step == 2 else 1)).backward()
        if unscales_first:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
    assert_near(ours.grad_norm, norm, 1e-6)
    assert ours.skipped_steps == 1
    theirs = torch.optim.AdamW(make_weights(device), 0.1, eps=1e-3)
    assert_tracks(ours, run(theirs, [0, 1, 3, 4], clip=2))


@pytest.mark.parametrize(
    ("odd", "gradient", "pattern"),
    [
        (torch.eye(3), torch.eye(3).to_sparse(), "gradient of params.5. has layout Sparse"),
        (torch.ones(3) * 1j, None, "gradient of params.5. has dtype complex64"),
        (torch.ones(3).double(), None, "gradient of params.5. has dtype float64"),
    ],
)
def test_a_bad_gradient_is_refused_before_anything_changes(odd, gradient, pattern, device):
    optimizer = run(optim.AdamW(make_weights(device)), [0])
    odd = odd.to(device, copy=True)
    odd.grad = odd.clone() if gradient is None else gradient.to(device)
    optimizer.add_param_group({"params": [odd]})
    before = snapshot(optimizer)
    with pytest.raises(TypeError, match=pattern):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_another_models_state_is_refused_before_anything_changes(device):
    def make(last_size):
        weights = make_weights(device, shapes=[(5,), (last_size,)])
        return optim.AdamW([{"params": [weight]} for weight in weights])

    optimizer = make(7)
    optimizer.load_state_dict(run(make(6), [0]).state_dict())
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"exp_avg of params\[1\] has shape \[6\], expected \[7\]"):
        run(optimizer, [1])
    assert_identical(snapshot(optimizer), before)


def test_autograd_hears_of_a_step(device):
    optimizer = optim.AdamW(make_weights(device))
    loss = weights_of(optimizer)[2].square().sum()
    run(optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_step_in_a_compiled_function(device):
    pair = [optim.AdamW(make_weights(device), 0.1, max_grad_norm=1) for _ in "ab"]
    compiled = torch.compile(lambda: pair[0].step(), backend="aot_eager")
    for step in range(3):
        set_gradients(pair[0], step)
        compiled()
    assert_identical(snapshot(pair[0]), snapshot(run(pair[1], range(3))))


def test_a_compiler_stays_out_of_the_step():
    optimizer, was_traced = optim.AdamW(make_weights("cpu")), []

    def closure():
        was_traced.append(torch.compiler.is_compiling())

    torch.compiler.reset()
    torch.compile(lambda: optimizer.step(closure), backend="eager")()
    assert was_traced == [False]


@pytest.mark.parametrize("fault", ["shared memory", "state of another dtype"])
def test_a_fault_in_a_later_group_changes_no_earlier_one(fault, device):
    first, second = torch.ones(2, 8, device=device).unbind()
    first.grad, second.grad = torch.ones_like(first), torch.ones_like(second)
    optimizer = optim.AdamW([{"params": [first]}, {"params": [second]}])
    optimizer.step()
    before = first.clone()
    if fault == "shared memory":
        second.data = first.data
    else:
        optimizer.state[second]["exp_avg_sq"] = torch.ones_like(second, dtype=torch.float16)
    with pytest.raises((ValueError, TypeError), match=r"share memory|exp_avg_sqs"):
        optimizer.step()
    assert torch.equal(first, before)
    assert optimizer.state[first]["step"] == 1


def test_a_step_leaks_nothing(storage, device):
    dtype, options = storage
    optimizer = optim.AdamW(make_weights(device, dtype), max_grad_norm=1, **options)
    report = leak_check(lambda: run(optimizer, [0]))
    assert not report.leaked, str(report)


@pytest.mark.gpu
def test_weights_on_two_devices_share_one_norm():
    def weights():
        return make_weights("cuda") + make_weights("cpu")

    ours = optim.AdamW(weights(), 0.1, eps=1e-3, max_grad_norm=1)
    theirs = torch.optim.AdamW(weights(), 0.1, eps=1e-3)
    assert_tracks(run(ours, range(3)), run(theirs, range(3), clip=1))


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu(storage):
    dtype, options = storage
    weights, rate = make_weights("cuda", dtype), torch.tensor(0.1, device="cuda")
    optimizer = optim.AdamW(weights, rate, max_grad_norm=1, **options)
    run(optimizer, [0])
    torch.cuda.synchronize()
    torch.cuda._sleep(400_000_000)
    asleep = torch.cuda.current_stream().record_event()
    optimizer.step()
    optim.clip_grad_norm_(weights, 1)
    assert not asleep.query()


@pytest.mark.gpu
def test_a_graph_of_several_launches_steps_clips_and_skips(storage):
    dtype, options = storage

    def make():
        weights = make_weights("cuda", dtype, [(9,)] * 400 + SHAPES)
        rate = torch.tensor(0.1, device="cuda")
        return run(optim.AdamW(weights, rate, max_grad_norm=1, **options), [0])

    eager, replayed, graph = make(), make(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed.step()
    for factor in 2, math.inf, -1:
        for optimizer, step in (eager, eager.step), (replayed, graph.replay):
            weights_of(optimizer)[-1].grad.fill_(factor)
            optimizer.param_groups[0]["lr"].mul_(0.5)
            step()
        assert replayed.grad_norm == eager.grad_norm
    assert_identical(snapshot(replayed), snapshot(eager))
    assert replayed.state[weights_of(replayed)[-1]]["step"] == 3
    assert replayed.skipped_steps == eager.skipped_steps == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(("steps", "pattern"), [([], "take one step"), ([0], "make lr a tensor")])
def test_a_graph_that_would_train_wrongly_is_refused(steps, pattern):
    optimizer = run(optim.AdamW(make_weights("cuda")), steps)
    torch.optim.lr_scheduler.LinearLR(optimizer)
    set_gradients(optimizer, 0)
    with pytest.raises(RuntimeError, match=pattern), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


@pytest.mark.gpu
@pytest.mark.huge
def test_a_clipped_step_is_right_at_both_ends_of_a_huge_weight():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 34 * 2**30:
        pytest.skip("needs 34 GiB free on cuda")
    weight = torch.ones(2**32 + 1001, device="cuda", dtype=torch.bfloat16)
    weight.grad = torch.zeros_like(weight)
    weight.grad[0], weight.grad[-1] = 3, -4
    optimizer = optim.AdamW(
        [weight], 0.25, weight_decay=1, max_grad_norm=1, stochastic_rounding=False
    )
    optimizer.step()
    means = optimizer.state[weight]["exp_avg"]
    assert optimizer.grad_norm == 5
    assert [weight[0].item(), weight[-1].item()] == [0.5, 1]
    assert [means[0].item(), means[-1].item()] == pytest.approx([0.06, -0.08], rel=4e-3)
    assert weight[1:-1].min() == weight[1:-1].max() == 0.75
