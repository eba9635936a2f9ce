"""Reads and writes archives in the usual kinds of compression, in constant memory."""

import bz2
import gzip
import io
import lzma
import subprocess
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, NamedTuple

from serviced_sched.model.errors import BadInput
from serviced_sched.model.tar_stream import BLOCK, is_header

_CHUNK_BYTES = 1024**2


class _Format(NamedTuple):
    name: str  # also that of its program, which is used if Python has no module for it
    starts: tuple[bytes, ...]
    suffixes: tuple[str, ...]
    open: Callable[[Any, str], Any] | None = None


def _open_gzip(file: IO[bytes], mode: str) -> gzip.GzipFile:
    # A higher level takes several times as long, and saves about a tenth.
    return gzip.GzipFile("", mode, compresslevel=1, fileobj=file, mtime=0)


_FORMATS = (
    _Format("gzip", (b"\x1f\x8b",), (".gz", ".tgz"), _open_gzip),
    _Format("bzip2", (b"BZh",), (".bz2", ".tbz", ".tbz2"), bz2.open),
    _Format("xz", (b"\xfd7zXZ\0",), (".xz", ".txz"), lzma.open),
    _Format("zstd", (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"), (".zst", ".tzst")),
    _Format("lz4", (b"\x04\x22\x4d\x18",), (".lz4",)),
)


@contextmanager
def read_uncompressed(file: IO[bytes]) -> Iterator[Iterator[bytes]]:
    """Provides the file's chunks. They end only once any checksum has matched."""
    source = _Peeked(file)
    kind = None if is_header(source.start) else _format_of(source.start)
    if not kind:
        yield iter(partial(source.read, _CHUNK_BYTES), b"")
    elif kind.open:
        yield _decompress(kind.name, kind.open(source, "rb"))
    else:
        with _program(kind.name, "-dc", stdout=subprocess.PIPE) as (process, check):
            yield _pipe_through(source, process, check)


@contextmanager
def write_compressed(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    """Provides a file that compresses as the end of the name says."""
    kind = next((each for each in _FORMATS if name.lower().endswith(each.suffixes)), None)
    if not kind:
        yield file
    elif kind.open:
        with kind.open(file, "wb") as compressing:
            yield compressing
    else:
        with _program(kind.name, "-c", stdout=file) as (process, check):
            assert process.stdin
            with suppress(BrokenPipeError):  # The program says why.
                yield process.stdin
            process.stdin.close()
            check()


def looks_like_archive(start: bytes) -> bool:
    return is_header(start[:BLOCK]) or _format_of(start) is not None


def _format_of(start: bytes) -> _Format | None:
    return next((each for each in _FORMATS if start.startswith(each.starts)), None)


class _Peeked(io.RawIOBase):
    """A stream whose first block can be looked at, even if it is a pipe."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.start = file, b""
        while len(self.start) < BLOCK and (data := file.read(BLOCK - len(self.start))):
            self.start += data
        self._unread = self.start

    def read(self, size: int = -1) -> bytes:
        if not self._unread:
            return self._file.read(size)
        data, self._unread = self._unread[:size], self._unread[size:]
        return data


def _decompress(name: str, file: IO[bytes]) -> Iterator[bytes]:
    try:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")
    except EOFError:
        raise BadInput(f"the archive is cut short, within its {name} data") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise BadInput(f"the archive's {name} data cannot be read: {error}") from None


@contextmanager
def _program(
    name: str, option: str, stdout: int | IO[bytes]
) -> Iterator[tuple["subprocess.Popen[bytes]", Callable[[], None]]]:
    """Provides the process, and a function that waits for it and raises its error."""

    def check() -> None:
        if process.wait():
            errors.seek(0)
            raise BadInput(f"{name} failed: {errors.read().decode(errors='replace').strip()}")

    with tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                [name, option], bufsize=0, stdin=subprocess.PIPE, stdout=stdout, stderr=errors
            )
        except FileNotFoundError:
            raise BadInput(f"this archive needs the program {name}; install it") from None
        with process:
            try:
                yield process, check
            finally:
                process.kill()


def _pipe_through(
    source: _Peeked, process: "subprocess.Popen[bytes]", check: Callable[[], None]
) -> Iterator[bytes]:
    stdin, stdout = process.stdin, process.stdout
    assert stdin
    assert stdout

    def feed() -> None:
        # Either the program or the archive's own checks report an input that ends too early.
        with suppress(OSError, ValueError), stdin:
            while data := memoryview(source.read(_CHUNK_BYTES)):
                while data:
                    data = data[stdin.write(data) :]

    threading.Thread(target=feed, daemon=True).start()
    yield from iter(partial(stdout.read, _CHUNK_BYTES), b"")
    check()
