"""Saves a run so that no crash can lose it, and resumes only the run that was saved."""

import json
import shutil
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save as save_shards

from examples.finetune.model import trained_weights
from examples.finetune.settings import InputError
from examples.finetune.trainer import Trainer

_FORMAT = "onepass-finetune 1"
_PREFIX = "checkpoint-"
_REMEDY = "Choose another --output, or delete it with --restart."

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is no mistake


def saved_in(folder: Path) -> list[Path]:
    """Oldest first."""
    paths = [own for own in folder.glob(f"{_PREFIX}*") if own.name[len(_PREFIX) :].isdecimal()]
    return sorted(paths, key=lambda path: int(path.name[len(_PREFIX) :]))


def save(trainer: Trainer, folder: Path) -> None:
    draft, older = folder / f"{_PREFIX}draft", saved_in(folder)
    if trainer.ranks.is_first:
        shutil.rmtree(draft, ignore_errors=True)
    trainer.ranks.wait()
    state = _state(trainer)
    try:
        save_shards(state, checkpoint_id=draft)
    except CheckpointException as error:
        raise InputError(f"{draft} cannot be written: {_cause(error)}") from error
    if trainer.ranks.is_first:
        record = {"format": _FORMAT, "run": _identity(trainer), "losses": trainer.losses}
        record["stepped"] = list(state["optimizer"]["state"])
        (draft / "run.json").write_text(json.dumps(record), encoding="utf-8")
        draft.rename(folder / f"{_PREFIX}{len(trainer.losses)}")
        for path in older:
            shutil.rmtree(path)
    trainer.ranks.wait()


def resume(trainer: Trainer, path: Path) -> None:
    try:
        record = json.loads((path / "run.json").read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is damaged or no checkpoint. {_REMEDY}") from error
    if not isinstance(record, dict) or record.get("format") != _FORMAT:
        raise InputError(f"{path} is not a checkpoint of this trainer. {_REMEDY}")
    if changes := [
        "other data" if name == "data" else f"{name} {record['run'][name]}, not {value}"
        for name, value in _identity(trainer).items()
        if record["run"][name] != value
    ]:
        raise InputError(f"{path} was trained with {'; '.join(changes)}. {_REMEDY}")
    state = _state(trainer)
    # A weight that never had a gradient, as in a vision tower, has no saved moments.
    unused = dict(state["optimizer"]["state"])
    state["optimizer"]["state"] = {name: unused.pop(name) for name in record["stepped"]}
    try:
        load(state, checkpoint_id=path)
    except CheckpointException as error:
        raise InputError(f"{path} is damaged: {_cause(error)}. {_REMEDY}") from error
    state["optimizer"]["state"] |= unused
    set_optimizer_state_dict(trainer.model, trainer.optimizer, state["optimizer"])
    trainer.losses = record["losses"]


def _state(trainer: Trainer) -> dict[str, Any]:
    optimizer = get_optimizer_state_dict(trainer.model, trainer.optimizer)
    return {"weights": trained_weights(trainer.model), "optimizer": optimizer}


def _identity(trainer: Trainer) -> dict[str, Any]:
    """The ranks may change in number, while a step sees the same examples."""
    settings = asdict(trainer.settings)
    size = settings.pop("batch") * settings.pop("accumulate") * trainer.ranks.count
    return {f"--{name}": value for name, value in settings.items()} | {
        "--batch, --accumulate and ranks that multiply to": size,
        "data": trainer.examples.fingerprint(),
    }


def _cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return str(cause).partition("\n")[0] or type(cause).__name__
