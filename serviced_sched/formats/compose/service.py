"""The keys that tune or harden a container. Most have the same form in a definition file.

A `command` or `entrypoint` that is one string. Compose splits it, and no shell runs it.

Compose's `pull_policy` and `pull_refresh_after`.

One Compose service, as a native one.
"""

import re
from collections import ChainMap
from dataclasses import replace

from serviced_sched.formats.compose.dependencies import Roll
from serviced_sched.formats.compose.deploy import deploy_keys, resource_keys
from serviced_sched.formats.compose.healthcheck import healthcheck
from serviced_sched.formats.compose.interpolation import Variables, read_env_file
from serviced_sched.formats.compose.keys import NATIVE_KEYS, check_keys, ignore, note
from serviced_sched.formats.compose.mounts import Attachments, tmpfs_mounts, volumes
from serviced_sched.formats.compose.networks import Networks
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.compose.notes import Topic
from serviced_sched.formats.compose.project import SECTIONS
from serviced_sched.formats.compose.restart import completes, is_job, restart_policy
from serviced_sched.formats.compose.templates import with_templates
from serviced_sched.formats.compose.unsupported import IGNORED, REFUSED, refuse_unsupported
from serviced_sched.formats.native.container_options import OPTION_KEYS
from serviced_sched.formats.native.service import ServiceEntry
from serviced_sched.formats.native.task import SECCOMP_FILE

_SAME_TUNING_KEYS = (
    *("shm_size", "sysctls", "ulimits", "extra_hosts", "read_only"),
    *(key for key in OPTION_KEYS if key != "cdi_devices"),  # Compose lists those in `devices`
)
_LISTS = ("dns", "dns_opt", "dns_search", "group_add")
TUNING = " ".join((*_SAME_TUNING_KEYS, "security_opt", "tmpfs"))


def tuning_keys(service: Node) -> dict[str, object]:
    return {
        **{key: service[key] for key in _SAME_TUNING_KEYS},
        **{key: _without_blanks(service[key]) for key in _LISTS},
        "security_opt": [_security_option(option) for option in service["security_opt"].items()],
        "tmpfs": list(tmpfs_mounts(service).values()),
    }


def _without_blanks(words: Node) -> Node:
    """A variable that is not set, as in `dns: ${DNS:-}`, asks for nothing."""
    if not words:
        return words
    items = [words] if words.is_text else words.items()
    return words.holding([item for item in items if item.text("")])


def _security_option(option: Node) -> Node:
    """A profile's path starts at the file that names it, which may be an included one."""
    if found := SECCOMP_FILE.fullmatch(option.text().strip()):
        return option.holding(f"seccomp={option.holding(found[1]).local_path().absolute()}")
    return option


_PIECE = re.compile(
    r"""'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*+)"|(?P<escaped>\\.)"""
    r"""|(?P<blank>[ \t\r\n]+)|(?P<bare>[^ \t\r\n'"\\]+)|(?P<unclosed>.)""",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_CONTROLS = {"n": "\n", "t": "\t"}
_OPERATOR = re.compile("[;&|<>]")


def command(line: Node, service: str) -> Node:
    """It stays a string unless it has a backslash, the one thing that a shell reads otherwise."""
    if not line.is_text:
        return line
    words: list[list[str]] = [[]]
    for piece in _PIECE.finditer(line.text()):
        kind = piece.lastgroup or ""
        if kind == "unclosed":  # the native reader names the fault
            return line
        if kind == "blank":
            words.append([])
        else:
            words[-1].append(piece[kind] if kind == "single" else _unescaped(piece[kind]))
        if kind == "bare" and _OPERATOR.search(piece[0]):
            note(line, Topic.NO_SHELL, str(line.step), service)
    return line.holding(["".join(w) for w in words if w]) if "\\" in line.text() else line


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: _CONTROLS.get(found[1], found[1]), text)


_PERIOD = r"(?:[0-9]+[wdhms])+"
# These ask for the registry's image, checked at intervals. Here each `apply` checks it.
_REFRESHING = re.compile(rf"refresh|daily|weekly|every_{_PERIOD}")


def pull_policy(service: Node) -> Node:
    policy, period = service["pull_policy"], service["pull_refresh_after"]
    if period and policy.text("") != "refresh":
        raise period.refusal("needs `pull_policy: refresh`; add that, or remove this key")
    if period and not re.fullmatch(_PERIOD, period.text()):
        raise period.refusal("is not a period; write it like 12h or 1d")
    if policy.text("") == "build":
        raise policy.refusal(
            "images are not built here; run `docker compose build`, then write `never` to use "
            "the image on the hosts, or push it and write `always`"
        )
    return policy.holding("always") if _REFRESHING.fullmatch(policy.text("")) else policy


_ALIKE = "image user working_dir privileged cap_add cap_drop stop_signal stop_grace_period"
KEYS = (
    f"{_ALIKE} environment env_file ports volumes secrets configs depends_on healthcheck deploy "
    "labels label_file profiles extends init pull_policy restart scale devices gpus cpus mem_limit "
    "mem_reservation pids_limit network_mode networks links expose container_name "
    f"volumes_from command entrypoint pull_refresh_after volume_driver {TUNING}"
)


def native_service(
    name: str, root: Node, roll: Roll, attachments: Attachments, networks: Networks, app: str
) -> Node:
    service, own_name = root["services"][name], roll.names[name]
    if name in SECTIONS and not (service["image"] or service["build"]):
        raise service.refusal(f"is indented as a service; start `{name}:` at the margin")
    refuse_unsupported(service)
    check_keys(service, " ".join((KEYS, *REFUSED)), IGNORED, hint=_if_native)
    one_shot = is_job(service) or roll.is_awaited_to_complete(name)
    if one_shot:
        ignore(service["healthcheck"])
    keys = given(
        name=own_name,
        **{key: service[key] for key in _ALIKE.split()},
        command=command(service["command"], name),
        entrypoint=command(service["entrypoint"], name),
        # Off unless asked for, as under Compose: many images insist on being process 1.
        init=service["init"] or "false",
        pull_policy=pull_policy(service),
        environment=_environment(service),
        labels=_labels(service),
        healthcheck=None if one_shot else healthcheck(service["healthcheck"], name),
        restart_policy=restart_policy(service),
        one_shot=one_shot,
        completes=completes(service),
        volumes=volumes(service, own_name, root["volumes"]),
        secrets=attachments.secrets(service["secrets"]),
        configs=attachments.configs(service["configs"]),
        depends_on=service["depends_on"].holding(roll.dependencies(service)),
        **networks.service_keys(name),
        **tuning_keys(service),
        **resource_keys(service),
        **deploy_keys(service),
    )
    for key in ("name", "app", "networks"):
        if taken := service[NATIVE_KEYS][key]:
            raise taken.refusal("is the Compose file's to give; remove it")
    expanded = with_templates(service.holding(keys), app, service["deploy"]["labels"])
    native = service.holding(expanded.entries() | service[NATIVE_KEYS].entries())
    _check_image(native["image"], service["build"], name)
    return native


def _if_native(key: str) -> str:
    is_native = key in ServiceEntry.model_fields
    return f" in a Compose file; put it under `{NATIVE_KEYS}:`" if is_native else ""


def _check_image(image: Node, build: Node, name: str) -> None:
    """Without one, the command would run on the host itself."""
    if image.text(""):
        return
    if build:
        raise build.refusal(
            f"images are not built here; add a name like `image: registry.example.com/{name}:1`, "
            "and run `docker compose build --push` (for `up`, building is enough)"
        )
    raise image.refusal("is missing or empty; name one, like nginx:1.27")


def _environment(service: Node) -> Node:
    own, variables = service["environment"], service.file.variables
    written = {key: node.text() for key, node in own.entries().items() if node}
    known = ChainMap(variables.values, written)  # type: ignore[arg-type]
    values = _from_files(service["env_file"], replace(variables, values=known))
    for key, node in own.entries().items():
        values[key] = node or node.holding(_inherited(node, key))
        if not node and ":" in key:  # what follows the colon may be a password
            ignore(own, value=f"{key.partition(':')[0]} without =")
    return own.holding({key: node for key, node in values.items() if node})


def _inherited(node: Node, name: str) -> str | None:
    return node.checked(lambda: node.file.variables.get(name))


def _labels(service: Node) -> Node:
    own, deployed = service["labels"], service["deploy"]["labels"]
    none = replace(service.file.variables, values={})  # Compose gives these files no variables
    values = _from_files(service["label_file"], none) | own.entries() | deployed.entries()
    return (own or deployed).holding({k: node or node.holding("") for k, node in values.items()})


def _from_files(entries: Node, variables: Variables) -> dict[str, Node]:
    values: dict[str, str] = {}
    for entry in entries.items():
        entry = entry.holding({"path": entry}) if entry.is_text else entry
        check_keys(entry, "path required format")
        if entry["format"].text("raw") != "raw":
            raise entry["format"].refusal("the only format is raw; give that, or remove it")
        if (path := entry["path"].local_path()).exists():
            read_env_file(path, variables, values, raw=bool(entry["format"]))
        elif entry["required"].flag(True):
            raise entry.refusal(f"there is no file {path}; create it, or check the path")
    return {name: entries.holding(value) for name, value in values.items()}
