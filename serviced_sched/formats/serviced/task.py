"""Translates what a definition runs: its command, environment and health checks."""

import re
import shlex
from itertools import chain

from serviced_sched.formats.native.source import quote
from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.endpoints import Exports, translate_ports
from serviced_sched.formats.serviced.json_fields import Fields
from serviced_sched.formats.serviced.mounts import translate_config_files, translate_volumes
from serviced_sched.formats.serviced.template_expansion import Expansion, expand_field
from serviced_sched.formats.serviced.warnings import Topic
from serviced_sched.model.placeholders import by_index, index_plus
from serviced_sched.model.task import HealthCheck, Limits, Task, find_image_problem
from serviced_sched.model.units import parse_duration, parse_size

_SHELL = ("/bin/sh", "-c")
_DEFAULT_CHECK_INTERVAL = 10.0
_DEFAULT_CHECK_TIMEOUT = 30.0


def translate_task(definition: Definition, exports: Exports) -> tuple[Task, tuple[str, ...]]:
    """Returns the task, and the template forms in its command that could not be expanded."""
    fields = definition.fields
    command, unexpanded = _translate_command(definition)
    image = fields.text("ImageID").strip()
    if fault := find_image_problem(image):
        raise fields.error("ImageID", f"{quote(image)} {fault}")
    memory_limit = fields.parse("MemoryLimit", _parse_memory_limit, 0)
    if memory_limit and not image:
        fields.warnings.add(Topic.NO_EFFECT, "MemoryLimit without an ImageID")
    imports = exports.imports_of(definition)
    task = Task(
        image=image,
        command=command,
        entrypoint=() if image else None,
        environment=_translate_environment(definition),
        user=fields.text("RunAs").strip(),
        limits=Limits(memory=memory_limit) if memory_limit and image else None,
        ports=translate_ports(fields),
        volumes=translate_volumes(definition),
        configs=translate_config_files(definition),
        healthcheck=_translate_health_checks(definition),
        templated=True,
        imports=imports,
        own_ports=exports.ports_of(definition) if imports else (),
    )
    return task, unexpanded


def _parse_memory_limit(text: str) -> int:
    """In serviced a negative limit means no limit."""
    return 0 if text.startswith("-") else parse_size(text)


def _translate_command(definition: Definition) -> tuple[tuple[str, ...], tuple[str, ...]]:
    command = expand_field(definition, definition.fields, "Command")
    prereqs = definition.fields.objects("Prereqs")
    for prereq in prereqs:
        prereq.check_keys(("Name", "Script"))
    scripts = [
        expand_field(definition, prereq, "Script") for prereq in prereqs if _has_script(prereq)
    ]
    words: tuple[str, ...] = (*_SHELL, command.text)
    if scripts:
        condition = _join_scripts([script.text for script in scripts])
        wait = f'until {condition}; do sleep 1; done; exec "$@"'
        words = (*_SHELL, wait, "prereqs", *words)
    forms = (form for part in (command, *scripts) for form in part.unexpanded)
    return words, tuple(dict.fromkeys(forms))


def _translate_health_checks(definition: Definition) -> HealthCheck | None:
    checks = [check for _, check in definition.fields.named_objects("HealthChecks")]
    for check in checks:
        ignored = ("Tolerance", "KillCountLimit", "KillExitCodes")
        check.check_keys(("Script", "Interval", "Timeout"), ignored, within="HealthChecks")
    checks = list(filter(_has_script, checks))
    if not checks:
        return None
    scripts = [expand_field(definition, check, "Script").text for check in checks]
    return HealthCheck(
        test=(*_SHELL, _join_scripts(scripts) if scripts[1:] else scripts[0]),
        interval=min(
            _read_seconds(check, "Interval") or _DEFAULT_CHECK_INTERVAL for check in checks
        ),
        timeout=max(_read_seconds(check, "Timeout") or _DEFAULT_CHECK_TIMEOUT for check in checks),
    )


def _has_script(fields: Fields) -> bool:
    return bool(fields.text("Script").strip())


def _read_seconds(fields: Fields, key: str) -> float:
    return fields.parse(key, parse_duration, 0.0)


def _join_scripts(scripts: list[str]) -> str:
    """Returns a shell command that passes if all the scripts pass.

    Each script gets its own shell, so that an `exit` or a comment in it ends only that script.
    """
    return " && ".join(shlex.join((*_SHELL, script)) for script in scripts)


def _translate_environment(definition: Definition) -> dict[str, str]:
    fields = definition.fields
    environment: dict[str, str] = {}
    for key, entry in fields.texts("Environment"):
        expansion = expand_field(definition, fields, key, entry)
        try:
            environment |= _split_cases(expansion)
        except ValueError as error:
            if not expansion.unexpanded:
                raise fields.error(key, str(error)) from None
            fields.warnings.add(Topic.NO_EFFECT, "Environment entries whose name is not expanded")
    return environment | {"CONTROLPLANE_INSTANCE_ID": index_plus()}


def _split_cases(entry: Expansion) -> dict[str, str]:
    """Returns an entry's variables. A condition may cover the name too, so each case is split."""
    general = _split_variable(entry.general)
    special = {index: _split_variable(text) for index, text in entry.special.items()}
    return {
        name: by_index(
            {i: case.get(name, "") for i, case in special.items()}, general.get(name, "")
        )
        for name in chain(general, *special.values())
    }


def _split_variable(text: str) -> dict[str, str]:
    name, equals, value = text.partition("=")
    if not text.strip():
        return {}
    if not equals or not re.fullmatch(r"[^\s{}]+", name.strip()):
        raise ValueError('expected "NAME=value", where the name has no spaces and no InstanceID')
    return {name.strip(): value}
