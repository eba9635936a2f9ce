"""The lines of each section, as typed values. Sizes are in MiB. The parsers raise ValueError."""

import re
from collections.abc import Collection
from typing import NamedTuple

from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.values import parse_ratio
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.units import MAX_BYTES, MAX_CORES

MIB = 1024**2
ALLOCATION_POLICIES = ("preferred", "last_resort", "unallocable")

_MAX_MIB = MAX_BYTES // MIB
_UP = ("running", "ERROR_up", "ERROR_nodedown", "ERROR_nodeoffline", "ERROR_wrongnode")
_STATUSES = (*_UP, "ADMIN_down", "ERROR_down", "USER_down", "ADMIN_offline")
_LOCAL = ("plain", "file")
_TEMPLATES = ("sharedfile", "drbd", *_LOCAL, "diskless", "blockdev", "rbd", "ext", "gluster")
_INTEGER = re.compile(r"-?[0-9]{1,20}")


class Group(NamedTuple):
    line: int
    name: str
    uuid: str
    allocation: str


class Node(NamedTuple):
    line: int
    name: str
    group: str  # its uuid
    tags: list[str]
    offline: bool = True
    memory: int = 0
    own_memory: int = 0
    free_memory: int = 0
    cores: int = 0
    own_vcpus: int = 0


class Instance(NamedTuple):
    line: int
    name: str
    memory: int
    vcpus: int
    up: bool
    auto_balance: bool
    primary: str
    secondary: str
    has_local_disks: bool
    tags: list[str]
    forthcoming: bool


class Policy(NamedTuple):
    line: int
    name: str  # of its group; empty for the cluster's
    vcpu_ratio: float


def group(line: int, cells: list[str]) -> Group:
    _require(cells, 4, "a group")
    allocation = _choice(cells[2], "allocation policy", ALLOCATION_POLICIES)
    return Group(line, _name(cells), cells[1], allocation)


def node(line: int, cells: list[str]) -> Node:
    _require(cells, 9, "a node")
    identity = line, _name(cells), cells[8], _items(_optional(cells, 10, ""))
    if "?" in cells[1:7]:
        return Node(*identity)
    return Node(
        *identity,
        offline=_choice(cells[7], "role", ("N", "M", "Y")) == "Y",
        memory=_number(cells[1], "total memory", _MAX_MIB),
        own_memory=_number(cells[2], "own memory", _MAX_MIB),
        free_memory=_number(cells[3], "free memory", _MAX_MIB, -_MAX_MIB),
        cores=_number(cells[6], "cores", MAX_CORES),
        own_vcpus=_number(_optional(cells, 13, "1"), "own vcpus", MAX_CORES),
    )


def instance(line: int, cells: list[str]) -> Instance:
    _require(cells, 10, "an instance")
    if cells[7] and cells[7] == cells[6]:
        raise ValueError(f"{quoted(cells[7])} is both its primary and its secondary; change one")
    template = _choice(cells[8], "disk template", _TEMPLATES)
    return Instance(
        line,
        _name(cells),
        memory=_number(cells[1], "memory", _MAX_MIB),
        vcpus=_number(cells[3], "vcpus", MAX_CORES),
        up=_choice(cells[4], "status", _STATUSES) in _UP,
        auto_balance=_choice(cells[5], "auto-balance", ("Y", "N")) == "Y",
        primary=cells[6],
        secondary=cells[7],
        has_local_disks=template in _LOCAL or (template == "drbd" and not cells[7]),
        tags=_items(cells[9]),
        forthcoming=_choice(_optional(cells, 12, "N"), "forthcoming", ("Y", "N")) == "Y",
    )


def policy(line: int, cells: list[str]) -> Policy:
    _require(cells, 6, "a policy")
    try:
        return Policy(line, cells[0], parse_ratio(cells[4]))
    except ValueError as error:
        raise ValueError(f"vcpu ratio: {error}") from None


def _require(cells: list[str], columns: int, what: str) -> None:
    if len(cells) < columns:
        raise ValueError(
            f"{what} is expected here, with at least {columns} columns split by |, but the line "
            f"has {len(cells)}; complete it, or check that one blank line ends each section"
        )


def _optional(cells: list[str], column: int, default: str) -> str:
    return (cells[column] if column < len(cells) else "") or default


def _name(cells: list[str]) -> str:
    if not cells[0]:
        raise ValueError("the first column is empty; give a name")
    return cells[0]


def _items(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(","))))) if text else []


def _number(text: str, column: str, high: int, low: int = 0) -> int:
    if not _INTEGER.fullmatch(text) or not low <= (number := int(text)) <= high:
        raise ValueError(f"{column}: {quoted(text)} is not a whole number from {low} to {high}")
    return number


def _choice(text: str, column: str, choices: Collection[str]) -> str:
    if text not in choices:
        hint = did_you_mean(text, choices)
        raise ValueError(f"{column}: {quoted(text)} is not one of {', '.join(choices)}{hint}")
    return text
