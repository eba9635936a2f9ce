"""Parses one line of each section. Sizes are in MiB. The parsers raise ValueError."""

import re
from collections.abc import Collection
from typing import NamedTuple

from serviced_sched.formats.native.source import quote
from serviced_sched.formats.native.values import parse_ratio
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.units import MAX_BYTES, MAX_CORES

MIB = 1024**2
ALLOCATION_POLICIES = ("preferred", "last_resort", "unallocable")

_MAX_MIB = MAX_BYTES // MIB
_UP_STATUSES = ("running", "ERROR_up", "ERROR_nodedown", "ERROR_nodeoffline", "ERROR_wrongnode")
_STATUSES = (*_UP_STATUSES, "ADMIN_down", "ERROR_down", "USER_down", "ADMIN_offline")
_LOCAL_TEMPLATES = ("plain", "file")
_TEMPLATES = (
    "sharedfile",
    "drbd",
    *_LOCAL_TEMPLATES,
    "diskless",
    "blockdev",
    "rbd",
    "ext",
    "gluster",
)
_INTEGER = re.compile(r"-?[0-9]{1,20}")


class Group(NamedTuple):
    line: int
    name: str
    uuid: str
    allocation: str


class Node(NamedTuple):
    line: int
    name: str
    group: str  # the group's uuid
    tags: list[str]
    offline: bool = True
    memory: int = 0
    own_memory: int = 0
    free_memory: int = 0
    free_disk: int = 0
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
    local_disk: int  # the size of the disks that only its primary has; 0 if there are none
    mirrored_disk: int  # likewise, of those that its secondary has too
    tags: list[str]
    forthcoming: bool


class Policy(NamedTuple):
    line: int
    name: str  # the group's name; empty for the cluster's policy
    vcpu_ratio: float


def parse_group(line: int, cells: list[str]) -> Group:
    _require_columns(cells, 4, "a group")
    allocation = _parse_choice(cells[2], "allocation policy", ALLOCATION_POLICIES)
    return Group(line, _parse_name(cells), cells[1], allocation)


def parse_node(line: int, cells: list[str]) -> Node:
    _require_columns(cells, 9, "a node")
    identity = line, _parse_name(cells), cells[8], _parse_list(_optional_cell(cells, 10, ""))
    if "?" in cells[1:7]:
        return Node(*identity)
    return Node(
        *identity,
        offline=_parse_choice(cells[7], "role", ("N", "M", "Y")) == "Y",
        memory=_parse_number(cells[1], "total memory", _MAX_MIB),
        own_memory=_parse_number(cells[2], "own memory", _MAX_MIB),
        free_memory=_parse_number(cells[3], "free memory", _MAX_MIB, -_MAX_MIB),
        free_disk=max(_parse_number(cells[5], "free disk", _MAX_MIB, -_MAX_MIB), 0),
        cores=_parse_number(cells[6], "cores", MAX_CORES),
        own_vcpus=_parse_number(_optional_cell(cells, 13, "1"), "own vcpus", MAX_CORES),
    )


def parse_instance(line: int, cells: list[str]) -> Instance:
    _require_columns(cells, 10, "an instance")
    if cells[7] and cells[7] == cells[6]:
        raise ValueError(f"{quote(cells[7])} is both its primary and its secondary; change one")
    template = _parse_choice(cells[8], "disk template", _TEMPLATES)
    is_local = template in _LOCAL_TEMPLATES or (template == "drbd" and not cells[7])
    # Even a disk of no size ties the instance to its nodes.
    disk = max(_parse_number(cells[2], "disk", _MAX_MIB), 1) if is_local or cells[7] else 0
    return Instance(
        line,
        _parse_name(cells),
        memory=_parse_number(cells[1], "memory", _MAX_MIB),
        vcpus=_parse_number(cells[3], "vcpus", MAX_CORES),
        up=_parse_choice(cells[4], "status", _STATUSES) in _UP_STATUSES,
        auto_balance=_parse_choice(cells[5], "auto-balance", ("Y", "N")) == "Y",
        primary=cells[6],
        secondary=cells[7],
        local_disk=disk if is_local else 0,
        mirrored_disk=0 if is_local else disk,
        tags=_parse_list(cells[9]),
        forthcoming=_parse_choice(_optional_cell(cells, 12, "N"), "forthcoming", ("Y", "N")) == "Y",
    )


def parse_policy(line: int, cells: list[str]) -> Policy:
    _require_columns(cells, 6, "a policy")
    try:
        return Policy(line, cells[0], parse_ratio(cells[4]))
    except ValueError as error:
        raise ValueError(f"vcpu ratio: {error}") from None


def _require_columns(cells: list[str], columns: int, what: str) -> None:
    if len(cells) < columns:
        raise ValueError(
            f"{what} is expected here, with at least {columns} columns split by |, but the line "
            f"has {len(cells)}; complete it, or check that one blank line ends each section"
        )


def _optional_cell(cells: list[str], column: int, default: str) -> str:
    return (cells[column] if column < len(cells) else "") or default


def _parse_name(cells: list[str]) -> str:
    if not cells[0]:
        raise ValueError("the first column is empty; give a name")
    return cells[0]


def _parse_list(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(","))))) if text else []


def _parse_number(text: str, column: str, high: int, low: int = 0) -> int:
    if not _INTEGER.fullmatch(text) or not low <= (number := int(text)) <= high:
        raise ValueError(f"{column}: {quote(text)} is not a whole number from {low} to {high}")
    return number


def _parse_choice(text: str, column: str, choices: Collection[str]) -> str:
    if text not in choices:
        hint = did_you_mean(text, choices)
        raise ValueError(f"{column}: {quote(text)} is not one of {', '.join(choices)}{hint}")
    return text
