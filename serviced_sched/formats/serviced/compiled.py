"""A compiled template, or one definition with its children nested in it."""

from pathlib import Path

from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.fields import Fields
from serviced_sched.formats.serviced.notes import Notes

_ENVELOPE = ("ID", "Name", "Version", "Description", "ConfigFiles", "Services", "ServicedVersion")
_NATIVE_ONLY = frozenset({"app", "apps", "pools", "hosts", "placements"})
_SERVICED_ONLY = frozenset({"imageid", "ramcommitment", "cpucommitment", "hostpolicy"})


def is_template(data: object) -> bool:
    """Is this parsed JSON a compiled template or a serviced definition?"""
    if not isinstance(data, dict):
        return False
    keys = {str(key).lower() for key in data}
    # A native document with a stray serviced key is still native, and gets that format's advice.
    if keys & _NATIVE_ONLY or ("services" in data and "name" not in keys):
        return False
    unvisited = [data]
    while unvisited:
        for key, value in unvisited.pop().items():
            if _only_serviced_writes(str(key)):
                return True
            if str(key).lower() == "services" and isinstance(value, list):
                unvisited += (child for child in value if isinstance(child, dict))
    return False


def _only_serviced_writes(key: str) -> bool:
    return key.lower() in _SERVICED_ONLY or (
        key.lower() in ("name", "command") and not key.islower()
    )


def load_template(data: object, path: Path, notes: Notes) -> Definition:
    top = Fields(data, str(path), notes)
    fallback = top.text("Name") or path.stem
    if _is_envelope(top):
        top.expect(_ENVELOPE)
        top.note_inert(["ConfigFiles"], within="template")
        [top] = top.objects("Services")
    return _load(top.text("Name") or fallback, top, None)


def _is_envelope(top: Fields) -> bool:
    """Does it merely wrap the root? One with several roots is read as their organiser."""
    roots = top.objects("Services")
    if len(roots) != 1 or not top.has_only(_ENVELOPE):
        return False
    return top.get("ID") is not None or top.text("Name") in ("", roots[0].text("Name"))


def _load(name: str, fields: Fields, parent: Definition | None) -> Definition:
    if not name.strip():
        raise fields.error("Name", 'every definition needs a name; add "Name": "..."')
    definition = Definition(name, fields, parent)
    definition.children = nested_children(definition)
    return definition


def nested_children(parent: Definition) -> list[Definition]:
    return [_load(child.text("Name"), child, parent) for child in parent.fields.objects("Services")]
