"""Text that differs between the instances of one service.

    @{index}  @{index+1}  @{index-1}           the instance's index, with an offset
    @{case 0}a@{case 1}b@{else}c@{end}         the first branch that applies; these do not nest
    @{host.name}  @{host.arch}                 its host's name and processor, like x86_64
    @{instance.id}                             differs for each container
    @{}                                        the two characters @{

Anything else is plain text. No placeholder holds a quote, so a text may be quoted for a shell
before it is filled in.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256

from msgspec.structs import replace

from serviced_sched.model.task import Command, Task, Volume

HOST_NAME, HOST_ARCH, INSTANCE_ID = "@{host.name}", "@{host.arch}", "@{instance.id}"

Facts = Mapping[str, str]  # the values of those three placeholders, which only a worker has in full
_NO_FACTS: Facts = {}
_ID_LENGTH = 25  # as in Swarm

_PLACEHOLDER = re.compile(
    r"@\{(?:(?P<index>index(?P<offset>[+-][0-9]{1,19})?)|case (?P<case>[0-9]{1,19})|else|end"
    r"|host\.name|host\.arch|instance\.id|)\}"
)


def assignment_facts(service: str, host: str, serial: int) -> dict[str, str]:
    """Returns the placeholder values that depend only on an assignment.

    The leader knows them too.
    """
    digest = sha256(f"{service}/{host}/{serial}".encode()).hexdigest()
    return {HOST_NAME: host, INSTANCE_ID: digest[:_ID_LENGTH]}


def literal(text: str) -> str:
    """Escapes the text, so that filling it in gives the same text back."""
    return _PLACEHOLDER.sub(lambda found: "@{}" + found[0].removeprefix("@{"), text)


def index_plus(offset: int = 0) -> str:
    return f"@{{index{offset:+}}}" if offset else "@{index}"


def by_index(special: Mapping[int, str], general: str) -> str:
    """Returns a text that gives `special[index]` for those indexes, and `general` for the rest.

    None of the given texts may hold a case.
    """
    cases = "".join(
        f"@{{case {index}}}{text}"
        for index, text in sorted(special.items())
        if fill(text, index) != fill(general, index)
    )
    if not cases:
        return general
    return f"{cases}@{{else}}{general}@{{end}}" if general else f"{cases}@{{end}}"


def fill(text: str, index: int, facts: Facts = _NO_FACTS) -> str:
    """Replaces the placeholders in the text with their values for one instance."""
    pieces = []
    position = 0
    in_cases = decided = skipping = False
    for found in _PLACEHOLDER.finditer(text):
        if not skipping:
            pieces.append(text[position : found.start()])
        position = found.end()
        if found["case"] or (in_cases and found[0] == "@{else}"):
            skipping = decided or int(found["case"] or index) != index
            in_cases, decided = True, decided or not skipping
        elif in_cases and found[0] == "@{end}":
            in_cases = decided = skipping = False
        elif not skipping:
            pieces.append(_placeholder_value(found, index, facts))
    return "".join(pieces) + ("" if skipping else text[position:])


def fill_example(text: str) -> str:
    """Fills in the text with example values, so that its form can be checked."""
    return fill(text, 0, dict.fromkeys((HOST_NAME, HOST_ARCH, INSTANCE_ID), "x"))


def _placeholder_value(found: re.Match[str], index: int, facts: Facts) -> str:
    if found["index"]:
        return str(index + int(found["offset"] or 0))
    return "@{" if found[0] == "@{}" else facts.get(found[0], found[0])


def for_instance(task: Task, index: int, facts: Facts = _NO_FACTS) -> Task:
    """Returns the task with its placeholders filled in for one instance."""
    if not task.templated:
        return task
    check, fill_text = task.healthcheck, partial(fill, index=index, facts=facts)
    return replace(
        task,
        command=_fill_command(task.command, fill_text),
        entrypoint=task.entrypoint and _fill_command(task.entrypoint, fill_text),
        environment={name: fill_text(value) for name, value in task.environment.items()},
        configs=tuple(replace(file, content=fill_text(file.content)) for file in task.configs),
        volumes=tuple(_fill_volume(volume, fill_text) for volume in task.volumes),
        healthcheck=check and replace(check, test=_fill_command(check.test, fill_text)),
        container=replace(task.container, hostname=fill_text(task.container.hostname)),
        templated=False,
    )


def _fill_volume(volume: Volume, fill_text: Callable[[str], str]) -> Volume:
    return replace(
        volume,
        name=fill_text(volume.name),
        target=fill_text(volume.target),
        labels={key: fill_text(value) for key, value in volume.labels.items()},
        driver_opts={key: fill_text(value) for key, value in volume.driver_opts.items()},
    )


def _fill_command(command: Command, fill_text: Callable[[str], str]) -> Command:
    return fill_text(command) if isinstance(command, str) else tuple(map(fill_text, command))
