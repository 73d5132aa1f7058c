"""Keeps tokenized examples in a temporary file, so that only their places take memory."""

import hashlib
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

IGNORED = -100


class Example(NamedTuple):
    tokens: Tensor
    labels: Tensor

    @property
    def targets(self) -> int:
        """How many tokens it teaches. Nothing comes before the first, so that is never one."""
        return int((self.labels[1:] != IGNORED).sum())


class Examples:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._bounds = array("q", [0])

    def add(self, tokens: list[int], labels: list[int]) -> None:
        self._file.seek(self._bounds[-1])
        self._file.write(np.array([tokens, labels], np.int32).tobytes())
        self._bounds.append(self._file.tell())

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Example:
        start, end = self._bounds[index], self._bounds[index + 1]
        self._file.seek(start)
        rows = np.frombuffer(self._file.read(end - start), np.int32).reshape(2, -1)
        return Example(*torch.from_numpy(rows.astype(np.int64)))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def fingerprint(self) -> str:
        """Checkpoints hold it, so the bytes that go into it must never change."""
        digest = hashlib.sha256()
        for example in self:
            digest.update(example.tokens.numpy().tobytes() + b"|")
        for example in self:
            digest.update(example.labels.numpy().tobytes() + b"|")
        return digest.hexdigest()
