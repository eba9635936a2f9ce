"""The `@command` decorator, which gives a command its examples and its shared options.

An option group is a dataclass whose fields are Typer options, such as `Target` or `WaitOptions`.
A command takes the whole group as one parameter:

    @command("cordon host-1 host-2")
    def cordon(hosts: Hosts, target: AgentTarget) -> None: ...

Typer sees the group's fields in place of that parameter, and the command receives one object.
If that object is a context manager, the command runs inside it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import is_dataclass
from functools import cache, wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args, get_origin, get_type_hints

CommandFunction = Callable[..., None]


class Only:
    """Offers only these options of a group, in this order, as in `Annotated[Target, Only(...)]`."""

    def __init__(self, *names: str) -> None:
        self.names = names


def command(*examples: str) -> Callable[[CommandFunction], CommandFunction]:
    """Declares a command. Each example is a command line without the program's name.

    The command's help shows every example, and a usage error shows the first.
    """

    def decorate(function: CommandFunction) -> CommandFunction:
        parameters: list[Parameter] = []
        groups: dict[str, tuple[type, list[str]]] = {}
        for parameter in _read_parameters(function).values():
            if found := _find_group(parameter.annotation):
                group, options = found
                groups[parameter.name] = group, [option.name for option in options]
                parameters += options
            else:
                parameters.append(parameter)

        @wraps(function)
        def run(**values: Any) -> None:
            objects = {
                name: group(**{option: values.pop(option) for option in options})
                for name, (group, options) in groups.items()
            }
            with ExitStack() as stack:
                for each in objects.values():
                    if isinstance(each, AbstractContextManager):
                        stack.enter_context(each)
                function(**values, **objects)

        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        vars(run).update(__signature__=Signature(parameters), examples=examples)
        return run

    return decorate


def examples_of(function: CommandFunction) -> tuple[str, ...]:
    """Returns the examples that `@command` was given."""
    examples: tuple[str, ...] = vars(function).get("examples", ())
    return examples


def _find_group(annotation: Any) -> tuple[type, list[Parameter]] | None:
    """Returns the option group that an annotation names, and the options to offer from it."""
    group, *extras = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    if not (isinstance(group, type) and is_dataclass(group)):
        return None
    options = _read_parameters(group)
    names = next((extra.names for extra in extras if isinstance(extra, Only)), options)
    return group, [options[name] for name in names]


@cache
def _read_parameters(source: Callable[..., object]) -> dict[str, Parameter]:
    """Returns the parameters as keyword-only ones, so that they can be joined in any order."""
    hints = get_type_hints(source, include_extras=True)
    return {
        name: parameter.replace(kind=Parameter.KEYWORD_ONLY, annotation=hints[name])
        for name, parameter in signature(source).parameters.items()
    }
