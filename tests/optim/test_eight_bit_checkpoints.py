"""Saving, loading and converting 8-bit moments and 24-bit weights."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from onepass import optim
from support import GOLDEN, assert_near
from tests.optim.byte_formats import MOMENTS, moment_of, whole_weight
from tests.optim.runs import (
    assert_identical,
    joined,
    make_weights,
    run,
    snapshot,
    through_a_file,
    weights_of,
)

BOTH = {"state_bits": 8, "weight_bits": 24}
SHAPES = [(3, 64), (33, 31), (64,), ()]


def trained(device="cpu", dtype=torch.bfloat16, package=optim, **options):
    optimizer = package.AdamW(make_weights(device, dtype, SHAPES), 0.01, amsgrad=True, **options)
    return run(optimizer, range(3))


def loaded(weights, saved, **options):
    optimizer = optim.AdamW(copy.deepcopy(weights), **options)
    optimizer.load_state_dict(saved)
    return optimizer


def resumed(optimizer, **options):
    return loaded(weights_of(optimizer), through_a_file(optimizer.state_dict()), **options)


def moments_of(optimizer):
    states = [optimizer.state[weight] for weight in weights_of(optimizer)]
    return [torch.cat([moment_of(state, key) for state in states]) for key in MOMENTS]


def whole_weights(optimizer):
    return torch.cat([whole_weight(own, optimizer.state[own]) for own in weights_of(optimizer)])


def test_the_saved_form_is_as_documented():
    saved = trained(**BOTH).state_dict()
    forms = [
        {key: (tensor.dtype, list(tensor.shape)) for key, tensor in state.items()}
        for state in saved["state"].values()
    ]
    count = {"step": (torch.float32, [])}
    assert forms[0] == {
        **count,
        **{f"{key}_codes": (torch.uint8, [3, 64]) for key in MOMENTS},
        **{f"{key}_scales": (torch.uint8, [3, 2]) for key in MOMENTS},
        "weight_low_byte": (torch.int8, [3, 64]),
    }
    for form, shape in zip(forms[1:], map(list, SHAPES[1:]), strict=True):
        values = dict.fromkeys(MOMENTS, (torch.bfloat16, shape))
        assert form == {**count, **values, "weight_low_byte": (torch.int8, shape)}
    record = 'onepass {"state_bits": 8, "weight_bits": 24, "format": 1}'
    assert saved["param_groups"][0]["fused"] == record


def test_format_1_keeps_its_meaning():
    weight = torch.ones(1, 32, dtype=torch.bfloat16)
    saved = optim.AdamW([weight], **BOTH).state_dict()
    codes = torch.tensor([[0, 1, 8, 127, 255, 0x84] + [0] * 26], dtype=torch.uint8)
    saved["state"][0] = {
        "step": torch.tensor(5.0),
        "exp_avg_codes": codes,
        "exp_avg_scales": torch.tensor([[112]], dtype=torch.uint8),
        "exp_avg_sq_codes": codes,
        "exp_avg_sq_scales": torch.tensor([[96]], dtype=torch.uint8),
        "weight_low_byte": codes.view(torch.int8),
    }
    (state,) = loaded([weight], saved, state_bits=None, master_weights=True).state.values()
    assert state["exp_avg"][0, :6].tolist() == [0, 2**-17, 2**-14, 1.875, -1.875, -(2**-15)]
    assert state["exp_avg_sq"][0, [0, 1, 4]].tolist() == [2**-31, 1.125 * 2**-31, 1.875]
    assert state["master_weight"][0, [0, 1, 4]].tolist() == [1, 1 + 2**-15, 1 - 2**-16]


def test_saving_changes_nothing_and_restores_the_options(device):
    first = trained(device, **BOTH)
    before = copy.deepcopy(list(first.state.values()))
    second = resumed(first)
    assert_identical(list(first.state.values()), before)
    assert (second.state_bits, second.weight_bits) == (8, 24)
    assert_identical(moments_of(second), moments_of(first))


@pytest.mark.parametrize("span", [3, 20])
def test_moments_that_are_saved_as_values_come_back_exactly(span, device):
    weight = torch.zeros(4001, device=device, dtype=torch.float16)
    first = optim.AdamW([weight.float()], amsgrad=True, state_bits=8)
    sizes = 10 ** (torch.empty(4001).uniform_(-span, 0) + torch.linspace(-25, 15, 4001))
    for _ in range(3):
        weights_of(first)[0].grad = (sizes * torch.randn(4001)).to(device)
        first.step()
    assert_identical(moments_of(loaded([weight], first.state_dict())), moments_of(first))


@pytest.mark.parametrize("package", [torch.optim, optim], ids=["torch", "onepass"])
def test_full_precision_state_is_quantised(package, dtype, device):
    full = trained(device, dtype, package, eps=0.01)
    small = resumed(full, state_bits=8)
    assert all("exp_avg" not in state for state in small.state.values())
    for actual, expected in zip(moments_of(small), moments_of(full), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1 / 16, atol=2e-6)
    start = joined(weights_of(full))
    moves = [joined(weights_of(run(own, range(3, 9)))) - start for own in (small, full)]
    assert (moves[0] - moves[1]).norm() < (0.7 if dtype == torch.bfloat16 else 0.1) * moves[
        1
    ].norm()


@pytest.mark.parametrize("name", ["float32", "stochastic", "masters", "float16 masters"])
def test_the_first_releases_state_is_quantised(name):
    stored = torch.load(GOLDEN / "release_0_1" / "adamw.pt")[name]
    full, small = (loaded(stored["weights"], stored["state"], **own) for own in ({}, BOTH))
    for actual, expected in zip(moments_of(small), moments_of(full), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1 / 16, atol=2e-6)
    torch.testing.assert_close(whole_weights(small), whole_weights(full), rtol=2**-15, atol=0)
    assert_near(joined(weights_of(run(small, [3, 4]))), joined(stored["later"]), 0.01)


def test_8_bit_state_loads_exactly_into_full_precision_and_from_there_into_torch(dtype, device):
    small = trained(device, dtype, state_bits=8)
    full = resumed(small, state_bits=None)
    assert_identical(moments_of(full), moments_of(small))
    assert all("exp_avg_codes" not in state for state in full.state.values())
    theirs = torch.optim.AdamW(copy.deepcopy(weights_of(full)))
    theirs.load_state_dict(full.state_dict())
    assert_near(*(joined(weights_of(run(own, [3]))) for own in (theirs, small)), 0.01)


def test_torch_cannot_mistake_codes_for_moments():
    small = trained(state_bits=8)
    theirs = torch.optim.AdamW(weights_of(small))
    theirs.load_state_dict(small.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()


def test_low_bytes_and_master_weights_become_each_other(device):
    first = trained(device, weight_bits=24)
    weight = weights_of(first)[0]
    first.state[weight]["weight_low_byte"][0, :2] = torch.tensor([-128, 127])
    wide = resumed(first, master_weights=True)
    assert wide.weight_bits is None
    torch.testing.assert_close(whole_weights(wide), whole_weights(first), rtol=2**-22, atol=0)
    for own, state in wide.state.items():
        assert torch.equal(state["master_weight"].bfloat16(), own)
    assert_identical(whole_weights(resumed(wide, weight_bits=24)), whole_weights(first))


def test_setting_the_attributes_converts_the_state(device):
    optimizer = trained(device, **BOTH)
    before = moments_of(optimizer)
    optimizer.param_groups[0]["amsgrad"] = False
    optimizer.state_bits = optimizer.weight_bits = None
    assert all(list(state) == ["step", *MOMENTS] for state in optimizer.state.values())
    optimizer.state_bits = 8
    assert all("exp_avg" not in state for state in optimizer.state.values())
    assert_identical(moments_of(optimizer), before)


def test_loading_clears_an_element_that_is_not_finite_and_keeps_its_neighbours():
    full = trained(dtype=torch.float32)
    expected = moments_of(resumed(full, state_bits=8))
    full.state[weights_of(full)[0]]["exp_avg_sq"][0, 1] = torch.inf
    for actual, clean in zip(moments_of(resumed(full, state_bits=8)), expected, strict=True):
        assert actual[1].abs() <= 2**-31 * actual[:32].max()  # the lowest code
        assert_identical(actual[2:], clean[2:])


class LargestNewTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            sizes = [own.nbytes for own in tree_leaves(result) if torch.is_tensor(own)]
            self.size = max([self.size, *sizes])
        return result


@pytest.mark.parametrize("saved_bits", [None, 8])
def test_loading_makes_nothing_wider_than_the_codes(saved_bits, device):
    weights = [torch.zeros(5, 2**20 + 32, device=device)]
    weights[0].grad = torch.randn_like(weights[0])
    first = optim.AdamW(weights, state_bits=saved_bits)
    first.step()
    saved, optimizer = first.state_dict(), optim.AdamW(weights, state_bits=8)
    with LargestNewTensor() as largest:
        optimizer.load_state_dict(saved)
    assert largest.size <= weights[0].numel()
    optimizer.state_bits = first.state_bits = None
    means = (own.state[weights[0]]["exp_avg"] for own in (optimizer, first))
    torch.testing.assert_close(*means, rtol=1 / 16, atol=4e-6)


def changed(key, change):
    def damage(saved):
        state = saved["state"][0]
        value = state.pop(key, None)
        if change is not None:
            state[key] = change(value)

    return damage


def recorded(record):
    return lambda saved: saved["param_groups"][0].update(fused=record)


@pytest.mark.parametrize(
    ("damage", "pattern"),
    [
        (recorded('onepass {"state_bits": 8, "format": 2}'), "newer release: .* has format 2"),
        (recorded('onepass {"state_bits": 8}'), "has format None, expected 1"),
        (recorded(None), "does not give their format"),
        (changed("step", None), r"params\[0\] is damaged .* no step"),
        (changed("exp_avg_scales", None), "only one of exp_avg_codes and exp_avg_scales"),
        (changed("exp_avg_codes", torch.Tensor.float), "codes has dtype torch.float32, expected"),
        (changed("exp_avg_codes", torch.Tensor.tolist), "is of type list, expected a tensor"),
        (changed("exp_avg_sq_codes", torch.t), r"shape \[64, 3\], expected \[3, 64\]"),
        (changed("exp_avg_scales", lambda own: own[:2]), "4 elements on this rank, expected 6"),
        (changed("exp_avg_sq_scales", lambda own: own * 0 + 224), "224, expected at most 223"),
        (changed("exp_avg", lambda _: torch.ones(3, 64)), "both exp_avg and exp_avg_codes"),
        (changed("weight_low_byte", torch.Tensor.bfloat16), "expected torch.int8"),
        (changed("weight_low_byte", None), "pass weight_bits=24"),
        (lambda saved: saved["state"][1].pop("exp_avg_sq"), r"params\[1\] .* neither exp_avg_sq"),
    ],
)
def test_a_newer_or_damaged_checkpoint_is_refused_before_anything_changes(damage, pattern):
    saved, optimizer = through_a_file(trained(**BOTH).state_dict()), trained()
    saved["param_groups"][0]["lr"] = 7
    damage(saved)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=pattern):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)
    assert (optimizer.state_bits, optimizer.param_groups[0]["lr"]) == (None, 0.01)


def test_loading_leaves_the_checkpoint_and_keeps_a_trainers_keys():
    saved = trained(dtype=torch.float32).state_dict()
    saved["state"][0]["a_trainers_note"] = 3
    before = copy.deepcopy(saved["state"])
    optimizer = loaded(make_weights("cpu", shapes=SHAPES), saved, state_bits=8)
    assert_identical(saved["state"], before)
    assert optimizer.state_dict()["state"][0]["a_trainers_note"] == 3
