"""What the losses on whole rows of float32 logits share: their heads, and their picked classes."""

# torch.ops has no types to import cheaply, and a wrong argument may have any type.
# ruff: noqa: ANN401

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from onepass._arguments import wrong_type
from onepass._dtensor import is_dtensor
from onepass._native import ops
from onepass.losses._arguments import Arguments, Number
from onepass.losses._shards import Group, Shard, call_on_shard

STUDENT = "input", "linear_weight", "linear_bias", "softcap", "logit_scale"
TEACHER = (
    "teacher_input",
    "teacher_weight",
    "teacher_bias",
    "teacher_softcap",
    "teacher_logit_scale",
)


class Head(NamedTuple):
    """As the caller gave it."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    softcap: Number | None
    logit_scale: Number


class RowArguments(Arguments):
    def tensor(self, name: str, value: Tensor) -> Tensor:
        if isinstance(value, Tensor) and is_dtensor(value):
            raise wrong_type(self._op, name, "a DTensor", "its local part, with a process_group")
        return super().tensor(name, value)

    def optional_tensor(self, name: str, value: Tensor | None) -> Tensor | None:
        return None if value is None else self.tensor(name, value)

    def head(self, names: Sequence[str], head: Head) -> tuple[Any, ...]:
        return (
            self.tensor(names[0], head.input),
            self.tensor(names[1], head.weight),
            self.optional_tensor(names[2], head.bias),
            None if head.softcap is None else self.constant(names[3], head.softcap),
            self.constant(names[4], head.logit_scale),
        )


class Picks(NamedTuple):
    """The arguments of the operator for them, between its head and its shard."""

    classes: Tensor
    mask: Tensor | None
    ignore_index: int
    temperature: float
    has_rest: bool
    is_teachers: bool
    return_stats: bool


def logprobs_of_picks(
    check: RowArguments,
    head: Head,
    choose: Callable[[], Picks],
    max_workspace_bytes: float | None,
    group: Group,
    shard_sizes: Sequence[int] | None,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Those of each token's picks and then of its rest, and the statistics.

    `choose` may raise, and the other ranks are then told.
    """

    def call(shard: Shard) -> Any:
        logprobs, layout, *statistics = ops.linear_picks.default(
            *check.head(STUDENT, head),
            *choose(),
            *shard,
            check.byte_count("max_workspace_bytes", max_workspace_bytes),
        )
        return logprobs, statistics, layout

    results: Any = call_on_shard(call, head.weight, 0, group, shard_sizes)
    return results[0], results[1]
