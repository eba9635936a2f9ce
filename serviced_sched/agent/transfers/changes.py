"""Decides from listings what a round must do, and what it has achieved. It does no I/O.

An entry's description holds its inode and its ctime, which no program can set. So an entry needs no
work if the descriptions on both hosts are those of a moment when the two were known to be the same.
Size and mtime alone prove nothing: every other file that both hosts have is compared by content.
"""

import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from posixpath import dirname
from typing import NamedTuple

from serviced_sched.runtime.helper.blocks import MAX_BLOCK_BYTES, MIN_BLOCK_BYTES

TOP = b"."
LARGE_FILE = 1024**2
_MAX_BLOCKS = 2**21  # Their digests take 32 MiB.

Matches = Mapping[bytes, bytes]  # a description on the source, and that of its copy on the target


class Entry(NamedTuple):
    """A description, as the helper's `list` prints it."""

    has_links: int
    mode: int
    user: int
    group: int
    size: int  # of a regular file; for a device, its number
    mtime: int
    device: int
    number: int
    ctime: int

    @property
    def inode(self) -> bytes:
        return b"%d %d" % (self.device, self.number)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


class Listing(NamedTuple):
    descriptions: dict[bytes, bytes]  # by path
    used: list[int]  # each entry's bytes on disk, in the same order
    may_have_links: bool
    settled: int  # A change to an entry whose ctime is below this would have changed that ctime.

    @classmethod
    def parse(cls, output: bytes) -> "Listing":
        fields = output.split(b"\0")
        paths, used = fields[1:-1:3], list(map(int, fields[3::3]))
        descriptions = dict(zip(paths, fields[2::3], strict=True))
        if len(descriptions) < len(paths):  # A folder that is changing may list a name twice.
            used = list(dict(zip(paths, used, strict=True)).values())
        return cls(descriptions, used, b"\x001 " in output, int(fields[0]))

    def entry(self, path: bytes) -> Entry:
        return Entry._make(map(int, self.descriptions[path].split()))

    def link_groups(self) -> set[frozenset[bytes]]:
        groups = defaultdict(list)
        for path, description in self.descriptions.items() if self.may_have_links else ():
            if description.startswith(b"1"):
                groups[self.entry(path).inode].append(path)
        return {frozenset(paths) for paths in groups.values() if len(paths) > 1}

    def large_files(self) -> list[bytes]:
        pairs = zip(self.descriptions, self.used, strict=True)
        return [path for path, used in pairs if used >= LARGE_FILE and self.entry(path).is_file]


class Changes(NamedTuple):
    """The steps of one round, in their order."""

    remove: list[bytes]
    copy: list[bytes]  # by rsync
    update: list[bytes]  # files that both hosts have, with one path for each inode
    fill: list[bytes]  # sparse files that the target lacks; rsync would send their holes as zeros
    folders: list[bytes]  # whose attributes are set last
    kept: dict[bytes, bytes]  # the matches that these steps leave true
    kept_bytes: int


def find_changes(source: Listing, target: Listing, matches: Matches) -> Changes:
    relinked = _relinked(source, target)
    remove = list(target.descriptions.keys() - source.descriptions.keys())
    copy, fill, folders = list[bytes](), list[bytes](), set[bytes]()
    update, kept, kept_bytes = {}, {}, 0
    for (path, ours), used in zip(source.descriptions.items(), source.used, strict=True):
        theirs = None if path in relinked else target.descriptions.get(path)
        if theirs and matches.get(ours) == theirs:
            kept_bytes += 0 if ours in kept else used
            kept[ours] = theirs
            continue
        entry = source.entry(path)
        if is_folder := stat.S_ISDIR(entry.mode):
            folders.add(path)
        is_same_kind = theirs and stat.S_IFMT(target.entry(path).mode) == stat.S_IFMT(entry.mode)
        if is_same_kind and entry.is_file:
            update[theirs] = path
        elif not (is_same_kind and is_folder):
            if path in target.descriptions:
                remove.append(path)
            is_sparse = entry.is_file and entry.size >= max(LARGE_FILE, 2 * used)
            (fill if is_sparse and not entry.has_links else copy).append(path)
    for parent in set(map(dirname, (*remove, *copy, *fill))) & source.descriptions.keys():
        if stat.S_ISDIR(source.entry(parent).mode):  # These steps change its mtime.
            folders.add(parent)
            kept.pop(source.descriptions[parent], None)
    remove.sort(reverse=True)
    return Changes(remove, copy, list(update.values()), fill, sorted(folders), kept, kept_bytes)


def block_size_for(source: Listing) -> int:
    """Small blocks make a round send less, and large ones make the digests take less memory."""
    total, size = sum(source.entry(path).size for path in source.large_files()), MIN_BLOCK_BYTES
    while size < MAX_BLOCK_BYTES and total > size * _MAX_BLOCKS:
        size *= 2
    return size


def undisturbed(paths: Iterable[bytes], before: Listing, after: Listing) -> list[bytes]:
    """Returns the paths that have named the same, unchanged entry between the two listings.

    A folder may have been swapped for another and back. That changes both it and its parent.
    """
    has_moved = {TOP: False}

    def may_have_changed(folder: bytes) -> bool:
        is_same = before.descriptions[folder] == after.descriptions.get(folder)
        return not is_same or before.entry(folder).ctime >= before.settled

    def may_have_moved(folder: bytes) -> bool:
        unknown = []
        while folder not in has_moved:
            unknown.append(folder)
            folder = dirname(folder)
        for each in reversed(unknown):
            is_suspect = may_have_changed(each) and may_have_changed(folder)
            has_moved[each], folder = has_moved[folder] or is_suspect, each
        return has_moved[folder]

    return [
        path
        for path in paths
        if before.descriptions[path] == after.descriptions.get(path)
        and not may_have_moved(dirname(path) or TOP)
    ]


def unlike(paths: Iterable[bytes], source: Listing, target: Listing) -> list[bytes]:
    """Returns those that the target lacks, or has with another kind, mode, owner, size or mtime."""
    ours, theirs = source.descriptions, target.descriptions
    return [p for p in paths if ours[p].split()[1:6] != theirs.get(p, b"").split()[1:6]]


def new_matches(sent: Collection[bytes], source: Listing, target: Listing) -> dict[bytes, bytes]:
    """`sent` were read whole after the source's listing, and the target's is of the result."""
    if not source.settled:
        return {}
    device, matches = source.entry(TOP).device, {}
    for path in set(sent).difference(unlike(sent, source, target)):
        entry = source.entry(path)
        # Another file system may be mounted within the volume, and `settled` is not about that.
        if entry.ctime < source.settled and entry.device == device:
            matches[source.descriptions[path]] = target.descriptions[path]
    return matches


def differences(source: Listing, target: Listing, matches: Matches) -> list[bytes]:
    """Returns each path in which the listings differ, or whose match no longer holds."""
    ours, theirs = source.descriptions, target.descriptions
    unsure = [path for path, each in ours.items() if matches.get(each, 0) != theirs.get(path)]
    # rsync may set the attributes of the folders above a new file again.
    touched = (p for p in unsure if ours[p] in matches and not stat.S_ISDIR(source.entry(p).mode))
    extra = theirs.keys() - ours.keys()
    return [*unlike(unsure, source, target), *touched, *extra, *_relinked(source, target)]


def _relinked(source: Listing, target: Listing) -> set[bytes]:
    return {path for group in source.link_groups() ^ target.link_groups() for path in group}
