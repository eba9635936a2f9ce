"""A document as YAML text that any YAML reader takes the same way."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

import yaml

# Text that no version of YAML takes for a number, a date, a flag or null.
_PLAINLY_TEXT = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z/_]")
# Line breaks other than \n survive only as escapes.
_OTHER_BREAKS = re.compile("[\r\x85\u2028\u2029]")
# These reverse the text that follows them on a screen, and the emitter leaves them as they are.
_REVERSING = re.compile("[\u202a-\u202e\u2066-\u2069]")
_ONE_LINE_ITEMS = ("hosts", "placements", "data", "disks")


def to_yaml(document: Mapping[str, object]) -> str:
    # Events rather than `yaml.dump`, which builds a node for every value and takes far longer.
    text: str = yaml.emit(
        _document(document), Dumper=yaml.CSafeDumper, allow_unicode=True, width=2**30
    )
    return _REVERSING.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _document(document: Mapping[str, object]) -> Iterator[yaml.Event]:
    yield yaml.StreamStartEvent()
    yield yaml.DocumentStartEvent()
    yield yaml.MappingStartEvent(None, None, True)
    for key, value in document.items():
        yield _text(key)
        yield from _events(value, inline_items=key in _ONE_LINE_ITEMS)
    yield yaml.MappingEndEvent()
    yield yaml.DocumentEndEvent()
    yield yaml.StreamEndEvent()


def _events(
    value: object, inline: bool = False, inline_items: bool = False
) -> Iterator[yaml.Event]:
    if isinstance(value, str):
        yield _text(value)
    elif isinstance(value, dict):
        yield yaml.MappingStartEvent(None, None, True, flow_style=inline)
        for key, item in value.items():
            yield _text(key)
            yield from _events(item)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list | tuple):
        yield yaml.SequenceStartEvent(None, None, True, flow_style=inline)
        for item in value:
            yield from _events(item, inline=inline_items)
        yield yaml.SequenceEndEvent()
    else:
        yield yaml.ScalarEvent(None, None, (True, False), json.dumps(value))


@lru_cache(maxsize=8192)
def _text(text: str) -> yaml.ScalarEvent:
    style: str | None
    if _OTHER_BREAKS.search(text) or _REVERSING.search(text):
        style = '"'
    elif "\n" in text:
        style = "|"
    else:
        style = None if _PLAINLY_TEXT.match(text) else '"'
    # The emitter falls back on quotes wherever the style asked for cannot hold the text.
    return yaml.ScalarEvent(None, None, (True, True), text, style=style)
