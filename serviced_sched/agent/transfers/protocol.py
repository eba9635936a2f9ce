"""What a move's source and target say over their WebSocket.

The source names one of the target's tools at a time. Binary frames are that tool's input and
output, and text frames are the messages below. The target alone chooses each tool's arguments.
"""

from typing import Annotated, Literal

import msgspec

from serviced_sched.runtime.helper.blocks import MAX_BLOCK_BYTES, MIN_BLOCK_BYTES
from serviced_sched.runtime.helper.wire import PARENT

ROUTE = "/internal/transfers"
PING_SECONDS = 1.0

ToolName = Literal["list", "sync-and-list", "remove", "rsync", "digest", "patch"]

# rsync only creates what the target lacks, so it compares nothing, and writes in place.
_SHORT_OPTIONS = "-lWHogDtpARS"
_LONG_OPTIONS = ("--super", "--modify-window=-1", "--numeric-ids", "--inplace")
_FEATURES = "e.LsfxCIv"  # what a client of version 3.2 would say that it supports
RSYNC_CLIENT = ("rsync-client", _SHORT_OPTIONS, *_LONG_OPTIONS)


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Run(_Message, frozen=True):
    tool: ToolName
    block_size: Annotated[int, msgspec.Meta(ge=MIN_BLOCK_BYTES, le=MAX_BLOCK_BYTES)] = (
        MIN_BLOCK_BYTES
    )

    @property
    def command(self) -> tuple[str, ...]:
        if self.tool == "rsync":
            options = (_SHORT_OPTIONS + _FEATURES, *_LONG_OPTIONS)
            return ("rsync", "--server", *options, ".", f"{PARENT}/")
        if self.tool == "sync-and-list":
            return ("list", "sync")
        return ("digest", str(self.block_size)) if self.tool == "digest" else (self.tool,)


class EndInput(_Message, frozen=True):
    pass


class Ping(_Message, frozen=True):
    received: int = 0  # from the target, the bytes of input that its tools have been given


class Exited(_Message, frozen=True):
    code: int
    errors: str


class Failed(_Message, frozen=True):
    """The target has ended the session."""

    reason: str


FROM_SOURCE = msgspec.json.Decoder(Run | EndInput | Ping)
FROM_TARGET = msgspec.json.Decoder(Ping | Exited | Failed)


def encode(message: _Message) -> str:
    return msgspec.json.encode(message).decode()
