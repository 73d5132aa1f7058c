"""Turns OpenAI's and ShareGPT's messages into those that chat templates take."""

# Parsed records have no useful types.
# ruff: noqa: ANN401

import json
from typing import Any

from examples.finetune.chat import Chat
from examples.finetune.settings import InputError

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "ipython": "tool",
}


def read_chat(prompt: list[Any], rest: list[Any], options: dict[str, Any]) -> Chat | None:
    """No turn of `prompt` is learnt. None if no other is either."""
    messages, answers = [], []
    for turn, given in enumerate([*prompt, *rest]):
        message = _message(given)
        weight = message.pop("weight", 1)
        if weight not in (0, 1):
            raise InputError(f'a message has the "weight" {weight!r}, expected 0 or 1')
        says_something = message["content"].strip() or "tool_calls" in message
        if turn >= len(prompt) and message["role"] == "assistant" and weight and says_something:
            answers.append(turn)
        messages.append(message)
    return Chat(messages, answers, options) if answers else None


def decoded(value: Any, name: str) -> Any:
    """A list or an object is often stored as JSON in a string, and in a CSV file it must be."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else []
    except json.JSONDecodeError as error:
        raise InputError(f'"{name}" is a string that does not hold JSON: {error}') from error


def _message(given: Any) -> dict[str, Any]:
    if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
        raise InputError('each message needs a "role" and a "content"')
    message = {key: value for key, value in given.items() if value is not None}
    role = given["role"].strip().lower()
    if role not in _ROLES:
        raise InputError(f'a message has the role "{role}", expected one of {", ".join(_ROLES)}')
    if "function_call" in message:
        message["tool_calls"] = [message.pop("function_call")]
    if role == "function_call":
        calls = decoded(message.pop("content", []), "function_call")
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if calls := decoded(message.pop("tool_calls", None), "tool_calls"):
        if not isinstance(calls, list):
            raise InputError(f'"tool_calls" is {type(calls).__name__}, expected a list')
        message["tool_calls"] = [_tool_call(call) for call in calls]
    elif "content" not in message:
        is_missing_answer = _ROLES[role] == "assistant" and (
            "content" in given or message.keys() <= {"role", "weight"}
        )
        if not is_missing_answer:
            raise InputError(f'a message has {list(message)}, but no "content"')
    return message | {"role": _ROLES[role], "content": _text(message.get("content", ""))}


def _text(content: Any) -> str:
    match content:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case list(parts):
            return "".join(map(_text, parts))
        case {"type": str(kind)} if kind != "text":
            raise InputError(f'a message has a part of the type "{kind}", but only text is learnt')
    raise InputError(f'a "content" is {type(content).__name__}, expected text or a list of parts')


def _tool_call(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as function}:
            # A template writes the arguments as JSON itself, and would quote a string again.
            arguments = decoded(function.get("arguments") or {}, "arguments") or {}
            return {"type": "function", **call, "function": {**function, "arguments": arguments}}
        case {"name": str()}:
            return _tool_call({"function": call})
    raise InputError('each tool call needs a "function" with a "name"')
