from collections.abc import Sequence
from typing import Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from onepass.losses._arguments import Settings
from onepass.losses._keywords import LinearLogprobOptions, LogprobOptions
from onepass.losses._operators import loss_of_head, loss_of_logits
from onepass.losses._shards import Group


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
    **options: Unpack[LinearLogprobOptions],
) -> Tensor: ...
@overload
def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_entropy: Literal[True],
    **options: Unpack[LinearLogprobOptions],
) -> tuple[Tensor, Tensor]: ...
def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    return_entropy: bool = False,
    ignore_index: int = -100,
    shift: int = 0,
    softcap: float | Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    max_workspace_bytes: float | None = None,
    process_group: Group = None,
    shard_sizes: Sequence[int] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`token_logprobs` of a head's logits, in bounded memory.

    Its other arguments are those of `linear_cross_entropy`. With a `shift`, the results' last
    dimension is that much shorter than the target's.
    """
    settings = Settings(
        ignore_index, "none", 0.0, 0.0, softcap, logit_scale, temperature, True, return_entropy
    )
    logprobs, entropy, _, _ = loss_of_head(
        input,
        linear_weight,
        linear_bias,
        (target, None, None, None),
        shift,
        max_workspace_bytes,
        settings,
        process_group,
        shard_sizes,
    )
    return (logprobs, entropy) if return_entropy else logprobs
