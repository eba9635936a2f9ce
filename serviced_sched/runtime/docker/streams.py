"""Reading Docker's streams without being held by a silent one."""

import queue
import struct
import threading
from collections.abc import Generator, Iterator
from contextlib import suppress

from docker.errors import DockerException
from docker.types.daemon import CancellableStream
from requests import Response

_FRAME_HEADER = struct.Struct(">4xL")
_CHUNKS_AHEAD = 64


def frames(response: Response) -> Iterator[bytes]:
    """The payloads of a response that interleaves stdout and stderr."""
    while len(header := response.raw.read(_FRAME_HEADER.size)) == _FRAME_HEADER.size:
        (size,) = _FRAME_HEADER.unpack(header)
        yield response.raw.read(size)


def with_heartbeat(
    stream: "CancellableStream[bytes]", interval: float
) -> Generator[bytes, None, None]:
    """The stream's chunks, and an empty one after each silent interval. Closing this ends it."""
    chunks: queue.Queue[bytes | Exception | None] = queue.Queue(_CHUNKS_AHEAD)
    abandoned = threading.Event()

    def read() -> None:
        try:
            for chunk in stream:
                chunks.put(chunk)
                if abandoned.is_set():
                    return
            chunks.put(None)
        except Exception as error:
            chunks.put(error)

    threading.Thread(target=read, name="docker-stream", daemon=True).start()
    try:
        while True:
            try:
                item = chunks.get(timeout=interval)
            except queue.Empty:
                item = b""
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        abandoned.set()
        # AttributeError: the SDK reaches for a socket that the reader has just seen closed.
        with suppress(OSError, AttributeError, DockerException):
            stream.close()
        while not chunks.empty():  # frees a reader that waits for room
            chunks.get()
