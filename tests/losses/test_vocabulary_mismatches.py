"""Ranks that share a vocabulary but were given different things all raise, and can then go on."""

from functools import partial

import pytest
import torch
from torch import distributed

from onepass import losses
from onepass.integrations.megatron import parallel_cross_entropy
from ranks import run_ranks
from support import assert_near

SIZES = [20, 7, 13]
ODD_RANK = 1


class Rank:
    def __init__(self, device):
        torch.manual_seed(0)
        self.rank, self.group = distributed.get_rank(), distributed.group.WORLD
        self.hidden, head = torch.randn(11, 16).to(device), torch.randn(40, 16).to(device)
        self.target = torch.randint(40, (11,)).to(device)
        self.expected = losses.linear_cross_entropy(self.hidden, head, self.target)
        self.head = head.split(SIZES)[self.rank]
        self.of_head = {"input": self.hidden, "linear_weight": self.head, "target": self.target}
        self.of_logits = {"input": self.hidden @ self.head.T, "target": self.target}

    def assert_all_raise(self, function, shared, odd, pattern):
        """One rank alone gets the `odd` arguments."""
        for sizes in (None, SIZES):
            arguments = {"process_group": self.group, "shard_sizes": sizes} | shared
            with pytest.raises(ValueError, match=pattern):
                function(**arguments | (odd if self.rank == ODD_RANK else {}))
            loss = losses.cross_entropy(**self.of_logits, process_group=self.group)
            assert_near(loss, self.expected)


def check_what_all_losses_take(case):
    device = case.target.device
    for function, shared in (
        (losses.cross_entropy, case.of_logits),
        (losses.token_logprobs, case.of_logits),
        (losses.linear_cross_entropy, case.of_head),
        (losses.linear_token_logprobs, case.of_head),
    ):
        first = lambda count: {key: shared[key][:count] for key in ("input", "target")}  # noqa: B023, E731
        for odd, pattern in (
            (first(8), r"different numbers of tokens, \[11, 8, 11\]"),
            (first(0), r"different numbers of tokens, \[11, 0, 11\]"),
            ({"target": case.target.flip(0)}, "different targets"),
            ({"target": case.target + 40}, "different targets"),
            ({"ignore_index": -1}, r"ignore_index, \[-100, -1, -100\]"),
            ({"logit_scale": 2}, r"logit_scale / temperature, \[1, 2, 1\]"),
            ({"softcap": 5}, "softcap"),
            ({"logit_scale": torch.ones((), device=device).requires_grad_()}, "gradients of opt"),
            ({"shard_sizes": [19, 7, 14]}, r"shard_sizes must be \[20, 7, 13\]"),
            # The rest fail on that rank before it has compared anything.
            ({"shard_sizes": [7]}, r"shard_sizes is \[7\]"),
            ({"input": None}, "input is None|shard_sizes is"),
            ({"input": shared["input"].double()}, "input has dtype float64"),
            ({"target": case.target[:8]}, r"target has shape \[8\]"),
            ({"logit_scale": None}, "logit_scale is None"),
            ({"softcap": -1}, "softcap is -1"),
        ):
            case.assert_all_raise(function, shared, odd, pattern)


def check_the_linear_loss(case):
    ones = partial(torch.ones, device=case.target.device)
    shared = case.of_head | {"weight": ones(40), "token_weight": ones(11)}
    for odd, pattern in (
        ({"input": case.hidden[:, :8], "linear_weight": case.head[:, :8]}, "hidden sizes"),
        ({"input": case.hidden.clone().requires_grad_()}, "the gradient of input"),
        ({"shift": 1}, r"shift, \[0, 1, 0\]"),
        ({"reduction": "sum"}, "reduction"),
        ({"return_stats": True}, "return_stats"),
        ({"label_smoothing": 0.1}, "label_smoothing"),
        ({"z_loss": 0.1}, "z_loss"),
        ({"normalizer": 5}, "normalizer"),
        ({"token_weight": 2 * ones(11)}, "token_weight"),
        ({"token_weight": ones(11).cumsum(0) > 3}, "token weights of 0"),
        ({"weight": None}, "class weights"),
        ({"weight": 2 * ones(40)}, "class weights"),
        ({"weight": ones(40).requires_grad_()}, "weight requires a gradient"),
        ({"linear_weight": case.head[:0]}, "linear_weight has shape|shard_sizes is"),
        ({"max_workspace_bytes": 1}, "max_workspace_bytes is 1"),
    ):
        case.assert_all_raise(losses.linear_cross_entropy, shared, odd, pattern)


def check_different_functions(case):
    function = losses.token_logprobs if case.rank == ODD_RANK else losses.cross_entropy
    case.assert_all_raise(function, case.of_logits, {}, "different loss functions")


def check_megatron(case):
    def loss(process_group, **arguments):
        return parallel_cross_entropy(dist_process_group=process_group, **arguments)

    shared = {"inp": case.of_logits["input"][None], "target": case.target}
    case.assert_all_raise(loss, shared, {"target": case.target[:8]}, "expected 3-D logits")
    case.assert_all_raise(loss, shared, {"inp": None}, "inp is None")


def check_a_mistake_that_all_make(case):
    with pytest.raises(TypeError, match="target is None"):
        losses.cross_entropy(case.of_logits["input"], None, process_group=case.group)


def check_compiled(case):
    loss = partial(losses.linear_cross_entropy, process_group=case.group, shard_sizes=SIZES)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    tokens = 8 if case.rank == ODD_RANK else 11
    with pytest.raises(ValueError, match="different numbers of tokens"):
        compiled(case.hidden[:tokens], case.head, case.target[:tokens])
    assert_near(compiled(case.hidden, case.head, case.target), case.expected)


def check_all(device, _folder):
    for check in (
        check_what_all_losses_take,
        check_the_linear_loss,
        check_different_functions,
        check_megatron,
        check_a_mistake_that_all_make,
        check_compiled,
    ):
        check(Rank(device))


def test_every_rank_raises(device, tmp_path):
    run_ranks(check_all, len(SIZES), device, tmp_path)
