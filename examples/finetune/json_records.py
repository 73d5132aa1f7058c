"""Parses JSON one record at a time, so that not even an array has to fit in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from examples.finetune.settings import InputError

_NOT_BLANK = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def json_records(pieces: Iterator[str], path: Path) -> Iterator[tuple[str, Any]]:
    """Each JSON value in turn is a record, or an array of them. A piece ends where a line does."""
    cursor = _Cursor(pieces, path)
    while cursor.peek():
        if not cursor.takes("["):
            yield f"line {cursor.line}", cursor.value()
            continue
        count = 0
        while not cursor.takes("]"):
            if count and not cursor.takes(","):
                raise cursor.error("Expecting ',' or ']'")
            count += 1
            cursor.peek()
            yield f"line {cursor.line}, record {count}", cursor.value()


class _Cursor:
    def __init__(self, pieces: Iterator[str], path: Path) -> None:
        self._pieces, self._path = pieces, path
        self._text, self._position, self.line = "", 0, 1

    def peek(self) -> str:
        """Moves to the next character that is not blank. At the file's end there is none."""
        while not (found := _NOT_BLANK.search(self._text, self._position)):
            if not self._reads_more():
                return ""
        self._move_to(found.start())
        return found.group()

    def takes(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._position += 1
        return is_next

    def value(self) -> Any:  # noqa: ANN401
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # No string or number spans lines, so a value that goes on fails at the very end.
                if error.pos == len(self._text) and self._reads_more():
                    continue
                self._move_to(error.pos)
                raise self.error(error.msg) from error
            self._move_to(end)
            return value

    def error(self, cause: str) -> InputError:
        column = self._position - self._text.rfind("\n", 0, self._position)
        return InputError(
            f"{self._path}, line {self.line}, column {column}: {cause}. "
            "Expected one JSON object a line, or one array."
        )

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _reads_more(self) -> bool:
        """At least doubles what is unread, so that a long value is parsed only a few times."""
        more, wanted = [], len(self._text) - self._position
        for piece in self._pieces:
            more.append(piece)
            if (wanted := wanted - len(piece)) < 0:
                break
        if more:
            line_start = self._text.rfind("\n", 0, self._position) + 1
            self._text = "".join([self._text[line_start:], *more])
            self._position -= line_start
        return bool(more)
