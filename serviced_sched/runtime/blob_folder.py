"""The blobs on one host: a folder for each app, with a gzip file for each blob."""

import gzip
import hashlib
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Self

from serviced_sched.model import limits
from serviced_sched.model.artifacts import Blob
from serviced_sched.model.builds import short_digest
from serviced_sched.model.errors import BadInput, Blocked, NotFound
from serviced_sched.model.gzip_stream import CHUNK_BYTES, GZIP_WINDOW, compressed
from serviced_sched.model.units import format_size
from serviced_sched.runtime.data_folders import sync_folders

# A blob that nothing uses stays for this long, so that the `apply` that it was sent for finds it.
UNUSED_SECONDS = 3600.0
UP_FOLDER = "up"  # The hosts of `up` share this one, instead of each having its own.

_SUFFIX, _PARTIAL = ".gz", ".partial"
_ABANDONED_SECONDS = 300.0  # longer than any transfer may stall
_MIN_RESERVE, _MAX_RESERVE, _RESERVE_SHARE = 256 * 1024**2, 5 * 1024**3, 0.1


class DamagedBlob(BadInput):
    """The content does not have the blob's digest."""


class BlobFolder:
    """Any thread may call any method. A blob appears only once it is whole and verified."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of_agent(cls, data_dir: Path, name: str) -> Self:
        """The parent has a fixed name, so that a disk of its own can be mounted there."""
        return cls(data_dir / "blobs" / name)

    def belongs_to_another_user(self) -> bool:
        """Blobs are private to the user who writes them, so the agent could not read this one's."""
        data_dir = self.path.parents[1]
        return data_dir.exists() and data_dir.stat().st_uid != os.geteuid()

    def sizes(self, blobs: Sequence[Blob], *, keep: bool = False) -> list[int]:
        """Returns each blob's size, or 0 if it is missing. `keep` makes them count as just sent."""
        return [self._size(self._file(blob), keep) for blob in blobs]

    def open_compressed(self, blob: Blob) -> IO[bytes]:
        try:
            return self._file(blob).open("rb")
        except FileNotFoundError:
            raise NotFound(f"blob {short_digest(blob.digest)} is not on this host") from None

    @contextmanager
    def open(self, blob: Blob) -> Iterator[gzip.GzipFile]:
        """Opens the blob's uncompressed content. Raises NotFound."""
        with self.open_compressed(blob) as file, gzip.GzipFile(fileobj=file) as content:
            yield content

    @contextmanager
    def read(self, blob: Blob) -> Iterator[Iterator[bytes]]:
        with self.open_compressed(blob) as file:
            yield iter(partial(file.read, CHUNK_BYTES), b"")

    def add(self, blob: Blob, uncompressed: IO[bytes]) -> None:
        if not self.sizes([blob], keep=True)[0]:
            self.write(blob, compressed(uncompressed))

    def write(self, blob: Blob, chunks: Iterable[bytes]) -> int:
        """Stores a compressed blob, and returns its size."""
        with self.receiving(blob) as incoming:
            for chunk in chunks:
                incoming.write(chunk)
            return incoming.store()

    @contextmanager
    def receiving(self, blob: Blob, *, is_urgent: bool = False) -> Iterator["IncomingBlob"]:
        """Provides a file that is deleted when the context ends, unless it has been stored.

        `is_urgent` says that an instance waits for it, so it may use most of the disk's reserve.
        """
        target = self._file(blob)
        with _explaining_disk_errors(self.path):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(_PARTIAL, dir=self.path)
        try:
            with os.fdopen(descriptor, "w+b") as file:
                yield IncomingBlob(blob, file, Path(name), target, is_urgent)
        finally:
            Path(name).unlink(missing_ok=True)

    @contextmanager
    def spool(self, chunks: Iterable[bytes]) -> Iterator[IO[bytes]]:
        """Provides the chunks as a temporary file, which an instance waits for."""
        with _explaining_disk_errors(self.path):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=self.path)  # noqa: SIM115
        with file:
            for chunk in chunks:
                _write_within_reserve(file, chunk, self.path, is_urgent=True)
            file.seek(0)
            yield file

    def verify(self, blob: Blob) -> bool:
        """Returns whether the blob is here and whole. A damaged one is deleted, to be replaced."""
        check = _DigestCheck(blob)
        try:
            with self.read(blob) as chunks:
                for chunk in chunks:
                    check.add(chunk)
            check.finish()
        except NotFound:
            return False
        except BadInput:
            self._file(blob).unlink(missing_ok=True)
            return False
        return True

    def old_blobs(self) -> list[Blob]:
        """Returns the blobs that may be deleted if nothing uses them."""
        files = (file for file in self.path.glob(f"*/*{_SUFFIX}") if _age(file) > UNUSED_SECONDS)
        return [Blob(file.parent.name, f"sha256:{file.stem}") for file in files]

    def remove_old(self, blobs: Iterable[Blob]) -> None:
        """Deletes the blobs, apart from any that an upload has asked for in the meantime."""
        for file in map(self._file, blobs):
            if _age(file) > UNUSED_SECONDS:
                file.unlink(missing_ok=True)

    def remove_abandoned(self) -> None:
        """Deletes what an agent was receiving when it was killed."""
        for file in self.path.glob(f"*{_PARTIAL}"):
            if _age(file) > _ABANDONED_SECONDS:
                file.unlink(missing_ok=True)

    def _file(self, blob: Blob) -> Path:
        return self.path / blob.checked().app / (blob.digest.partition(":")[2] + _SUFFIX)

    def _size(self, file: Path, keep: bool) -> int:
        try:
            if keep:
                os.utime(file)
            return file.stat().st_size
        except FileNotFoundError:
            return 0


class IncomingBlob:
    """A blob that is being received."""

    def __init__(
        self, blob: Blob, file: IO[bytes], path: Path, target: Path, is_urgent: bool
    ) -> None:
        self._is_urgent = is_urgent
        self._blob, self._file, self._path, self._target = blob, file, path, target
        self._check = _DigestCheck(blob)

    @property
    def size(self) -> int:
        return self._check.received

    def restart(self) -> None:
        """Drops what has been written, so that the blob can come from another host."""
        self._check = _DigestCheck(self._blob)
        self._file.seek(0)
        self._file.truncate()

    def write(self, chunk: bytes) -> None:
        """Raises BadInput for bad or oversized content, and Blocked if the disk is too full."""
        self._check.add(chunk)
        _write_within_reserve(self._file, chunk, self._path.parent, is_urgent=self._is_urgent)

    def verified(self) -> IO[bytes]:
        """Returns the file, for reading from its start. Raises DamagedBlob."""
        self._check.finish()
        self._file.seek(0)
        return self._file

    def store(self) -> int:
        """Makes the blob a lasting part of the folder. Returns its size."""
        file, folder = self.verified(), self._target.parent
        with _explaining_disk_errors(folder):
            folder.mkdir(mode=0o700, exist_ok=True)
            others = [each for each in os.scandir(folder) if each.name != self._target.name]
            where = f"what app {self._blob.app} has stored"
            limits.APP_BLOBS.check(len(others) + 1, where)
            limits.APP_BLOBS_SIZE.check(self.size + sum(map(_size_of, others)), where)
            os.fsync(file.fileno())
            self._path.replace(self._target)
            sync_folders(folder, folder.parent)
        return self.size


def _write_within_reserve(file: IO[bytes], chunk: bytes, folder: Path, *, is_urgent: bool) -> None:
    with _explaining_disk_errors(folder):
        disk = shutil.disk_usage(folder)
        reserve = _MIN_RESERVE if is_urgent else reserve_of(disk.used + disk.free)
        if disk.free - len(chunk) < reserve:
            raise Blocked(
                f"the disk of {folder} is too full: images and files must leave "
                f"{format_size(reserve)} of it free; make room there"
            )
        file.write(chunk)
        file.flush()


def reserve_of(disk_size: int) -> int:
    """Returns how much of a disk blobs leave free, since ZooKeeper stops when it cannot write."""
    return min(max(int(disk_size * _RESERVE_SHARE), _MIN_RESERVE), _MAX_RESERVE)


class _DigestCheck:
    """Hashes the content of a gzip stream, a little at a time however far it expands."""

    def __init__(self, blob: Blob) -> None:
        self._digest, self._name = blob.digest, f"blob {short_digest(blob.digest)}"
        self._hash, self._inflater = hashlib.sha256(), zlib.decompressobj(GZIP_WINDOW)
        self.received = self._expanded = 0

    def add(self, data: bytes) -> None:
        self.received += len(data)
        while data:
            if self._inflater.eof:  # A gzip file may have several members.
                self._inflater = zlib.decompressobj(GZIP_WINDOW)
            try:
                content = self._inflater.decompress(data, CHUNK_BYTES)
            except zlib.error:
                raise DamagedBlob(f"{self._name} is not valid gzip data") from None
            self._hash.update(content)
            self._expanded += len(content)
            limits.BLOB_SIZE.check(max(self.received, self._expanded), self._name)
            inflater = self._inflater
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail

    def finish(self) -> None:
        if not self._inflater.eof:
            raise DamagedBlob(f"{self._name} was cut short")
        if f"sha256:{self._hash.hexdigest()}" != self._digest:
            raise DamagedBlob(f"the content of {self._name} does not have that digest")


@contextmanager
def _explaining_disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Blocked(f"cannot write to {folder}: {error.strerror}") from error


def _age(file: Path) -> float:
    with suppress(FileNotFoundError):
        return time.time() - file.stat().st_mtime
    return 0.0


def _size_of(file: os.DirEntry[str]) -> int:
    with suppress(FileNotFoundError):
        return file.stat().st_size
    return 0
