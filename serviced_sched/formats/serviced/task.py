"""What a definition runs: its command, environment and checks."""

import re
import shlex
from itertools import chain

from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.expansion import Expansion
from serviced_sched.formats.serviced.fields import Fields
from serviced_sched.formats.serviced.imports import Exports
from serviced_sched.formats.serviced.mounts import config_files, volumes
from serviced_sched.formats.serviced.notes import Topic
from serviced_sched.formats.serviced.ports import published_ports
from serviced_sched.formats.serviced.texts import expanded
from serviced_sched.model.placeholders import by_index, index_plus
from serviced_sched.model.task import HealthCheck, Limits, Task, find_image_problem
from serviced_sched.model.units import parse_duration, parse_size

_SHELL = ("/bin/sh", "-c")
_DEFAULT_CHECK_INTERVAL = 10.0
_DEFAULT_CHECK_TIMEOUT = 30.0


def task_of(definition: Definition, exports: Exports) -> tuple[Task, tuple[str, ...]]:
    """The task, and the template forms that are left in its command."""
    fields = definition.fields
    command, unexpanded = _command(definition)
    image = fields.text("ImageID").strip()
    if fault := find_image_problem(image):
        raise fields.error("ImageID", f"{quoted(image)} {fault}")
    memory_limit = fields.parsed("MemoryLimit", _memory_limit, 0)
    if memory_limit and not image:
        fields.notes.add(Topic.NO_EFFECT, "MemoryLimit without an ImageID")
    imports = exports.imports_of(definition)
    task = Task(
        image=image,
        command=command,
        entrypoint=() if image else None,
        environment=_environment(definition),
        user=fields.text("RunAs").strip(),
        limits=Limits(memory=memory_limit) if memory_limit and image else None,
        ports=published_ports(fields),
        volumes=volumes(definition),
        configs=config_files(definition),
        healthcheck=_health_check(definition),
        templated=True,
        imports=imports,
        own_ports=exports.ports_of(definition) if imports else (),
    )
    return task, unexpanded


def _memory_limit(text: str) -> int:
    """serviced takes a negative limit for none."""
    return 0 if text.startswith("-") else parse_size(text)


def _command(definition: Definition) -> tuple[tuple[str, ...], tuple[str, ...]]:
    command = expanded(definition, definition.fields, "Command")
    prereqs = definition.fields.objects("Prereqs")
    for prereq in prereqs:
        prereq.expect(("Name", "Script"))
    scripts = [expanded(definition, prereq, "Script") for prereq in prereqs if _has_script(prereq)]
    words: tuple[str, ...] = (*_SHELL, command.text)
    if scripts:
        condition = _all_pass([script.text for script in scripts])
        wait = f'until {condition}; do sleep 1; done; exec "$@"'
        words = (*_SHELL, wait, "prereqs", *words)
    forms = (form for part in (command, *scripts) for form in part.unexpanded)
    return words, tuple(dict.fromkeys(forms))


def _health_check(definition: Definition) -> HealthCheck | None:
    checks = [check for _, check in definition.fields.named_objects("HealthChecks")]
    for check in checks:
        inert = ("Tolerance", "KillCountLimit", "KillExitCodes")
        check.expect(("Script", "Interval", "Timeout"), inert, within="HealthChecks")
    checks = list(filter(_has_script, checks))
    if not checks:
        return None
    scripts = [expanded(definition, check, "Script").text for check in checks]
    return HealthCheck(
        test=(*_SHELL, _all_pass(scripts) if scripts[1:] else scripts[0]),
        interval=min(_seconds(check, "Interval") or _DEFAULT_CHECK_INTERVAL for check in checks),
        timeout=max(_seconds(check, "Timeout") or _DEFAULT_CHECK_TIMEOUT for check in checks),
    )


def _has_script(fields: Fields) -> bool:
    return bool(fields.text("Script").strip())


def _seconds(fields: Fields, key: str) -> float:
    return fields.parsed(key, parse_duration, 0.0)


def _all_pass(scripts: list[str]) -> str:
    """Each script gets a shell of its own, so that its `exit` or its comment ends only itself."""
    return " && ".join(shlex.join((*_SHELL, script)) for script in scripts)


def _environment(definition: Definition) -> dict[str, str]:
    fields = definition.fields
    environment: dict[str, str] = {}
    for key, entry in fields.texts("Environment"):
        expansion = expanded(definition, fields, key, entry)
        try:
            environment |= _variables(expansion)
        except ValueError as error:
            if not expansion.unexpanded:
                raise fields.error(key, str(error)) from None
            fields.notes.add(Topic.NO_EFFECT, "Environment entries whose name is not expanded")
    return environment | {"CONTROLPLANE_INSTANCE_ID": index_plus()}


def _variables(entry: Expansion) -> dict[str, str]:
    """A condition may surround the name as well, so each case is split on its own."""
    general = _assignment(entry.general)
    special = {index: _assignment(text) for index, text in entry.special.items()}
    return {
        name: by_index(
            {i: case.get(name, "") for i, case in special.items()}, general.get(name, "")
        )
        for name in chain(general, *special.values())
    }


def _assignment(text: str) -> dict[str, str]:
    name, equals, value = text.partition("=")
    if not text.strip():
        return {}
    if not equals or not re.fullmatch(r"[^\s{}]+", name.strip()):
        raise ValueError('expected "NAME=value", where the name has no spaces and no InstanceID')
    return {name.strip(): value}
