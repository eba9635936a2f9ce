"""Volumes, bind mounts and device files.

Secrets and configs: declared at the top level, and named by services.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from posixpath import join, normpath

from serviced_sched.formats.compose.keys import NATIVE_KEYS, check_keys, declaration, ignore, note
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.compose.notes import Notes, Topic
from serviced_sched.formats.compose.templates import TEMPLATE_DRIVER, has_template
from serviced_sched.formats.naming import distinct_names
from serviced_sched.formats.native.source import quoted
from serviced_sched.model.mounts import anonymous_volume
from serviced_sched.model.names import valid_name, volume_name
from serviced_sched.model.secret import SecretSource
from serviced_sched.model.units import parse_size

_PROPAGATION = ("shared", "rshared", "slave", "rslave", "private", "rprivate")
_ONLY_ON_MACOS = ("cached", "delegated", "consistent")
_OWN_KEYS = "shared per_instance size requires rank"  # under x-serviced-sched
_WINDOWS_PATH = re.compile(r"[A-Za-z]:\\|[A-Za-z]:/.*:/|\\")
_CDI_CARDS = re.compile(r"[\w.-]+/gpu=")


def last_by_target(entries: Iterable[Node]) -> list[Node]:
    """That is how an override file replaces one."""
    return list({normpath(entry["target"].text()): entry for entry in entries}.values())


def volumes(service: Node, name: str, declared: Node) -> Node:
    if service["volumes_from"].items():
        raise service["volumes_from"].refusal(
            "is not supported; mount a named volume in both services, which then run on one host"
        )
    if service["volume_driver"].text("local") != "local":
        raise service["volume_driver"].refusal(
            "is not supported; declare each volume in the top-level `volumes`, with its `driver`"
        )
    entries = last_by_target(map(_long_form, service["volumes"].items()))
    mounts = [_mount(entry, name, declared) for entry in entries]
    return service["volumes"].holding([mount for mount in mounts if mount])


def _long_form(entry: Node) -> Node:
    if not entry.is_text:
        if missing := [key for key in ("type", "target") if not entry[key]]:
            example = "{type: bind, source: ./data, target: /data}"
            raise entry.refusal(f"has no `{missing[0]}`; write it like {example}")
        return entry
    if _WINDOWS_PATH.match(text := entry.text()):
        raise entry.refusal(f"{quoted(text)} is a Windows path; write it like ./data or /srv/data")
    parts = text.split(":")
    if len(parts) > 3 or not all(parts):
        raise entry.refusal(f"{quoted(text)} is not a mount; write name:/path or ./path:/path:ro")
    if len(parts) == 1:
        return entry.holding({"type": "volume", "target": text})
    source, target, *rest = parts
    options = rest[0].split(",") if rest else []
    kind = "bind" if source.startswith(("/", ".", "~")) else "volume"
    bind: dict[str, str] = {}
    for option in options:
        if option in _ONLY_ON_MACOS:
            ignore(entry, value=option)
        elif option in ("z", "Z"):
            bind["selinux"] = option
        elif option in _PROPAGATION:
            bind["propagation"] = option
        elif option not in ("ro", "rw", "nocopy"):
            raise entry.refusal(f"{quoted(option)} is not a mount's option; write ro or rw")
    keys = {"type": kind, "source": source, "target": target, "read_only": "ro" in options}
    return entry.holding(keys | {"bind": bind, "volume": {"nocopy": "nocopy" in options}})


def _mount(entry: Node, service: str, declared: Node) -> Node | None:
    check_keys(entry, "type source target read_only volume bind tmpfs image", "consistency")
    check_keys(entry["bind"], "create_host_path propagation selinux recursive")
    check_keys(entry["volume"], "subpath nocopy labels")
    if subpath := entry["volume"]["subpath"]:
        raise subpath.refusal("is not supported; give that folder a volume of its own")
    if entry["bind"]["recursive"].text("enabled") != "enabled":
        raise entry["bind"]["recursive"].refusal("only enabled is supported; remove it")
    source, target = entry["source"], normpath(entry["target"].text())
    keys = given(target=entry["target"].holding(target), read_only=entry["read_only"])
    match entry["type"].text():
        case "bind":
            keys |= _bind_keys(entry, source, service)
        case "volume" if source.text(""):
            if "/" in source.text():
                raise source.refusal(f"{quoted(source.text())} is no name; start a path with ./")
            volume = declaration(source, declared)
            if folder := bound_folder(volume):
                keys |= _bind_keys(entry, folder, service)
            else:
                keys["source"] = source.holding(volume_name(source.text()))
                keys |= _volume_keys(entry) | _declared_keys(volume, source)
            keys |= _own_keys(volume)
        case "volume":  # under Compose an anonymous volume outlasts its container too
            keys |= {"source": anonymous_volume(service, target).source, "per_instance": True}
            keys |= _volume_keys(entry)
        case "tmpfs":  # see `tmpfs_mounts`
            return None
        case other:
            raise entry["type"].refusal(
                f"{quoted(other)} is not supported; use volume, bind or tmpfs"
            )
    return entry.holding(keys | _own_keys(entry))


def _bind_keys(entry: Node, source: Node, service: str) -> dict[str, object]:
    bind = entry["bind"]
    is_created = bind["create_host_path"].flag()
    return given(
        source=source.holding(_host_path(source, service, is_created)),
        create=bind["create_host_path"],
        options=[option for option in (bind["selinux"], bind["propagation"]) if option.text("")],
    )


def _volume_keys(entry: Node) -> dict[str, object]:
    """Docker relabels a volume for SELinux by itself, so `z` asks for nothing more there."""
    options = ["nocopy"] if entry["volume"]["nocopy"].flag() else []
    return given(options=options, labels=_labels(entry["volume"]["labels"]))


def _declared_keys(volume: Node, use: Node) -> dict[str, object]:
    external = volume["external"]
    if isinstance(external.value, dict):  # the form of file format 2
        check_keys(external, "name")
        return {"external": True, "name": external["name"] or volume["name"] or use}
    if external.flag():
        return {"external": True, "name": volume["name"] or use}
    return given(
        name=volume["name"],
        driver=volume["driver"],
        driver_opts=volume["driver_opts"],
        labels=_labels(volume["labels"]),
    )


def _labels(labels: Node) -> dict[str, Node]:
    if isinstance(labels.value, list):
        pairs = ((item, *item.text().partition("=")[::2]) for item in labels.items())
        return {name: item.holding(value) for item, name, value in pairs}
    return {name: node or node.holding("") for name, node in labels.entries().items()}


def _own_keys(node: Node) -> dict[str, Node]:
    check_keys(node[NATIVE_KEYS], _OWN_KEYS)
    return node[NATIVE_KEYS].entries()


def tmpfs_mounts(service: Node) -> dict[str, Node]:
    """By folder, in the short form."""
    mounts = service["tmpfs"].items()
    for entry in last_by_target(map(_long_form, service["volumes"].items())):
        if entry["type"].text() == "tmpfs":
            mounts.append(entry.holding(f"{entry['target'].text()}:{_tmpfs_options(entry)}"))
    return {normpath(mount.text().partition(":")[0]): mount for mount in mounts}


def _tmpfs_options(entry: Node) -> str:
    check_keys(entry["tmpfs"], "size mode")
    size, mode = entry["tmpfs"]["size"], entry["tmpfs"]["mode"]
    options = ["ro"] * entry["read_only"].flag()
    if size:
        options.append(f"size={size.checked(lambda: parse_size(size.text()))}")
    if mode:
        options.append(f"mode={mode.text().removeprefix('0o')}")
    return ",".join(options)


def bound_folder(volume: Node) -> Node | None:
    """The host's folder, if this top-level volume is only a name for one."""
    options = volume["driver_opts"]
    is_bind = {"bind", "rbind"} & set(options["o"].text("").replace(" ", "").split(","))
    is_local = volume["driver"].text("local") == "local"
    return options["device"] if is_bind and is_local and options["device"] else None


def _host_path(source: Node, service: str, is_created: bool) -> str:
    path = normpath(source.local_path().absolute())
    if not source.text().startswith("/"):
        note(source, Topic.LOCAL_PATH, source.text(), service)
    # Path.exists raises where it may not look.
    if not (is_created or has_template(path) or os.path.exists(path)):  # noqa: PTH110
        note(source, Topic.MISSING_PATH, path, service)
    return path


def make_folders(notes: Notes, project: Path) -> None:
    """The project's own missing ones. A name with a suffix is most likely meant to be a file."""
    for path in map(Path, notes.items(Topic.MISSING_PATH)):
        if path.is_relative_to(normpath(project.absolute())) and not path.suffix:
            with suppress(OSError):  # the warning then still names it
                path.mkdir(parents=True, exist_ok=True)
                notes.withdraw(Topic.MISSING_PATH, str(path))


def host_devices(entries: Node) -> Node:
    by_target: dict[str, Node] = {}
    for entry in entries.items():
        if not entry.is_text:
            check_keys(entry, "source target permissions")
            source = entry["source"].text()
            words = (source, entry["target"].text(source), entry["permissions"].text("rwm"))
            entry = entry.holding(":".join(words))
        if _CDI_CARDS.match(entry.text()):
            raise entry.refusal("the scheduler chooses the cards here; write `gpus: all` instead")
        paths = [part for part in entry.text().split(":") if part.startswith("/")]
        by_target[paths[-1] if paths else entry.text()] = entry
    return entries.holding(list(by_target.values()))


_SECRET_PLUGINS = ("driver", "driver_opts", TEMPLATE_DRIVER)


class Attachments:
    def __init__(self, root: Node, app: str) -> None:
        self._root, self._app = root, app
        declared = list(root["secrets"].entries())
        self._names = dict(zip(declared, distinct_names(declared), strict=True))
        self.sources: dict[str, SecretSource] = {}  # of the secrets that have been used

    def secrets(self, uses: Node) -> Node:
        entries = _files(uses, "/run/secrets")
        return uses.holding(
            [e.holding(e.entries() | {"source": self._secret(e["source"])}) for e in entries]
        )

    def configs(self, uses: Node) -> Node:
        configs = []
        for entry in _files(uses, "/"):
            keys = entry.entries()
            configs.append(entry.holding(self._content(keys.pop("source")) | keys))
        return uses.holding(configs)

    def _secret(self, use: Node) -> str:
        """Its name in the app. The value stays out of the document."""
        secret = declaration(use, self._root["secrets"])
        for key in _SECRET_PLUGINS:
            if secret[key]:
                raise secret[key].refusal(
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
            raise secret.refusal("give exactly one of `file`, `environment` and `external: true`")
        source = SecretSource(
            self._app,
            name,
            secret.where,
            file.local_path() if file else None,
            variable,
            secret.file.variables.values.get(variable, ""),
        )
        if self.sources.setdefault(name, source) != source:
            raise secret.refusal(f"another secret is also named {name}; rename one")
        return name

    def _content(self, use: Node) -> dict[str, object]:
        config = declaration(use, self._root["configs"])
        check_keys(config, f"file content environment external name {TEMPLATE_DRIVER}", "labels")
        if (driver := config[TEMPLATE_DRIVER]).text("golang") != "golang":
            raise driver.refusal("the only one is golang; give that, or remove it")
        templating = given(**{TEMPLATE_DRIVER: driver})
        if _is_external(config):
            raise config["external"].refusal(
                "a config is stored with its service here; give its `file` or `content` instead"
            )
        file, content, variable = config["file"], config["content"], config["environment"]
        if sum(map(bool, (file, content, variable))) != 1:
            raise config.refusal("give exactly one of `file`, `content` and `environment`")
        if file:
            return {"file": file.holding(file.local_path().absolute())} | templating
        if variable:
            content = variable.holding(variable.file.variables.values.get(variable.text()))
            if not content:
                raise variable.refusal(f"{variable.text()} is not set; set it, or put it in .env")
        return {"content": content.repeated()} | templating


def _is_external(declared: Node) -> bool:
    return isinstance(declared["external"].value, dict) or declared["external"].flag()


def _files(uses: Node, folder: str) -> list[Node]:
    entries = []
    for use in uses.items():
        use = use.holding({"source": use}) if use.is_text else use
        check_keys(use, "source target uid gid mode")
        source, target, mode = use["source"], use["target"], use["mode"]
        # To Compose, 420 is decimal and "420" octal, and the quotes are gone by now.
        if not mode.text("0").startswith("0"):
            raise mode.refusal("could be decimal or octal; write it with a zero first, like 0440")
        keys = given(
            source=source.holding(source.text()),
            target=(target or source).holding(join(folder, (target or source).text())),
            mode=mode or "0444",
            uid=use["uid"],
            gid=use["gid"],
        )
        entries.append(use.holding(keys))
    return last_by_target(entries)
