"""Turns text into tokens, and into labels that mask what is not to be learnt."""

# Tokenizers have no useful types.
# ruff: noqa: ANN401

from collections.abc import Iterable, Iterator
from typing import Any

from examples.finetune.store import IGNORED

# In characters. A tokenizer takes about a hundred times the memory of the text that it is given.
_WINDOW, _OVERLAP = 2**16, 2**12


def completion_tokens(prompt: str, answer: str, tokenizer: Any) -> tuple[list[int], list[int]]:
    text = prompt + answer
    tokens, labels = masked_tokens(text, [(len(prompt), len(text))], tokenizer, is_chat=False)
    ending = _ending(tokens, tokenizer)
    tokens, labels = tokens + ending, labels + ending
    return tokens, labels[:-1] + tokens[-1:]


def masked_tokens(
    text: str, answers: list[tuple[int, int]], tokenizer: Any, is_chat: bool
) -> tuple[list[int], list[int]]:
    """By characters, since a prompt's tokens alone may differ from its tokens in the whole."""
    # A chat template writes its own special tokens.
    encoded = _encoded(text, tokenizer, add_special_tokens=not is_chat, return_offsets_mapping=True)
    labels = [
        token if any(start < last <= end for start, end in answers) else IGNORED
        for token, (_, last) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
    ]
    return encoded.input_ids, labels


def document_tokens(pieces: Iterable[str], tokenizer: Any) -> Iterator[list[int]]:
    """The tokens of the pieces as one text, and an end token, made a window at a time.

    Tokens near a window's edge may not be those of the whole text. So windows overlap, and one
    takes over from the last in the middle of the overlap, if they agree from there on.
    """
    text, given, wanted = "", 0, _WINDOW
    for piece in pieces:
        for start in range(0, len(piece), _WINDOW):
            text += piece[start : start + _WINDOW]
            if len(text) < wanted:
                continue
            tokens = _encoded(text, tokenizer).input_ids
            overlap = _encoded(text[-_OVERLAP:], tokenizer).input_ids
            kept = len(overlap) // 2
            if kept and tokens[-kept:] == overlap[-kept:]:
                yield tokens[given:-kept]
                text, given, wanted = text[-_OVERLAP:], len(overlap) - kept, _WINDOW
            else:
                wanted = len(text) * 5 // 4
    if given or text.strip():
        tokens = _encoded(text, tokenizer).input_ids
        yield tokens[given:] + _ending(tokens, tokenizer)


def _ending(tokens: list[int], tokenizer: Any) -> list[int]:
    end = tokenizer.eos_token_id
    return [] if end is None or tokens[-1:] == [end] else [end]


def _encoded(text: str, tokenizer: Any, **options: bool) -> Any:
    text.encode()  # JSON may hold half of a surrogate pair, at which a tokenizer fails obscurely
    return tokenizer(text, verbose=False, **options)
