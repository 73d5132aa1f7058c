"""Reads a user's file into examples, with the prompts' tokens masked."""

# Tokenizers and parsed JSON have no useful types.
# ruff: noqa: ANN401

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jinja2
import torch
from torch import Tensor

from examples.finetune.settings import InputError

IGNORED = -100
_RECORDS = '{"text": ...}, {"prompt": ..., "completion": ...} or {"messages": [...]}'
_FORMATS = {"text": (".txt", ".text", ".md"), "records": (".jsonl", ".ndjson", ".json")}
_NOT_BLANK = re.compile(r"\S")


@dataclass
class Examples:
    length: int
    format: str = "text"
    tokens: list[Tensor] = field(default_factory=list)
    labels: list[Tensor] = field(default_factory=list)
    cut: int = 0
    dropped: int = 0

    def add(self, tokens: list[int], labels: list[int]) -> None:
        if all(label == IGNORED for label in labels[1 : self.length]):
            self.dropped += 1
            return
        self.cut += len(tokens) > self.length
        self.tokens.append(torch.tensor(tokens[: self.length]))
        self.labels.append(torch.tensor(labels[: self.length]))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for row in *self.tokens, *self.labels:
            digest.update(row.numpy().tobytes() + b"|")
        return digest.hexdigest()

    def summary(self) -> str:
        trained = sum(int((row[1:] != IGNORED).sum()) for row in self.labels)
        text = f"{len(self.tokens):,} examples, with {trained:,} tokens to learn"
        text += ", read as plain text" if self.format == "text" else ", read as records"
        if self.cut:
            text += f"; {self.cut:,} were cut to --length {self.length}"
        if self.dropped:
            text += f"; {self.dropped:,} had nothing to learn within --length and were left out"
        return text


def read_examples(
    path: Path | None, tokenizer: Any, length: int, format: str | None = None
) -> Examples:
    examples = Examples(length, format or _format_of(path))
    text = "\n\n".join(topics.values()) if path is None else _read(path)
    if examples.format == "records":
        stream = []
        for place, record in _records(text, path):
            try:
                stream += _add_record(examples, record, tokenizer)
            except (InputError, jinja2.TemplateError, UnicodeError) as error:
                raise InputError(f"{path}, {place}: {error}") from error
    else:
        stream = _document(text.rstrip(), tokenizer)
    # A block starts with the last one's last token, which is never a target there.
    for start in range(0, len(stream) - 1, length - 1):
        examples.add(stream[start : start + length], stream[start : start + length])
    if not examples.tokens:
        hint = f" within the first {length} tokens; raise --length" if examples.dropped else ""
        raise InputError(f"{path} has nothing to learn{hint}.")
    return examples


def _format_of(path: Path | None) -> str:
    for format, endings in _FORMATS.items():
        if path is None or path.suffix.lower() in endings:
            return format
    choices = (f"--format {format} (or end it in {own[0]})" for format, own in _FORMATS.items())
    raise InputError(
        f"The name of {path} does not say whether it is plain text or JSON records, and nothing "
        f"else can be read. Pass {' or '.join(choices)}."
    )


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, at byte {error.start}.") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text: it has zero bytes.")
    return text


def _records(text: str, path: Path | None) -> Iterator[tuple[str, Any]]:
    """Each JSON value in turn is a record, or an array of them."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: {error.msg}. "
                "Expected one JSON object a line, or one array."
            ) from error
        if isinstance(value, list):
            for index, record in enumerate(value, start=1):
                yield f"the array at line {line}, record {index}", record
        else:
            yield f"line {line}", value


def _add_record(examples: Examples, record: Any, tokenizer: Any) -> list[int]:
    """Returns the tokens of plain text, which is packed with the rest of it."""
    given = record if isinstance(record, dict) else {}
    known = ("text", "prompt", "completion", "messages")
    match {key: given[key] for key in known if given.get(key) is not None}:
        case {"text": str(text), **others} if not others:
            return _document(text, tokenizer)
        case {"prompt": str(prompt), "completion": str(completion), **others} if not others:
            text = prompt + completion
            tokens, labels = _masked(text, [(len(prompt), len(text))], tokenizer, is_chat=False)
            if ending := _ending(tokens, tokenizer):
                tokens, labels = tokens + ending, labels + ending
            examples.add(tokens, [*labels[:-1], tokens[-1]] if tokens else [])
        case {"messages": list(messages), **others} if not others:
            examples.add(*_masked(*_conversation(messages, tokenizer), tokenizer, is_chat=True))
        case _:
            found = {key: type(value).__name__ for key, value in given.items()}
            shown = found if record is given else type(record).__name__
            raise InputError(f"found {shown}, expected just one of {_RECORDS}")
    return []


def _document(text: str, tokenizer: Any) -> list[int]:
    if not text.strip():
        return []
    tokens: list[int] = _encoded(text, tokenizer, is_chat=False).input_ids
    return tokens + _ending(tokens, tokenizer)


def _ending(tokens: list[int], tokenizer: Any) -> list[int]:
    end = tokenizer.eos_token_id
    return [] if end is None or tokens[-1:] == [end] else [end]


def _encoded(text: str, tokenizer: Any, is_chat: bool) -> Any:
    text.encode()  # JSON may hold half of a surrogate pair, at which a tokenizer fails obscurely
    # A chat template writes its own special tokens.
    return tokenizer(
        text, add_special_tokens=not is_chat, return_offsets_mapping=True, verbose=False
    )


def _masked(
    text: str, answers: list[tuple[int, int]], tokenizer: Any, is_chat: bool
) -> tuple[list[int], list[int]]:
    """By characters, since a prompt's tokens alone may differ from its tokens in the whole."""
    encoded = _encoded(text, tokenizer, is_chat)
    labels = [
        token if any(start < last <= end for start, end in answers) else IGNORED
        for token, (_, last) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
    ]
    return encoded.input_ids, labels


def _conversation(messages: list[Any], tokenizer: Any) -> tuple[str, list[tuple[int, int]]]:
    """The text, and where the assistant speaks in it."""
    if not tokenizer.chat_template:
        raise InputError("this model has no chat template; use an instruct model, or prompts")
    for message in messages:
        keys = "role", "content"
        if not (isinstance(message, dict) and all(isinstance(message.get(k), str) for k in keys)):
            raise InputError('each message needs a "role" and a "content", both strings')
    turns = [index for index, own in enumerate(messages) if index and own["role"] == "assistant"]
    if not turns:
        raise InputError('no message with the role "assistant" follows another')

    def rendered(count: int, is_prompt: bool = False) -> str:
        options = {"tokenize": False, "add_generation_prompt": is_prompt}
        return str(tokenizer.apply_chat_template(messages[:count], **options))

    text, answers = rendered(turns[-1] + 1), []
    for turn in turns:
        before, after = rendered(turn, is_prompt=True), rendered(turn + 1)
        # Some templates rewrite earlier answers, which then count as prompt.
        if text.startswith(after) and after.startswith(before):
            answers.append((len(before), len(after)))
    if not answers:
        raise InputError("the model's chat template does not show where an answer starts")
    return text, answers
