"""Reads a compiled template, or one definition with its children nested in it."""

from pathlib import Path

from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.json_fields import Fields
from serviced_sched.formats.serviced.warnings import WarningCollector

_ENVELOPE = ("ID", "Name", "Version", "Description", "ConfigFiles", "Services", "ServicedVersion")
_NATIVE_ONLY = frozenset({"app", "apps", "pools", "hosts", "placements"})
_SERVICED_ONLY = frozenset({"imageid", "ramcommitment", "cpucommitment", "hostpolicy"})


def is_template(data: object) -> bool:
    """Returns whether parsed JSON is a compiled template or a serviced definition."""
    if not isinstance(data, dict):
        return False
    keys = {str(key).lower() for key in data}
    # A native document with a stray serviced key is still native, and gets that format's messages.
    if keys & _NATIVE_ONLY or ("services" in data and "name" not in keys):
        return False
    unvisited = [data]
    while unvisited:
        for key, value in unvisited.pop().items():
            if _is_serviced_key(str(key)):
                return True
            if str(key).lower() == "services" and isinstance(value, list):
                unvisited += (child for child in value if isinstance(child, dict))
    return False


def _is_serviced_key(key: str) -> bool:
    return key.lower() in _SERVICED_ONLY or (
        key.lower() in ("name", "command") and not key.islower()
    )


def load_template(data: object, path: Path, warnings: WarningCollector) -> Definition:
    top = Fields(data, str(path), warnings)
    fallback = top.text("Name") or path.stem
    if _is_envelope(top):
        top.check_keys(_ENVELOPE)
        top.warn_ignored(["ConfigFiles"], within="template")
        [top] = top.objects("Services")
    return _load_definition(top.text("Name") or fallback, top, None)


def _is_envelope(top: Fields) -> bool:
    """Returns whether the top object only wraps the root definition.

    A template with several roots is read as their parent instead.
    """
    roots = top.objects("Services")
    if len(roots) != 1 or not top.has_only(_ENVELOPE):
        return False
    return top.get("ID") is not None or top.text("Name") in ("", roots[0].text("Name"))


def _load_definition(name: str, fields: Fields, parent: Definition | None) -> Definition:
    if not name.strip():
        raise fields.error("Name", 'every definition needs a name; add "Name": "..."')
    definition = Definition(name, fields, parent)
    definition.children = load_nested_children(definition)
    return definition


def load_nested_children(parent: Definition) -> list[Definition]:
    return [
        _load_definition(child.text("Name"), child, parent)
        for child in parent.fields.objects("Services")
    ]
