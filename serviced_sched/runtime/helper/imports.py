"""The built-in tools that put an unpacked archive in the place of a volume's files.

tar unpacks into a work folder inside the volume, so that only renames remain. The names in that
folder say how far an import has come, and `recover` leaves either the old files or the new ones.

    new                 tar is unpacking, and the volume is untouched
    ready, old          the volume's files are moving into `old`; they move back
    ready, replaced     they have all moved, and the new files are moving in; those carry on
"""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from serviced_sched.runtime.helper import blocks, kernel, tree
from serviced_sched.runtime.helper.wire import write_all

_TOP, _WORK = Path(), Path(".serviced-sched-import")
UNPACKED = _WORK / "new"
_READY, _OLD, _REPLACED, _LOCK = (_WORK / name for name in ("ready", "old", "replaced", "lock"))
# The options of `commit`.
REPLACE, DESCRIBED, NEW_VOLUME, FROM_MACOS = "replace", "described", "new-volume", "from-macos"

_APPLE_DOUBLE = b"\x00\x05\x16\x07"
_MAX_DEPTH = 8  # keeps a path of the longest names within the kernel's limit


def begin() -> None:
    _WORK.mkdir(0o700)
    _LOCK.touch()
    with suppress(OSError):  # The new files must not inherit what the old top folder passes on.
        os.removexattr(_WORK, "system.posix_acl_default")
    _WORK.chmod(0o700)
    UNPACKED.mkdir()


def commit(folder: str, *options: str) -> None:
    """Makes this folder of the archive the volume's contents."""
    with _locked():
        source = UNPACKED / folder
        if not all(map(_is_folder, (source, *source.parents))):
            raise LookupError(f"the unpacked archive has no folder {folder}")
        source.rename(_READY)
        if os.path.lexists(_READY / _WORK):
            (_READY / _WORK).rename(_free_name(_READY / _WORK))
        if FROM_MACOS in options:
            _remove_apple_doubles()
        if DESCRIBED not in options:
            blocks.copy_attributes(_TOP, _READY)
            if NEW_VOLUME in options:
                _take_owner_of_contents()
        kernel.sync_file_system(tree.TOP_DESCRIPTOR)
        if _entries(_TOP) and REPLACE not in options:
            raise LookupError("something wrote to the volume during the import")
        _OLD.mkdir()
        _move_entries(_TOP, _OLD)
        _OLD.rename(_REPLACED)
        _sync(_WORK)
        _settle()


def recover() -> None:
    """Ends any earlier import. Prints 1 if the volume then holds files, and otherwise 0."""
    if _is_folder(_WORK):
        with _locked():
            _settle()
    write_all(1, b"%d" % bool(_entries(_TOP)))


@contextmanager
def _locked() -> Iterator[None]:
    """On a shared datastore, another host may recover the disk while this one commits."""
    if not _LOCK.exists():
        yield
        return
    with _LOCK.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _settle() -> None:
    modified = None
    if _is_folder(_OLD):
        _move_entries(_OLD, _TOP)
    elif _is_folder(_REPLACED) and _is_folder(_READY):
        modified = _READY.stat().st_mtime_ns
        _move_entries(_READY, _TOP)
        blocks.copy_attributes(_READY, _TOP)
        _READY.rmdir()
        _sync(_WORK)
    if _is_folder(UNPACKED):  # No commit must find it half deleted.
        UNPACKED.rename(_free_name(_WORK / "discarded"))
    while names := _entries(_WORK):
        for name in names:
            _delete(_WORK / name, 0)
    _WORK.rmdir()
    if modified is not None:
        os.utime(_TOP, ns=(modified, modified))
    _sync(_TOP)


def _move_entries(source: Path, target: Path) -> None:
    """Overwrites nothing. A name is taken only if a running service has created it meanwhile."""
    for name in _entries(source):
        if os.path.lexists(target / name):
            (target / name).rename(_free_name(target / f"{name[:50]}.conflict"))
        (source / name).rename(target / name)
    _sync(target)
    _sync(source)


def _delete(path: Path, depth: int) -> None:
    """Moves a deep folder up into the work folder instead, so that no tree is too deep."""
    if not _is_folder(path):
        path.unlink()
    elif depth == _MAX_DEPTH:
        path.rename(_free_name(_WORK / f"deep-{path.lstat().st_ino}"))
    else:
        for entry in path.iterdir():
            _delete(entry, depth + 1)
        path.rmdir()


def _remove_apple_doubles() -> None:
    """The tar of macOS adds a file `._NAME` for each file that has attributes."""
    for name, found in tree.walk(bytes(_READY)):
        path = Path(os.fsdecode(name))
        if path.name.startswith("._") and stat.S_ISREG(found.st_mode):
            with path.open("rb") as file:
                if file.read(len(_APPLE_DOUBLE)) != _APPLE_DOUBLE:
                    continue
            parent = path.parent.stat()
            path.unlink()
            os.utime(path.parent, ns=(parent.st_atime_ns, parent.st_mtime_ns))


def _take_owner_of_contents() -> None:
    """Docker gives a volume the owner of the image's folder only while the volume is empty."""
    owners = {(found.st_uid, found.st_gid) for found in map(Path.lstat, _READY.iterdir())}
    if len(owners) == 1:
        os.chown(_READY, *owners.pop())


def _entries(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path != _WORK]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _free_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}-{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
