"""The list operators, called as Megatron-LM calls them."""

import math

import pytest
import torch

from onepass.integrations.megatron import (
    multi_tensor_applier,
    multi_tensor_l2norm,
    multi_tensor_scale,
    multi_tensor_scale_tensor,
)
from support import LAYOUTS, assert_near

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def flag(device):
    return torch.zeros(1, dtype=torch.int, device=device)


def test_the_norm_has_apexs_shapes(flag, device):
    tensors = [torch.nn.Parameter(torch.tensor([value], device=device)) for value in (3.0, -4.0)]
    total, each = multi_tensor_applier(multi_tensor_l2norm, flag, [tensors], False)
    assert (total.tolist(), each.tolist(), total.requires_grad) == ([5], [], False)
    total, each = multi_tensor_applier(multi_tensor_l2norm, flag, [tensors], True)
    assert (total.tolist(), each.tolist(), flag.item()) == ([5], [3, 4], 0)
    total, _ = multi_tensor_applier(multi_tensor_l2norm, flag, [[]], False)
    assert (total.tolist(), total.device) == ([0], flag.device)


@pytest.mark.parametrize("is_tensor", [False, True])
def test_clipping_scales_a_list_into_itself(is_tensor, flag, device, dtype):
    grads = [torch.randn(size).to(device, dtype) for size in (0, 5, 40_001)]
    norm, _ = multi_tensor_applier(multi_tensor_l2norm, flag, [grads], False)
    expected = [grad.double() / norm for grad in grads]
    scaling = (
        (multi_tensor_scale_tensor, 1 / norm)
        if is_tensor
        else (multi_tensor_scale, 1 / norm.item())
    )
    multi_tensor_applier(scaling[0], flag, [grads, grads], scaling[1])
    for grad, wanted in zip(grads, expected, strict=True):
        assert_near(grad, wanted)


@pytest.mark.parametrize("target_type", DTYPES, ids=str)
def test_main_weights_are_copied_into_the_model(target_type, flag, device, dtype):
    sources = [torch.randn(size).to(device, dtype) for size in [0, 6, 300] * 150 + [40_002]]
    targets = [torch.zeros(2, len(source) // 2).to(device, target_type) for source in sources]
    multi_tensor_applier(
        multi_tensor_scale, flag, [sources, list(map(torch.nn.Parameter, targets))], 1.0
    )
    for source, target in zip(sources, targets, strict=True):
        assert torch.equal(target.flatten(), source.to(target_type))
    assert flag == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sources_and_targets_may_differ_in_layout(layout, flag, device):
    values = torch.randn(37, 501, device=device)
    sources, targets = [layout(values), values], [torch.empty_like(values), layout(0 * values)]
    multi_tensor_applier(multi_tensor_scale, flag, [sources, targets], 2.0)
    assert all(torch.equal(target, 2 * values) for target in targets)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e5])
def test_a_result_that_is_not_finite_raises_the_flag(value, flag, device):
    source = torch.ones(40_003, device=device)
    source[-1] = value
    multi_tensor_applier(multi_tensor_scale, flag, [[source], [source.half()]], 1.0)
    assert flag == 1


def test_mistakes_are_refused_before_anything_changes(flag, device):
    first, second = torch.ones(2, 10, device=device)
    for lists, pattern in [
        ([[first]], "has 1 lists, expected 2"),
        ([[first, second], [second]], "there are 1 targets, expected one for each of 2"),
        ([[first], [second[:9]]], r"targets\[0\] has shape \[9\], expected 10 elements"),
        ([[first, second], [second, first]], r"targets\[1\] overlaps tensors\[0\]"),
        ([[first[1:]], [first[:-1]]], r"targets\[0\] overlaps tensors\[0\]"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            multi_tensor_applier(multi_tensor_scale, flag, lists, 2.0)
    assert (first + second == 2).all()


@pytest.mark.parametrize("op", [multi_tensor_scale, multi_tensor_scale_tensor])
@pytest.mark.parametrize("scale", [None, "2"])
def test_a_scale_of_the_wrong_type_is_named(flag, device, op, scale):
    tensors = [torch.ones(3, device=device)]
    with pytest.raises(TypeError, match="scale is"):
        multi_tensor_applier(op, flag, [tensors, tensors], scale)
