from collections.abc import Sequence
from typing import Literal, NamedTuple, overload

from torch import Tensor
from typing_extensions import Unpack

from onepass.losses._arguments import Arguments, Settings
from onepass.losses._keywords import LinearLogprobOptions, LogprobOptions
from onepass.losses._operators import loss_of_head, loss_of_logits
from onepass.losses._rows import Head
from onepass.losses._several_targets import (
    Targets,
    TokenStats,
    has_several_targets,
    logprobs_of_targets,
)
from onepass.losses._shards import Group, raise_on_every_rank


@overload
def token_logprobs(
    input: Tensor,
    target: Tensor,
    *,
    return_entropy: Literal[False] = False,
    **options: Unpack[LogprobOptions],
) -> Tensor: ...
@overload
def token_logprobs(
    input: Tensor,
    target: Tensor,
    *,
    return_entropy: Literal[True],
    **options: Unpack[LogprobOptions],
) -> tuple[Tensor, Tensor]: ...
def token_logprobs(
    input: Tensor,
    target: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    return_entropy: bool = False,
    ignore_index: int = -100,
    softcap: float | Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    inplace_backward: bool = False,
    process_group: Group = None,
    shard_sizes: Sequence[int] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each target's log-probability, as float32. An ignored token gets 0.

    The arguments not listed here are those of `cross_entropy`.

    Args:
        temperature: Divides the logits, after `logit_scale` and `softcap`.
        return_entropy: Also returns each token's entropy, in nats, which is differentiable too.
    """
    settings = Settings(
        ignore_index, "none", 0.0, 0.0, softcap, logit_scale, temperature, True, return_entropy
    )
    logprobs, entropy = loss_of_logits(
        input, target, None, inplace_backward, settings, process_group, shard_sizes
    )
    return (logprobs, entropy) if return_entropy else logprobs


@overload
def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_entropy: Literal[False] = False,
    return_stats: Literal[False] = False,
    **options: Unpack[LinearLogprobOptions],
) -> Tensor: ...
@overload
def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_entropy: Literal[True],
    return_stats: Literal[False] = False,
    **options: Unpack[LinearLogprobOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_entropy: Literal[False] = False,
    return_stats: Literal[True],
    **options: Unpack[LinearLogprobOptions],
) -> tuple[Tensor, TokenStats]: ...
@overload
def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_entropy: Literal[True],
    return_stats: Literal[True],
    **options: Unpack[LinearLogprobOptions],
) -> tuple[Tensor, Tensor, TokenStats]: ...
def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    support: Tensor | None = None,
    return_entropy: bool = False,
    return_stats: bool = False,
    ignore_index: int = -100,
    shift: int = 0,
    softcap: float | Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    max_workspace_bytes: float | None = None,
    process_group: Group = None,
    shard_sizes: Sequence[int] | None = None,
) -> Tensor | tuple[Tensor | TokenStats, ...]:
    """`token_logprobs` of a head's logits, in bounded memory.

    Its other arguments are those of `linear_cross_entropy`. With a `shift`, the results have that
    many fewer positions than the target.

    Args:
        target: [...], or [..., K] for several classes of each token. Those may repeat, and -1 or
            `ignore_index` is padding, which gets 0.
        support: [..., S], padded likewise. The softmax is then over these classes and the targets
            alone, as for a sampler with top-k or top-p. The entropy is still over all classes.
        return_stats: Also returns a `TokenStats`, last.
    """

    def of_one_target(hidden: Tensor, classes: Tensor, ignored: int, steps: int) -> list[Tensor]:
        settings = Settings(
            ignored, "none", 0.0, 0.0, softcap, logit_scale, temperature, True, return_entropy
        )
        logprobs, entropy, _, _ = loss_of_head(
            hidden,
            linear_weight,
            linear_bias,
            (classes, None, None, None),
            steps,
            max_workspace_bytes,
            settings,
            process_group,
            shard_sizes,
        )
        return [logprobs, entropy]

    has_stats = Arguments("linear_token_logprobs").flag("return_stats", return_stats)
    if support is None and not has_stats and not has_several_targets(input, target):
        logprobs, entropy = of_one_target(input, target, ignore_index, shift)
        return (logprobs, entropy) if return_entropy else logprobs

    try:
        targets = Targets(input, target, support, ignore_index, shift)
    except (TypeError, ValueError) as error:
        raise_on_every_rank(error, linear_weight, process_group)
        raise
    head = Head(input, linear_weight, linear_bias, softcap, logit_scale)
    logprobs, stats = logprobs_of_targets(
        head, targets, temperature, has_stats, max_workspace_bytes, process_group, shard_sizes
    )
    more: list[Tensor | TokenStats] = [] if stats is None else [stats]
    if targets.check.flag("return_entropy", return_entropy):
        # Class 0 stands in for the targets, which the entropy does not depend on.
        stand_ins = targets.is_given.any(-1).long() - 1
        more.insert(0, of_one_target(targets.input, stand_ins, -1, 0)[1])
    return (logprobs, *more) if more else logprobs


class DetailedLogprobs(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    is_likeliest: Tensor
    mean_logit: Tensor


def detailed_logprobs(
    head: Head, target: Tensor, temperature: float, max_workspace_bytes: float | None
) -> DetailedLogprobs:
    """What trainers ask for one target a token, from one run of the fused head.

    Unlike that of `TokenStats`, this entropy has a gradient.
    """
    settings = Settings(
        -100, "none", 0.0, 0.0, head.softcap, head.logit_scale, temperature, True, True
    )
    logprobs, entropy, _, details = loss_of_head(
        *head[:3], (target, None, None, None), 0, max_workspace_bytes, settings, None, None
    )
    return DetailedLogprobs(logprobs, entropy, details[..., 0] != 0, details[..., 1])
