"""Requirements and rankings. Both parsers are cached, and raise ValueError with a caret."""

from typing import Any


def parse_requirement(text: str) -> Any:
    raise NotImplementedError


def parse_ranking(text: str) -> Any:
    raise NotImplementedError
