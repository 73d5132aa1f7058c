"""What Adam's state dict carries, and the state dicts of onepass 0.1."""

import copy

import pytest
import torch
from torch.distributed import checkpoint
from torch.utils._pytree import tree_map_only

from onepass import optim
from support import GOLDEN
from tests.optim.runs import (
    assert_identical,
    assert_tracks,
    make_weights,
    run,
    snapshot,
    through_a_file,
    weights_of,
)

OPTIONS = "max_grad_norm", "skip_nonfinite", "stochastic_rounding", "seed", "master_weights"


def options_of(optimizer):
    return {name: value for name in OPTIONS if (value := getattr(optimizer, name)) is not None}


def resumed_from(optimizer, saved=None, **options):
    resumed = optim.AdamW(copy.deepcopy(weights_of(optimizer)), **options)
    resumed.load_state_dict(saved or through_a_file(optimizer.state_dict()))
    return resumed


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"master_weights": True, "max_grad_norm": 0.5},
        {"master_weights": False, "stochastic_rounding": False},
        {"seed": 2**64 - 5, "skip_nonfinite": True},
        {"max_grad_norm": float("inf"), "skip_nonfinite": False},
    ],
    ids=str,
)
def test_a_run_goes_on_as_it_was_saved(options, dtype, device):
    first = run(optim.AdamW(make_weights(device, dtype), 0.01, eps=0.01, **options), range(3))
    # Rebuilt, as by a trainer that moves a checkpoint to the CPU, and then resumed twice.
    moved = tree_map_only(torch.Tensor, lambda own: own.to("cpu", copy=True), first.state_dict())
    resumed = resumed_from(resumed_from(first, moved))
    assert options_of(resumed) == options
    assert not isinstance(resumed.param_groups[0]["fused"], str)
    assert_identical(snapshot(run(resumed, range(3, 6))), snapshot(run(first, range(3, 6))))


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({"max_grad_norm": 2}, {"max_grad_norm": 2, "master_weights": True}),
        ({"max_grad_norm": None}, {"master_weights": True}),
        ({"master_weights": False}, {"max_grad_norm": 1, "master_weights": False}),
        ({"stochastic_rounding": True}, {"max_grad_norm": 1, "stochastic_rounding": True}),
    ],
    ids=str,
)
def test_an_option_that_was_chosen_wins_over_the_checkpoints(chosen, expected):
    weights = make_weights("cpu", torch.bfloat16)
    first = run(optim.AdamW(weights, max_grad_norm=1, master_weights=True), [0])
    by_attribute = optim.AdamW(weights)
    setattr(by_attribute, *next(iter(chosen.items())))
    by_attribute.load_state_dict(through_a_file(first.state_dict()))
    for resumed in resumed_from(first, **chosen), by_attribute:
        assert options_of(run(resumed, [1])) == expected
        state = resumed.state[weights_of(resumed)[-1]]
        assert ("master_weight" in state) == expected.get("master_weights", False)


def test_the_state_of_another_kind_of_optimiser_is_refused():
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    other, ours = torch.optim.Adagrad([weight]), optim.AdamW([weight])
    other.step()
    with pytest.raises(ValueError, match=r"state for params\[0\] .* neither exp_avg"):
        ours.load_state_dict(other.state_dict())
    assert not ours.state


def test_a_second_checkpoint_replaces_the_first_ones_options():
    resumed = resumed_from(run(optim.AdamW(make_weights("cpu"), max_grad_norm=1), [0]))
    resumed.load_state_dict(optim.AdamW(make_weights("cpu"), seed=1).state_dict())
    assert options_of(resumed) == {"seed": 1}


def test_torch_loads_a_checkpoint_with_options(device):
    ours = run(optim.AdamW(make_weights(device), 0.05, max_grad_norm=1e9), range(2))
    theirs = torch.optim.AdamW(copy.deepcopy(weights_of(ours)))
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    assert_tracks(run(ours, [2]), run(theirs, [2]))


@pytest.mark.parametrize("record", ['onepass {"state_bits": 4}', "onepass {", "onepass [1]"])
def test_unknown_options_are_refused_before_anything_changes(record):
    optimizer = run(optim.AdamW(make_weights("cpu")), [0])
    before, saved = snapshot(optimizer), run(optim.AdamW(make_weights("cpu")), [1]).state_dict()
    saved["param_groups"][0]["fused"] = record
    with pytest.raises(ValueError, match="damaged or from a newer release"):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


class CountedRate(torch.Tensor):
    reads = 0

    def __float__(self):
        CountedRate.reads += 1
        return self.item()


def test_loading_reads_each_groups_rate_once(monkeypatch):
    def make():
        groups = [{"params": [torch.ones(1)]} for _ in range(100)]
        return optim.AdamW(groups, torch.tensor(1.0))

    saved, optimizer = make().state_dict(), make()
    shared = optimizer.param_groups[0]["lr"]
    for group in saved["param_groups"]:
        group["lr"] = torch.Tensor._make_subclass(CountedRate, torch.tensor(0.25))
    monkeypatch.setattr(CountedRate, "__deepcopy__", lambda self, _: self)
    monkeypatch.setattr(CountedRate, "reads", 0)
    optimizer.load_state_dict(saved)
    assert CountedRate.reads == 100
    assert shared == 0.25
    assert all(group["lr"] is shared for group in optimizer.param_groups)

    saved["param_groups"][7]["lr"] = 0.5
    optimizer.load_state_dict(saved)
    assert [group["lr"].item() for group in optimizer.param_groups[6:9]] == [0.25, 0.5, 0.25]


def released(name):
    """A run of onepass 0.1 after three steps, and its weights two steps later."""
    return torch.load(GOLDEN / "release_0_1" / "adamw.pt")[name]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("float32", {}),
        ("clipped", {"max_grad_norm": 0.5}),
        ("nearest", {"stochastic_rounding": False}),
        ("stochastic", {}),
        ("masters", {}),
        ("float16 masters", {}),
        ("float16", {"master_weights": False}),
    ],
)
@pytest.mark.parametrize("is_distributed", [False, True])
def test_a_run_of_the_first_release_goes_on(name, options, is_distributed, device, tmp_path):
    stored = released(name)
    saved, weights = stored["state"], [weight.to(device) for weight in stored["weights"]]
    if is_distributed:
        # It reads into the optimiser's own state dict, and refuses to if that has another key.
        options = options | ({"master_weights": True} if name == "masters" else {})
        checkpoint.save(saved, checkpoint_id=tmp_path)
        saved = run(optim.AdamW(copy.deepcopy(weights), amsgrad=True, **options), [9]).state_dict()
        checkpoint.load(saved, checkpoint_id=tmp_path)
    optimizer = optim.AdamW(weights, **options)
    optimizer.load_state_dict(saved)
    loaded = optimizer.state_dict()["state"]
    torch.testing.assert_close(
        loaded, released(name)["state"]["state"], rtol=0, atol=0, check_device=False
    )
    run(optimizer, [3, 4])
    torch.testing.assert_close(weights, stored["later"], check_device=False)


@pytest.mark.parametrize("name", ["nearest", "float16"])
def test_a_half_precision_run_of_the_first_release_takes_the_new_default(name):
    stored = released(name)
    optimizer = optim.AdamW(stored["weights"])
    optimizer.load_state_dict(stored["state"])
    run(optimizer, [3, 4])
    torch.testing.assert_close(stored["weights"], stored["later"], rtol=2e-2, atol=2e-3)
    assert not torch.equal(stored["weights"][-1], stored["later"][-1])
