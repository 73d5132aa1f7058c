"""Keeps an example from deleting or replacing a file that it did not write."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def _entry(path: Path, folder: Path) -> bytes:
    """A line as `sha256sum` prints it."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest().encode() + b"  " + os.fsencode(path.relative_to(folder))


def in_the_way(path: Path) -> FileExistsError:
    return FileExistsError(
        f"{path} is in the way: this program did not write it, or it has changed since. "
        "Move it, or choose another --output."
    )


class Outputs:
    """A program's results in a folder that may hold other things too.

    A hidden record lists the name and digest of each result. A file is the program's own only while
    it matches a line there, so one that somebody has edited or replaced is safe too.

    Args:
        patterns: The names that results may have. Any other file with such a name stops the run
            before its work starts.
        unrecorded: The program's results in a folder that has no record, as onepass 0.1 left it.
    """

    def __init__(
        self,
        folder: Path,
        program: str,
        patterns: Sequence[str],
        unrecorded: Callable[[], Iterable[Path]],
    ) -> None:
        self.folder, self._patterns, self._unrecorded = folder, patterns, unrecorded
        self._record = folder / f".onepass-{program}.sha256"
        self.draft = folder / f".onepass-{program}.draft"
        """Where a run writes its results, for `publish` to move them into place."""

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Checks that nothing is in the way, and keeps other runs out of the folder."""
        if self._record.exists():
            adopted, own = [], self._own()
        else:
            own = {path for path in self._unrecorded() if path.is_file() and not path.is_symlink()}
            adopted = [_entry(path, self.folder) for path in own]
        self._refuse_others(own, [])
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._record.open("ab") as record:
            try:
                fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OSError(
                    f"Another run is writing to {self.folder}. Choose another --output."
                ) from None
            self._append(adopted)
            shutil.rmtree(self.draft, ignore_errors=True)  # what a killed run left
            self.draft.mkdir()
            try:
                yield
            finally:
                shutil.rmtree(self.draft, ignore_errors=True)

    def publish(self, *, keeps_the_rest: bool = False) -> None:
        """Replaces the earlier results with the draft's.

        Those that the draft lacks go too, so that two runs' results never mix, unless
        `keeps_the_rest` says that they are this run's.
        """
        drafts = [path for path in self.draft.rglob("*") if path.is_file()]
        targets = [self.folder / path.relative_to(self.draft) for path in drafts]
        own = self._own()
        self._refuse_others(own, targets)
        # The record comes first, so that whatever a crash leaves is listed in it.
        self._append([_entry(path, self.draft) for path in drafts])
        for path in () if keeps_the_rest else own.difference(targets):
            path.unlink()
        for path, target in zip(drafts, targets, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            if target in own:
                shutil.copymode(target, path)
            shutil.move(path, target)
        for folder in {path.parent for path in own}:
            if not folder.is_symlink() and not any(folder.iterdir()):
                folder.rmdir()

    def found(self) -> list[Path]:
        """What has a result's name, whoever wrote it."""
        return [path for pattern in self._patterns for path in self.folder.glob(pattern)]

    def _own(self) -> set[Path]:
        entries = set(self._record.read_bytes().splitlines())
        paths = {self.folder / os.fsdecode(entry.partition(b"  ")[2]) for entry in entries}
        files = (path for path in paths if path.is_file() and not path.is_symlink())
        return {path for path in files if _entry(path, self.folder) in entries}

    def _refuse_others(self, own: set[Path], targets: list[Path]) -> None:
        found = self.found()
        # Adding to a subfolder that somebody else has filled would mix two programs' results.
        subfolders = {(self.folder / pattern).parent for pattern in self._patterns} - {self.folder}
        for folder in subfolders - {path.parent for path in own}:
            if not folder.is_dir() or any(folder.iterdir()):
                found.append(folder)
        for path in sorted([*found, *targets]):
            if path not in own and os.path.lexists(path):
                raise in_the_way(path)

    def _append(self, entries: list[bytes]) -> None:
        known = set(self._record.read_bytes().splitlines())
        with self._record.open("ab") as record:
            record.write(b"".join(entry + b"\n" for entry in entries if entry not in known))
            record.flush()
            os.fsync(record.fileno())
