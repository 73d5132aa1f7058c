"""Moves a trainer's bookkeeping to times at which the GPU has work. No result changes."""

# transformers is optional, so its types are not known.
# ruff: noqa: ANN401

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from onepass.integrations._replacing import replace, surround


def hide_waits(trainer: Any, undo: ExitStack) -> None:
    if trainer.args.device.type == "cuda":
        # A blocking copy of the next batch waits for the optimiser. The GPU would then be idle
        # while the trainer prepares that batch's step.
        replace(undo, trainer.accelerator.dataloader_config, "non_blocking", True)
    _count_operations_early(trainer, undo)


def _count_operations_early(trainer: Any, undo: ExitStack) -> None:
    """The count walks the whole model, and the trainer asks for it just after a wait."""
    count = trainer.floating_point_ops
    last: dict[str, Any] = {}

    @contextmanager
    def counting(model: Any, inputs: Any, *_: Any, **__: Any) -> Iterator[None]:
        yield
        last.update(inputs=inputs, count=count(inputs))

    def counted(inputs: Any) -> Any:
        return last.pop("count") if last.pop("inputs", None) is inputs else count(inputs)

    surround(undo, trainer, "training_step", counting)
    replace(undo, trainer, "floating_point_ops", counted)
