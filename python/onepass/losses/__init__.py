"""Losses over large vocabularies."""

from onepass.losses._cross_entropy import CrossEntropyLoss, cross_entropy
from onepass.losses._linear import LinearCrossEntropyLoss, LossStats, linear_cross_entropy
from onepass.losses._logprobs import linear_token_logprobs, token_logprobs

__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "LossStats",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_token_logprobs",
    "token_logprobs",
]
