"""Reads a file with `datasets`, a little at a time, as text or as records."""

# Parsed records have no useful types.
# ruff: noqa: ANN401

import csv
import lzma
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from examples.finetune.json_records import json_records
from examples.finetune.settings import FORMATS, InputError

_COMPRESSED = ".gz", ".bz2", ".xz"
_ROWS_AT_ONCE = 64


def format_of(path: Path) -> str:
    ending = Path(path.stem if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
    for format, endings in FORMATS.items():
        if ending in endings:
            return format
    choices = (f"--format {format} (or end it in {own[0]})" for format, own in FORMATS.items())
    raise InputError(f"The name of {path} does not say what it holds. Pass {' or '.join(choices)}.")


def text_in(path: Path) -> Iterator[str]:
    """Pieces that each end where a line does."""
    options = {"encoding": "utf-8-sig", "keep_linebreaks": True, "chunksize": 2**16}
    for batch in _batches(path, "text", **options):
        piece = "".join(batch["text"])
        if "\0" in piece:
            raise InputError(f"{path} is not UTF-8 text: it has zero bytes. Save it as UTF-8.")
        yield piece


def records_in(path: Path, format: str) -> Iterator[tuple[str, Any]]:
    """Each record, after the words for its place in the file."""
    if format == "records":
        # The JSON loader of `datasets` guesses a type for each column, which changes the data:
        # the answer "4.50" becomes 4.5, and "2024-01-02" gains a time of day.
        return json_records(text_in(path), path)
    return _csv_records(path) if format == "csv" else _parquet_records(path)


def _parquet_records(path: Path) -> Iterator[tuple[str, Any]]:
    for number, row in enumerate(_rows(path, "parquet", batch_size=_ROWS_AT_ONCE), start=1):
        yield f"row {number}", {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column, filled with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(own) for key, own in value.items() if own is not None}
    return [_without_nulls(own) for own in value] if isinstance(value, list) else value


def _csv_records(path: Path) -> Iterator[tuple[str, Any]]:
    import datasets

    lines = (line for piece in text_in(path) for line in piece.split("\n"))
    first = next((line for line in lines if line.strip()), None)
    if first is None:
        return
    separator = max(",;\t", key=first.count)
    # One column is spare, for rows that end with the separator.
    columns = [str(number) for number in range(first.count(separator) + 2)]
    csv.field_size_limit(2**31 - 1)
    rows = _rows(
        path,
        "csv",
        sep=separator,
        column_names=columns,
        header=None,
        engine="python",  # the other one drops a stray quote without a word
        features=datasets.Features(dict.fromkeys(columns, datasets.Value("string"))),
        na_filter=False,
        skip_blank_lines=False,
        encoding="utf-8-sig",
        chunksize=_ROWS_AT_ONCE,
    )
    names: list[str] = []
    for number, row in enumerate(rows, start=1):
        cells = [(cell or "").replace("\r\n", "\n").replace("\r", "\n") for cell in row.values()]
        if not "".join(cells).strip():
            continue
        if not names:
            names = [cell.strip().lower() for cell in cells]
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise InputError(f'{path}, row {number}: two columns are named "{twice[0]}".')
            width = max(place for place, name in enumerate(names, start=1) if name)
        elif "".join(cells[width:]).strip():
            raise InputError(
                f"{path}, row {number}: it has more cells than the header has names. The header "
                f"must come first, and a cell that holds {separator!r} needs double quotes."
            )
        else:
            yield f"row {number}", dict(zip(names[:width], cells, strict=False))


def _rows(path: Path, loader: str, **options: Any) -> Iterator[dict[str, Any]]:
    for batch in _batches(path, loader, **options):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def _batches(path: Path, loader: str, **options: Any) -> Iterator[dict[str, list[Any]]]:
    import datasets

    if not path.is_file():
        raise InputError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    with tempfile.TemporaryDirectory() as folder:
        # `datasets` would take a name such as "a [1].csv" for a pattern, and "a::b" for an address.
        ending = path.suffix.lower()
        link = Path(folder, f"data{ending}" if ending in _COMPRESSED else "data")
        link.symlink_to(path.resolve())
        read = getattr(datasets.IterableDataset, f"from_{loader}")
        try:
            yield from read(str(link), cache_dir=folder, **options).iter(_ROWS_AT_ONCE)
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise InputError(
                f"{path} is not UTF-8 text, near {near!r}. Save it as UTF-8."
            ) from error
        except (ValueError, OSError, csv.Error, EOFError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"{path} cannot be read as {loader}: {str(error).strip()}") from error
