"""Translates what a service mounts: volumes, bind mounts, tmpfs, secrets and configs."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from posixpath import join, normpath, relpath

from serviced_sched.formats.compose.keys import (
    NATIVE_KEYS,
    check_keys,
    find_declaration,
    warn,
    warn_ignored,
)
from serviced_sched.formats.compose.templates import TEMPLATE_DRIVER, has_template
from serviced_sched.formats.compose.value_tree import Node, drop_empty
from serviced_sched.formats.compose.warnings import Topic, WarningCollector
from serviced_sched.formats.local_mounts import is_folder_name
from serviced_sched.formats.native.source import quote
from serviced_sched.formats.unique_names import make_unique_names
from serviced_sched.model.errors import BadInput
from serviced_sched.model.local_sources import LocalMount
from serviced_sched.model.mounts import anonymous_volume
from serviced_sched.model.names import split_key, valid_name, volume_name
from serviced_sched.model.secret import SecretSource
from serviced_sched.model.units import parse_size

_PROPAGATION = ("shared", "rshared", "slave", "rslave", "private", "rprivate")
_ONLY_ON_MACOS = ("cached", "delegated", "consistent")
_NATIVE_VOLUME_KEYS = "shared send per_instance size requires rank"  # under x-serviced-sched
_WINDOWS_PATH = re.compile(r"[A-Za-z]:\\|[A-Za-z]:/.*:/|\\")

_SECRET_PLUGINS = ("driver", "driver_opts", TEMPLATE_DRIVER)


def translate_volumes(service: Node, name: str, root: Node) -> Node:
    if service["volumes_from"].items():
        raise service["volumes_from"].error(
            "is not supported; mount a named volume in both services, which then run on one host"
        )
    if service["volume_driver"].text("local") != "local":
        raise service["volume_driver"].error(
            "is not supported; declare each volume in the top-level `volumes`, with its `driver`"
        )
    entries = _keep_last_by_target(map(_to_long_form, service["volumes"].items()))
    mounts = [_translate_mount(entry, name, root) for entry in entries]
    return service["volumes"].with_value([mount for mount in mounts if mount])


def translate_tmpfs(service: Node) -> dict[str, Node]:
    """Returns the service's tmpfs mounts in the short form, by target folder."""
    mounts = service["tmpfs"].items()
    for entry in _keep_last_by_target(map(_to_long_form, service["volumes"].items())):
        if entry["type"].text() == "tmpfs":
            mounts.append(
                entry.with_value(f"{entry['target'].text()}:{_format_tmpfs_options(entry)}")
            )
    return {normpath(mount.text().partition(":")[0]): mount for mount in mounts}


def find_written_paths(services: Iterable[Node]) -> Iterator[Path]:
    """Yields the relative paths that these services mount writable."""
    for service in services:
        with suppress(BadInput):  # A mistake in a service matters only once it is enabled.
            for entry in map(_to_long_form, service["volumes"].items()):
                is_written = entry["type"].text() == "bind" and not entry["read_only"].flag()
                if is_written and not entry["source"].text().startswith(("/", "~")):
                    yield Path(normpath(entry["source"].local_path().absolute()))


def create_missing_folders(
    warnings: WarningCollector, project: Path, mounts: Iterable[LocalMount]
) -> None:
    """Creates the missing bind mount folders that are inside the project, and warns of the rest."""
    for mount in mounts:
        if not (mount.create or os.path.exists(mount.path)):  # noqa: PTH110 (never raises)
            warnings.add(Topic.MISSING_PATH, str(mount.path), split_key(mount.service)[1])
    for path in map(Path, warnings.items(Topic.MISSING_PATH)):
        if path.is_relative_to(normpath(project.absolute())) and is_folder_name(path):
            with suppress(OSError):  # the warning then still names it
                path.mkdir(parents=True, exist_ok=True)
                warnings.remove(Topic.MISSING_PATH, str(path))


class SecretsAndConfigs:
    """Translates the secrets and configs that services use, and collects the secrets' sources."""

    def __init__(self, root: Node, app: str) -> None:
        self._root, self._app = root, app
        declared = list(root["secrets"].entries())
        self._names = dict(zip(declared, make_unique_names(declared), strict=True))
        self.sources: dict[str, SecretSource] = {}  # only the secrets that services use

    def secrets(self, uses: Node) -> Node:
        entries = _translate_file_mounts(uses, "/run/secrets")
        return uses.with_value(
            [
                e.with_value(e.entries() | {"source": self._register_secret(e["source"])})
                for e in entries
            ]
        )

    def configs(self, uses: Node) -> Node:
        configs = []
        for entry in _translate_file_mounts(uses, "/"):
            keys = entry.entries()
            configs.append(entry.with_value(self._translate_config(keys.pop("source")) | keys))
        return uses.with_value(configs)

    def _register_secret(self, use: Node) -> str:
        """Returns the secret's name in the app. Its value is never put into the document."""
        secret = find_declaration(use, self._root["secrets"])
        for key in _SECRET_PLUGINS:
            if secret[key]:
                raise secret[key].error(
                    "is not supported; mark the secret `external: true`, "
                    "and store its final value with `secret set`"
                )
        check_keys(secret, "file environment external name", "labels")
        if _is_external(secret):
            older = secret["external"] if not secret["external"].is_text else secret
            return valid_name((older["name"] or secret["name"] or use).text())
        name = valid_name(secret["name"].text()) if secret["name"] else self._names[use.text()]
        file, variable = secret["file"], secret["environment"].text("")
        if bool(file) == bool(variable):
            raise secret.error("give exactly one of `file`, `environment` and `external: true`")
        source = SecretSource(
            self._app,
            name,
            secret.where,
            file.local_path() if file else None,
            variable,
            secret.file.variables.values.get(variable, ""),
        )
        if self.sources.setdefault(name, source) != source:
            raise secret.error(f"another secret is also named {name}; rename one")
        return name

    def _translate_config(self, use: Node) -> dict[str, object]:
        config = find_declaration(use, self._root["configs"])
        check_keys(config, f"file content environment external name {TEMPLATE_DRIVER}", "labels")
        if (driver := config[TEMPLATE_DRIVER]).text("golang") != "golang":
            raise driver.error("the only one is golang; give that, or remove it")
        templating = drop_empty(**{TEMPLATE_DRIVER: driver})
        if _is_external(config):
            raise config["external"].error(
                "a config is stored with its service here; give its `file` or `content` instead"
            )
        file, content, variable = config["file"], config["content"], config["environment"]
        if sum(map(bool, (file, content, variable))) != 1:
            raise config.error("give exactly one of `file`, `content` and `environment`")
        if file:
            return {"file": file.with_value(file.local_path().absolute())} | templating
        if variable:
            content = variable.with_value(variable.file.variables.values.get(variable.text()))
            if not content:
                raise variable.error(f"{variable.text()} is not set; set it, or put it in .env")
        return {"content": content.count_reuse()} | templating


def _keep_last_by_target(entries: Iterable[Node]) -> list[Node]:
    """Keeps the last mount for each target, which is how an override file replaces a mount."""
    return list({normpath(entry["target"].text()): entry for entry in entries}.values())


def _to_long_form(entry: Node) -> Node:
    if not entry.is_text:
        if missing := [key for key in ("type", "target") if not entry[key]]:
            example = "{type: bind, source: ./data, target: /data}"
            raise entry.error(f"has no `{missing[0]}`; write it like {example}")
        return entry
    if _WINDOWS_PATH.match(text := entry.text()):
        raise entry.error(f"{quote(text)} is a Windows path; write it like ./data or /srv/data")
    parts = text.split(":")
    if len(parts) > 3 or not all(parts):
        raise entry.error(f"{quote(text)} is not a mount; write name:/path or ./path:/path:ro")
    if len(parts) == 1:
        return entry.with_value({"type": "volume", "target": text})
    source, target, *rest = parts
    options = rest[0].split(",") if rest else []
    kind = "bind" if source.startswith(("/", ".", "~")) else "volume"
    bind: dict[str, str] = {}
    for option in options:
        if option in _ONLY_ON_MACOS:
            warn_ignored(entry, value=option)
        elif option in ("z", "Z"):
            bind["selinux"] = option
        elif option in _PROPAGATION:
            bind["propagation"] = option
        elif option not in ("ro", "rw", "nocopy"):
            raise entry.error(f"{quote(option)} is not a mount's option; write ro or rw")
    keys = {"type": kind, "source": source, "target": target, "read_only": "ro" in options}
    return entry.with_value(keys | {"bind": bind, "volume": {"nocopy": "nocopy" in options}})


def _translate_mount(entry: Node, service: str, root: Node) -> Node | None:
    check_keys(entry, "type source target read_only volume bind tmpfs image", "consistency")
    check_keys(entry["bind"], "create_host_path propagation selinux recursive")
    check_keys(entry["volume"], "subpath nocopy labels")
    if subpath := entry["volume"]["subpath"]:
        raise subpath.error("is not supported; give that folder a volume of its own")
    if entry["bind"]["recursive"].text("enabled") != "enabled":
        raise entry["bind"]["recursive"].error("only enabled is supported; remove it")
    source, target = entry["source"], normpath(entry["target"].text())
    keys = drop_empty(target=entry["target"].with_value(target), read_only=entry["read_only"])
    match entry["type"].text():
        case "bind":
            keys |= _translate_bind(entry, source, service, root.file.folder)
        case "volume" if source.text(""):
            if "/" in source.text():
                raise source.error(
                    f"{quote(source.text())} is not a volume's name; start a path with ./"
                )
            volume = find_declaration(source, root["volumes"])
            if folder := _find_bound_folder(volume):
                keys |= _translate_bind(entry, folder, service, root.file.folder)
            else:
                keys["source"] = source.with_value(volume_name(source.text()))
                keys |= _translate_volume_options(entry) | _translate_volume_declaration(
                    volume, source
                )
            keys |= _read_native_keys(volume)
        case "volume":  # under Compose an anonymous volume outlasts its container too
            keys |= {"source": anonymous_volume(service, target).source, "per_instance": True}
            keys |= _translate_volume_options(entry)
        case "tmpfs":  # see `translate_tmpfs`
            return None
        case other:
            raise entry["type"].error(f"{quote(other)} is not supported; use volume, bind or tmpfs")
    return entry.with_value(keys | _read_native_keys(entry))


def _translate_bind(entry: Node, source: Node, service: str, project: Path) -> dict[str, object]:
    bind = entry["bind"]
    is_created = bind["create_host_path"].flag()
    return drop_empty(
        source=source.with_value(_resolve_host_path(source, service, is_created, project)),
        create=bind["create_host_path"],
        options=[option for option in (bind["selinux"], bind["propagation"]) if option.text("")],
    )


def _translate_volume_options(entry: Node) -> dict[str, object]:
    """`z` is not passed on, because Docker relabels a volume for SELinux by itself."""
    options = ["nocopy"] if entry["volume"]["nocopy"].flag() else []
    return drop_empty(options=options, labels=_translate_volume_labels(entry["volume"]["labels"]))


def _translate_volume_declaration(volume: Node, use: Node) -> dict[str, object]:
    external = volume["external"]
    if isinstance(external.value, dict):  # Compose file format 2 writes `external: {name: ...}`
        check_keys(external, "name")
        return {"external": True, "name": external["name"] or volume["name"] or use}
    if external.flag():
        return {"external": True, "name": volume["name"] or use}
    return drop_empty(
        name=volume["name"],
        driver=volume["driver"],
        driver_opts=volume["driver_opts"],
        labels=_translate_volume_labels(volume["labels"]),
    )


def _translate_volume_labels(labels: Node) -> dict[str, Node]:
    if isinstance(labels.value, list):
        pairs = ((item, *item.text().partition("=")[::2]) for item in labels.items())
        return {name: item.with_value(value) for item, name, value in pairs}
    return {name: node or node.with_value("") for name, node in labels.entries().items()}


def _read_native_keys(node: Node) -> dict[str, Node]:
    check_keys(node[NATIVE_KEYS], _NATIVE_VOLUME_KEYS)
    return node[NATIVE_KEYS].entries()


def _format_tmpfs_options(entry: Node) -> str:
    check_keys(entry["tmpfs"], "size mode")
    size, mode = entry["tmpfs"]["size"], entry["tmpfs"]["mode"]
    options = ["ro"] if entry["read_only"].flag() else []
    if size:
        options.append(f"size={size.try_read(lambda: parse_size(size.text()))}")
    if mode:
        options.append(f"mode={mode.text().removeprefix('0o')}")
    return ",".join(options)


def _find_bound_folder(volume: Node) -> Node | None:
    """Returns the host's folder, if this top-level volume is only a name for a bind mount."""
    options = volume["driver_opts"]
    is_bind = {"bind", "rbind"} & set(options["o"].text("").replace(" ", "").split(","))
    is_local = volume["driver"].text("local") == "local"
    return options["device"] if is_bind and is_local and options["device"] else None


def _resolve_host_path(source: Node, service: str, is_created: bool, project: Path) -> str:
    """A relative path stays relative, to the project's folder: that makes it one of its files."""
    path = normpath(source.local_path().absolute())
    if not (source.text().startswith(("/", "~")) or has_template(path)):
        return f"./{relpath(path, project.absolute())}"
    if not source.text().startswith("/"):
        warn(source, Topic.LOCAL_PATH, source.text(), service)
    # Path.exists would raise an error if it had no permission to look.
    if not (is_created or has_template(path) or os.path.exists(path)):  # noqa: PTH110
        warn(source, Topic.MISSING_PATH, path, service)
    return path


def _is_external(declared: Node) -> bool:
    return isinstance(declared["external"].value, dict) or declared["external"].flag()


def _translate_file_mounts(uses: Node, folder: str) -> list[Node]:
    """Translates a service's `secrets` or `configs`. A relative target starts at `folder`."""
    entries = []
    for use in uses.items():
        use = use.with_value({"source": use}) if use.is_text else use
        check_keys(use, "source target uid gid mode")
        source, target, mode = use["source"], use["target"], use["mode"]
        # Compose reads 420 as decimal and "420" as octal, but the parser has dropped the quotes.
        if not mode.text("0").startswith("0"):
            raise mode.error("could be decimal or octal; write it with a zero first, like 0440")
        keys = drop_empty(
            source=source.with_value(source.text()),
            target=(target or source).with_value(join(folder, (target or source).text())),
            mode=mode or "0444",
            uid=use["uid"],
            gid=use["gid"],
        )
        entries.append(use.with_value(keys))
    return _keep_last_by_target(entries)
