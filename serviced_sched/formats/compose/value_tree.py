"""A tree of values that keep their file and line through merging and translation."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from serviced_sched.formats.compose.interpolation import Variables
from serviced_sched.formats.native.source import KeyPath, Source, shorten
from serviced_sched.formats.native.values import as_text, describe_type, parse_flag
from serviced_sched.formats.native.yaml_text import RESET, Tagged
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem

T = TypeVar("T")


@dataclass(frozen=True)
class File:
    source: Source
    folder: Path  # where its relative paths start
    variables: Variables

    def root(self) -> "Node":
        """Returns the file's tree, with the variables filled in."""
        return self._build_node(Node(None, self), self.source.tree)

    def _build_node(self, node: "Node", value: object) -> "Node":
        if isinstance(value, Tagged):
            node.tag, value = value.tag, None if value.tag == RESET else value.value
        if isinstance(value, dict | list):
            self.variables.allowance.spend(limits.COMPOSE_VALUES, len(value), self.source.name)
        if isinstance(value, dict):
            node.value = {
                k: self._build_node(node.empty_child(k), item) for k, item in value.items()
            }
        elif isinstance(value, list):
            node.value = [
                self._build_node(node.empty_child(n), item) for n, item in enumerate(value)
            ]
        elif value is not None:
            node.value = node.try_read(lambda: self.variables.fill(as_text(value)))
        return node


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """A value, and the place where it was written.

    A node without a value is false. Looking up an absent key returns such a node, so look-ups can
    be chained.
    """

    value: "dict[str, Node] | list[Node] | str | None"
    file: File
    parent: "Node | None" = None
    step: str | int = ""
    tag: str = ""

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Node":
        found = self._map().get(key)
        return self.empty_child(key) if found is None else found

    @property
    def path(self) -> KeyPath:
        return () if self.parent is None else (*self.parent.path, self.step)

    @property
    def where(self) -> str:
        return self.file.source.where(self.path)

    @property
    def is_text(self) -> bool:
        return isinstance(self.value, str)

    def empty_child(self, step: str | int) -> "Node":
        return Node(None, self.file, self, step)

    def with_value(self, value: object) -> "Node":
        """Returns a node with another value at the same place. Nested nodes keep their places."""
        if isinstance(value, Node):
            return value
        node = Node(None, self.file, self.parent, self.step)
        if isinstance(value, dict):
            node.value = {key: self.with_value(item) for key, item in value.items()}
        elif isinstance(value, list):
            node.value = [self.with_value(item) for item in value]
        elif value is not None:
            node.value = as_text(value) if isinstance(value, bool) else str(value)
        return node

    def entries(self) -> dict[str, "Node"]:
        return {key: node for key, node in self._map().items() if node.tag != RESET}

    def _map(self) -> dict[str, "Node"]:
        if isinstance(self.value, list | str):
            raise self.error(f"must be a map of `key: value`, not {describe_type(self.value)}")
        return self.value or {}

    def items(self) -> list["Node"]:
        if isinstance(self.value, dict | str):
            raise self.error(
                f"must be a list, not {describe_type(self.value)}; start each item with `- `"
            )
        return [node for node in self.value or () if node.tag != RESET]

    def text(self, default: str | None = None) -> str:
        if not self and default is not None:
            return default
        return self.try_read(lambda: as_text(self.value))

    def flag(self, default: bool = False) -> bool:
        return self.try_read(lambda: parse_flag(self.text())) if self else default

    def local_path(self) -> Path:
        if not (text := self.text("")):
            raise self.error("is missing or empty; give a path")
        if text.startswith((".\\", "..\\")):  # written on Windows
            text = text.replace("\\", "/")
        return self.file.folder / os.path.expanduser(text)  # noqa: PTH111 (never raises)

    def plain(self) -> object:
        """Returns the value as ordinary dicts, lists and text."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.entries().items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.items()]
        return self.value

    def walk(self) -> Iterator["Node"]:
        yield self
        if isinstance(self.value, dict | list):
            for node in self.value.values() if isinstance(self.value, dict) else self.value:
                yield from node.walk()

    def count_reuse(self) -> "Node":
        """Counts one more use of this node against the limits, and returns the node."""
        allowance, where = self.file.variables.allowance, self.where
        texts = [f"{node.step}{node.value if node.is_text else ''}" for node in self.walk()]
        allowance.spend(limits.COMPOSE_VALUES, len(texts), where)
        allowance.spend(limits.COMPOSE_TEXT, sum(map(len, texts)), where)
        return self

    def try_read(self, read: Callable[[], T]) -> T:
        """Calls `read`, and reports its ValueError as a problem at this node."""
        try:
            return read()
        except ValueError as error:
            raise self.error(str(error)) from None

    def error(self, message: str) -> BadInput:
        return BadInput(Problem(shorten(message), self.where))


def drop_empty(**keys: object) -> dict[str, object]:
    """Returns the keys that have a value.

    Empty plain lists and maps are dropped too. A node that holds an empty one is kept.
    """
    return {key: value for key, value in keys.items() if value}


@dataclass(frozen=True, kw_only=True)
class Translation(Source):
    """A native document that reports its problems at the Compose keys that it came from."""

    root: Node
    original: Node  # the merged Compose files

    @classmethod
    def of(cls, root: Node, original: Node, name: str) -> "Translation":
        def line(path: KeyPath) -> int:
            node = _find_nearest_node(root, path)
            return node.file.source.line(node.path) if node.file.source.line else 0

        return cls(root.plain(), name, line, root=root, original=original)

    def origin(self, path: KeyPath) -> str:
        node = _find_nearest_node(self.root, path)
        return node.file.source.origin(node.path)

    def where(self, path: KeyPath) -> str:
        return _find_nearest_node(self.root, path).where


def _find_nearest_node(node: Node, path: KeyPath) -> Node:
    for step in path:
        if isinstance(node.value, dict) and isinstance(step, str):
            node = node[step]
        elif isinstance(node.value, list) and isinstance(step, int) and step < len(node.items()):
            node = node.items()[step]
        else:
            break
    return node
