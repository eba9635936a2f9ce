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

Facts = Mapping[str, str]  # the values of those three, which only a worker knows
_NO_FACTS: Facts = {}
_ID_LENGTH = 25  # as in Swarm

_PLACEHOLDER = re.compile(
    r"@\{(?:(?P<index>index(?P<offset>[+-][0-9]{1,19})?)|case (?P<case>[0-9]{1,19})|else|end"
    r"|host\.name|host\.arch|instance\.id|)\}"
)


def copy_facts(service: str, host: str, serial: int) -> dict[str, str]:
    """The values that follow from a copy's assignment, so that the leader knows them too."""
    digest = sha256(f"{service}/{host}/{serial}".encode()).hexdigest()
    return {HOST_NAME: host, INSTANCE_ID: digest[:_ID_LENGTH]}


def literal(text: str) -> str:
    """What to write so that filling it in gives `text`."""
    return _PLACEHOLDER.sub(lambda found: "@{}" + found[0].removeprefix("@{"), text)


def index_plus(offset: int = 0) -> str:
    return f"@{{index{offset:+}}}" if offset else "@{index}"


def by_index(special: Mapping[int, str], general: str) -> str:
    """One text for each of some indexes, and one for the rest. None of them may hold a case."""
    cases = "".join(
        f"@{{case {index}}}{text}"
        for index, text in sorted(special.items())
        if fill(text, index) != fill(general, index)
    )
    if not cases:
        return general
    return f"{cases}@{{else}}{general}@{{end}}" if general else f"{cases}@{{end}}"


def fill(text: str, index: int, facts: Facts = _NO_FACTS) -> str:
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
            pieces.append(_value(found, index, facts))
    return "".join(pieces) + ("" if skipping else text[position:])


def fill_example(text: str) -> str:
    """The text as some instance might have it, to check its form."""
    return fill(text, 0, dict.fromkeys((HOST_NAME, HOST_ARCH, INSTANCE_ID), "x"))


def _value(found: re.Match[str], index: int, facts: Facts) -> str:
    if found["index"]:
        return str(index + int(found["offset"] or 0))
    return "@{" if found[0] == "@{}" else facts.get(found[0], found[0])


def for_instance(task: Task, index: int, facts: Facts = _NO_FACTS) -> Task:
    """The task as one instance runs it."""
    if not task.templated:
        return task
    check, filled = task.healthcheck, partial(fill, index=index, facts=facts)
    return replace(
        task,
        command=_fill_command(task.command, filled),
        entrypoint=task.entrypoint and _fill_command(task.entrypoint, filled),
        environment={name: filled(value) for name, value in task.environment.items()},
        configs=tuple(replace(file, content=filled(file.content)) for file in task.configs),
        volumes=tuple(_fill_volume(volume, filled) for volume in task.volumes),
        healthcheck=check and replace(check, test=_fill_command(check.test, filled)),
        container=replace(task.container, hostname=filled(task.container.hostname)),
        templated=False,
    )


def _fill_volume(volume: Volume, filled: Callable[[str], str]) -> Volume:
    return replace(
        volume,
        name=filled(volume.name),
        target=filled(volume.target),
        labels={key: filled(value) for key, value in volume.labels.items()},
        driver_opts={key: filled(value) for key, value in volume.driver_opts.items()},
    )


def _fill_command(command: Command, filled: Callable[[str], str]) -> Command:
    return filled(command) if isinstance(command, str) else tuple(map(filled, command))
