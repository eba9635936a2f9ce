"""What a definition puts into its container's file system: config files and volumes."""

import posixpath
import re

from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.fields import Fields
from serviced_sched.formats.serviced.notes import Topic
from serviced_sched.formats.serviced.texts import expanded
from serviced_sched.model.names import volume_name
from serviced_sched.model.placeholders import fill
from serviced_sched.model.task import ConfigFile, Volume

_DEFAULT_MODE = 0o644
_MAX_ID = 2**31 - 1


def config_files(definition: Definition) -> tuple[ConfigFile, ...]:
    fields = definition.fields
    entries = dict(fields.named_objects("ConfigFiles"))
    contents = definition.config_contents
    # An entry may have any key, and name its file in -CONFIGS- only by its Filename.
    sources = {
        key: key if key in contents or entry.text("Content") else _filename(entry)
        for key, entry in entries.items()
    }
    for path in contents.keys() - sources.values():
        sources[path] = path
        entries[path] = Fields({}, fields.file, fields.notes, f'ConfigFiles["{path}"]')
    files: dict[str, ConfigFile] = {}
    for path in sorted(entries):
        file = _config_file(definition, path, entries[path], contents.get(sources[path]))
        if files.setdefault(file.target, file) != file:
            message = f"another entry also writes {file.target}; remove one of them"
            raise entries[path].error("Filename", message)
    return tuple(files.values())


def _filename(entry: Fields) -> str:
    return posixpath.normpath("/" + entry.text("Filename").strip().lstrip("/"))


def _config_file(
    definition: Definition, path: str, entry: Fields, template: str | None
) -> ConfigFile:
    entry.expect(("Filename", "Owner", "Permissions", "Content"))
    name = expanded(definition, entry, "Filename", entry.text("Filename") or path).text
    if _varies(name):
        entry.notes.add(Topic.NO_EFFECT, "InstanceID in ConfigFiles.Filename (0 is used)")
    content = expanded(definition, entry, "Content", template)
    return ConfigFile(
        _container_path(entry, "Filename", fill(name, 0)),
        content.text,
        entry.parsed("Permissions", _mode, _DEFAULT_MODE),
        *_owner(entry),
    )


def _mode(text: str) -> int:
    if not re.fullmatch(r"0*[0-7]{1,4}", text.strip()):
        raise ValueError(f'{text!r} is not an octal mode; write it like "0644"')
    return int(text, 8)


def _owner(entry: Fields) -> tuple[int, int]:
    """Other names than root have a meaning only inside the image."""
    user, _, group = entry.parsed("Owner", str.strip, "").partition(":")
    ids = []
    for part in (user, group):
        numeric = bool(re.fullmatch(r"[0-9]{1,10}", part)) and int(part) <= _MAX_ID
        ids.append(int(part) if numeric else 0)
        if not numeric and part not in ("", "root"):
            entry.notes.add(Topic.NO_EFFECT, "ConfigFiles.Owner by name (root is used)")
    return ids[0], ids[1]


def volumes(definition: Definition) -> tuple[Volume, ...]:
    mounted: dict[str, Volume] = {}  # of two at one path, serviced keeps the last
    for entry in definition.fields.objects("Volumes"):
        inert = ("Owner", "Permission", "InitContainerPath", "ExcludeFromBackups")
        entry.expect(("ResourcePath", "ContainerPath", "Type"), inert, within="Volumes")
        # A tmp volume lasts as long as its container, and so does the container's own disk.
        if entry.choice("Type", ("dfs", "tmp")) == "tmp":
            continue
        target = _container_path(entry, "ContainerPath", entry.text("ContainerPath"))
        resource = expanded(definition, entry, "ResourcePath").text
        name = volume_name(fill(resource, 0))
        mounted[target] = Volume("volume", name, target, per_instance=_varies(resource))
        entry.notes.add(Topic.LOCAL_VOLUMES, definition.name)
    return tuple(mounted.values())


def _varies(text: str) -> bool:
    return fill(text, 0) != text


def _container_path(fields: Fields, key: str, text: str) -> str:
    """serviced's containers start in /, so a relative path is taken from there."""
    path = posixpath.normpath("/" + text.strip().lstrip("/"))
    if path == "/":
        raise fields.error(key, "expected a path inside the container, such as /opt/app/data")
    return path
