"""The language-model losses on random cases, beside float64."""

import math
from functools import partial

import pytest
import torch

from drawing import DTYPES, F32, seeded
from onepass import losses
from support import product_tolerance
from tests.losses import reference as loss_reference

LOGIT_OPTIONS = {"softcap": [2.0, 30.0], "logit_scale": [0.3, 1.4, -0.8]}
LOSS_OPTIONS = LOGIT_OPTIONS | {
    "reduction": ["sum", "none", "none", "mean"],
    "label_smoothing": [0.1, 0.6, 1.0],
    "z_loss": [1e-4, 0.05],
}
LOGPROB_OPTIONS = LOGIT_OPTIONS | {"temperature": [0.7, 1.9]}
# Where a row splits into segments: in a GPU's backward and forward, and on a CPU.
SEGMENT_EDGES = 4096, 8192, 16_384, 32_768


def draw_sizes(draw, most_classes, most_tokens, least_rank=0):
    """The targets' shape, and the number of classes. A lone class has a test of its own."""
    classes = draw.size(draw.random.choice([300, most_classes]), 64, *SEGMENT_EDGES, least=2)
    rank = max(draw.random.choice([0, 1, 1, 2, 2, 2, 3]), least_rank)
    return draw.shape(rank, min(400_000 // classes, most_tokens), 256, 768), classes


def draw_target(draw, shape, classes):
    """With any share ignored, and the ends of a row more often than chance would have them."""
    options = draw.options(ignore_index=[-1, 0, classes - 1, classes])
    target = torch.randint(classes, shape)
    target[torch.rand(shape) < 0.1], target[torch.rand(shape) < 0.1] = 0, classes - 1
    ignored = draw.pick("share ignored", [0, 0, 0, 0, 0.1, 0.1, 0.5, 0.5, 0.9, 1])
    target[torch.rand(shape) < ignored] = options.get("ignore_index", -100)
    dtypes = [torch.int64, torch.int64, torch.int32] + [torch.int16] * (classes < 2**15)
    return draw.tensor("target", target, draw.random.choice(dtypes)), options


def draw_class_weights(draw, classes):
    if draw.chance(0.6):
        return None
    return draw.tensor("weight", 0.1 + torch.rand(classes), draw.random.choice(DTYPES))


def draw_logits(draw):
    shape, classes = draw_sizes(draw, 100_000, 2500)
    target, options = draw_target(draw, shape, classes)
    logits = draw.leaf("input", 3 * torch.randn(*shape, classes))
    return {"input": logits, "target": target}, options


def logprobs_of(formula, has_entropy, target, **arguments):
    results = formula(target=target.long(), **arguments)
    return results if has_entropy else results[0]


@seeded
def test_cross_entropy(draw):
    tensors, options = draw_logits(draw)
    tensors["weight"] = draw_class_weights(draw, tensors["input"].shape[-1])
    options |= draw.options(**LOSS_OPTIONS)
    ours = partial(losses.cross_entropy, **options, **draw.options(inplace_backward=[True]))
    is_kept = tensors["target"] != options.get("ignore_index", -100)
    if not is_kept.any() and options.get("reduction") != "none":
        options["reduction"] = "sum"  # the mean of nothing is 0, where torch's is NaN
    (loss,) = draw.check(ours, partial(loss_reference.cross_entropy, **options), tensors)
    assert loss.dtype == F32


@seeded
def test_token_logprobs(draw):
    tensors, options = draw_logits(draw)
    options |= draw.options(**LOGPROB_OPTIONS)
    own = draw.options(return_entropy=[True], inplace_backward=[True])
    results = draw.check(
        partial(losses.token_logprobs, **options, **own),
        partial(logprobs_of, loss_reference.token_logprobs, "return_entropy" in own, **options),
        tensors,
    )
    assert all(result.dtype == F32 for result in results)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_lone_class_has_no_loss_and_no_gradient(softcap, device):
    """But for rounding, which no relative tolerance can allow beside an exact 0."""
    hidden = torch.randn(300, 8, device=device, requires_grad=True)
    head = torch.randn(1, 8, device=device) / 3
    target = torch.zeros(300, dtype=torch.int64, device=device)
    for result in (
        losses.cross_entropy(hidden @ head.T, target, softcap=softcap, reduction="none"),
        losses.token_logprobs(hidden @ head.T, target, softcap=softcap),
        losses.linear_cross_entropy(hidden, head, target, softcap=softcap, reduction="none"),
        losses.linear_token_logprobs(hidden, head, target, softcap=softcap),
    ):
        assert result.abs().max() < 2e-5
        assert torch.autograd.grad(result.sum(), hidden)[0].abs().max() < 2e-5


def draw_head(draw):
    """The tensors, the options that the reference shares, and a workspace for any strategy."""
    shift = draw.options(shift=[1, 1, 2, 5])
    shape, classes = draw_sizes(draw, 20_000, 2000, least_rank=len(shift))
    shift = {name: min(distance, shape[-1]) for name, distance in shift.items()}
    target, options = draw_target(draw, shape, classes)
    width, dtype = draw.size(draw.random.choice([24, 130]), least=1), draw.random.choice(DTYPES)
    head = torch.randn(classes, width) / math.sqrt(width)
    tensors = {
        "input": draw.leaf("input", torch.randn(*shape, width), dtype),
        # Not broadcast: with all classes alike, the input's gradient would be rounding alone.
        "linear_weight": draw.leaf("head", head, dtype, is_written=True),
        "target": target,
    }
    if draw.chance(0.5):
        tensors["linear_bias"] = draw.leaf("linear_bias", torch.randn(classes), dtype)
    least, whole = 256 * width + 4096, 4 * (math.prod(shape) + width) * classes
    caps = [least + int(whole * share) for share in (0.02, 0.1, 0.3, 0.5, 0.8, 1.2)]
    # The least of all would cut a large case into thousands of tiles.
    cap = draw.random.choice([None, None, *caps, least if whole < 100_000 else caps[0]])
    return tensors, options | shift, draw.note("max_workspace_bytes", cap)


def head_logprobs(input, target, **arguments):
    """The reference slices the last dimension of the targets, which a lone token lacks."""
    results = loss_reference.linear_token_logprobs(input[None], target=target[None], **arguments)
    return [result[0] for result in results]


def accuracy_of_products(hidden):
    accuracy = {"tolerance": partial(product_tolerance, hidden)}
    if hidden.is_cuda and hidden.dtype != F32:
        # The logits and their gradient are rounded to half precision, and not to float32.
        accuracy["nudge"] = torch.finfo(hidden.dtype).eps / 4
    return accuracy


@seeded
def test_linear_cross_entropy(draw):
    tensors, options, cap = draw_head(draw)
    target, classes = tensors["target"], len(tensors["linear_weight"])
    options |= draw.options(**LOSS_OPTIONS)
    tensors["weight"] = draw_class_weights(draw, classes)
    is_counted = target != options.get("ignore_index", -100)
    if target.dim() and draw.chance(0.4):
        dtype = draw.random.choice([*DTYPES, torch.float64, torch.int32, torch.bool])
        values = (1 + 2 * torch.rand(target.shape)) * (torch.rand(target.shape) > 0.2)
        tensors["token_weight"] = draw.tensor("token_weight", values, dtype)
        is_counted = is_counted & (tensors["token_weight"] != 0)
    if draw.chance(0.3):
        forms = [37, 2.5, torch.tensor(37), torch.tensor(2.5, device=draw.device)]
        tensors["normalizer"] = draw.pick("normalizer", forms)
    if "shift" in options:
        is_counted = is_counted[..., options["shift"] :]
    has_stats = draw.pick("return_stats", [False, True])

    def ours(**tensors):
        own = {"max_workspace_bytes": cap, "return_stats": has_stats}
        result = losses.linear_cross_entropy(**tensors, **options, **own)
        if not has_stats:
            return result
        assert result[1].tokens == is_counted.sum()
        return result[0], result[1].entropy

    def reference(target, weight, token_weight=None, normalizer=None, **head):
        given = {"weight": weight, "token_weight": token_weight, "normalizer": normalizer} | options
        if not is_counted.any() and options.get("reduction") != "none":
            given["reduction"] = "sum"  # the mean of nothing is 0, where torch's is NaN
        loss = loss_reference.linear_cross_entropy(target=target.long(), **head, **given)
        if not has_stats:
            return loss
        names = options.keys() & {*LOGIT_OPTIONS, "ignore_index", "shift"}
        shared = {name: options[name] for name in names}
        _, entropy = head_logprobs(target=target.long(), **head, **shared)
        return loss, entropy.detach()[is_counted.cpu()].sum() / max(int(is_counted.sum()), 1)

    results = draw.check(ours, reference, tensors, **accuracy_of_products(tensors["input"]))
    assert all(result.dtype == F32 for result in results)


@seeded
def test_linear_token_logprobs(draw):
    tensors, options, cap = draw_head(draw)
    options |= draw.options(**LOGPROB_OPTIONS)
    own = draw.options(return_entropy=[True])
    results = draw.check(
        partial(losses.linear_token_logprobs, max_workspace_bytes=cap, **options, **own),
        partial(logprobs_of, head_logprobs, "return_entropy" in own, **options),
        tensors,
        **accuracy_of_products(tensors["input"]),
    )
    assert all(result.dtype == F32 for result in results)
