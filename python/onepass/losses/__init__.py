"""Losses over large vocabularies."""

from onepass.losses._cross_entropy import CrossEntropyLoss, cross_entropy

__all__ = ["CrossEntropyLoss", "cross_entropy"]
