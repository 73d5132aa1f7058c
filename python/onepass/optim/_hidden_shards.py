"""Recognises shards that look like whole tensors, whose norm would be only this rank's."""

from collections.abc import Iterable

from torch import Tensor, nn

from onepass._torch_private import FSDP1_MARK

# The attributes that each wrapper sets on a model's parameters, and its own way to clip.
_FSDP1 = "FSDP1", "call the wrapped model's clip_grad_norm_"
_DEEPSPEED = "DeepSpeed", "set gradient_clipping in its configuration"
_MARKS = {FSDP1_MARK: _FSDP1, "ds_id": _DEEPSPEED, "_hp_mapping": _DEEPSPEED}
_REPLACED = (
    "a wrapper, such as DeepSpeed's ZeRO, that put its own tensors into the optimiser",
    "use the wrapper's clipping, such as DeepSpeed's gradient_clipping",
)


def refuse_hidden_shards(parameters: Iterable[Tensor], *, expects_parameters: bool) -> None:
    """`expects_parameters` says that the optimiser was given only `nn.Parameter`s."""
    for parameter in parameters:
        for mark in vars(parameter):
            if mark in _MARKS:
                raise _refusal(*_MARKS[mark])
        if expects_parameters and not isinstance(parameter, nn.Parameter):
            raise _refusal(*_REPLACED)


def _refusal(wrapper: str, advice: str) -> RuntimeError:
    return RuntimeError(
        f"onepass.optim: these weights are sharded by {wrapper}, so this rank cannot find the "
        f"whole gradient's norm. Do not clip or skip steps with onepass here; {advice}"
    )
