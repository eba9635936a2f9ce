"""Compresses a file with gzip as it is read, for the client and the agent alike."""

import zlib
from collections.abc import Iterator
from typing import IO

CHUNK_BYTES = 1024**2
GZIP_WINDOW = 16 + zlib.MAX_WBITS  # makes zlib use the format of gzip

_LEVEL = 1  # A higher level takes several times as long, and saves about a tenth.


def compressed(file: IO[bytes]) -> Iterator[bytes]:
    deflater = zlib.compressobj(_LEVEL, wbits=GZIP_WINDOW)
    while content := file.read(CHUNK_BYTES):
        if chunk := deflater.compress(content):
            yield chunk
    yield deflater.flush()


class GzipUpload:
    """The body of a request. Unlike a generator, it can be sent again from its start."""

    def __init__(self, file: IO[bytes], is_gzip: bool) -> None:
        self._file, self._is_gzip = file, is_gzip

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        if self._is_gzip:
            return iter(lambda: self._file.read(CHUNK_BYTES), b"")
        return compressed(self._file)
