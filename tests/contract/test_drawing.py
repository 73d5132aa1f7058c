"""The property tests' own tools. The operators' are in test_properties_*.py."""

import pytest
import torch

from drawing import F32, Draw, assert_accurate, seeded


@seeded
def test_a_layout_keeps_the_values(draw):
    values = torch.randn(draw.shape(draw.pick("rank", range(5)), 500))
    assert torch.equal(draw.tensor("values", values, is_written=True).cpu(), values)


def test_a_seed_repeats_its_case_and_a_failure_shows_it():
    @seeded
    def fails(draw):
        raise ValueError(draw.tensor("logits", torch.randn(draw.shape(2, 99))).sum())

    messages = []
    for _ in range(2):
        with pytest.raises(AssertionError, match=r"Seed 7 on cpu drew:\n  logits: \[") as caught:
            fails(7, "cpu")
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    ("wrong", "pattern"),
    [
        (lambda x: x.exp() * 1.0001, "result 0 is off"),
        (lambda x: x.exp().index_fill(0, torch.tensor(999), torch.nan), "result 0 is off"),
        (lambda x: x.exp() + 1e-3 * (x - x.detach()), "the gradient of x is off"),
        (lambda x: x.exp().detach(), "there is no backward"),
    ],
)
def test_a_slight_fault_is_caught(wrong, pattern):
    tensors = {"x": torch.randn(1000, requires_grad=True)}
    with pytest.raises(AssertionError, match=pattern):
        Draw(0, "cpu").check(wrong, lambda x: x.exp(), tensors)


def test_cancellation_excuses_rounding_and_no_more():
    terms = torch.tensor([1, 1e-4, -1], dtype=F32)
    rounded = terms[0] + terms[1] + terms[2]
    assert abs(rounded - 1e-4) > 1e-8
    assert_accurate({"sum": rounded}, lambda terms: [terms.sum()], [terms])
    with pytest.raises(AssertionError, match="sum is off"):
        assert_accurate({"sum": rounded + 1e-5}, lambda terms: [terms.sum()], [terms])
