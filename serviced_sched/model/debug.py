"""The messages of a debugging session: `exec`, `run` or `port-forward`. `volume export` and
`volume import` use such sessions too.

A session is one WebSocket. These messages are its text frames, as JSON with a `type`. The client
begins with a request, and the session ends with `Exited` or `Failed`. Binary frames carry the
streams' data; see `client/debug_link.py`.
"""

from typing import Annotated, Any, Final, Literal, NamedTuple, Self

import msgspec
from msgspec import Meta

from serviced_sched.model.errors import HTTP_STATUS, SchedulerError, Unreachable, error_of_status
from serviced_sched.model.storage import VolumeRecord
from serviced_sched.model.task import RuntimeName, Terminal, Volume
from serviced_sched.model.transfer import DataSize

ROUTE: Final = "/v1/debug"
WORKER_ROUTE: Final = "/internal/debug"
MAX_CONNECTIONS: Final = 256  # at a time, in one `port-forward`
COMMAND_STREAM: Final = 0  # carries a command's input and output

PortNumber = Annotated[int, Meta(ge=1, le=65535)]
SignalName = Literal["SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP"]
_Word = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
_VariableName = Annotated[str, Meta(pattern=r"^[^\x00=]+$")]
_Index = Annotated[int, Meta(ge=0)]
_StreamId = Annotated[int, Meta(ge=0, lt=2**32)]


class CommandResult(NamedTuple):
    """How a command ended. An output that went to a file is empty here."""

    exit_code: int
    stdout: bytes
    stderr: bytes


class _Message(msgspec.Struct, frozen=True, omit_defaults=True, tag=str.lower):
    pass


class CommandSettings(_Message, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What to run, and how. An empty field keeps the service's own setting."""

    service: str
    command: tuple[_Word, ...] = ()  # with an action, its further arguments
    action: str = ""
    user: _Word = ""
    working_dir: _Word = ""
    environment: dict[_VariableName, _Word] = msgspec.field(default_factory=dict)
    terminal: Terminal | None = None
    dry_run: bool = False


class Exec(CommandSettings, frozen=True, kw_only=True):
    """Asks to run a command in an instance."""

    index: _Index | None = None  # None picks an instance that is running


class Run(CommandSettings, frozen=True, kw_only=True):
    """Asks to run a one-off container with a service's settings."""

    entrypoint: tuple[_Word, ...] | None = None
    no_deps: bool = False  # whether it starts without waiting for the service's dependencies
    timeout: Annotated[float, Meta(ge=0)] = 600.0  # for the container to start


class Forward(_Message, frozen=True, forbid_unknown_fields=True):
    """Asks for the right to connect to these TCP ports of an instance."""

    service: str
    ports: Annotated[tuple[PortNumber, ...], Meta(min_length=1, max_length=100)]
    index: _Index | None = None
    dry_run: bool = False


class _VolumeChoice(_Message, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    app: str | None = None
    host: str | None = None
    index: _Index | None = None
    service: str | None = None
    live: bool = False  # whether instances may be running on the volume
    dry_run: bool = False


class Export(_VolumeChoice, frozen=True, kw_only=True):
    """Asks for a volume as a plain tar archive, which comes on the command's stream."""

    old: bool = False


class Import(_VolumeChoice, frozen=True, kw_only=True):
    """Asks to fill a volume with a plain tar archive. The end of the stream commits it."""

    replace: bool = False
    folder: _Word | None = None  # the archive's folder that becomes the volume


Request = Exec | Run | Forward | Export | Import


class Waiting(_Message, frozen=True):
    reason: str  # why a one-off container has not started


class Started(_Message, frozen=True):
    app: str
    service: str
    index: int
    host: str


class Order(_Message, frozen=True):
    """What a scheduler sends a worker, in place of the client's request."""

    serial: int
    request: Exec | Run | Forward
    answer: Started
    key: str  # It proves that the order was stored; see `operations/debug.py`.


class Opened(_Message, frozen=True):
    """Takes the place of `Started` for a volume."""

    host: str
    volume: dict[str, Any]  # its row in the list of volumes
    paths: tuple[str, ...]  # where services mount it
    size: DataSize | None = None  # only in a dry run, and only if it was measured in time


class VolumeOrder(_Message, frozen=True):
    """Takes the place of `Order` for a volume."""

    request: Export | Import
    answer: Opened
    key: str
    record: VolumeRecord
    runtimes: tuple[RuntimeName, ...]  # Those that may have it. The first creates a new volume.
    mount: Volume | None = None  # as a service declares it


class Archived(_Message, frozen=True):
    """Says that an export is complete and sound, or that an import is on disk."""

    size: int  # of the plain archive
    files: int
    warnings: tuple[str, ...] = ()
    folder: str = ""  # the folder that was imported, if that was not the whole archive


class Exited(_Message, frozen=True):
    exit_code: int


class Failed(_Message, frozen=True):
    status: int  # as in HTTP
    error: str

    @classmethod
    def of(cls, error: SchedulerError) -> Self:
        statuses = (status for kind, status in HTTP_STATUS.items() if isinstance(error, kind))
        return cls(next(statuses, HTTP_STATUS[Unreachable]), str(error))

    def to_error(self) -> SchedulerError:
        return error_of_status(self.status)(self.error)


class Resize(_Message, frozen=True):
    terminal: Terminal


class Signal(_Message, frozen=True):
    name: SignalName


class Connect(_Message, frozen=True):
    """Opens a stream to a port. The client picks the stream's number, and never uses it again."""

    stream: _StreamId
    port: PortNumber


class Ack(_Message, frozen=True):
    """Says that so many more bytes have been passed on, so the other side may send as many."""

    stream: _StreamId
    size: Annotated[int, Meta(ge=1)]


class End(_Message, frozen=True):
    """Ends a stream in the sender's direction only."""

    stream: _StreamId


class Reset(_Message, frozen=True):
    """Breaks a stream off in both directions."""

    stream: _StreamId
    error: str = ""


class Ping(_Message, frozen=True):
    pass


Message = (
    Request
    | Order
    | VolumeOrder
    | Opened
    | Archived
    | Waiting
    | Started
    | Exited
    | Failed
    | Resize
    | Signal
    | Connect
    | Ack
    | End
    | Reset
    | Ping
)
