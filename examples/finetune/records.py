"""Says what a record teaches, for each layout that fine-tuning data commonly has."""

# Parsed records have no useful types.
# ruff: noqa: ANN401

from dataclasses import dataclass
from typing import Any

from examples.finetune.chat import Chat
from examples.finetune.messages import decoded, read_chat
from examples.finetune.settings import InputError


@dataclass(frozen=True)
class Completion:
    prompt: str
    answer: str


Lesson = str | Completion | Chat | None
"""A string is plain text. None is a record with no answer."""

_CHAT_OPTIONS = "system", "tools", "chat_template_kwargs"
_EXPECTED = (
    'expected just one of {"text": ...}, {"prompt": ..., "completion": ...}, {"messages": [...]}, '
    '{"conversations": [...]} or {"instruction": ..., "output": ...}'
)


def read_record(record: Any, has_chat_template: bool) -> tuple[str, Lesson, list[str]]:
    """The name of its layout, what it teaches, and the fields that play no part in that."""
    if not isinstance(record, dict):
        raise InputError(f"found {type(record).__name__}, {_EXPECTED}")
    fields = {name: value for name, value in record.items() if value is not None}
    layout, lesson = _take_lesson(fields, has_chat_template)
    if layout is None:
        found = {name: type(value).__name__ for name, value in record.items()}
        raise InputError(f"found {found}, {_EXPECTED}")
    if isinstance(lesson, Completion) and decoded(fields.get("tools"), "tools"):
        raise InputError('"tools" can be learnt only in a chat, with a model that has a template')
    return layout, lesson, list(fields)


def read_record_as_version_1(record: Any) -> tuple[str, Lesson, list[str]]:
    """What a checkpoint of version 1 has been learning: every answer, and no other field."""
    match record:
        case {"text": str(text)}:
            return "text", text, []
        case {"prompt": str(prompt), "completion": str(completion)}:
            return "prompt and completion", Completion(prompt, completion), []
        case {"messages": list(messages)} if all(isinstance(own, dict) for own in messages):
            turns = [turn for turn, own in enumerate(messages) if own.get("role") == "assistant"]
            return "chat", Chat(messages, [turn for turn in turns if turn], {}), []
    raise InputError("the checkpoint in --output was trained with other data; pass --restart")


def _take_lesson(fields: dict[str, Any], has_chat_template: bool) -> tuple[str | None, Lesson]:
    """Removes the fields that it reads."""
    answers = fields.keys() & {"messages", "conversations", "completion", "output"}
    if len(answers) > 1 or fields.keys() >= {"text", "completion"}:
        return None, None
    if "messages" in fields:
        return "chat", _take_chat(fields, [], decoded(fields.pop("messages"), "messages"))
    if "conversations" in fields:
        from trl.data_utils import maybe_convert_to_chatml

        turns = decoded(fields.pop("conversations"), "conversations")
        messages = maybe_convert_to_chatml({"conversations": turns})["messages"]
        return "ShareGPT", _take_chat(fields, [], messages)
    # A text with no answer beside it is the whole record, already written out.
    if "text" in fields and not answers:
        text = fields.pop("text")
        return ("text", text) if isinstance(text, str) else (None, None)
    if "instruction" in fields and answers <= {"output"}:
        return "Alpaca", _take_alpaca(fields, has_chat_template)
    if answers - {"completion"}:
        return None, None
    match fields.pop("prompt", None), fields.pop("completion", None):
        case str(prompt), str() | None as answer:
            lesson = Completion(prompt, answer) if answer and answer.strip() else None
            return "prompt and completion", lesson
        case list(prompt), list() | None as answer:
            return "chat", _take_chat(fields, prompt, answer or [])
    return None, None


def _take_chat(fields: dict[str, Any], prompt: list[Any], messages: Any) -> Chat | None:
    if not isinstance(messages, list):
        raise InputError(f"its messages are {type(messages).__name__}, expected a list")
    system, tools, options = (fields.pop(name, None) or None for name in _CHAT_OPTIONS)
    options = decoded(options, "chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise InputError(f'"chat_template_kwargs" is {type(options).__name__}, expected an object')
    if tools := decoded(tools, "tools"):
        options = options | {"tools": tools}
    if system:
        prompt = [{"role": "system", "content": system}, *prompt]
    return read_chat(prompt, messages, options)


def _take_alpaca(fields: dict[str, Any], has_chat_template: bool) -> Lesson:
    parts = {name: fields.pop(name, "") for name in ("instruction", "input", "output")}
    for name, value in parts.items():
        if not isinstance(value, str):
            raise InputError(f'"{name}" is {type(value).__name__}, expected a string')
    instruction, context, answer = parts.values()
    if not answer.strip():
        return None
    history = decoded(fields.pop("history", None) or [], "history")
    if not has_chat_template and not history:
        prompt = f"{system}\n\n" if (system := fields.pop("system", None)) else ""
        prompt += f"### Instruction:\n{instruction}\n\n"
        prompt += f"### Input:\n{context}\n\n" if context.strip() else ""
        return Completion(f"{prompt}### Response:\n", answer)
    if not (isinstance(history, list) and all(_is_pair(own) for own in history)):
        raise InputError('"history" must be a list of [question, answer] pairs')
    question = f"{instruction}\n\n{context}" if context.strip() else instruction
    messages = [
        {"role": role, "content": content}
        for exchange in [*history, [question, answer]]
        for role, content in zip(("user", "assistant"), exchange, strict=True)
    ]
    return _take_chat(fields, [], messages)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2
