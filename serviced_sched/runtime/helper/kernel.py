"""The Linux calls that Python 3.11 lacks."""

import ctypes
import fcntl
import os
from contextlib import suppress

_libc = ctypes.CDLL(None, use_errno=True)
_PIPE_BYTES = 1024**2
_PUNCH_HOLE_AND_KEEP_SIZE = 3


def call(function: str, *arguments: object) -> None:
    """Calls a function of the C library, and raises OSError if it fails."""
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if getattr(_libc, function)(*words) == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), function)


def sync_file_system(descriptor: int) -> None:
    """Raises OSError for any write that has failed since the descriptor was opened or last used."""
    call("syncfs", descriptor)


def file_system_type() -> int:
    """Returns the magic number of the current folder's file system."""
    result = (ctypes.c_ulong * 32)()
    call("statfs", b".", result)
    return int(result[0]) & 0xFFFFFFFF


def punch_hole(descriptor: int, offset: int, length: int) -> None:
    call("fallocate", descriptor, _PUNCH_HOLE_AND_KEEP_SIZE, offset, length)


def large_pipe() -> tuple[int, int]:
    reader, writer = os.pipe()
    with suppress(PermissionError):  # The host limits the size of pipes, which only costs speed.
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return reader, writer
