"""Spares Typer the values that need no checking, since it would load pydantic for the first.

That import is a third of a short command's time. Whatever may be wrong is left to Typer.
"""

import os
from enum import StrEnum
from functools import partial
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

_NOT_PLAIN = object()


def take_plain_values(command: Any) -> None:
    """For a command's own parameters. Its --help exists only once there is a context."""
    parse = command.parse_args

    def parse_args(context: Any, words: list[str]) -> Any:
        hints = get_type_hints(command.callback)
        for parameter in command.get_params(context):
            hint = hints.get(parameter.name)
            kind = get_args(hint)[0] if get_origin(hint) in (Union, UnionType) else hint
            parameter.process_value = partial(_process, parameter, kind)
        return parse(context, words)

    command.parse_args = parse_args


def _process(parameter: Any, kind: Any, context: Any, value: Any) -> Any:
    if value is None:
        plain = () if parameter.multiple or parameter.nargs == -1 else None
    else:
        plain = _plain(kind, value)
    if plain is _NOT_PLAIN or (parameter.required and not plain):
        return type(parameter).process_value(parameter, context, value)
    return parameter.callback(context, parameter, plain) if parameter.callback else plain


def _plain(kind: Any, value: Any) -> Any:
    if kind == list[str] and isinstance(value, list | tuple):
        return list(value) if all(map(_is_text, value)) else _NOT_PLAIN
    if not _is_text(value):
        return _NOT_PLAIN
    if kind is str or (kind is Path and os.access(value, os.R_OK) and Path(value).is_file()):
        return kind(value)
    if isinstance(kind, type) and issubclass(kind, StrEnum):
        return next((member for member in kind if member == value), _NOT_PLAIN)
    return _NOT_PLAIN


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isprintable()
