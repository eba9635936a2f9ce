"""Parses a file's five sections, and checks the references between them."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from serviced_sched.formats.ganeti import rows
from serviced_sched.formats.native.source import (
    MAX_PROBLEMS,
    MAX_PROBLEMS_TO_FIND,
    combine_problems,
    quote,
)
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem, did_you_mean

_Lines = list[tuple[int, str]]
_Fault = tuple[int, str]
_Row = TypeVar("_Row")

_SECTIONS = 5
_LINE_END = re.compile(r"\r\n?|\n")
_GROUP_LINE = re.compile(
    rf"\s*+[^\s|#:{{][^|\r\n]*+\|[^|\r\n]*+\| *(?:{'|'.join(rows.ALLOCATION_POLICIES)}) *\|"
)


@dataclass(frozen=True)
class Cluster:
    groups: list[rows.Group]
    nodes: list[rows.Node]
    instances: list[rows.Instance]
    tags: list[str]
    policies: list[rows.Policy]
    warnings: list[str]

    def prefixes(self, purpose: str) -> tuple[str, ...]:
        """Returns the prefixes that cluster tags like `htools:PURPOSE:PREFIX` declare."""
        start = f"htools:{purpose}:"
        return tuple(dict.fromkeys(t.removeprefix(start) for t in self.tags if t.startswith(start)))


def starts_with_group(text: str) -> bool:
    return _GROUP_LINE.match(text) is not None


def parse_cluster(text: str, name: str) -> Cluster:
    groups, nodes, instances, tags, policies, *extra = _split_sections(text, name)
    if not groups:
        raise BadInput(Problem("is empty; a Ganeti cluster has at least one group", f"{name}:1"))
    if "|" not in groups[0][1]:
        message = (
            "Ganeti's text format starts with a group, like default|uuid|preferred||; "
            "if this is a definition file, end its name in .yaml"
        )
        raise BadInput(Problem(message, f"{name}:{groups[0][0]}"))
    limits.POOLS.check(len(groups), name)
    limits.HOSTS.check(len(nodes), name)
    limits.SERVICES.check(len(instances), name)
    limits.POOLS.check(len(policies) - 1, name)  # one policy is for the cluster, not a group
    limits.GANETI_PREFIXES.check(sum(tag.startswith("htools:") for _, tag in tags), name)
    faults: list[_Fault] = []
    cluster = Cluster(
        _parse_rows(groups, rows.parse_group, faults),
        _parse_rows(nodes, rows.parse_node, faults),
        _parse_rows(instances, rows.parse_instance, faults),
        [tag for _, tag in tags],
        _parse_rows(policies, rows.parse_policy, faults),
        [f"{name}:{line}: {message}" for line, message in _find_misplaced_lines(tags, extra)],
    )
    # References are checked only if every line was read. Otherwise each reference to a bad line
    # would be reported too.
    if faults := faults or sorted(islice(_find_inconsistencies(cluster), MAX_PROBLEMS)):
        raise combine_problems([Problem(message, f"{name}:{line}") for line, message in faults])
    return cluster


def _split_sections(text: str, name: str) -> list[_Lines]:
    """Splits the text at blank lines.

    Sections that are missing at the end count as empty, since editors trim blank lines.
    """
    sections: list[_Lines] = [[]]
    for number, line in enumerate(map(str.strip, _LINE_END.split(text)), 1):
        if len(line) > limits.GANETI_LINE.most:
            raise BadInput(Problem(limits.GANETI_LINE.refusal, f"{name}:{number}"))
        if line:
            sections[-1].append((number, line))
        # A sixth section takes all remaining lines.
        elif sections[0] and len(sections) <= _SECTIONS:
            sections.append([])
    return sections + [[] for _ in range(_SECTIONS - len(sections))]


def _parse_rows(
    lines: _Lines, parse: Callable[[int, list[str]], _Row], faults: list[_Fault]
) -> list[_Row]:
    parsed = []
    for number, line in lines:
        try:
            parsed.append(parse(number, list(map(str.strip, line.split("|")))))
        except ValueError as error:
            faults.append((number, str(error)))
            if len(faults) >= MAX_PROBLEMS_TO_FIND:
                break
    return parsed


def _find_misplaced_lines(tags: _Lines, extra: list[_Lines]) -> Iterator[_Fault]:
    """Finds lines that Ganeti silently skips.

    They usually come from a wrong number of blank lines.
    """
    if line := next((number for number, tag in tags if "|" in tag), None):
        yield line, "ignored, as cluster tags belong here; check the blank lines above it"
    if line := next((lines[0][0] for lines in extra if lines), None):
        yield line, "ignored, as it follows the fifth section; check the blank lines above it"


def _find_inconsistencies(cluster: Cluster) -> Iterator[_Fault]:
    yield from _find_duplicates("group", ((group.line, group.name) for group in cluster.groups))
    yield from _find_duplicates("uuid", ((group.line, group.uuid) for group in cluster.groups))
    yield from _find_duplicates("node", ((node.line, node.name) for node in cluster.nodes))
    yield from _find_duplicates(
        "the policy of", ((p.line, p.name) for p in cluster.policies if p.name)
    )
    uuids = {group.uuid for group in cluster.groups}
    for node in cluster.nodes:
        if node.group not in uuids:
            yield node.line, _explain_unknown("group with the uuid", node.group, uuids)
    nodes = {node.name for node in cluster.nodes}
    for instance in cluster.instances:
        for node_name in (instance.primary, instance.secondary or instance.primary):
            if node_name not in nodes:
                yield instance.line, _explain_unknown("node", node_name, nodes)
                break
    groups = {group.name for group in cluster.groups}
    for policy in cluster.policies:
        if policy.name and policy.name not in groups:
            yield policy.line, _explain_unknown("group", policy.name, groups)


def _find_duplicates(what: str, names: Iterable[tuple[int, str]]) -> Iterator[_Fault]:
    seen: dict[str, int] = {}
    for line, name in names:
        if (first := seen.setdefault(name, line)) != line:
            yield line, f"{what} {quote(name)} is on line {first} too; keep one"


def _explain_unknown(what: str, name: str, known: Collection[str]) -> str:
    hint = did_you_mean(name, known) or "; add it, or name another"
    return f"there is no {what} {quote(name)}{hint}"
