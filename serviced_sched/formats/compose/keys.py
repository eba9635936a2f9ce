"""Sorts a map's keys into those that are read, those without effect, and mistakes."""

from collections.abc import Callable
from functools import cache

from serviced_sched.formats.compose.nodes import Node
from serviced_sched.formats.compose.notes import Topic
from serviced_sched.formats.native.source import MAX_PROBLEMS, quoted
from serviced_sched.model.errors import BadInput, Problem, did_you_mean
from serviced_sched.model.units import parse_duration

NATIVE_KEYS = "x-serviced-sched"


@cache
def _words(text: str) -> list[str]:
    return text.split()


def check_keys(
    node: Node,
    read: str,
    without_effect: str = "",
    topic: Topic = Topic.NO_EFFECT,
    hint: Callable[[str], str] = lambda _: "",
) -> None:
    """Both kinds are given as words with spaces between them."""
    known = [*_words(read), *_words(without_effect)]
    problems: list[Problem] = []
    for key, value in node.entries().items():
        if key in _words(without_effect):
            if value.value != "false":  # which asks for nothing
                ignore(value, topic)
        elif key not in known and not key.startswith("x-") and len(problems) < MAX_PROBLEMS:
            fix = hint(key) or did_you_mean(key.lower(), known)
            fix = fix or f"; the keys here include {', '.join(_words(read) or known)}"
            problems.append(Problem(f"unknown key{fix}", value.where))
    if problems:
        raise BadInput(*problems)


def ignore(node: Node, topic: Topic = Topic.NO_EFFECT, value: str = "") -> None:
    """Lists a key in the warning, if it is there, with the service or volume that has it."""
    if not node:
        return
    section, *rest = (step for step in node.path if isinstance(step, str))
    owner, *keys = rest or [""]
    key = ".".join(keys if section == "services" else [section, *keys])
    note(node, topic, f"{key}: {value}" if value else key, owner)


def note(node: Node, topic: Topic, item: str, place: str = "") -> None:
    node.file.variables.notes.add(topic, item, place)


def period(node: Node) -> Node | None:
    """None if it is absent or zero, either of which asks Docker for its default."""
    return node if node.checked(lambda: parse_duration(node.text("0"))) else None


def declaration(use: Node, section: Node) -> Node:
    """The top-level volume, secret or config that a service names."""
    name, declared = use.text(), section.value if isinstance(section.value, dict) else {}
    if name not in declared:
        fix = did_you_mean(name, declared) or "; add it there"
        raise use.refusal(f"{quoted(name)} is not in the top-level `{section.step}`{fix}")
    return declared[name]
