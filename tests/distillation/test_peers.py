"""Where TRL and Liger define the same thing, it is the same. Each is used if it is installed."""

from functools import partial

import pytest
import torch

from onepass import losses
from support import assert_near
from tests.distillation.cases import make_head
from tests.losses.heads import step


def assert_same_step(ours, theirs, *tensors):
    for actual, expected in zip(step(ours, *tensors), step(theirs, *tensors), strict=True):
        assert_near(actual, expected, 1e-4)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_trls_divergence(beta, device):
    trl = pytest.importorskip("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
    student = make_head(50, 32, classes=3001, device=device)
    teacher = make_head(50, 48, classes=3001, device=device, learns=False)

    def ours(hidden, head, bias):
        return losses.linear_divergence(
            hidden,
            head,
            *teacher[:2],
            linear_bias=bias,
            teacher_bias=teacher[2],
            beta=beta,
            temperature=1.4,
            logit_scale=0.9,
            softcap=6.0,
            teacher_logit_scale=1.1,
            reduction="none",
            return_entropy=True,
        )

    def theirs(*tensors):
        return trl.apply(*tensors, *teacher, beta, 1.4, 0.9, 6.0, 1.1, None)

    assert_near(ours(*student)[1], theirs(*student)[1])
    assert_same_step(lambda *each: ours(*each)[0], lambda *each: theirs(*each)[0], *student)


@pytest.mark.parametrize("has_support", [False, True])
def test_trls_log_probabilities(has_support, device):
    pytest.importorskip("trl.trainer.utils")  # which its backward imports
    trl = pytest.importorskip("trl.kernels.chunked_logprob").ChunkedLogProbFunction
    tensors = make_head(50, 32, classes=3001, device=device)
    support = torch.rand(50, 3001, device=device).topk(20).indices
    target = support[:, :4].contiguous()
    target[::2, -1] = -1
    support = support if has_support else None
    outputs = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"

    def ours(hidden, head, bias):
        options = {"temperature": 0.7, "softcap": 6.0, "support": support, "return_stats": True}
        return losses.linear_token_logprobs(hidden, head, target, linear_bias=bias, **options)

    def theirs(*each):
        first = target[:, 0].contiguous()
        return trl.apply(*each, first, 0.7, 1024, 6.0, 1.0, outputs, support, target)

    stats, (_, entropy, log_sum_squares, mean_logit, is_top, _) = (
        ours(*tensors)[1],
        theirs(*tensors),
    )
    torch.testing.assert_close(
        (stats.entropy, stats.log_sum_squares, stats.mean_logit, stats.is_likeliest[:, 0]),
        (entropy, log_sum_squares, mean_logit, is_top),
    )
    assert_same_step(lambda *each: ours(*each)[0], lambda *each: theirs(*each)[5], *tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_ligers_divergence(beta):
    liger = pytest.importorskip("liger_kernel.transformers.fused_linear_jsd")
    student = make_head(50, 32, classes=3001, device="cuda")[:2]
    teacher = make_head(50, 48, classes=3001, device="cuda", learns=False)[:2]
    target = torch.arange(50, device="cuda").masked_fill(torch.rand(50).cuda() < 0.3, -100)
    theirs = partial(liger.LigerFusedLinearJSD(beta, temperature=1.4), shift_labels=target)
    ours = partial(losses.linear_divergence, beta=beta, temperature=1.4, target=target)
    assert_same_step(ours, theirs, *student, *teacher)
