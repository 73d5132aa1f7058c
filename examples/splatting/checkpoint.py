"""Saves a run so that no crash can lose it, and resumes only the run that was saved."""

import copy
import mmap
import os
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from examples.splatting.scene import Scene, read_scene
from examples.splatting.settings import InputError, Settings
from examples.splatting.trainer import Trainer

_FORMAT = "onepass-splatting 1"
_BEFORE_THESE_WERE_SAVED = {"model": "sparse/0", "origin": (0.0, 0.0, 0.0), "as_in_0_1": True}
_REMEDY = "Choose another --output, or delete it with --restart."
_MOVE_IT = "Move it, or choose another --output."


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(part)


class _HostCopies:
    """Keeps its memory from one save to the next: touching new pages is slower than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[int, mmap.mmap] = {}

    def of(self, place: int, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.nbytes < mmap.PAGESIZE:
            return tensor.data.to("cpu", copy=True)
        if len(self._buffers.get(place, b"")) < tensor.nbytes:
            # With room to grow, which takes no memory until it is used.
            self._buffers[place] = mmap.mmap(-1, 2 * tensor.nbytes, mmap.MAP_PRIVATE)
        flat = torch.frombuffer(self._buffers[place], dtype=tensor.dtype, count=tensor.numel())
        return flat.view(tensor.shape).copy_(tensor.data)


def _snapshot(trainer: Trainer, host: _HostCopies) -> dict[str, Any]:
    """A copy in the host's memory, which further steps leave alone."""
    scene, state = trainer.scene, trainer.state_dict()
    copies = {id(own): host.of(place, own) for place, own in enumerate(_tensors_in(state))}
    run: dict[str, Any] = {"settings": asdict(trainer.settings), "scene": scene.fingerprint}
    run |= {"model": scene.model_name, "origin": scene.origin, "as_in_0_1": scene.as_in_0_1}
    return {"format": _FORMAT, **run, "trainer": copy.deepcopy(state, copies)}


def _write(snapshot: dict[str, Any], path: Path) -> None:
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            torch.save(snapshot, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def saving_to(path: Path) -> Iterator[Callable[[Trainer], None]]:
    """Gives a function that saves. Training goes on while the file is written, which can take as
    long as a thousand steps. A write that fails raises at the next save, or at the end."""
    writes: list[Future[None]] = []
    host = _HostCopies()

    def finish() -> None:
        while writes:
            writes.pop().result()

    def save(trainer: Trainer) -> None:
        finish()
        writes.append(writer.submit(_write, _snapshot(trainer, host), path))

    with ThreadPoolExecutor(1) as writer:
        try:
            yield save
        finally:
            finish()


def _load(path: Path, location: str) -> dict[str, Any]:
    try:
        saved = torch.load(path, location, weights_only=True)
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.PickleError) as error:
        raise InputError(f"{path} is damaged or no checkpoint. {_MOVE_IT}") from error
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
        raise InputError(f"{path} is not a checkpoint of this trainer. {_MOVE_IT}")
    return _BEFORE_THESE_WERE_SAVED | saved | {"settings": {"start": "plain"} | saved["settings"]}


def check_is_own(path: Path) -> None:
    _load(path, "cpu")


def scene_of(path: Path, folder: Path, settings: Settings) -> Scene:
    """A run goes on with the COLMAP model, the cameras and the lenses that it began with."""
    saved = _load(path, "meta")
    return read_scene(folder, settings, saved["model"], saved["as_in_0_1"])


def resume(trainer: Trainer, path: Path) -> None:
    saved = _load(path, "cpu")
    if changes := [
        f"--{name.replace('_', '-')} {saved['settings'][name]}, not {value}"
        for name, value in asdict(trainer.settings).items()
        if saved["settings"][name] != value
    ]:
        raise InputError(f"{path} was trained with {'; '.join(changes)}. {_REMEDY}")
    if saved["scene"] != trainer.scene.fingerprint:
        raise InputError(f"{path} was trained on another scene, or on other photos. {_REMEDY}")
    trainer.load_state_dict(saved["trainer"])
    means = trainer.gaussians["means"].detach()
    before, now = means.double().new_tensor([saved["origin"], trainer.scene.origin])
    means.copy_(means.double() + (before - now))
