"""`imports`: ports of other services that a container reaches on its own localhost."""

from collections.abc import Callable, Iterator
from typing import Annotated, ClassVar, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.source import Fault, quote
from serviced_sched.formats.native.values import Flag, Name, json_type, one_of, scalar, whole_number
from serviced_sched.model.import_texts import parse_address, parse_port
from serviced_sched.model.imports import MAX_IMPORTS, Import, IndexedPort, is_shell_name
from serviced_sched.model.service import MAX_INSTANCES
from serviced_sched.model.task import Protocol, Task

T = TypeVar("T")


def _with_quoted_value(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wraps a parser so that its error message starts with the value that it refused."""

    def parse_or_quote(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise ValueError(f"{quote(text)} {error}") from None

    return parse_or_quote


def _check_count(items: tuple[T, ...]) -> tuple[T, ...]:
    if len(items) > MAX_IMPORTS:
        raise ValueError(f"are more than {MAX_IMPORTS:,}; remove some")
    return items


_PORT = scalar(_with_quoted_value(parse_port))
_PORT_SCHEMA = json_type("integer", "string")
_Index = Annotated[int, whole_number(0, MAX_INSTANCES - 1)]


class ImportEntry(Entry):
    """A port of another service that answers on the container's localhost.

    Write `db:5432`, `15432:db:5432/udp`, or these keys.
    """

    has_short_form: ClassVar[bool] = True

    service: Name = Field(description="The service that listens, in the same app.")
    target: Annotated[IndexedPort, _PORT, _PORT_SCHEMA] = Field(
        description="The port on which that service listens."
    )
    port: Annotated[IndexedPort | None, _PORT, _PORT_SCHEMA] = Field(
        None, description="The port on localhost; by default the target."
    )
    protocol: Annotated[Protocol, one_of(Protocol)] = "tcp"
    address: Annotated[str, scalar(_with_quoted_value(parse_address)), json_type("string")] = Field(
        "", description="An additional NAME:PORT that reaches the same service."
    )
    each: Flag = Field(
        False, description="Give each instance of that service its own port and address."
    )
    instance: _Index | None = Field(None, description="Use only this instance of that service.")
    for_instance: _Index | None = Field(None, description="Only this instance has the import.")

    @classmethod
    def long_form(cls, text: str) -> object:
        parts, slash, protocol = text.partition("/")
        if not 1 <= parts.count(":") <= 2:
            raise ValueError(f"{quote(text)} is not an import; write it like db:5432")
        keys = zip(("target", "service", "port"), reversed(parts.split(":")), strict=False)
        return dict(keys, protocol=protocol if slash else None)

    @model_validator(mode="after")
    def _check_index_needs_each(self) -> Self:
        if not self.each and (isinstance(self.port or self.target, str) or "@{" in self.address):
            raise ValueError(
                "its port or address depends on the index; add `each: true`, "
                "or give a fixed `port` and `address`"
            )
        return self

    def to_import(self) -> Import:
        return Import(
            service=self.service,
            port=self.port or self.target,
            target=self.target,
            protocol=self.protocol,
            address=self.address,
            each=self.each,
            instance=self.instance,
            for_instance=self.for_instance,
        )


Imports = Annotated[tuple[ImportEntry, ...], AfterValidator(_check_count)]
OwnPorts = Annotated[
    tuple[Annotated[IndexedPort, _PORT, _PORT_SCHEMA], ...], AfterValidator(_check_count)
]


def find_import_conflicts(task: Task) -> Iterator[Fault]:
    if not task.imports:
        return
    if task.runtime == "process":
        yield ("imports",), "cannot take effect in a plain process; remove it, or give an `image`"
    elif task.network_mode != "bridge":
        message = f"cannot take effect with network_mode: {task.network_mode}; remove one of them"
        yield ("imports",), message
    for n, use in enumerate(task.secrets):
        # The shell would drop such a variable. It could be passed only on the command line, which
        # the host's users can see.
        if use.environment and not is_shell_name(use.environment):
            message = "with `imports`, its variable's name may hold only letters, digits and _"
            yield ("secrets", n), f"{message}; rename it"
