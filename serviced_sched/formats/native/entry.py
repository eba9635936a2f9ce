"""What every map in a definition file has in common, and the wording of its faults."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails

from serviced_sched.formats.native.source import MAX_PROBLEMS, MAX_SOUGHT, Fault, Source
from serviced_sched.formats.native.values import as_text, kind_of
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem, did_you_mean
from serviced_sched.model.limits import Allowance, Limit

# What other tools call a key, where the spelling is too different to be guessed.
_SYNONYMS = {
    "args": "command",
    "cmd": "command",
    "count": "instances",
    "cores": "cpu",
    "cpu": "cores",
    "cpus": "cores",
    "env": "environment",
    "mem_limit": "limits",
    "ram": "memory",
    "replicas": "instances",
    "scale": "instances",
}
# Taken as absent, these would quietly prune another app, or reserve nothing.
_NEVER_BLANK = frozenset({"app", "cores", "cpu", "memory"})


@dataclass
class Context:
    """What the meaning of a document depends on, beside its text."""

    folder: Path | None = None  # where relative paths start; None bars the file system
    snapshot: bool = False  # it records what is, rather than asking for something
    allowance: Allowance = field(default_factory=Allowance)
    expressions: set[str] = field(default_factory=set)  # those that have been paid for
    problems: int = 0  # so far


def context_of(info: ValidationInfo) -> Context:
    return info.context if isinstance(info.context, Context) else Context()


def spend(info: ValidationInfo, limit: Limit, amount: int) -> None:
    """Past the limit, the reading ends at once: pydantic lets BadInput through."""
    context_of(info).allowance.spend(limit, amount, "")


def _unless_hopeless(
    value: object, handler: ValidatorFunctionWrapHandler, info: ValidationInfo
) -> object:
    context = context_of(info)
    if context.problems >= MAX_SOUGHT:
        return None
    try:
        return handler(value)
    except ValidationError as error:
        context.problems += error.error_count()
        raise


# For the items of a long list. A million faults would take more memory than the document.
UNLESS_HOPELESS = WrapValidator(_unless_hopeless)


def _describe_forms(schema: dict[str, Any], entry: type["Entry"]) -> None:
    schema["patternProperties"] = {"^x-": {}}
    if entry.has_short_form:
        schema["type"] = ["object", "string", "integer"]
    for key, described in schema["properties"].items():
        if key not in schema.get("required", ()) and key not in _NEVER_BLANK:
            _allow_blank(described)
        if described.get("default") in (None, "", []):  # an editor would offer it as a value
            described.pop("default", None)
    properties = schema["properties"]
    schema["properties"] = {spelt: properties[key] for spelt, key in _keys_of(entry).items()}


def _allow_blank(described: dict[str, Any]) -> None:
    if "const" in described:
        described["enum"] = [described.pop("const")]
    if "enum" in described:
        described["enum"] = [*described["enum"], None]
    if kinds := described.get("type"):
        described["type"] = [kinds, "null"] if isinstance(kinds, str) else [*kinds, "null"]
    elif {"type": "null"} not in described["anyOf"]:
        described["anyOf"] = [*described["anyOf"], {"type": "null"}]


class Entry(BaseModel):
    """A map with fixed keys. `x-` keys are ignored, and a key with no value counts as absent."""

    model_config = ConfigDict(extra="forbid", json_schema_extra=_describe_forms)

    has_short_form: ClassVar[bool] = False

    @classmethod
    def long_form(cls, text: str) -> object:
        """The keys that a single value stands for."""
        return text

    @classmethod
    def spellings(cls, key: str) -> tuple[str, ...]:
        return (key,)

    @classmethod
    def read(cls, source: Source, context: Context) -> Self:
        try:
            return cls.model_validate(source.tree, context=context)
        except ValidationError as error:
            details = error.errors(include_url=False)
            faults = [_fault(detail) for detail in details[:MAX_PROBLEMS]]
            raise source.refusal(faults, len(details)) from None
        except BadInput as error:
            raise BadInput(*(Problem(p.message, source.title) for p in error.problems)) from None

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, value: object, info: ValidationInfo) -> object:
        spend(info, limits.ENTRIES, 1)
        if cls.has_short_form and isinstance(value, str | int | float):
            value = cls.long_form(as_text(value))
        if not isinstance(value, dict):
            return value
        known = _keys_of(cls)
        tidy: dict[str, object] = {}
        for key, item in value.items():
            if key in known:
                if known[key] in tidy:
                    raise ValueError(f"{known[key]} is given twice, in two spellings; keep one")
                if item is not None or key in _NEVER_BLANK:
                    tidy[known[key]] = item
            elif not str(key).startswith("x-"):
                # Pydantic's error carries the value, so this tells `_fault` whose key it is.
                tidy[str(key).encode(errors="backslashreplace").decode()] = cls
        return tidy


def one_or_more(item: Any) -> BeforeValidator:
    """For a list whose only item may be written without the brackets."""
    return BeforeValidator(
        lambda value: value if isinstance(value, list | tuple) else [value],
        json_schema_input_type=tuple[item, ...] | item,
    )


@cache
def _keys_of(entry: type[Entry]) -> dict[str, str]:
    """Each spelling, with the key that it stands for."""
    return {spelt: key for key in entry.model_fields for spelt in entry.spellings(key)}


def count_entries(entry: type[Entry], value: object) -> int:
    """In one of them or a list of them, with those inside. It is far quicker than reading them."""
    inner = _inner_entries(entry)
    items = value if isinstance(value, list) else () if value is None else (value,)
    return len(items) + sum(
        count_entries(inner[key], item[key])
        for item in (items if inner else ())
        if isinstance(item, dict)
        for key in item
        if key in inner
    )


@cache
def _inner_entries(entry: type[Entry]) -> dict[str, type[Entry]]:
    """Each spelling of a key that holds entries, with their kind."""
    return {
        spelt: kind
        for spelt, key in _keys_of(entry).items()
        for kind in _entries_in(entry.model_fields[key].annotation)
    }


def _entries_in(annotation: object) -> Iterator[type[Entry]]:
    if isinstance(annotation, type) and issubclass(annotation, Entry):
        yield annotation
    for argument in get_args(annotation):
        yield from _entries_in(argument)


def _fault(error: ErrorDetails) -> Fault:
    path = tuple(step for step in error["loc"] if step != "[key]")
    value = error["input"]
    match error["type"]:
        case "value_error":
            return path, str(error["ctx"]["error"])
        case "extra_forbidden":
            return path, _unknown_key(str(path[-1]), value)
        case "missing":
            return path, "is missing; add it"
        case "tuple_type":
            return path, f"must be a list, not {kind_of(value)}; start each item with `- `"
        case "model_type" | "dict_type":
            return path, f"must be a map of `key: value`, not {kind_of(value)}"
    return path, error["msg"]


def _unknown_key(key: str, entry: type[Entry]) -> str:
    known = list(entry.model_fields)
    synonym = _SYNONYMS.get(key.lower(), "")
    hint = did_you_mean(synonym if synonym in known else key.lower(), known)
    return f"unknown key{hint or '; the keys here are ' + ', '.join(known)}"
