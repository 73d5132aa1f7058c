"""A trainer's models, and what keeps onepass from changing how they run."""

# transformers is optional, so its types are not known.
# ruff: noqa: ANN401

from typing import Any

from torch import nn

from onepass._torch_private import is_compiled
from onepass.integrations._deferral import is_zero3_parameter


def models_of(trainer: Any) -> list[nn.Module]:
    """The one that trains, which `model_init` can replace, and any reference and teachers."""
    others = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model")]
    others += getattr(trainer, "teacher_models", {}).values()
    return list(
        dict.fromkeys(own for own in [trainer.model, *others] if isinstance(own, nn.Module))
    )


def uses_fsdp1(trainer: Any) -> bool:
    return bool(trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2)


def obstacle_in(trainer: Any) -> str | None:
    """A reason why neither the head nor the layers can be changed."""
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    is_zero3 = trainer.is_deepspeed_enabled and getattr(plugin, "zero_stage", None) == 3
    if is_zero3 or any(map(is_zero3_parameter, trainer.model.parameters())):
        return "DeepSpeed's ZeRO-3 takes each weight away after its use"
    if trainer.args.n_gpu > 1:
        return "nn.DataParallel copies the model at every step; start a process for each GPU"
    if is_compiled(trainer.model) or is_compiled(trainer.model_wrapped):
        return "the whole model is compiled already; use torch_compile=True instead"
    return None
