"""Three ranks over gloo. Each checks its shard's results against one process's."""

from functools import partial

import pytest
import torch
from torch import distributed
from torch.utils._pytree import tree_leaves

from onepass import losses
from ranks import run_ranks
from support import assert_near
from tests.distillation.cases import make_head, some_classes

SIZES = [9, 600, 394]
CLASSES = sum(SIZES)


class Model:
    def __init__(self, device):
        torch.manual_seed(0)
        self.hidden, *self.head = make_head(3, 70, 16, classes=CLASSES, device=device)
        self.teacher_hidden, *self.teacher_head = make_head(
            3, 70, 24, classes=CLASSES, device=device, learns=False
        )
        self.picks = some_classes(3, 70, 12, classes=CLASSES, device=device)
        self.mask = torch.rand(3, 70).to(device) < 0.8


def own(tensor):
    return tensor.detach().split(SIZES)[distributed.get_rank()].requires_grad_(tensor.requires_grad)


def of_heads(model, head, teacher_head, **options):
    return losses.linear_divergence(
        model.hidden,
        head[0],
        model.teacher_hidden,
        teacher_head[0],
        linear_bias=head[1],
        teacher_bias=teacher_head[1],
        beta=0.4,
        softcap=6.0,
        temperature=1.3,
        mask=model.mask,
        target=model.picks[..., 0],
        cross_entropy_weight=0.5,
        return_entropy=True,
        reduction="none",
        **options,
    )


def of_logits(model, head, teacher_head, max_workspace_bytes=None, **options):
    logits = model.hidden.detach() @ head[0].T + head[1], model.teacher_hidden @ teacher_head[0].T
    return losses.divergence(*logits, beta=1.0, mask=model.mask, **options)


def of_stored_teacher(model, head, teacher_head, **options):
    stored = losses.linear_topk(
        model.teacher_hidden, teacher_head[0], 20, mask=model.mask, **options
    )
    options |= {"linear_bias": head[1], "mask": model.mask}
    return stored, losses.linear_topk_divergence(model.hidden, head[0], *stored, **options)


def of_targets(model, head, _, **options):
    call = partial(
        losses.linear_token_logprobs, model.hidden, head[0], linear_bias=head[1], **options
    )
    return call(model.picks, return_stats=True), call(model.picks[..., 0], support=model.picks)


def step(function, model, head, teacher_head, **options):
    results = tree_leaves(function(model, head, teacher_head, **options))
    total = sum((each * each.detach().cos()).sum() for each in results if each.requires_grad)
    return results, torch.autograd.grad(total, [model.hidden, *head], materialize_grads=True)


def check_results(model, function, **options):
    shards = [own(each) for each in model.head], [own(each) for each in model.teacher_head]
    results, (of_hidden, *of_head) = step(
        function, model, *shards, process_group=distributed.group.WORLD, **options
    )
    expected, (wanted, *of_whole) = step(function, model, model.head, model.teacher_head)
    torch.testing.assert_close(results, expected, rtol=2e-5, atol=2e-5)
    assert_near(of_hidden, wanted)
    for gradient, whole in zip(of_head, of_whole, strict=True):
        assert_near(gradient, own(whole), 1e-4)


def check_mistakes(model):
    is_odd = distributed.get_rank() == 1
    head, teacher_head = own(model.head[0]), own(model.teacher_head[0])
    group = {"process_group": distributed.group.WORLD}
    call = partial(losses.linear_divergence, model.hidden, head, model.teacher_hidden, **group)
    with pytest.raises(ValueError, match=r"different values of beta, \[0, 1, 0\]"):
        call(teacher_head, beta=float(is_odd))
    with pytest.raises(ValueError, match="different targets or masks"):
        call(teacher_head, mask=model.mask ^ is_odd)
    with pytest.raises(ValueError, match="600 classes and teacher_weight has 599"):
        call(teacher_head[is_odd:])
    call = partial(losses.linear_token_logprobs, model.hidden, head, **group)
    with pytest.raises(ValueError, match="different classes to score"):
        call(model.picks.roll(int(is_odd), -1))
    with pytest.raises(ValueError, match="target has shape"):
        call(model.picks[is_odd:])


def check_all(device, _folder):
    model = Model(device)
    for function in of_heads, of_logits, of_stored_teacher, of_targets:
        check_results(model, function)
        check_results(model, function, shard_sizes=SIZES, max_workspace_bytes=400_000)
    check_mistakes(model)


def test_ranks_give_what_one_process_does(device, tmp_path):
    run_ranks(check_all, len(SIZES), device, tmp_path)
