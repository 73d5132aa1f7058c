"""Gradient clipping and Adam, for plain tensors and sharded ones."""

from onepass.optim._adam import Adam, AdamW
from onepass.optim._clip import clip_grad_norm_

__all__ = ["Adam", "AdamW", "clip_grad_norm_"]
