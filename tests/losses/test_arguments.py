"""Any argument of any loss, given with the wrong type, works or is named."""

import inspect
import math

import numpy as np
import pytest
import torch

from onepass import losses

FUNCTIONS = [
    losses.cross_entropy,
    losses.token_logprobs,
    losses.linear_cross_entropy,
    losses.linear_token_logprobs,
    losses.divergence,
    losses.linear_divergence,
    losses.linear_topk,
    losses.linear_topk_divergence,
]
MODULES = {
    losses.cross_entropy: losses.CrossEntropyLoss,
    losses.linear_cross_entropy: losses.LinearCrossEntropyLoss,
}
ARGUMENTS = [
    pytest.param(function, parameter, id=f"{function.__name__}-{name}")
    for function in FUNCTIONS
    for name, parameter in inspect.signature(function).parameters.items()
]


def good_arguments(function):
    values = {
        "input": torch.randn(2, 5, 8),
        "linear_weight": torch.randn(8, 8),
        "target": torch.randint(8, (2, 5)),
        "teacher_input": torch.randn(2, 5, 8),
        "teacher_weight": torch.randn(8, 8),
        "k": 3,
        "teacher_logprobs": torch.full((2, 5, 3), -2.0),
        "teacher_indices": torch.arange(3).expand(2, 5, 3),
    }
    parameters = inspect.signature(function).parameters.values()
    return {each.name: values[each.name] for each in parameters if each.default is each.empty}


@pytest.mark.parametrize(("function", "parameter"), ARGUMENTS)
@pytest.mark.parametrize(
    "value",
    [None, "0.5", [1, 2], {}, 1j, np.ones(3), torch.ones(3, 3)],
    ids=lambda value: type(value).__name__,
)
def test_a_wrong_type_is_named(function, parameter, value):
    arguments = good_arguments(function)
    if value is None and (parameter.default is None or parameter.default is False):
        actual = function(**arguments, **{parameter.name: None})
        torch.testing.assert_close(actual, function(**arguments), rtol=0, atol=0)
        return
    with pytest.raises((TypeError, ValueError), match=rf"^onepass\.losses.*\b{parameter.name}\b"):
        function(**arguments | {parameter.name: value})


@pytest.mark.parametrize("function", MODULES)
@pytest.mark.parametrize("name", ["ignore_index", "reduction", "z_loss", "logit_scale"])
def test_a_module_names_it_too(function, name):
    with pytest.raises(TypeError, match=f"{name} is None, expected"):
        MODULES[function](**{name: None})(*good_arguments(function).values())


@pytest.mark.parametrize(
    ("name", "plain", "others"),
    [
        ("max_workspace_bytes", 200_000_000, [2e8, 2e8 + 0.5, math.inf, 2**70, np.int64(2e8)]),
        ("shift", 1, [1.0, np.int32(1), torch.tensor(1)]),
        ("ignore_index", 3, [3.0, np.int64(3), torch.tensor(3)]),
        ("logit_scale", 2.0, [2, np.float32(2), np.array(2.0), torch.tensor([2])]),
        ("normalizer", 7.0, [7, np.int64(7), np.float32(7), torch.tensor([7])]),
    ],
)
def test_a_number_of_any_type_works(name, plain, others):
    arguments = good_arguments(losses.linear_cross_entropy)
    expected = losses.linear_cross_entropy(**arguments, **{name: plain})
    for other in others:
        assert torch.equal(losses.linear_cross_entropy(**arguments, **{name: other}), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("shift", 0.5),
        ("shift", 2**70),
        ("ignore_index", math.nan),
        ("max_workspace_bytes", math.nan),
        ("max_workspace_bytes", -2e8),
    ],
)
def test_a_number_that_cannot_be_meant_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^onepass.*: {name} is"):
        losses.linear_cross_entropy(**good_arguments(losses.linear_cross_entropy), **{name: value})
