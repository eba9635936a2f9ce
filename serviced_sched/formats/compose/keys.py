"""Helpers for reading the keys of a Compose map, and for warning of those that are ignored."""

from collections.abc import Callable
from functools import cache

from serviced_sched.formats.compose.value_tree import Node
from serviced_sched.formats.compose.warnings import Topic
from serviced_sched.formats.native.source import MAX_PROBLEMS, quote
from serviced_sched.model.errors import BadInput, Problem, did_you_mean
from serviced_sched.model.units import parse_duration

NATIVE_KEYS = "x-serviced-sched"


@cache
def _split_words(text: str) -> list[str]:
    return text.split()


def check_keys(
    node: Node,
    read: str,
    without_effect: str = "",
    topic: Topic = Topic.NO_EFFECT,
    hint: Callable[[str], str] = lambda _: "",
) -> None:
    """Refuses unknown keys, and warns of keys that have no effect.

    `read` and `without_effect` are lists of keys, separated by spaces.
    """
    known = [*_split_words(read), *_split_words(without_effect)]
    problems: list[Problem] = []
    for key, value in node.entries().items():
        if key in _split_words(without_effect):
            if value.value != "false":  # `false` asks for nothing, so it needs no warning
                warn_ignored(value, topic)
        elif key not in known and not key.startswith("x-") and len(problems) < MAX_PROBLEMS:
            fix = hint(key) or did_you_mean(key.lower(), known)
            fix = fix or f"; the keys here include {', '.join(_split_words(read) or known)}"
            problems.append(Problem(f"unknown key{fix}", value.where))
    if problems:
        raise BadInput(*problems)


def warn_ignored(node: Node, topic: Topic = Topic.NO_EFFECT, value: str = "") -> None:
    """If the key is present, lists it in the warning, with the service or volume that has it."""
    if not node:
        return
    section, *rest = (step for step in node.path if isinstance(step, str))
    owner, *keys = rest or [""]
    key = ".".join(keys if section == "services" else [section, *keys])
    warn(node, topic, f"{key}: {value}" if value else key, owner)


def warn(node: Node, topic: Topic, item: str, place: str = "") -> None:
    node.file.variables.warnings.add(topic, item, place)


def nonzero_duration(node: Node) -> Node | None:
    """Returns None for an absent or zero duration. Both ask Docker for its default."""
    return node if node.try_read(lambda: parse_duration(node.text("0"))) else None


def find_declaration(use: Node, section: Node) -> Node:
    """Returns the top-level volume, network, secret or config that a service refers to."""
    name, declared = use.text(), section.value if isinstance(section.value, dict) else {}
    if name not in declared:
        fix = did_you_mean(name, declared) or "; add it there"
        raise use.error(f"{quote(name)} is not in the top-level `{section.step}`{fix}")
    return declared[name]
