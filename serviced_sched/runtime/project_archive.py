"""The archive in which a project's file or folder travels to the hosts.

It is a tar file whose first member, `files`, is the file or the folder itself. Its bytes depend
only on what a container could tell apart, so a new checkout of the same files has the same digest.
"""

import os
import stat
import tarfile
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from serviced_sched.model import limits
from serviced_sched.model.limits import Allowance
from serviced_sched.runtime.interface import RuntimeFailure

_ROOT = "files"
_KINDS = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
}
# The mount is read-only, and the bits for writing differ with each user's umask.
_KEPT_MODE = 0o755
_CHUNK_SIZE = 1024**2


class Member(NamedTuple):
    path: Path
    header: tarfile.TarInfo


class MountPoint(NamedTuple):
    """A place within the folder where the container mounts something else."""

    path: PurePosixPath  # relative to the folder
    is_folder: bool


def list_members(root: Path, where: str) -> list[Member]:
    """Lists a file or a folder without reading any content, and never follows a link in it.

    Raises OSError, ValueError for a file that cannot be copied, and BadInput past a limit.
    """
    members, allowance, waiting = [], Allowance(), [(root, _ROOT)]
    while waiting:
        path, name = waiting.pop()
        members.append(Member(path, header := _describe(path, name)))
        allowance.spend(limits.PROJECT_FILES_SIZE, header.size, where)
        if header.isdir():
            children = sorted(path.iterdir(), reverse=True)
            allowance.spend(limits.PROJECT_FILES, len(children), where)
            waiting += ((child, f"{name}/{child.name}") for child in children)
    return members


def write_archive(members: Sequence[Member], output: IO[bytes]) -> None:
    with tarfile.open(fileobj=output, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path, header in members:
            if not header.isfile():
                archive.addfile(header)
                continue
            with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                if os.fstat(file.fileno()).st_size != header.size:
                    raise ValueError(f"{path} changed while it was read; try again")
                archive.addfile(header, file)


def _describe(path: Path, name: str) -> tarfile.TarInfo:
    status, header = path.lstat(), tarfile.TarInfo(name)
    if (kind := _KINDS.get(stat.S_IFMT(status.st_mode))) is None:
        raise ValueError(
            f"{path} is a socket, a pipe or a device, which cannot be sent; "
            "remove it, or set `send: false` on the mount to use the host's path"
        )
    header.type = kind
    if header.issym():
        header.linkname, header.mode = os.readlink(path), 0o777  # noqa: PTH115 (keeps it as typed)
        return header
    header.mode = status.st_mode & _KEPT_MODE
    header.size = status.st_size if header.isfile() else 0
    # The owner matters only to a file that not everyone may use, such as a private key.
    if header.mode >> 6 & 0o5 != header.mode & 0o5:
        header.uid, header.gid = status.st_uid, status.st_gid
    return header


def stream_for_docker(
    file: IO[bytes], name: str, mount_points: Collection[MountPoint]
) -> Iterator[bytes]:
    """Yields the archive with `name` as its first member, for Docker to unpack.

    Anyone who may deploy can upload any bytes, and the host then mounts that member. So nothing may
    be written through a link, and the member itself must not be one.
    """
    kinds: dict[PurePosixPath, bytes] = {}
    try:
        with tarfile.open(fileobj=file, mode="r|") as archive:
            for member in archive:
                yield _header_bytes(_checked(member, kinds), name)
                if member.isfile() and (content := archive.extractfile(member)):
                    while chunk := content.read(_CHUNK_SIZE):
                        yield chunk
                    yield bytes(-member.size % tarfile.BLOCKSIZE)
        if not kinds:
            raise tarfile.ReadError("it is empty")
    except tarfile.TarError as error:
        raise RuntimeFailure(f"the archive of a mounted path is damaged: {error}") from error
    for header in _missing_mount_points(mount_points, kinds):
        yield _header_bytes(header, name)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _checked(member: tarfile.TarInfo, kinds: dict[PurePosixPath, bytes]) -> tarfile.TarInfo:
    """Returns a header with only the member's harmless parts, and notes the member in `kinds`."""
    path = PurePosixPath(member.name)
    if kinds:
        is_in_place = kinds.get(path.parent) == tarfile.DIRTYPE and path.name != ".."
    else:
        is_in_place = member.name == _ROOT and not member.issym()
    if not is_in_place or path in kinds or member.type not in _KINDS.values():
        raise tarfile.ReadError("a member is out of place, or of a kind that is never sent")
    if len(kinds) > limits.PROJECT_FILES.most:
        raise tarfile.ReadError("it has too many members")
    kinds[path] = member.type
    header = tarfile.TarInfo(str(path))
    header.type, header.linkname, header.mode = member.type, member.linkname, member.mode & 0o777
    header.uid, header.gid = member.uid, member.gid
    header.size = member.size if member.isfile() else 0
    return header


def _missing_mount_points(
    mount_points: Collection[MountPoint], kinds: dict[PurePosixPath, bytes]
) -> Iterator[tarfile.TarInfo]:
    """Docker cannot create a mount point within a read-only mount, so the copy must have it."""
    for point in sorted(mount_points):
        full = _ROOT / point.path
        for path in (*reversed(full.parents), full):
            if path not in kinds and kinds.get(path.parent) == tarfile.DIRTYPE:
                header = tarfile.TarInfo(str(path))
                if point.is_folder or path != full:
                    header.type, header.mode = tarfile.DIRTYPE, 0o755
                kinds[path] = header.type
                yield header


def _header_bytes(header: tarfile.TarInfo, name: str) -> bytes:
    header.name = name + header.name.removeprefix(_ROOT)
    # Web servers and Python tell a changed file by its time, so it cannot be a constant.
    header.mtime = int(time.time())
    return header.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")


def holds_folder(file: IO[bytes]) -> bool:
    try:
        with tarfile.open(fileobj=file, mode="r|") as archive:
            first = archive.next()
    except tarfile.TarError as error:
        raise RuntimeFailure(f"the archive of a mounted path is damaged: {error}") from error
    return bool(first and first.isdir())
