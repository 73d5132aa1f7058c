"""Losses over large vocabularies."""

from onepass.losses._cross_entropy import CrossEntropyLoss, cross_entropy
from onepass.losses._divergence import divergence, linear_divergence
from onepass.losses._linear import LinearCrossEntropyLoss, LossStats, linear_cross_entropy
from onepass.losses._logprobs import linear_token_logprobs, token_logprobs
from onepass.losses._several_targets import TokenStats
from onepass.losses._topk import linear_topk, linear_topk_divergence

__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "LossStats",
    "TokenStats",
    "cross_entropy",
    "divergence",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_token_logprobs",
    "linear_topk",
    "linear_topk_divergence",
    "token_logprobs",
]
