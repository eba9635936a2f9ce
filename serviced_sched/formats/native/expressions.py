"""Keys that hold an expression. It is checked here, and kept as it was typed."""

from typing import Annotated

from pydantic import AfterValidator, PlainValidator, ValidationInfo, WithJsonSchema

from serviced_sched.formats.native.entry import context_of, spend
from serviced_sched.formats.native.values import as_text, scalar, typed
from serviced_sched.model import limits
from serviced_sched.model.expressions import parse_ranking, parse_requirement
from serviced_sched.model.expressions.grammar import MAX_LENGTH
from serviced_sched.model.names import check_host_name

_RANK_PRESETS = ("striping", "packing", "fixed")
_USAGE_FACTS = frozenset(
    {"used_cpu", "used_memory", "free_cpu", "free_memory", "idle_cpu"}
    | {"instances", "running_vms", "load", "siblings"}
)


def _requirement(text: str) -> str:
    if text := text.strip():
        parse_requirement(text)
    return text


def _volume_rank(text: str) -> str:
    if (text := text.strip()).lower() in ("", *_RANK_PRESETS):
        return text.lower()
    parse_ranking(text)
    return text


def _fixed_hosts(value: object) -> str:
    if isinstance(value, list | tuple):
        if not value:
            raise ValueError("is empty; name its hosts, or leave it out for all of them")
        names = dict.fromkeys(check_host_name(as_text(name)) for name in value)
        value = f"name in [{', '.join(names)}]"
        if len(value) > MAX_LENGTH:
            raise ValueError("names too many hosts; label them, and write it like nfs = yes")
    text = _requirement(as_text(value))
    used = parse_requirement(text).names if text else ()
    if changing := sorted(name for name in used if name.lower() in _USAGE_FACTS):
        raise ValueError(
            f"{changing[0]} changes as instances come and go, and a datastore's hosts may not; "
            "choose them by name, pool or label"
        )
    return text


def _paid_for(text: str, info: ValidationInfo) -> str:
    """Parsed, an expression takes about a hundred times its length. Equal ones share that."""
    if text not in (known := context_of(info).expressions):
        known.add(text)
        spend(info, limits.EXPRESSION_TEXT, len(text))
    return text


_PAID_FOR = AfterValidator(_paid_for)

Requirement = Annotated[str, scalar(_requirement), _PAID_FOR, typed("string")]
VolumeRank = Annotated[str, scalar(_volume_rank), _PAID_FOR, typed("string", "number")]
FixedHosts = Annotated[
    str,
    PlainValidator(_fixed_hosts),
    _PAID_FOR,
    WithJsonSchema({"type": ["string", "array"], "items": {"type": ["string", "number"]}}),
]
