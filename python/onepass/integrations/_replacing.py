"""Replaces attributes of other libraries' objects, for as long as an ExitStack stays open."""

# What is replaced may have any type.
# ruff: noqa: ANN401

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any


def replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    own = vars(owner)
    if name in own:
        undo.callback(own.__setitem__, name, own[name])
    else:
        undo.callback(own.pop, name, None)
    own[name] = value


def surround(
    undo: ExitStack, owner: object, name: str, context: Callable[..., AbstractContextManager[Any]]
) -> None:
    """Makes a method run inside `context`, which is given the method's arguments."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        with context(*args, **kwargs):
            return stock(*args, **kwargs)

    replace(undo, owner, name, method)
