"""The keys of Adam's state, which checkpoints fix: their names, order, dtypes and checks."""

import pytest
import torch

import onepass

MOMENTS = ["exp_avg", "exp_avg_sq"]


def stepped(dtype, **options):
    weight = torch.nn.Parameter(torch.linspace(1, 2, 6).to(dtype))
    weight.grad = torch.linspace(-1, 1, 6).to(dtype)
    optimizer = onepass.optim.AdamW([weight], **options)
    optimizer.step()
    return optimizer, weight


def dtypes_in(state):
    return [(key, tensor.dtype) for key, tensor in state.items()]


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("master_weights", [None, False, True])
def test_each_format_has_its_keys_and_loads_them_exactly(dtype, master_weights, amsgrad):
    options = {"amsgrad": amsgrad, "master_weights": master_weights}
    optimizer, weight = stepped(dtype, **options)
    has_master = {torch.float16: master_weights is not False, torch.bfloat16: master_weights}
    is_wide = bool(has_master.get(dtype))
    keys = MOMENTS + ["max_exp_avg_sq"] * amsgrad + ["master_weight"] * is_wide
    expected = [
        ("step", torch.float32),
        *((key, torch.float32 if is_wide else dtype) for key in keys),
    ]
    assert dtypes_in(optimizer.state[weight]) == expected

    loaded = onepass.optim.AdamW([weight])
    loaded.load_state_dict(optimizer.state_dict())
    assert dtypes_in(loaded.state[weight]) == expected
    torch.testing.assert_close(loaded.state[weight], optimizer.state[weight], rtol=0, atol=0)


def test_a_change_of_format_drops_only_the_old_formats_keys():
    optimizer, weight = stepped(torch.bfloat16, amsgrad=True, master_weights=True)
    optimizer.param_groups[0]["amsgrad"] = False
    optimizer.state[weight]["a_trainers_note"] = 3
    optimizer.master_weights = False
    assert list(optimizer.state[weight]) == ["step", *MOMENTS, "max_exp_avg_sq", "a_trainers_note"]


@pytest.mark.parametrize("key", [*MOMENTS, "max_exp_avg_sq", "master_weight"])
def test_a_key_of_the_wrong_shape_is_named_before_anything_changes(key):
    optimizer, weight = stepped(torch.float16, amsgrad=True)
    state, before = optimizer.state[weight], weight.clone()
    state[key] = state[key].view(2, 3)
    with pytest.raises(ValueError, match=rf"the {key} of params\[0\] has shape \[2, 3\], expected"):
        optimizer.step()
    assert state["step"] == 1
    assert torch.equal(weight, before)
