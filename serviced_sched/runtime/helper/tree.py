"""The built-in tools that work on the volume's tree. Their root folder is the volume."""

import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from serviced_sched.runtime.helper import kernel
from serviced_sched.runtime.helper.wire import pack, unpack, write_all

TOP_DESCRIPTOR = 3  # The top folder, which the helper opened before any of its tools wrote.
_SECOND = 10**9
_SETTLE_TIME = 2 * _SECOND  # A later change gets a later ctime, even from a coarse clock.
_LONGEST_WRITE = 600 * _SECOND
_LARGE_FILE = 1024**2
_BLOCK = 512
_ENTRIES_PER_WRITE = 500
# These change a file's ctime at each change, even at the first write to a clean page of a mapping.
_EXT4, _XFS, _BTRFS, _F2FS = 0xEF53, 0x58465342, 0x9123683E, 0xF2F52010
_GONE = (FileNotFoundError, NotADirectoryError)


def list_tree(*options: str) -> None:
    """Prints a time, and then each entry's path, description and used bytes. A NUL ends each.

    Any later change to an entry whose ctime is below that time will show in its ctime. The time is
    0 without the option `sync`, or if the file system makes no such promise.
    """
    started, settled = time.time_ns(), 0
    if "sync" in options:
        _sync()
        if has_reliable_ctimes():
            settled = started - _SETTLE_TIME
    lines = [b"%d\0" % settled]
    for path, found in walk():
        mode = found.st_mode
        is_folder, is_file = stat.S_ISDIR(mode), stat.S_ISREG(mode)
        size = found.st_size if is_file else found.st_rdev
        if size >= _LARGE_FILE and is_file and 0 < settled - found.st_ctime_ns < _LONGEST_WRITE:
            _wait_for_writes(path)
        lines.append(
            b"%s\0%d %d %d %d %d %d %d %d %d\0%d\0"
            % (
                path,
                not is_folder and found.st_nlink > 1,
                mode,
                found.st_uid,
                found.st_gid,
                size,
                found.st_mtime_ns,
                found.st_dev,
                found.st_ino,
                found.st_ctime_ns,
                used_bytes(found),
            )
        )
        if len(lines) >= _ENTRIES_PER_WRITE:
            write_all(1, b"".join(lines))
            lines.clear()
    write_all(1, b"".join(lines))


def has_reliable_ctimes() -> bool:
    return kernel.file_system_type() in (_EXT4, _XFS, _BTRFS, _F2FS)


def used_bytes(found: os.stat_result) -> int:
    return found.st_blocks * _BLOCK


def fingerprint() -> None:
    """Prints a number that changes when any entry does."""
    states = ((found.st_ino, found.st_ctime_ns, found.st_size) for _, found in walk())
    write_all(1, b"%d" % sum(map(hash, states)))


def room() -> None:
    """Prints the bytes that are left on the file system."""
    disk = os.statvfs(".")
    write_all(1, b"%d" % (disk.f_bavail * disk.f_frsize))


def remove() -> None:
    """Deletes the paths that it reads. A folder must come after its contents."""
    for count, (path,) in enumerate(list(unpack(sys.stdin.buffer.read))):
        _remove_entry(path)
        if not count % _ENTRIES_PER_WRITE:
            write_all(1, pack())


def delete_disk(name: str, marker: str, cluster: str) -> None:
    """Deletes a disk of the top folder, unless its marker names another cluster, which it prints.

    With an empty `cluster`, the disk may be any cluster's.
    """
    with (
        suppress(FileNotFoundError),
        open(open_file(os.fsencode(marker), os.O_RDONLY), "rb") as file,
    ):
        if cluster and (owner := file.read().strip()) not in (b"", cluster.encode()):
            write_all(1, owner)
            return
    # `walk` would follow a link at its top.
    paths = [os.fsencode(name)]
    if not os.path.islink(name):
        paths = [path for path, _ in walk(paths[0])]
    for path in reversed(paths):
        _remove_entry(path)
    with suppress(FileNotFoundError):
        os.unlink(marker)


def _remove_entry(path: bytes) -> None:
    try:
        os.unlink(path)
    except IsADirectoryError:
        os.rmdir(path)


def open_file(path: bytes, flags: int) -> int:
    """Opens a path that may have become a link or a FIFO since it was listed."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _sync() -> None:
    try:
        kernel.sync_file_system(TOP_DESCRIPTOR)
    except OSError as error:
        # Linux keeps the pages that it could not write, so a comparison would find them correct.
        for path, found in walk():
            if stat.S_ISREG(found.st_mode):
                with suppress(OSError), open(open_file(path, os.O_RDONLY), "rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        raise OSError(error.errno, error.strerror, "writing to the disk") from None


def walk(top: bytes = b".") -> Iterator[tuple[bytes, os.stat_result]]:
    yield top, os.lstat(top)
    folders = [top]
    while folders:
        with suppress(*_GONE), os.scandir(folders.pop()) as entries:
            for entry in entries:
                try:
                    found = entry.stat(follow_symlinks=False)
                except _GONE:
                    continue
                yield entry.path, found
                if stat.S_ISDIR(found.st_mode):
                    folders.append(entry.path)


def _wait_for_writes(path: bytes) -> None:
    """A write sets the ctime as it begins, and may be slow. These calls wait for its end."""
    with suppress(OSError), open(open_file(path, os.O_RDONLY), "rb", buffering=0) as file:
        file.read(1)
        file.seek(0, os.SEEK_DATA)
