"""Text that differs between the instances of one service.

    @{index}  @{index+1}  @{index-1}           the instance's index, with an offset
    @{case 0}a@{case 1}b@{else}c@{end}         the first branch that applies; these do not nest
    @{}                                        the two characters @{

Anything else is plain text. No placeholder holds a quote, so a text may be quoted for a shell
before it is filled in.
"""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from serviced_sched.model.task import Command, Task, Volume

_PLACEHOLDER = re.compile(
    r"@\{(?:(?P<index>index(?P<offset>[+-][0-9]{1,19})?)|case (?P<case>[0-9]{1,19})|else|end|)\}"
)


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


def fill(text: str, index: int) -> str:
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
            pieces.append(_value(found, index))
    return "".join(pieces) + ("" if skipping else text[position:])


def _value(found: re.Match[str], index: int) -> str:
    if found["index"]:
        return str(index + int(found["offset"] or 0))
    return "@{" if found[0] == "@{}" else found[0]


def for_instance(task: Task, index: int) -> Task:
    """The task as one instance runs it."""
    if any(volume.per_instance for volume in task.volumes):
        task = replace(task, volumes=tuple(_own_volume(volume, index) for volume in task.volumes))
    if not task.templated:
        return task
    check = task.healthcheck
    return replace(
        task,
        command=_fill_command(task.command, index),
        entrypoint=task.entrypoint and _fill_command(task.entrypoint, index),
        environment={name: fill(value, index) for name, value in task.environment.items()},
        configs=tuple(replace(file, content=fill(file.content, index)) for file in task.configs),
        healthcheck=check and replace(check, test=_fill_command(check.test, index)),
        templated=False,
    )


def _own_volume(volume: Volume, index: int) -> Volume:
    if not volume.per_instance:
        return volume
    # No name that a user writes holds a dot.
    return replace(volume, source=f"{volume.source}.{index}", per_instance=False)


def _fill_command(command: Command, index: int) -> Command:
    if isinstance(command, str):
        return fill(command, index)
    return tuple(fill(word, index) for word in command)
