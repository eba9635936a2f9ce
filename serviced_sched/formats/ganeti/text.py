"""A file's five sections, parsed and checked against each other."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from serviced_sched.formats.ganeti import rows
from serviced_sched.formats.native.source import MAX_PROBLEMS, MAX_SOUGHT, capped, quoted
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
        """Those that cluster tags like `htools:PURPOSE:PREFIX` declare."""
        start = f"htools:{purpose}:"
        return tuple(dict.fromkeys(t.removeprefix(start) for t in self.tags if t.startswith(start)))


def starts_with_group(text: str) -> bool:
    return _GROUP_LINE.match(text) is not None


def parse_cluster(text: str, name: str) -> Cluster:
    groups, nodes, instances, tags, policies, *extra = _sections(text, name)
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
    limits.POOLS.check(len(policies) - 1, name)  # one is the cluster's
    limits.GANETI_PREFIXES.check(sum(tag.startswith("htools:") for _, tag in tags), name)
    faults: list[_Fault] = []
    cluster = Cluster(
        _parsed(groups, rows.group, faults),
        _parsed(nodes, rows.node, faults),
        _parsed(instances, rows.instance, faults),
        [tag for _, tag in tags],
        _parsed(policies, rows.policy, faults),
        [f"{name}:{line}: {message}" for line, message in _misplaced(tags, extra)],
    )
    # A line that could not be read would make every reference to it a fault too.
    if faults := faults or sorted(islice(_inconsistencies(cluster), MAX_PROBLEMS)):
        raise capped([Problem(message, f"{name}:{line}") for line, message in faults])
    return cluster


def _sections(text: str, name: str) -> list[_Lines]:
    """Those that are missing at the end are empty, since editors trim blank lines."""
    sections: list[_Lines] = [[]]
    for number, line in enumerate(map(str.strip, _LINE_END.split(text)), 1):
        if len(line) > limits.GANETI_LINE.most:
            raise BadInput(Problem(limits.GANETI_LINE.refusal, f"{name}:{number}"))
        if line:
            sections[-1].append((number, line))
        elif sections[0] and len(sections) <= _SECTIONS:  # the sixth takes all the rest
            sections.append([])
    return sections + [[] for _ in range(_SECTIONS - len(sections))]


def _parsed(
    lines: _Lines, parse: Callable[[int, list[str]], _Row], faults: list[_Fault]
) -> list[_Row]:
    parsed = []
    for number, line in lines:
        try:
            parsed.append(parse(number, list(map(str.strip, line.split("|")))))
        except ValueError as error:
            faults.append((number, str(error)))
            if len(faults) >= MAX_SOUGHT:
                break
    return parsed


def _misplaced(tags: _Lines, extra: list[_Lines]) -> Iterator[_Fault]:
    """Ganeti passes over these in silence, but they follow from a miscounted blank line."""
    if line := next((number for number, tag in tags if "|" in tag), None):
        yield line, "ignored, as cluster tags belong here; check the blank lines above it"
    if line := next((lines[0][0] for lines in extra if lines), None):
        yield line, "ignored, as it follows the fifth section; check the blank lines above it"


def _inconsistencies(cluster: Cluster) -> Iterator[_Fault]:
    yield from _repeated("group", ((group.line, group.name) for group in cluster.groups))
    yield from _repeated("uuid", ((group.line, group.uuid) for group in cluster.groups))
    yield from _repeated("node", ((node.line, node.name) for node in cluster.nodes))
    yield from _repeated("the policy of", ((p.line, p.name) for p in cluster.policies if p.name))
    uuids = {group.uuid for group in cluster.groups}
    for node in cluster.nodes:
        if node.group not in uuids:
            yield node.line, _unknown("group with the uuid", node.group, uuids)
    nodes = {node.name for node in cluster.nodes}
    for instance in cluster.instances:
        for node_name in (instance.primary, instance.secondary or instance.primary):
            if node_name not in nodes:
                yield instance.line, _unknown("node", node_name, nodes)
                break
    groups = {group.name for group in cluster.groups}
    for policy in cluster.policies:
        if policy.name and policy.name not in groups:
            yield policy.line, _unknown("group", policy.name, groups)


def _repeated(what: str, names: Iterable[tuple[int, str]]) -> Iterator[_Fault]:
    seen: dict[str, int] = {}
    for line, name in names:
        if (first := seen.setdefault(name, line)) != line:
            yield line, f"{what} {quoted(name)} is on line {first} too; keep one"


def _unknown(what: str, name: str, known: Collection[str]) -> str:
    hint = did_you_mean(name, known) or "; add it, or name another"
    return f"there is no {what} {quoted(name)}{hint}"
