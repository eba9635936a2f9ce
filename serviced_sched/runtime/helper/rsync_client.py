"""Runs rsync as a client whose server is at the other end of the tool's input and output."""

import os
import sys
from collections.abc import Sequence

from serviced_sched.runtime.helper.wire import CHUNK_BYTES, PARENT, unpack, write_all

# rsync takes this for its remote shell. It joins its own streams to the descriptors 3 and 4.
_RELAY = f"""import posix as os
def copy(source, sink, *unused):
    for each in unused: os.close(each)
    os.set_blocking(source, True); os.set_blocking(sink, True)
    while data := memoryview(os.read(source, {CHUNK_BYTES})):
        while data: data = data[os.write(sink, data):]
copy(3, 1, 0, 2, 4) if os.fork() else copy(0, 4, 1, 2, 3)
"""


def prepare(options: Sequence[str]) -> list[str]:
    """Reads a record with the paths to send, arranges the streams, and returns the command."""
    os.dup2(0, 3)
    os.dup2(1, 4)
    paths = os.memfd_create("paths")
    write_all(paths, next(unpack(_read_exactly))[0])
    os.lseek(paths, 0, os.SEEK_SET)
    os.dup2(paths, 0)
    os.dup2(2, 1)
    os.environ["RELAY"] = _RELAY
    shell = f"""'{sys.executable}' -S -c 'import posix; exec(posix.environ[b"RELAY"])'"""
    listed = ("--from0", "--files-from=-", "--ignore-missing-args")
    return ["rsync", *options, *listed, "--rsh", shell, f"{PARENT}/", f"target:{PARENT}/"]


def _read_exactly(size: int) -> bytes:
    """Reads with no buffer, since the rest of the input is for rsync."""
    data = bytearray()
    while len(data) < size and (chunk := os.read(0, size - len(data))):
        data += chunk
    return bytes(data)
