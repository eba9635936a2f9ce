"""Translates one Compose service to a native one, and lists the keys that it supports."""

import re
from collections import ChainMap
from dataclasses import replace

from serviced_sched.formats.compose.build import translate_build
from serviced_sched.formats.compose.deploy import (
    ends,
    translate_deploy,
    translate_job,
    translate_resources,
)
from serviced_sched.formats.compose.healthcheck import translate_healthcheck
from serviced_sched.formats.compose.interpolation import Variables, read_env_file
from serviced_sched.formats.compose.keys import (
    NATIVE_KEYS,
    check_keys,
    nonzero_duration,
    warn,
    warn_ignored,
)
from serviced_sched.formats.compose.mounts import (
    SecretsAndConfigs,
    translate_tmpfs,
    translate_volumes,
)
from serviced_sched.formats.compose.networks import Networks
from serviced_sched.formats.compose.project import SECTIONS
from serviced_sched.formats.compose.service_index import ServiceIndex
from serviced_sched.formats.compose.templates import expand_templates
from serviced_sched.formats.compose.value_tree import Node, drop_empty
from serviced_sched.formats.compose.warnings import Topic
from serviced_sched.formats.native.container_options import OPTION_KEYS
from serviced_sched.formats.native.service import ServiceEntry
from serviced_sched.formats.native.source import quote
from serviced_sched.formats.native.task import SECCOMP_FILE
from serviced_sched.model.errors import BadInput

_UNCHANGED_TUNING_KEYS = (
    *("shm_size", "sysctls", "ulimits", "extra_hosts", "read_only"),
    *(key for key in OPTION_KEYS if key != "cdi_devices"),  # Compose lists those in `devices`
)
_LIST_KEYS = ("dns", "dns_opt", "dns_search", "group_add")
_TUNING_KEYS = " ".join((*_UNCHANGED_TUNING_KEYS, "security_opt", "tmpfs"))

_COMMAND_PIECE = re.compile(
    r"""'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*+)"|(?P<escaped>\\.)"""
    r"""|(?P<blank>[ \t\r\n]+)|(?P<bare>[^ \t\r\n'"\\]+)|(?P<unclosed>.)""",
    re.DOTALL,
)
_BACKSLASH_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_CONTROL_CHARACTERS = {"n": "\n", "t": "\t"}
_SHELL_OPERATOR = re.compile("[;&|<>]")

_PULL_PERIOD = r"(?:[0-9]+[wdhms])+"
# These policies check the registry at intervals. Here each `apply` checks it instead.
_PERIODIC_PULL = re.compile(rf"refresh|daily|weekly|every_{_PULL_PERIOD}")

_UNCHANGED_KEYS = "image user working_dir privileged cap_add cap_drop stop_signal stop_grace_period"
SUPPORTED_KEYS = (
    f"{_UNCHANGED_KEYS} environment env_file ports volumes secrets configs depends_on healthcheck "
    "deploy labels label_file profiles extends init pull_policy restart scale devices gpus cpus "
    "mem_limit mem_reservation pids_limit network_mode networks links expose container_name "
    f"volumes_from command entrypoint pull_refresh_after volume_driver build {_TUNING_KEYS}"
)

_RESTART_CONDITIONS = {
    "always": "any",
    "unless-stopped": "any",
    "no": "none",
    "on-failure": "on-failure",
}

# Only Compose's own command line uses these keys, so they change nothing in a container.
IGNORED_KEYS = "attach develop"

_WINDOWS = "is only for Windows containers, which are not supported"
REFUSED_KEYS = {
    "cpu_count": f"{_WINDOWS}; use `cpus`",
    "cpu_percent": f"{_WINDOWS}; use `cpus`",
    "credential_spec": f"{_WINDOWS}; remove it",
    "isolation": f"{_WINDOWS}; remove it, or name a sandbox in `runtime`",
    "external_links": (
        "is not supported; put both services on a network with the same `name`, "
        "or give an address in `extra_hosts`"
    ),
    "models": "is not supported; run the model as a service, and put its URL in `environment`",
    "provider": "is not supported; create the resource yourself, and put its URL in `environment`",
    "pre_start": (
        "is not supported; make the step a service, and wait for it with `depends_on` "
        "and `condition: service_completed_successfully`"
    ),
    "use_api_socket": (
        "is not supported; mount /var/run/docker.sock, and give registry logins as a secret"
    ),
}
_NO_OP_VALUES: tuple[object, ...] = (None, "", "0", "false", "default", [], {})


def translate_service(
    name: str,
    root: Node,
    index: ServiceIndex,
    secrets_and_configs: SecretsAndConfigs,
    networks: Networks,
    app: str,
) -> Node:
    service, native_name = root["services"][name], index.names[name]
    if name in SECTIONS and not (service["image"] or service["build"]):
        raise service.error(f"is indented as a service; start `{name}:` at the margin")
    _refuse_unsupported(service)
    check_keys(
        service, " ".join((SUPPORTED_KEYS, *REFUSED_KEYS)), IGNORED_KEYS, hint=_hint_if_native
    )
    one_shot = ends(service) or index.must_complete(name)
    if one_shot:
        warn_ignored(service["healthcheck"])
    keys = drop_empty(
        name=native_name,
        **{key: service[key] for key in _UNCHANGED_KEYS.split()},
        build=translate_build(service["build"], root["secrets"], index),
        command=_translate_command(service["command"], name),
        entrypoint=_translate_command(service["entrypoint"], name),
        # Init is off by default, as in Compose, because many images must be process 1.
        init=service["init"] or "false",
        pull_policy=_translate_pull_policy(service),
        environment=_translate_environment(service),
        labels=_translate_labels(service),
        healthcheck=None if one_shot else translate_healthcheck(service["healthcheck"], name),
        restart_policy=_translate_restart_policy(service),
        one_shot=one_shot,
        completes=_completes_on_success(service),
        volumes=translate_volumes(service, native_name, root),
        secrets=secrets_and_configs.secrets(service["secrets"]),
        configs=secrets_and_configs.configs(service["configs"]),
        depends_on=service["depends_on"].with_value(index.dependencies(service)),
        **networks.service_keys(name),
        **_translate_tuning(service),
        **translate_resources(service),
        **translate_deploy(service),
    )
    for key in ("name", "app", "networks"):
        if taken := service[NATIVE_KEYS][key]:
            raise taken.error("is set by the Compose file itself; remove it")
    expanded = expand_templates(service.with_value(keys), app, service["deploy"]["labels"])
    own_keys = service[NATIVE_KEYS].entries() | translate_job(service)
    native = service.with_value(expanded.entries() | own_keys)
    # With neither key, the command would run directly on the host.
    if not (native["image"].text("") or native["build"]):
        raise native["image"].error("is missing or empty; name one, like nginx:1.27")
    return native


def _translate_tuning(service: Node) -> dict[str, object]:
    """Translates the keys that tune or harden a container. Most need no change."""
    return {
        **{key: service[key] for key in _UNCHANGED_TUNING_KEYS},
        **{key: _without_blanks(service[key]) for key in _LIST_KEYS},
        "security_opt": [
            _translate_security_option(option) for option in service["security_opt"].items()
        ],
        "tmpfs": list(translate_tmpfs(service).values()),
    }


def _without_blanks(words: Node) -> Node:
    """Drops empty items, which come from unset variables, as in `dns: ${DNS:-}`."""
    if not words:
        return words
    items = [words] if words.is_text else words.items()
    return words.with_value([item for item in items if item.text("")])


def _translate_security_option(option: Node) -> Node:
    """Resolves a seccomp path against the file that names it, which may be an included one."""
    if found := SECCOMP_FILE.fullmatch(option.text().strip()):
        return option.with_value(f"seccomp={option.with_value(found[1]).local_path().absolute()}")
    return option


def _translate_command(line: Node, service: str) -> Node:
    """Translates a `command` or `entrypoint`. Compose splits a string, and no shell runs it.

    A string stays a string unless it has a backslash, which is the only thing that the native
    reader would split differently.
    """
    if not line.is_text:
        return line
    words: list[list[str]] = [[]]
    for piece in _COMMAND_PIECE.finditer(line.text()):
        kind = piece.lastgroup or ""
        if kind == "unclosed":  # the native reader reports the problem
            return line
        if kind == "blank":
            words.append([])
        else:
            words[-1].append(piece[kind] if kind == "single" else _unescape(piece[kind]))
        if kind == "bare" and _SHELL_OPERATOR.search(piece[0]):
            warn(line, Topic.NO_SHELL, str(line.step), service)
    return line.with_value(["".join(w) for w in words if w]) if "\\" in line.text() else line


def _unescape(text: str) -> str:
    return _BACKSLASH_ESCAPE.sub(lambda found: _CONTROL_CHARACTERS.get(found[1], found[1]), text)


def _translate_pull_policy(service: Node) -> Node:
    policy, period = service["pull_policy"], service["pull_refresh_after"]
    if period and policy.text("") != "refresh":
        raise period.error("needs `pull_policy: refresh`; add that, or remove this key")
    if period and not re.fullmatch(_PULL_PERIOD, period.text()):
        raise period.error("is not a period; write it like 12h or 1d")
    if policy.text("") == "build":
        if not service["build"]:
            raise policy.error("needs `build`; add that, or remove this key")
        return policy.with_value(None)  # By default, too, each `apply` builds.
    return policy.with_value("always") if _PERIODIC_PULL.fullmatch(policy.text("")) else policy


def _hint_if_native(key: str) -> str:
    is_native = key in ServiceEntry.model_fields
    return f" in a Compose file; put it under `{NATIVE_KEYS}:`" if is_native else ""


def _translate_environment(service: Node) -> Node:
    declared, variables = service["environment"], service.file.variables
    written = {key: node.text() for key, node in declared.entries().items() if node}
    known = ChainMap(variables.values, written)  # type: ignore[arg-type]
    values = _read_variable_files(service["env_file"], replace(variables, values=known))
    for key, node in declared.entries().items():
        values[key] = node or node.with_value(_inherit_variable(node, key))
        if not node and ":" in key:  # what follows the colon may be a password
            warn_ignored(declared, value=f"{key.partition(':')[0]} without =")
    return declared.with_value({key: node for key, node in values.items() if node})


def _inherit_variable(node: Node, name: str) -> str | None:
    return node.try_read(lambda: node.file.variables.get(name))


def _translate_labels(service: Node) -> Node:
    labels, deployed = service["labels"], service["deploy"]["labels"]
    # Compose fills no variables into label files.
    no_variables = replace(service.file.variables, values={})
    values = (
        _read_variable_files(service["label_file"], no_variables)
        | labels.entries()
        | deployed.entries()
    )
    return (labels or deployed).with_value(
        {k: node or node.with_value("") for k, node in values.items()}
    )


def _read_variable_files(entries: Node, variables: Variables) -> dict[str, Node]:
    values: dict[str, str] = {}
    for entry in entries.items():
        entry = entry.with_value({"path": entry}) if entry.is_text else entry
        check_keys(entry, "path required format")
        if entry["format"].text("raw") != "raw":
            raise entry["format"].error("the only format is raw; give that, or remove it")
        if (path := entry["path"].local_path()).exists():
            read_env_file(path, variables, values, raw=bool(entry["format"]))
        elif entry["required"].flag(True):
            raise entry.error(f"there is no file {path}; create it, or check the path")
    return {name: entries.with_value(value) for name, value in values.items()}


def _completes_on_success(service: Node) -> bool:
    """Returns whether exit code 0 ends the service's work.

    With `deploy` and no restart policy, the service is restarted instead, as in Swarm.
    """
    if service[NATIVE_KEYS]["restart_policy"]:
        return False
    if (policy := _translate_restart_policy(service)) and policy["condition"]:
        return policy["condition"].text() != "any"
    return not service["deploy"]


def _translate_restart_policy(service: Node) -> Node | None:
    """Combines `restart` and `deploy.restart_policy`. As in Compose, `deploy` wins.

    With neither key, a failure is restarted.
    """
    restart, policy = service["restart"], service["deploy"]["restart_policy"]
    check_keys(policy, "condition delay max_attempts window")
    keys = _translate_restart(restart) | drop_empty(
        **{key: policy[key] for key in ("condition", "delay", "max_attempts")},
        window=nonzero_duration(policy["window"]),
    )
    return (policy or restart).with_value(keys) if keys else None


def _translate_restart(restart: Node) -> dict[str, object]:
    if not restart.text(""):
        return {}
    word, _, attempts = restart.text().partition(":")
    if not (condition := _RESTART_CONDITIONS.get("no" if word == "false" else word)):
        raise restart.error(f"{quote(word)} is not one of {', '.join(_RESTART_CONDITIONS)}")
    return drop_empty(
        condition=restart.with_value(condition), max_attempts=restart.with_value(attempts or None)
    )


def _refuse_unsupported(service: Node) -> None:
    problems = [
        problem
        for key, node in service.entries().items()
        if key in REFUSED_KEYS and node.plain() not in _NO_OP_VALUES
        for problem in node.error(REFUSED_KEYS[key]).problems
    ]
    if problems:
        raise BadInput(*problems)
