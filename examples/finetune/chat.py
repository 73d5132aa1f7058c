"""Writes a chat in the model's template, and finds the answers in that text."""

# Tokenizers have no useful types.
# ruff: noqa: ANN401

from dataclasses import dataclass
from typing import Any

import jinja2

from examples.finetune.settings import InputError


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    answers: list[int]
    """The turns to learn."""
    options: dict[str, Any]
    """For the template, such as `tools`."""


def write_chat(chat: Chat, tokenizer: Any) -> list[tuple[str, list[tuple[int, int]]]]:
    """Texts, each with the spans of its answers. The first goes up to the last answer.

    Some templates rewrite an answer once another turn follows it, as Qwen3's does. Such an answer
    counts as prompt there, and gets a shorter text that ends with it.
    """
    texts: list[tuple[str, list[tuple[int, int]]]] = []
    for turn in reversed(chat.answers):
        if turn == 0:  # a template cannot write a prompt of no messages
            continue
        before = _written(chat.messages[:turn], chat.options, tokenizer, is_prompt=True)
        after = _written(chat.messages[: turn + 1], chat.options, tokenizer)
        spans = next((spans for text, spans in texts if text.startswith(after)), None)
        if spans is None:
            texts.append((after, spans := []))
        if after.startswith(before):
            spans.append((len(before), len(after)))
    if not any(spans for _, spans in texts):
        raise InputError("the model's chat template does not show where an answer starts")
    return [(text, spans) for text, spans in texts if spans]


def check_tools_are_written(chat: Chat, tokenizer: Any) -> None:
    """A template that knows nothing of tools leaves them out without a word."""
    messages, options = chat.messages[: chat.answers[-1] + 1], chat.options
    no_calls = [{key: own[key] for key in own if key != "tool_calls"} for own in messages]
    no_results = [own | {"content": ""} if own["role"] == "tool" else own for own in messages]
    without = {
        '"tools"': (messages, {key: options[key] for key in options if key != "tools"}),
        '"tool_calls"': (no_calls, options),
        "the tools' results": (no_results, options),
    }
    for what, less in without.items():
        if less == (messages, options):
            continue
        whole = _written(messages, options, tokenizer)
        try:
            is_left_out = _written(*less, tokenizer) == whole
        except InputError:
            is_left_out = False  # the template insists on it
        if is_left_out:
            raise InputError(
                f"the model's chat template leaves out {what}; use a model that can call tools"
            )


def _written(
    messages: list[dict[str, Any]], options: dict[str, Any], tokenizer: Any, is_prompt: bool = False
) -> str:
    if not tokenizer.chat_template:
        raise InputError("this model has no chat template; use an instruct model, or prompts")
    try:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=is_prompt, **options
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise InputError(f"the model's chat template refuses it: {error}") from error
    return str(text)
