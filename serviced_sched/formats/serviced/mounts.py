"""Translates a definition's config files and volumes."""

import posixpath
import re

from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.json_fields import Fields
from serviced_sched.formats.serviced.template_expansion import expand_field
from serviced_sched.formats.serviced.warnings import Topic
from serviced_sched.model.names import volume_name
from serviced_sched.model.placeholders import fill
from serviced_sched.model.task import ConfigFile, Volume

_DEFAULT_MODE = 0o644
_MAX_ID = 2**31 - 1


def translate_config_files(definition: Definition) -> tuple[ConfigFile, ...]:
    fields = definition.fields
    entries = dict(fields.named_objects("ConfigFiles"))
    contents = definition.config_contents
    # An entry may have any key, and name its file in -CONFIGS- only by its Filename.
    sources = {
        key: key if key in contents or entry.text("Content") else _normalize_filename(entry)
        for key, entry in entries.items()
    }
    for path in contents.keys() - sources.values():
        sources[path] = path
        entries[path] = Fields({}, fields.file, fields.warnings, f'ConfigFiles["{path}"]')
    files: dict[str, ConfigFile] = {}
    for path in sorted(entries):
        file = _translate_config_file(definition, path, entries[path], contents.get(sources[path]))
        if files.setdefault(file.target, file) != file:
            message = f"another entry also writes {file.target}; remove one of them"
            raise entries[path].error("Filename", message)
    return tuple(files.values())


def _normalize_filename(entry: Fields) -> str:
    return posixpath.normpath("/" + entry.text("Filename").strip().lstrip("/"))


def _translate_config_file(
    definition: Definition, path: str, entry: Fields, template: str | None
) -> ConfigFile:
    entry.check_keys(("Filename", "Owner", "Permissions", "Content"))
    name = expand_field(definition, entry, "Filename", entry.text("Filename") or path).text
    if _depends_on_index(name):
        entry.warnings.add(Topic.NO_EFFECT, "InstanceID in ConfigFiles.Filename (0 is used)")
    content = expand_field(definition, entry, "Content", template)
    return ConfigFile(
        _resolve_container_path(entry, "Filename", fill(name, 0)),
        content.text,
        entry.parse("Permissions", _parse_file_mode, _DEFAULT_MODE),
        *_parse_owner(entry),
    )


def _parse_file_mode(text: str) -> int:
    if not re.fullmatch(r"0*[0-7]{1,4}", text.strip()):
        raise ValueError(f'{text!r} is not an octal mode; write it like "0644"')
    return int(text, 8)


def _parse_owner(entry: Fields) -> tuple[int, int]:
    """Returns the uid and gid.

    A name other than root is known only inside the image, so it is 0.
    """
    user, _, group = entry.parse("Owner", str.strip, "").partition(":")
    ids = []
    for part in (user, group):
        numeric = bool(re.fullmatch(r"[0-9]{1,10}", part)) and int(part) <= _MAX_ID
        ids.append(int(part) if numeric else 0)
        if not numeric and part not in ("", "root"):
            entry.warnings.add(Topic.NO_EFFECT, "ConfigFiles.Owner by name (root is used)")
    return ids[0], ids[1]


def translate_volumes(definition: Definition) -> tuple[Volume, ...]:
    mounted: dict[str, Volume] = {}  # serviced keeps the last of two volumes at one path
    for entry in definition.fields.objects("Volumes"):
        ignored = ("Owner", "Permission", "InitContainerPath", "ExcludeFromBackups")
        entry.check_keys(("ResourcePath", "ContainerPath", "Type"), ignored, within="Volumes")
        # A tmp volume lasts as long as its container, and so does the container's own disk.
        if entry.choice("Type", ("dfs", "tmp")) == "tmp":
            continue
        target = _resolve_container_path(entry, "ContainerPath", entry.text("ContainerPath"))
        resource = expand_field(definition, entry, "ResourcePath").text
        name = volume_name(fill(resource, 0))
        mounted[target] = Volume("volume", name, target, per_instance=_depends_on_index(resource))
        entry.warnings.add(Topic.LOCAL_VOLUMES, definition.name)
    return tuple(mounted.values())


def _depends_on_index(text: str) -> bool:
    return fill(text, 0) != text


def _resolve_container_path(fields: Fields, key: str, text: str) -> str:
    """Makes a path absolute. serviced's containers start in /, so a relative path starts there."""
    path = posixpath.normpath("/" + text.strip().lstrip("/"))
    if path == "/":
        raise fields.error(key, "expected a path inside the container, such as /opt/app/data")
    return path
