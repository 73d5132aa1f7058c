"""The keywords of the losses that have overloads, for type checkers."""

from collections.abc import Sequence
from typing import TypedDict

from torch import Tensor

from onepass.losses._shards import Group


class _Logits(TypedDict, total=False):
    ignore_index: int
    softcap: float | Tensor | None
    logit_scale: float | Tensor
    process_group: Group
    shard_sizes: Sequence[int] | None


class _Head(_Logits, total=False):
    linear_bias: Tensor | None
    shift: int
    max_workspace_bytes: float | None


class LinearLossOptions(_Head, total=False):
    weight: Tensor | None
    token_weight: Tensor | None
    reduction: str
    normalizer: float | Tensor | None
    label_smoothing: float | Tensor
    z_loss: float | Tensor


class LogprobOptions(_Logits, total=False):
    temperature: float | Tensor
    inplace_backward: bool


class LinearLogprobOptions(_Head, total=False):
    temperature: float | Tensor
    support: Tensor | None


class LinearDivergenceOptions(TypedDict, total=False):
    linear_bias: Tensor | None
    teacher_bias: Tensor | None
    beta: float
    temperature: float
    mask: Tensor | None
    reduction: str
    normalizer: float | Tensor | None
    softcap: float | None
    logit_scale: float
    teacher_softcap: float | None
    teacher_logit_scale: float
    classes: int | None
    target: Tensor | None
    ignore_index: int
    cross_entropy_weight: float
    max_workspace_bytes: float | None
    process_group: Group
    shard_sizes: Sequence[int] | None
