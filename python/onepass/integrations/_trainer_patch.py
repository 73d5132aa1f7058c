"""One call that gives a trainer the fused head, onepass's AdamW and faster layers."""

# transformers is optional, so its types are not known.
# ruff: noqa: ANN401

from contextlib import ExitStack
from typing import Any, Literal

from onepass._arguments import as_flag
from onepass.integrations._replacing import replace
from onepass.integrations._trainer_head import fuse_heads
from onepass.integrations._trainer_layers import speed_up_layers
from onepass.integrations._trainer_optimizer import take_over_optimizer
from onepass.integrations._trainer_report import Report
from onepass.integrations._trainer_waits import hide_waits
from onepass.losses._arguments import Arguments

_NAME = "integrations.transformers.patch_trainer"
_STATE = "_onepass_patch"


class TrainerPatch:
    """What `patch_trainer` did to a trainer."""

    def __init__(self, report: Report, undo: ExitStack) -> None:
        self._report, self._undo = report, undo

    @property
    def report(self) -> str:
        """What is fused, what is not, and why. It includes what the steps so far have met."""
        return str(self._report)

    def undo(self) -> None:
        """Makes the trainer stock again. It keeps an optimiser that it has already made."""
        self._undo.close()


def is_patched(trainer: Any) -> bool:
    return _STATE in vars(trainer)


def patch_trainer(
    trainer: Any,
    *,
    layers: Literal["auto", "liger"] | None = "auto",
    strict: bool = False,
    max_workspace_bytes: float | None = None,
) -> TrainerPatch:
    """Makes a trainer of transformers or TRL faster, and prints what it did.

    Args:
        trainer: It is changed in place, before `train`. Its models change only during a step.
        layers: "auto" compiles each layer if the trainer runs on a GPU. "liger" uses Liger's
            kernels in them, and None leaves them alone.
        strict: Raises RuntimeError wherever a part would fall back to the stock one.
        max_workspace_bytes: As in `linear_cross_entropy`. With it, compiled layers also keep less
            for backward.
    """
    from transformers import Trainer

    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"onepass.{_NAME}: trainer is a {type(trainer).__name__}, expected a Trainer"
        )
    if layers not in ("auto", "liger", None):
        raise ValueError(f"onepass.{_NAME}: layers is {layers!r}, expected 'auto', 'liger' or None")
    cap = Arguments("linear_cross_entropy").byte_count("max_workspace_bytes", max_workspace_bytes)
    report = Report(
        type(trainer).__name__,
        is_strict=as_flag(_NAME, "strict", strict),
        is_shown=trainer.is_local_process_zero(),
    )
    if is_patched(trainer):
        vars(trainer)[_STATE].undo()
    with ExitStack() as undo:
        fuse_heads(trainer, undo, report, cap)
        take_over_optimizer(trainer, undo, report)
        speed_up_layers(trainer, undo, report, layers, saves_memory=cap is not None)
        hide_waits(trainer, undo)
        kept = undo.pop_all()
    patch = TrainerPatch(report, kept)
    replace(kept, trainer, _STATE, patch)
    report.show()
    return patch
