"""Saves a run so that no crash can lose it, and resumes only the run that was saved."""

import json
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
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
from examples.finetune.settings import InputError, Settings
from examples.finetune.trainer import Trainer
from examples.outputs import Outputs, in_the_way

_FORMATS = {version: f"onepass-finetune {version}" for version in (1, 2)}
_PREFIX = "checkpoint-"
_RECORD = "run.json"
_REMEDY = "Choose another --output, or delete it with --restart."

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is no mistake


def _record(path: Path) -> dict[str, Any] | None:
    """None for what this trainer did not save: transformers' own has checkpoints of such names."""
    try:
        record = json.loads((path / _RECORD).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    is_own = isinstance(record, dict) and record.get("format") in _FORMATS.values()
    return record if is_own else None


def _numbered(folder: Path) -> dict[Path, int]:
    numbers = {path: path.name[len(_PREFIX) :] for path in folder.glob(f"{_PREFIX}*")}
    return {path: int(number) for path, number in numbers.items() if number.isdecimal()}


def saved_in(folder: Path) -> list[Path]:
    """This trainer's checkpoints, oldest first."""
    steps = _numbered(folder)
    return sorted(filter(_record, steps), key=steps.__getitem__)


def _files_of(path: Path) -> list[Path]:
    """The record comes last, so that a deletion that is cut short can be finished."""
    return [*path.glob("__*_*.distcp"), path / ".metadata", path / _RECORD]


def check_names(folder: Path, is_due: Callable[[int], bool], restarts: bool) -> None:
    """Stops the run now if a checkpoint that it will save has no room."""
    steps, own = _numbered(folder), saved_in(folder)
    done = steps[own[-1]] if own and not restarts else 0
    for path, step in steps.items():
        if path in own:
            others = [] if path.is_symlink() else sorted({*path.iterdir()} - {*_files_of(path)})
        else:
            others = [path]
        if others and step > done and is_due(step):
            raise in_the_way(others[0])
        if path not in own:
            print(f"{path} is not a checkpoint of this trainer, and is left alone.", flush=True)


def is_finished(folder: Path) -> bool:
    records = filter(None, map(_record, _numbered(folder)))
    return any(len(record["losses"]) == record["run"]["--steps"] for record in records)


def as_begun(folder: Path, settings: Settings) -> Settings:
    """The settings that this command gave when it began the folder's run, if there is one."""
    records = list(filter(None, map(_record, saved_in(folder))))
    if not records or records[-1]["format"] != _FORMATS[1]:
        return settings
    return replace(
        settings,
        version=1,
        steps=settings.steps or (None if settings.epochs else 100),
        length=settings.length or 256,
        held_out=settings.held_out or 0,
    )


def _delete(path: Path) -> None:
    """Whatever somebody has put in its folder stays. Of a link, only the link goes."""
    if path.is_symlink():
        path.unlink()
        return
    for file in _files_of(path):
        file.unlink(missing_ok=True)
    if not any(path.iterdir()):
        path.rmdir()


def delete_all(folder: Path) -> None:
    for path in saved_in(folder):
        _delete(path)


def save(trainer: Trainer, outputs: Outputs) -> None:
    draft, state = outputs.draft / "checkpoint", _state(trainer)
    try:
        save_shards(state, checkpoint_id=draft)
    except CheckpointException as error:
        raise InputError(f"{draft} cannot be written: {_cause(error)}") from error

    def replace_older() -> None:
        older = saved_in(outputs.folder)
        record = {
            "format": _FORMATS[trainer.settings.version],
            "run": _identity(trainer),
            "losses": trainer.losses,
            "held_out_losses": trainer.held_out_losses,
            "stepped": list(state["optimizer"]["state"]),
        }
        (draft / _RECORD).write_text(json.dumps(record), encoding="utf-8")
        # A folder cannot be renamed over a file, or over a folder that holds anything.
        draft.rename(outputs.folder / f"{_PREFIX}{len(trainer.losses)}")
        for path in older:
            _delete(path)

    trainer.ranks.on_first(replace_older)


def resume(trainer: Trainer, path: Path) -> None:
    record = json.loads((path / _RECORD).read_text(encoding="utf-8"))
    saved = {"--held-out": 0} | record["run"]  # version 1 does not list it
    if changes := [
        "other data" if name == "data" else f"{name} {_shown(saved.get(name))}, not {_shown(value)}"
        for name, value in _identity(trainer).items()
        if saved.get(name) != value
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
    trainer.held_out_losses = [(step, loss) for step, loss in record.get("held_out_losses", [])]


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)


def _state(trainer: Trainer) -> dict[str, Any]:
    optimizer = get_optimizer_state_dict(trainer.model, trainer.optimizer)
    return {"weights": trained_weights(trainer.model), "optimizer": optimizer}


def _identity(trainer: Trainer) -> dict[str, Any]:
    """The ranks may change in number, while a step sees the same examples."""
    plan = trainer.plan
    settings = asdict(trainer.settings) | {"steps": plan.steps, "held_out": len(plan.held_out)}
    for name in "batch", "accumulate", "epochs", "version":
        del settings[name]
    return {f"--{name.replace('_', '-')}": value for name, value in settings.items()} | {
        "--batch, --accumulate and ranks that multiply to": plan.step_size,
        "data": trainer.examples.fingerprint,
    }


def _cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return str(cause).partition("\n")[0] or type(cause).__name__
