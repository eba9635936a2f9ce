"""The types of keys that hold an expression. Each is checked here, and stored as text."""

from typing import Annotated

from pydantic import AfterValidator, PlainValidator, ValidationInfo, WithJsonSchema

from serviced_sched.formats.native.entry import get_context, spend
from serviced_sched.formats.native.values import as_text, json_type, scalar
from serviced_sched.model import limits
from serviced_sched.model.expressions import parse_ranking, parse_requirement
from serviced_sched.model.expressions.grammar import MAX_LENGTH
from serviced_sched.model.names import check_host_name

_RANK_PRESETS = ("striping", "packing", "fixed")
_USAGE_FACTS = frozenset(
    {"used_cpu", "used_memory", "free_cpu", "free_memory", "idle_cpu"}
    | {"instances", "running_vms", "load", "siblings"}
)


def _parse_requirement_text(text: str) -> str:
    if text := text.strip():
        parse_requirement(text)
    return text


def _parse_volume_rank(text: str) -> str:
    if (text := text.strip()).lower() in ("", *_RANK_PRESETS):
        return text.lower()
    parse_ranking(text)
    return text


def _parse_datastore_hosts(value: object) -> str:
    if isinstance(value, list | tuple):
        if not value:
            raise ValueError("is empty; name its hosts, or leave it out for all of them")
        names = dict.fromkeys(check_host_name(as_text(name)) for name in value)
        value = f"name in [{', '.join(names)}]"
        if len(value) > MAX_LENGTH:
            raise ValueError("names too many hosts; label them, and write it like nfs = yes")
    text = _parse_requirement_text(as_text(value))
    used = parse_requirement(text).names if text else ()
    if changing := sorted(name for name in used if name.lower() in _USAGE_FACTS):
        raise ValueError(
            f"{changing[0]} changes as instances come and go, and a datastore's hosts may not; "
            "choose them by name, pool or label"
        )
    return text


def _count_expression(text: str, info: ValidationInfo) -> str:
    """Counts an expression against the limit, once for each distinct text.

    A parsed expression takes about a hundred times its length in memory. Equal ones share that
    memory.
    """
    if text not in (known := get_context(info).expressions):
        known.add(text)
        spend(info, limits.EXPRESSION_TEXT, len(text))
    return text


_COUNTED = AfterValidator(_count_expression)

Requirement = Annotated[str, scalar(_parse_requirement_text), _COUNTED, json_type("string")]
VolumeRank = Annotated[str, scalar(_parse_volume_rank), _COUNTED, json_type("string", "number")]
DatastoreHosts = Annotated[
    str,
    PlainValidator(_parse_datastore_hosts),
    _COUNTED,
    WithJsonSchema({"type": ["string", "array"], "items": {"type": ["string", "number"]}}),
]
