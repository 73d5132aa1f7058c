"""The forms of `linear_token_logprobs` that need whole rows: several targets, a support, stats."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onepass.losses._arguments import Number
from onepass.losses._rows import Head, Picks, RowArguments, logprobs_of_picks
from onepass.losses._shards import Group


class TokenStats(NamedTuple):
    """Of each token's softmax over all classes, at the temperature. None has a gradient.

    A dropped token has 0 and False.
    """

    entropy: Tensor
    is_likeliest: Tensor
    """For each target, whether it is the first class with the largest logit."""
    mean_logit: Tensor
    log_sum_squares: Tensor
    """The log of the sum of the squared probabilities."""


def has_several_targets(input: object, target: object) -> bool:
    return isinstance(input, Tensor) and isinstance(target, Tensor) and target.dim() == input.dim()


class Targets:
    """The caller's, as [..., targets], and what belongs beside them after the shift."""

    def __init__(
        self, input: Tensor, target: Tensor, support: Tensor | None, ignore_index: int, shift: int
    ) -> None:
        self.check = check = RowArguments("linear_token_logprobs")
        self.is_single = not has_several_targets(check.tensor("input", input), target)
        self.ignore_index = check.integer("ignore_index", ignore_index)
        self.input, self.support = input, check.optional_tensor("support", support)
        self.classes = check.tensor("target", target).unsqueeze(-1) if self.is_single else target
        for name, given, classes in (
            ("target", target, self.classes),
            ("support", support, support),
        ):
            if given is not None and classes is not None:
                _check_classes(name, given, classes.shape[:-1] == input.shape[:-1], input)
        if (shift := check.integer("shift", shift)) != 0:
            self._shift(shift)
        self.classes = self.classes.long()
        self.is_given = (self.classes != self.ignore_index) & (self.classes != -1)

    def _shift(self, shift: int) -> None:
        if self.input.dim() < 2 or not 0 < shift <= self.input.shape[-2]:
            raise ValueError(
                f"onepass.losses.linear_token_logprobs: shift is {shift}, expected 0 up to the "
                f"length of a sequence; input has shape {list(self.input.shape)}"
            )
        self.input = self.input[..., :-shift, :]
        self.classes = self.classes[..., shift:, :]
        self.support = None if self.support is None else self.support[..., shift:, :]

    def picks(self, temperature: Number, return_stats: bool) -> Picks:
        classes = self.classes
        return Picks(
            classes if self.support is None else torch.cat([classes, self.support], -1),
            self.is_given.any(-1),
            self.ignore_index,
            self.check.constant("temperature", temperature),
            has_rest=self.support is None,
            is_teachers=False,
            return_stats=return_stats,
        )

    def like_target(self, for_each_class: Tensor) -> Tensor:
        for_each_target = for_each_class[..., : self.classes.shape[-1]]
        return (for_each_target.squeeze(-1) if self.is_single else for_each_target).contiguous()


def _check_classes(name: str, given: Tensor, has_right_shape: bool, input: Tensor) -> None:
    label = f"onepass.losses.linear_token_logprobs: {name}"
    if given.is_floating_point() or given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"{label} has dtype {given.dtype}, expected integers, such as int64")
    if not has_right_shape or (name == "support" and given.dim() != input.dim()):
        raise ValueError(
            f"{label} has shape {list(given.shape)}, expected classes for each vector of input, "
            f"which has shape {list(input.shape)}"
        )
    if given.device != input.device:
        raise ValueError(f"{label} is on {given.device}, expected {input.device} like input")


def logprobs_of_targets(
    head: Head,
    targets: Targets,
    temperature: Number,
    return_stats: bool,
    max_workspace_bytes: float | None,
    group: Group,
    shard_sizes: Sequence[int] | None,
) -> tuple[Tensor, TokenStats | None]:
    logprobs, (entropy, mean_logit, log_sum_squares, likeliest) = logprobs_of_picks(
        targets.check,
        Head(targets.input, *head[1:]),
        lambda: targets.picks(temperature, return_stats),
        max_workspace_bytes,
        group,
        shard_sizes,
    )
    if not return_stats:
        return targets.like_target(logprobs), None
    is_likeliest = (targets.classes == likeliest.unsqueeze(-1)) & targets.is_given
    stats = TokenStats(entropy, targets.like_target(is_likeliest), mean_logit, log_sum_squares)
    return targets.like_target(logprobs), stats
