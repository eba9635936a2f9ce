"""`Entry`, the base class of every map in a definition file, and its error messages."""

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

from serviced_sched.formats.native.source import MAX_PROBLEMS, MAX_PROBLEMS_TO_FIND, Fault, Source
from serviced_sched.formats.native.values import as_text, describe_type
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem, did_you_mean
from serviced_sched.model.limits import Allowance, Limit

# These are other tools' names for our keys. They differ too much for a spelling hint to find them.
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
# These keys must have a value. If a blank one counted as absent, the file would silently prune
# another app, or reserve nothing.
_NEVER_BLANK = frozenset({"app", "cores", "cpu", "memory"})


@dataclass
class Context:
    """The settings and running totals for reading one document."""

    folder: Path | None = None  # where relative paths start; None forbids reading files
    snapshot: bool = False  # True if the document records a cluster's state
    allowance: Allowance = field(default_factory=Allowance)
    expressions: set[str] = field(default_factory=set)  # those already counted in `allowance`
    problems: int = 0  # how many have been found so far


def get_context(info: ValidationInfo) -> Context:
    return info.context if isinstance(info.context, Context) else Context()


def spend(info: ValidationInfo, limit: Limit, amount: int) -> None:
    """Counts an amount against a limit.

    Past the limit this raises BadInput. Pydantic does not catch it, so reading stops at once.
    """
    get_context(info).allowance.spend(limit, amount, "")


def _skip_after_many_problems(
    value: object, handler: ValidatorFunctionWrapHandler, info: ValidationInfo
) -> object:
    context = get_context(info)
    if context.problems >= MAX_PROBLEMS_TO_FIND:
        return None
    try:
        return handler(value)
    except ValidationError as error:
        context.problems += error.error_count()
        raise


# Use this on the items of a long list. A million errors would take more memory than the document.
SKIP_AFTER_MANY_PROBLEMS = WrapValidator(_skip_after_many_problems)


def _adjust_json_schema(schema: dict[str, Any], entry: type["Entry"]) -> None:
    """Adds `x-` keys, short forms, blank values and other spellings to an entry's JSON schema."""
    schema["patternProperties"] = {"^x-": {}}
    if entry.has_short_form:
        schema["type"] = ["object", "string", "integer"]
    for key, key_schema in schema["properties"].items():
        if key not in schema.get("required", ()) and key not in _NEVER_BLANK:
            _allow_blank(key_schema)
        if key_schema.get("default") in (None, "", []):  # an editor would suggest the empty default
            key_schema.pop("default", None)
    properties = schema["properties"]
    schema["properties"] = {
        spelt: properties[key] for spelt, key in _keys_by_spelling(entry).items()
    }


def _allow_blank(key_schema: dict[str, Any]) -> None:
    if "$ref" in key_schema:
        key_schema["anyOf"] = [{"$ref": key_schema.pop("$ref")}]
    if "const" in key_schema:
        key_schema["enum"] = [key_schema.pop("const")]
    if "enum" in key_schema:
        key_schema["enum"] = [*key_schema["enum"], None]
    if kinds := key_schema.get("type"):
        key_schema["type"] = [kinds, "null"] if isinstance(kinds, str) else [*kinds, "null"]
    elif {"type": "null"} not in key_schema["anyOf"]:
        key_schema["anyOf"] = [*key_schema["anyOf"], {"type": "null"}]


class Entry(BaseModel):
    """A map with fixed keys. `x-` keys are ignored, and a key with no value counts as absent."""

    model_config = ConfigDict(extra="forbid", json_schema_extra=_adjust_json_schema)

    has_short_form: ClassVar[bool] = False

    @classmethod
    def long_form(cls, text: str) -> object:
        """Expands the entry's short form, which is a single value, to a map of its keys."""
        return text

    @classmethod
    def spellings(cls, key: str) -> tuple[str, ...]:
        """Returns every accepted spelling of a key."""
        return (key,)

    @classmethod
    def read(cls, source: Source, context: Context) -> Self:
        try:
            return cls.model_validate(source.tree, context=context)
        except ValidationError as error:
            details = error.errors(include_url=False)
            faults = [_to_fault(detail) for detail in details[:MAX_PROBLEMS]]
            raise source.error(faults, len(details)) from None
        except BadInput as error:
            raise BadInput(*(Problem(p.message, source.title) for p in error.problems)) from None

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, value: object, info: ValidationInfo) -> object:
        spend(info, limits.ENTRIES, 1)
        if cls.has_short_form and isinstance(value, str | int | float):
            value = cls.long_form(as_text(value))
        if not isinstance(value, dict):
            return value
        known = _keys_by_spelling(cls)
        normalized: dict[str, object] = {}
        for key, item in value.items():
            if key in known:
                if known[key] in normalized:
                    raise ValueError(f"{known[key]} is given twice, in two spellings; keep one")
                if item is not None or key in _NEVER_BLANK:
                    normalized[known[key]] = item
            elif not str(key).startswith("x-"):
                # Pydantic's error includes the value. Storing the class as the value tells
                # `_to_fault` which entry has the unknown key.
                normalized[str(key).encode(errors="backslashreplace").decode()] = cls
        return normalized


def one_or_more(item: Any) -> BeforeValidator:
    """Returns a validator for a list whose only item may be written without the brackets."""
    return BeforeValidator(
        lambda value: value if isinstance(value, list | tuple) else [value],
        json_schema_input_type=tuple[item, ...] | item,
    )


@cache
def _keys_by_spelling(entry: type[Entry]) -> dict[str, str]:
    return {spelt: key for key in entry.model_fields for spelt in entry.spellings(key)}


def count_entries(entry: type[Entry], value: object) -> int:
    """Counts the entries in a raw value or list, including nested ones.

    This is much faster than validating them.
    """
    if value is None:
        return 0
    items = value if isinstance(value, list) else (value,)
    if not (inner := _nested_entry_types(entry)):
        return len(items)
    return len(items) + sum(
        count_entries(inner[key], item[key])
        for item in items
        if isinstance(item, dict)
        for key in item
        if key in inner
    )


@cache
def _nested_entry_types(entry: type[Entry]) -> dict[str, type[Entry]]:
    """Maps each spelling of a key that holds entries to the class of those entries."""
    return {
        spelt: kind
        for spelt, key in _keys_by_spelling(entry).items()
        for kind in _find_entry_types(entry.model_fields[key].annotation)
    }


def _find_entry_types(annotation: object) -> Iterator[type[Entry]]:
    if isinstance(annotation, type) and issubclass(annotation, Entry):
        yield annotation
    for argument in get_args(annotation):
        yield from _find_entry_types(argument)


def _to_fault(error: ErrorDetails) -> Fault:
    path = tuple(step for step in error["loc"] if step != "[key]")
    value = error["input"]
    match error["type"]:
        case "value_error":
            return path, str(error["ctx"]["error"])
        case "extra_forbidden":
            return path, _explain_unknown_key(str(path[-1]), value)
        case "missing":
            return path, "is missing; add it"
        case "tuple_type":
            return path, f"must be a list, not {describe_type(value)}; start each item with `- `"
        case "model_type" | "dict_type":
            return path, f"must be a map of `key: value`, not {describe_type(value)}"
    return path, error["msg"]


def _explain_unknown_key(key: str, entry: type[Entry]) -> str:
    known = list(entry.model_fields)
    synonym = _SYNONYMS.get(key.lower(), "")
    hint = did_you_mean(synonym if synonym in known else key.lower(), known)
    return f"unknown key{hint or '; the keys here are ' + ', '.join(known)}"
