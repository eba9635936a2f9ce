"""Sets values in the text of a YAML or JSON document, and keeps its comments and layout.

A value that a map has only through an alias or `<<` is overridden in that map, so the others that
share it keep theirs.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import yaml

from serviced_sched.formats.native.source import KeyPath
from serviced_sched.formats.native.yaml_text import LINE_END, RESET

_MERGE = "<<"
_NUMBER = re.compile(r"[0-9.]+")

# The new text of each value, under its keys. Every key but the last leads to a map or a list.
_Changes: TypeAlias = "dict[str | int, _Changes | str]"


@dataclass(eq=False)
class _Node:
    event: Any
    start: int
    end: int
    children: list["_Node"] = field(default_factory=list)  # A map's keys and values alternate.
    target: "_Node | None" = None  # what an alias stands for
    aliases: list["_Node"] = field(default_factory=list)

    @property
    def is_map(self) -> bool:
        return isinstance(self.event, yaml.MappingStartEvent)

    @property
    def is_block(self) -> bool:
        return isinstance(self.event, yaml.CollectionStartEvent) and not self.event.flow_style

    @property
    def ends_with_block_text(self) -> bool:
        if self.is_block:
            return self.children[-1].ends_with_block_text
        return getattr(self.event, "style", None) in ("|", ">")

    @property
    def resolved(self) -> "_Node":
        return self.target or self

    def own_entries(self) -> dict[str, "_Node"]:
        pairs = zip(self.children[::2], self.children[1::2], strict=True) if self.is_map else ()
        return {key.resolved.event.value: value for key, value in pairs}

    def entries(self) -> dict[str, "_Node"]:
        """Returns the map's entries, with those that it merges."""
        entries = self.resolved.own_entries()
        if merged := entries.pop(_MERGE, None):
            for other in [merged] if merged.resolved.is_map else merged.resolved.children:
                entries |= {k: v for k, v in other.entries().items() if k not in entries}
        return entries


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


def set_values(text: str, values: Mapping[KeyPath, str]) -> str:
    """Returns the text with these plain values, and with any maps that they need.

    The text must be one that the readers accept, which bounds its depth and its aliases.
    """
    changes: _Changes = {}
    for (*parents, last), value in values.items():
        level: Any = changes
        for step in parents:
            level = level.setdefault(step, {})
        level[last] = value
    editor = _Editor(text)
    pieces, done = list[str](), 0
    # The sort is stable, so an addition to an inner map stays before one to the map around it.
    for edit in sorted(editor.edit(editor.root, changes), key=lambda edit: edit.start):
        if edit.start >= done:  # An alias that gets a value of its own needs no moved anchor.
            pieces += text[done : edit.start], edit.text
            done = edit.end
    return "".join((*pieces, text[done:]))


class _Editor:
    def __init__(self, text: str) -> None:
        self._text = text
        self._line_starts = [0, *(found.end() for found in LINE_END.finditer(text))]
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self.root = self._parse()
        self._is_json = self.root.is_map and not self.root.is_block
        self._replaced: set[_Node] = set()

    def _parse(self) -> _Node:
        top = _Node(None, 0, 0)
        anchors: dict[str, _Node] = {}
        open_nodes = [top]
        for event in yaml.parse(self._text, yaml.CSafeLoader):
            if isinstance(event, yaml.CollectionEndEvent):
                done = open_nodes.pop()
                # A block's own end lies beyond the comments that follow it.
                done.end = done.children[-1].end if done.is_block else self._offset(event.end_mark)
            elif isinstance(event, yaml.NodeEvent):
                node = _Node(event, self._offset(event.start_mark), self._offset(event.end_mark))
                open_nodes[-1].children.append(node)
                if isinstance(event, yaml.AliasEvent):
                    node.target = anchors[str(event.anchor)]
                    node.target.aliases.append(node)
                elif event.anchor:
                    anchors[event.anchor] = node
                if isinstance(event, yaml.CollectionStartEvent):
                    open_nodes.append(node)
        return next(document for document in top.children if document.is_map)

    def _offset(self, mark: Any) -> int:
        """libyaml's own offsets count bytes in some versions, and characters in others."""
        is_past_end = mark.line >= len(self._line_starts)
        return len(self._text) if is_past_end else int(self._line_starts[mark.line] + mark.column)

    def edit(self, root: _Node, changes: _Changes) -> list[_Edit]:
        edits = list(self._change(root, changes))
        for node in self._replaced:
            # Its aliases keep the old value, because the first of them takes over the anchor.
            if heir := next((each for each in node.aliases if each not in self._replaced), None):
                edits.append(_Edit(heir.start, heir.end, self._text[node.start : node.end]))
        return edits

    def _change(self, node: _Node, change: "_Changes | str") -> Iterator[_Edit]:
        if isinstance(change, str) or not isinstance(node.event, yaml.CollectionStartEvent):
            yield self._replace(node, change)
        elif not node.is_map:
            for index, inner in change.items():
                yield from self._change(node.children[int(index)], inner)
        elif node.event.tag == RESET:
            yield self._replace(node, change)
        else:
            own = node.own_entries()
            for key, inner in change.items():
                if key in own:
                    yield from self._change(own[str(key)], inner)
            inherited = node.entries()
            if new := {
                str(key): self._overridden(inherited.get(str(key)), inner)
                for key, inner in change.items()
                if key not in own
            }:
                yield (
                    self._add_to_block(node, new) if node.is_block else self._add_inline(node, new)
                )

    def _replace(self, node: _Node, change: "_Changes | str") -> _Edit:
        self._replaced.add(node)
        text = self._inline(self._overridden(node, change))
        quote = getattr(node.event, "style", None)
        if isinstance(change, str) and quote in ("'", '"'):
            text = f"{quote}{change}{quote}"
        if getattr(node.event, "tag", None) == RESET:  # The earlier files' values must stay out.
            text = f"!override {text}"
        return _Edit(node.start, node.end, " " * (node.start == node.end) + text)

    def _overridden(self, old: _Node | None, change: "_Changes | str") -> Any:
        """Returns the text of a new value, or a dict of such, which stands in for `old`."""
        if isinstance(change, str):
            return json.dumps(change) if self._is_json and not _NUMBER.fullmatch(change) else change
        entries = old.entries() if old and old.resolved.event.tag != RESET else {}
        if entries and old and (anchor := old.resolved.event.anchor):
            kept = {_MERGE: f"*{anchor}"}  # `<<` is shallow, so deeper maps are overridden in turn.
        else:
            kept = {key: self._copy(value) for key, value in entries.items()}
        new = {str(k): self._overridden(entries.get(str(k)), inner) for k, inner in change.items()}
        return kept | new

    def _copy(self, node: _Node) -> Any:
        if node.event.anchor:
            return f"*{node.event.anchor}"
        if node.is_map:
            return {key: self._copy(value) for key, value in node.own_entries().items()}
        if isinstance(node.event, yaml.SequenceStartEvent):
            return f"[{', '.join(self._inline(self._copy(item)) for item in node.children)}]"
        value: str = node.event.value
        is_safe = not node.event.style and re.fullmatch(r"[\w./~-]*", value)
        return (value or "null") if is_safe else json.dumps(value, ensure_ascii=False)

    def _inline(self, value: Any) -> str:
        return value if isinstance(value, str) else f"{{{self._inline_entries(value)}}}"

    def _inline_entries(self, entries: dict[str, Any]) -> str:
        return ", ".join(f"{self._key(k)}: {self._inline(value)}" for k, value in entries.items())

    def _key(self, key: str) -> str:
        is_plain = key == _MERGE or (not self._is_json and re.fullmatch(r"[\w.-]+", key))
        return key if is_plain else json.dumps(key, ensure_ascii=False)

    def _add_inline(self, node: _Node, entries: dict[str, Any]) -> _Edit:
        text = self._inline_entries(entries)
        if not node.children:
            return _Edit(node.end - 1, node.end - 1, text)
        # They go before the last key, since a comma or a comment may follow the last value.
        start = node.children[-2].start
        before = self._text[self._line_starts[node.children[-2].event.start_mark.line] : start]
        return _Edit(start, start, f"{text},{self._newline + before if before.isspace() else ' '}")

    def _add_to_block(self, node: _Node, entries: dict[str, Any]) -> _Edit:
        column = node.children[0].event.start_mark.column
        lines = list(self._block_lines(entries, column, self._indentation()))
        if self._text[node.end - 1] == "\n":  # A `|` or `>` value includes the end of its line.
            return _Edit(node.end, node.end, "".join(line + self._newline for line in lines))
        if node.end == len(self._text) and node.ends_with_block_text:
            # A new line after it would become part of the text, so they go before the last key.
            start = node.children[-2].start
            return _Edit(start, start, self._newline.join([*lines, " " * column])[column:])
        found = LINE_END.search(self._text, node.end)
        end = found.start() if found else len(self._text)
        return _Edit(end, end, "".join(self._newline + line for line in lines))

    def _block_lines(self, entries: dict[str, Any], column: int, step: int) -> Iterator[str]:
        for key, value in entries.items():
            if isinstance(value, dict) and value:
                yield f"{' ' * column}{self._key(key)}:"
                yield from self._block_lines(value, column + step, step)
            else:
                yield f"{' ' * column}{self._key(key)}: {self._inline(value)}"

    def _indentation(self) -> int:
        """Returns by how much the document indents a map."""
        maps = (each for each in self.root.children if each.is_map and each.is_block)
        return next((int(each.children[0].event.start_mark.column) for each in maps), 2)
