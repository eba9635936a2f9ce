"""The built-in tools that compare and update files in place. Their root folder is the volume.

rsync's own comparison reads a changed file once on the source and twice on the target, on one core.
With these tools the sender keeps the digests of the target's blocks from round to round, so that a
final round reads a changed file only on the source, and on several cores.
"""

import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from serviced_sched.runtime.helper import kernel
from serviced_sched.runtime.helper.tree import open_file
from serviced_sched.runtime.helper.wire import pack, unpack, write_all

DIGEST_BYTES = 16
MIN_BLOCK_BYTES, MAX_BLOCK_BYTES = 16 * 1024, 4 * 1024**2
# The kinds of record that `diff` prints. `digest` prints the first, and `patch` reads the others.
DIGESTS, BLOCK, ATTRIBUTES = b"digests", b"block", b"attributes"
# What `diff` is asked for: a file's blocks and attributes, only an entry's attributes, or those
# only if it has extended attributes.
CONTENT, METADATA, EXTENDED = b"content", b"metadata", b"extended"

_ZEROS, _ZERO_DIGEST = bytes(MAX_BLOCK_BYTES), bytes(DIGEST_BYTES)
_PAGE = 4096
_MAX_WORKERS = 8
_ENTRIES_PER_SIGN_OF_LIFE = 500
_HOST_SPECIFIC = b"security.selinux"
# The path has been removed, or replaced by another kind of entry.
_CHANGED = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENXIO, errno.ENODATA)


class _Request(NamedTuple):
    what: bytes
    path: bytes
    inode: bytes  # as it was listed; if empty, any regular file will do
    size: int
    digests: bytes  # of the target's blocks; a missing one stands for zeros


def digest(block_size: str) -> None:
    """Prints the digests of the blocks of the requested files."""
    _in_stripes(_read_requests(), int(block_size), sends_blocks=False)


def diff(block_size: str) -> None:
    """Prints the requested files' digests and changed blocks, and then each entry's attributes.

    It leaves out what is no longer the inode that was listed.
    """
    requests = _read_requests()
    _in_stripes([r for r in requests if r.what == CONTENT], int(block_size), sends_blocks=True)
    for count, request in enumerate(requests):
        with _unless_changed(request.path):
            write_all(1, _attributes(request))
        if not count % _ENTRIES_PER_SIGN_OF_LIFE:
            write_all(1, pack())


def patch() -> None:
    """Applies the blocks and attributes that `diff` has printed.

    It skips an entry that rsync has left out or made of another kind, as the source had changed.
    """
    for kind, path, *fields in unpack(sys.stdin.buffer.read):
        with _unless_changed(path):
            if kind == BLOCK:
                _write_block(path, *fields)
            else:
                _set_attributes(path, *fields)


def copy_attributes(source: Path, target: Path) -> None:
    """Gives the target the source's owner, mode, time and extended attributes."""
    found, extended = source.lstat(), _extended_attributes(bytes(source))
    numbers = b"-1 %d %d %d %d" % (found.st_mode, found.st_uid, found.st_gid, found.st_mtime_ns)
    _set_attributes(bytes(target), numbers, *(x for pair in extended.items() for x in pair))


def read_stripe(path: bytes, share: float) -> int:
    """Reads and hashes the data that begins at this share of a file. Returns how much it read."""
    if not stat.S_ISREG(os.lstat(path).st_mode):
        return 0
    with open(open_file(path, os.O_RDONLY), "rb", buffering=0) as file:
        size = os.fstat(descriptor := file.fileno()).st_size
        wanted = int(size * share) // MAX_BLOCK_BYTES * MAX_BLOCK_BYTES
        if (start := _next_data(descriptor, wanted, size)) == size:  # The rest is a hole.
            start = _next_data(descriptor, 0, size)
        total, end = 0, min(start + MAX_BLOCK_BYTES, size)
        for offset in range(start, end, MIN_BLOCK_BYTES):
            _digest_of(block := os.pread(descriptor, MIN_BLOCK_BYTES, offset))
            total += len(block)
    return total


def worker_count() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_WORKERS)


def _read_requests() -> list[_Request]:
    return [
        _Request(what, path, inode, int(size), digests)
        for what, path, inode, size, digests in unpack(sys.stdin.buffer.read)
    ]


@contextmanager
def _unless_changed(path: bytes) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _CHANGED:
            raise OSError(error.errno, error.strerror, path) from None


def _is_listed(found: os.stat_result, request: _Request) -> bool:
    if not request.inode:
        return stat.S_ISREG(found.st_mode)
    return b"%d %d" % (found.st_dev, found.st_ino) == request.inode


def _digest_of(block: bytes) -> bytes:
    return _ZERO_DIGEST if _ZEROS.startswith(block) else sha256(block).digest()[:DIGEST_BYTES]


def _in_stripes(requests: list[_Request], block_size: int, *, sends_blocks: bool) -> None:
    stripes = [(each, start) for each in requests for start in range(0, each.size, MAX_BLOCK_BYTES)]

    def compare(number: int) -> bytes:
        request, start = stripes[number]
        with _unless_changed(request.path):
            if _is_listed(os.lstat(request.path), request):  # Nothing else is even opened.
                return _compare_stripe(request, start, block_size, sends_blocks)
        return pack()

    for result in _map_in_processes(compare, len(stripes)):
        write_all(1, result)


def _compare_stripe(request: _Request, start: int, block_size: int, sends_blocks: bool) -> bytes:
    path, end = request.path, min(start + MAX_BLOCK_BYTES, request.size)
    records, digests = [], []
    with open(open_file(path, os.O_RDONLY), "rb", buffering=0) as file:
        if not _is_listed(os.fstat(descriptor := file.fileno()), request):
            return pack()
        first_data = _next_data(descriptor, start, end)
        for offset in range(start, end, block_size):
            length, block, found = min(block_size, end - offset), b"", _ZERO_DIGEST
            if offset + length > first_data:
                block = os.pread(descriptor, length, offset).ljust(length, b"\0")
                found = _digest_of(block)
            digests.append(found)
            index = offset // block_size * DIGEST_BYTES
            known = request.digests[index : index + DIGEST_BYTES] or _ZERO_DIGEST
            if sends_blocks and found != known:
                data = b"" if found == _ZERO_DIGEST else block
                records.append(pack(BLOCK, path, b"%d %d" % (offset, length), found, data))
    return b"".join((*records, pack(DIGESTS, path, b"".join(digests))))


def _next_data(descriptor: int, start: int, end: int) -> int:
    try:
        return os.lseek(descriptor, start, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return end


def _map_in_processes(function: Callable[[int], bytes], count: int) -> Iterator[bytes]:
    """Yields the results for 0 to `count`, in order. Threads would wait for each other too much."""
    workers, results = min(count, worker_count()), []
    for worker in range(workers):
        reader, writer = kernel.large_pipe()
        if not os.fork():
            # An error ends this child in the same way as it would end its parent.
            os.close(reader)
            for number in range(worker, count, workers):
                write_all(writer, pack(function(number)))
            os._exit(0)
        os.close(writer)
        results.append(unpack(open(reader, "rb").read))  # noqa: SIM115 (the process ends soon)
    for _, source in zip(range(count), cycle(results)):
        if not (record := next(source, None)):
            raise EOFError("a part of the comparison failed")
        yield record[0]


def _attributes(request: _Request) -> bytes:
    extended = _extended_attributes(request.path)
    if request.what == EXTENDED and not extended:
        return b""
    if not _is_listed(found := os.lstat(request.path), request):
        return b""
    size = request.size if request.what == CONTENT else -1
    numbers = b"%d %d %d %d %d" % (
        size,
        found.st_mode,
        found.st_uid,
        found.st_gid,
        found.st_mtime_ns,
    )
    return pack(ATTRIBUTES, request.path, numbers, *(x for pair in extended.items() for x in pair))


def _extended_attributes(path: bytes) -> dict[bytes, bytes]:
    """Returns them by name. ACLs are among them."""
    try:
        names = set(map(os.fsencode, os.listxattr(path, follow_symlinks=False)))
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return {}
    return {n: os.getxattr(path, n, follow_symlinks=False) for n in names - {_HOST_SPECIFIC}}


@contextmanager
def _writing(path: bytes) -> Iterator[int]:
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(os.lstat(path).st_mode):
            raise IsADirectoryError(errno.EISDIR, "not a regular file")
    with open(open_file(path, os.O_RDWR | os.O_CREAT), "r+b", buffering=0) as file:
        yield file.fileno()


def _write_block(path: bytes, place: bytes, wanted: bytes, data: bytes) -> None:
    offset, length = map(int, place.split())
    with _writing(path) as descriptor:
        pages = [data[start : start + _PAGE] for start in range(0, length, _PAGE)]
        if any(map(_ZEROS.startswith, pages)):
            _write_sparsely(descriptor, offset, length, pages)
        else:
            _write_at(descriptor, offset, data)
        if _digest_of(os.pread(descriptor, length, offset).ljust(length, b"\0")) != wanted:
            raise OSError(errno.EIO, "a block differs from what was sent")


def _write_sparsely(descriptor: int, offset: int, length: int, pages: Sequence[bytes]) -> None:
    try:
        kernel.punch_hole(descriptor, offset, length)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        _write_at(descriptor, offset, _ZEROS[:length])
    for number, page in enumerate(pages):
        if not _ZEROS.startswith(page):
            _write_at(descriptor, offset + number * _PAGE, page)


def _write_at(descriptor: int, offset: int, data: bytes) -> None:
    os.lseek(descriptor, offset, os.SEEK_SET)
    write_all(descriptor, data)


def _set_attributes(path: bytes, numbers: bytes, *extended: bytes) -> None:
    size, mode, user, group, mtime = map(int, numbers.split())
    if size >= 0:
        with _writing(path) as descriptor:
            os.ftruncate(descriptor, size)
    found = os.lstat(path)
    if stat.S_IFMT(found.st_mode) != stat.S_IFMT(mode):
        return
    # The order matters: a new owner clears file capabilities and set-id bits.
    if (found.st_uid, found.st_gid) != (user, group):
        os.lchown(path, user, group)
    wanted = dict(zip(extended[::2], extended[1::2], strict=True))
    present = _extended_attributes(path)
    for name in present.keys() - wanted.keys():
        os.removexattr(path, name, follow_symlinks=False)
    for name, value in wanted.items() - present.items():
        os.setxattr(path, name, value, follow_symlinks=False)
    if not stat.S_ISLNK(mode):
        os.chmod(path, stat.S_IMODE(mode))
    os.utime(path, ns=(found.st_atime_ns, mtime), follow_symlinks=False)
