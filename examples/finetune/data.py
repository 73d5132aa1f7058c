"""Makes a user's file into examples, and counts all that is cut or left out on the way."""

# Tokenizers and parsed records have no useful types.
# ruff: noqa: ANN401

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from tqdm import tqdm

from examples.finetune.chat import Chat, check_tools_are_written, write_chat
from examples.finetune.files import format_of, records_in, text_in
from examples.finetune.records import Completion, Lesson, read_record, read_record_as_version_1
from examples.finetune.settings import BLOCK_LENGTH, InputError, Settings
from examples.finetune.store import IGNORED, Examples
from examples.finetune.tokens import completion_tokens, document_tokens, masked_tokens


def read_examples(
    path: Path | None, format: str | None, tokenizer: Any, settings: Settings, context: int | None
) -> tuple[Examples, str]:
    """The examples, and a summary for the user. `context` is the most tokens the model takes."""
    reader = _Reader(tokenizer, settings, context)
    format = format or (format_of(path) if path else "text")
    if path is None or format == "text":
        pieces = text_in(path) if path else ["\n\n".join(topics.values())]
        reader.add_document(_without_trailing_blanks(pieces))
        source = "plain text"
    else:
        for place, record in records_in(path, format):
            try:
                reader.add_record(record, place)
            except (InputError, UnicodeError) as error:
                raise InputError(f"{path}, {place}: {error}") from error
        source = f"records ({', '.join(reader.layouts)})"
    examples = reader.finish()
    if not examples:
        raise InputError("\n".join([f"{path} has nothing to learn.", *reader.remarks()]))
    summary = (
        f"{len(examples):,} examples, with {reader.targets:,} tokens to learn, read as {source}. "
        f"The longest has {reader.longest:,} tokens."
    )
    return examples, "\n".join([summary, *reader.remarks()])


def _without_trailing_blanks(pieces: Iterable[str]) -> Iterator[str]:
    blanks = ""
    for piece in pieces:
        if stripped := piece.rstrip():
            yield blanks + stripped
            blanks = ""
        blanks += piece[len(stripped) :]


class _Reader:
    def __init__(self, tokenizer: Any, settings: Settings, context: int | None) -> None:
        self._tokenizer, self._version = tokenizer, settings.version
        self._limit = settings.length or context
        self._block_length = settings.length or min(BLOCK_LENGTH, context or BLOCK_LENGTH)
        self._limit_name = (
            f"--length {settings.length}" if settings.length else f"the model's {context} tokens"
        )
        self._examples, self._blocks = Examples(), Examples()
        self._unpacked: list[int] = []
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}
        self._unread_fields: set[str] = set()
        self._progress = tqdm(desc="reading", unit=" tokens", unit_scale=True, delay=3, leave=False)
        self.layouts: dict[str, None] = {}
        self.targets = self.longest = 0

    def add_document(self, pieces: Iterable[str]) -> None:
        length = self._block_length
        for tokens in document_tokens(pieces, self._tokenizer):
            self._progress.update(len(tokens))
            self._unpacked += tokens
            while len(self._unpacked) >= length:
                self._blocks.add(self._unpacked[:length], self._unpacked[:length])
                # A block starts with the last one's last token, which is never a target there.
                del self._unpacked[: length - 1]

    def add_record(self, record: Any, place: str) -> None:
        if self._version == 1:
            layout, lesson, unread = read_record_as_version_1(record)
        else:
            layout, lesson, unread = read_record(record, bool(self._tokenizer.chat_template))
        self.layouts[layout] = None
        self._unread_fields.update(unread)
        for remark in dict.fromkeys(self._add_lesson(lesson)):
            self._counts[remark] += 1
            self._first_places.setdefault(remark, place)

    def finish(self) -> Examples:
        """The blocks of plain text go last. A checkpoint resumes only with the same order."""
        if len(self._unpacked) > 1:
            self._blocks.add(self._unpacked, self._unpacked)
        for block in self._blocks:
            self._keep(block.tokens.tolist(), block.labels.tolist())
        self._progress.close()
        return self._examples

    def remarks(self) -> Iterator[str]:
        for what, count in self._counts.items():
            records = "1 record, at" if count == 1 else f"{count:,} records, the first at"
            yield f"{what}: {records} {self._first_places[what]}."
        if self._unread_fields:
            yield f"Fields that are not read: {', '.join(map(repr, sorted(self._unread_fields)))}."

    def _add_lesson(self, lesson: Lesson) -> list[str]:
        """Returns what the user should know about it, as do the two below."""
        match lesson:
            case str() if lesson.strip():
                self.add_document([lesson])
                return []
            case str():
                return ["Left out, with no text"]
            case Completion(prompt, answer):
                return self._add_example(*completion_tokens(prompt, answer, self._tokenizer))
            case Chat(answers=answers) if answers and answers[-1] > 0:
                return self._add_chat(lesson)
        return ["Left out, with no answer"]

    def _add_chat(self, chat: Chat) -> list[str]:
        texts, remarks = write_chat(chat, self._tokenizer), []
        if self._version == 1:
            texts = texts[:1]
        else:
            check_tools_are_written(chat, self._tokenizer)
        if len(texts) > 1:
            remarks.append("Split, as the chat template rewrites earlier answers")
        if sum(len(spans) for _, spans in texts) < len(chat.answers):
            remarks.append("Learnt in part, as the chat template hides where an answer starts")
        for text, spans in texts:
            remarks += self._add_example(*masked_tokens(text, spans, self._tokenizer, is_chat=True))
        return remarks

    def _add_example(self, tokens: list[int], labels: list[int]) -> list[str]:
        self._progress.update(len(tokens))
        limit = self._limit or len(tokens)
        if all(label == IGNORED for label in labels[1:limit]):
            return [f"Left out, with nothing to learn within {self._limit_name}"]
        self._keep(tokens[:limit], labels[:limit])
        return [f"Cut to {self._limit_name}"] if len(tokens) > limit else []

    def _keep(self, tokens: list[int], labels: list[int]) -> None:
        self._examples.add(tokens, labels)
        self.targets += len(labels) - 1 - labels[1:].count(IGNORED)
        self.longest = max(self.longest, len(tokens))
