"""The formats in which the agent, a helper and its built-in tools talk to each other."""

import os
import struct
from collections.abc import Callable, Iterator

# Where a helper has the volume. The parent is there so that rsync can name the top folder.
PARENT, TOP = "/volume", "data"
FOLDER = f"{PARENT}/{TOP}"

# A frame is a kind, a length and that many bytes. The agent sends RUN, then DATA and END for the
# tool's input, and PING. The helper sends READY once, and DATA and then EXIT for each tool.
FRAME = struct.Struct("!BI")
RUN, DATA, END, PING, READY, EXIT = range(6)
CHUNK_BYTES = 256 * 1024
PING_SECONDS = 10
IDLE_SECONDS = 60  # A helper that hears nothing for this long takes its agent for dead.

_LENGTH = struct.Struct("!I")


def pack(*fields: bytes) -> bytes:
    """Returns a record. One with no fields only shows that its writer is making progress."""
    lengths = struct.pack(f"!{len(fields) + 1}I", len(fields), *map(len, fields))
    return b"".join((lengths, *fields))


def unpack(read: Callable[[int], bytes]) -> Iterator[list[bytes]]:
    """Yields records until the input ends. `read` returns less than it is asked for only then."""

    def exactly(size: int) -> bytes:
        if len(data := read(size)) < size:
            raise EOFError("the input ends within a record")
        return data

    while start := read(_LENGTH.size):
        (count,) = _LENGTH.unpack(start + exactly(_LENGTH.size - len(start)))
        lengths = struct.unpack(f"!{count}I", exactly(count * _LENGTH.size))
        yield [exactly(length) for length in lengths]


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
