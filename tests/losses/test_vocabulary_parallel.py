"""Two and three ranks over gloo. Each checks its shard's results against one process's."""

from functools import partial

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from onepass import losses
from onepass.integrations.megatron import parallel_cross_entropy
from ranks import run_ranks
from support import assert_near

CLASSES = 1003
SIZES = {2: [700, 303], 3: [9, 600, 394]}


class Rank:
    def __init__(self, device):
        torch.manual_seed(0)
        self.device, self.group = device, distributed.group.WORLD
        self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
        self.sizes = SIZES[self.ranks]
        random = lambda *shape: torch.randn(shape).to(device)  # noqa: E731
        self.hidden, self.head, self.bias = (
            random(3, 20, 16),
            random(CLASSES, 16) / 2,
            random(CLASSES),
        )
        self.logits = self.hidden @ self.head.T
        self.target = torch.randint(CLASSES, (3, 20)).to(device)
        self.target[0] = self.logits[0].argmax(-1)
        self.target[1, :6] = torch.tensor([0, 8, 9, 699, 700, -100])
        self.options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 6.0, "logit_scale": 0.8}
        self.options["weight"] = random(CLASSES).abs()

    def own(self, tensor, dim, sizes=None):
        return tensor if dim is None else tensor.split(sizes or self.sizes, dim)[self.rank]

    def assert_sharded_matches(self, function, tensors, dims, sizes=None, **sharding):
        """`dims` has each tensor's dimension of classes, if any."""
        own = [self.own(tensor, dim, sizes) for tensor, dim in zip(tensors, dims, strict=True)]
        results, grads = step(partial(function, process_group=self.group, **sharding), own)
        expected, expected_grads = step(function, tensors)
        tolerance = 2e-5 if tensors[0].dtype == torch.float32 else 4e-3
        for result, wanted in zip(results, expected, strict=True):
            assert_near(result, wanted, tolerance)
        for grad, wanted, dim in zip(grads, expected_grads, dims, strict=True):
            assert_near(grad, self.own(wanted, dim, sizes), tolerance)

    def collectives_in(self, call):
        before = self.group._get_sequence_number_for_group()
        call()
        return self.group._get_sequence_number_for_group() - before


def step(function, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    results = torch.utils._pytree.tree_leaves(function(*leaves))
    results = [each.full_tensor() if isinstance(each, DTensor) else each for each in results]
    total = sum((each * each.detach().cos()).sum() for each in results if each.requires_grad)
    return results, torch.autograd.grad(total, leaves)


def head_loss(case, hidden, head, bias, **options):
    extras = {"shift": 1, "token_weight": case.hidden[..., 0].abs(), "return_stats": True}
    return losses.linear_cross_entropy(
        hidden, head, case.target, linear_bias=bias, **case.options, **extras, **options
    )


def check_every_loss(case):
    head = [case.hidden, case.head, case.bias], [None, 0, 0]
    for sharding in ({}, {"shard_sizes": case.sizes}):
        for reduction in ("mean", "sum", "none"):
            loss = partial(losses.cross_entropy, target=case.target, reduction=reduction)
            for options in ({"label_smoothing": 0.1}, case.options):
                case.assert_sharded_matches(
                    partial(loss, **options), [case.logits], [2], **sharding
                )
            for cap in (None, 2**15):
                loss = partial(head_loss, case, reduction=reduction, max_workspace_bytes=cap)
                case.assert_sharded_matches(loss, *head, **sharding)
    halves = [tensor.bfloat16() for tensor in head[0]]
    case.assert_sharded_matches(partial(head_loss, case, normalizer=50), halves, head[1])
    logprobs = {"target": case.target, "temperature": 0.7, "return_entropy": True}
    case.assert_sharded_matches(partial(losses.token_logprobs, **logprobs), [case.logits], [2])
    linear = partial(losses.linear_token_logprobs, **logprobs)
    case.assert_sharded_matches(linear, [case.hidden, case.head], [None, 0])


def check_a_shared_offset(case):
    logits = 128 * case.logits.round() - 1.5 * 2**30
    options = {"target": case.target, "logit_scale": 0.7 / 128}
    own = case.own(logits, 2)
    for loss in (
        partial(losses.cross_entropy, label_smoothing=0.1, **options),
        partial(losses.token_logprobs, return_entropy=True, **options),
    ):
        results, (grad,) = step(partial(loss, process_group=case.group), [own])
        expected, (expected_grad,) = step(loss, [128 * case.logits.round()])
        torch.testing.assert_close(results, expected)
        assert_near(grad, case.own(expected_grad, 2))


def check_learnt_numbers(case):
    def loss(function, numbers, *tensors, **sharding):
        options = dict(zip(("logit_scale", "label_smoothing", "z_loss"), numbers, strict=True))
        return function(*tensors, case.target, **options, **sharding)

    numbers = case.bias.new_tensor([0.8, 0.1, 0.01])
    case.assert_sharded_matches(
        partial(loss, losses.cross_entropy), [numbers, case.logits], [None, 2]
    )
    linear = partial(loss, losses.linear_cross_entropy)
    case.assert_sharded_matches(linear, [numbers, case.hidden, case.head], [None, None, 0])


def check_two_collectives(case):
    """One compares the ranks' arguments, and one carries the summaries, however many tiles."""
    logits, head = case.own(case.logits, 2), case.own(case.head, 0).requires_grad_()
    calls = (
        partial(losses.cross_entropy, logits, case.target),
        partial(
            losses.linear_cross_entropy, case.hidden, head, case.target, max_workspace_bytes=2**14
        ),
    )
    for call in calls:
        for sizes in (None, case.sizes):
            sharded = partial(call, process_group=case.group, shard_sizes=sizes)
            assert case.collectives_in(sharded) == 2


def check_shards_that_change(case):
    """The first rank's shard stays as it was, so only the others could notice."""
    loss = partial(losses.cross_entropy, target=case.target.clamp(max=799), label_smoothing=0.1)
    for classes in (CLASSES, 800, CLASSES):
        sizes = [*case.sizes[:-1], case.sizes[-1] - (CLASSES - classes)]
        case.assert_sharded_matches(loss, [case.logits[..., :classes]], [2], sizes)


def check_megatron(case):
    def loss(logits, process_group=None, reduces=False):
        return parallel_cross_entropy(logits, case.target, 0.1, reduces, process_group, -100, True)

    for reduces in (False, True):
        case.assert_sharded_matches(partial(loss, reduces=reduces), [case.logits], [2])


def check_dtensors(case):
    mesh = DeviceMesh.from_group(case.group, case.device)

    def spread(tensor, dim):
        local = tensor if dim is None else tensor.chunk(case.ranks, dim)[case.rank].contiguous()
        placements = [Replicate() if dim is None else Shard(dim)]
        return DTensor.from_local(
            local, mesh, placements, shape=tensor.shape, stride=tensor.stride()
        )

    def assert_matches(function, tensors, distributed_tensors):
        results, grads = step(function, distributed_tensors)
        expected, expected_grads = step(function, tensors)
        torch.testing.assert_close(results, expected)
        for grad, wanted, given in zip(grads, expected_grads, distributed_tensors, strict=True):
            if isinstance(given, DTensor):
                assert grad.placements == given.placements
                grad, wanted = (
                    grad.to_local(),
                    spread(wanted, getattr(*given.placements, "dim", None)).to_local(),
                )
            assert_near(grad, wanted)

    loss = partial(losses.cross_entropy, target=case.target, **case.options)
    assert_matches(loss, [case.logits], [spread(case.logits, 2)])
    assert isinstance(loss(spread(case.logits, 2)), DTensor)
    whole, head = [case.hidden, case.head, case.bias], [spread(case.head, 0), spread(case.bias, 0)]
    inputs = [case.hidden, spread(case.hidden, None)]
    # gloo's functional all-gather, which DTensor uses for a split sequence, is for the CPU.
    for hidden in inputs + ([spread(case.hidden, 1)] if case.device == "cpu" else []):
        assert_matches(partial(head_loss, case), whole, [hidden, *head])
    with pytest.raises(ValueError, match="pass neither"):
        loss(spread(case.logits, 2), process_group=case.group)
    with pytest.raises(ValueError, match="linear_weight has placements"):
        losses.linear_cross_entropy(case.hidden, spread(case.head, 1), case.target)


def check_compiled(case):
    tensors, dims = [case.hidden, case.head, case.bias], [None, 0, 0]
    compile = partial(torch.compile, partial(head_loss, case), backend="aot_eager")
    case.assert_sharded_matches(compile(fullgraph=True), tensors, dims, shard_sizes=case.sizes)
    case.assert_sharded_matches(compile(), tensors, dims)


def check_mistakes(case):
    loss = partial(losses.cross_entropy, case.own(case.logits, 2), process_group=case.group)
    other_targets = case.target.roll(case.rank, 0)
    with pytest.raises(ValueError, match="the ranks have different targets"):
        loss(other_targets)
    with pytest.raises(ValueError, match=r"shard_sizes is \[1\], expected"):
        loss(case.target, shard_sizes=[1])
    with pytest.raises(ValueError, match=r"expected \[1003\]: one for each class of every shard"):
        loss(case.target, weight=case.bias.new_ones(2000))
    assumed_equal = [case.sizes[case.rank]] * case.ranks
    with pytest.raises(ValueError, match="shard_sizes must be"):
        loss(case.target, shard_sizes=assumed_equal)
    if case.device == "cpu":
        with pytest.raises(IndexError, match="expected a class from 0 to 1002"):
            loss(case.target.clamp(min=CLASSES))


def check_all(device, _folder):
    checks = check_every_loss, check_two_collectives, check_shards_that_change, check_megatron
    for check in (
        *checks,
        check_a_shared_offset,
        check_learnt_numbers,
        check_dtensors,
        check_mistakes,
        *([check_compiled] if distributed.get_world_size() == 2 else []),
    ):
        check(Rank(device))


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_what_one_process_does(ranks, device, tmp_path):
    run_ranks(check_all, ranks, device, tmp_path)


@pytest.mark.parametrize("reduce_loss", [False, True])
def test_megatron_on_one_rank(reduce_loss, device):
    logits, target = torch.randn(5, 2, 30, device=device), torch.randint(30, (10,), device=device)
    expected = torch.nn.functional.cross_entropy(
        logits.view(10, 30),
        target,
        ignore_index=int(target[0]),
        reduction="mean" if reduce_loss else "none",
        label_smoothing=0.2,
    )
    actual = parallel_cross_entropy(logits, target, 0.2, reduce_loss, None, int(target[0]))
    assert_near(actual, expected if reduce_loss else expected.view(5, 2))
    with pytest.raises(ValueError, match="expected 3-D logits"):
        parallel_cross_entropy(logits[0], target[:2])
