"""Follows the headers of a tar archive as it streams past. It unpacks nothing.

GNU tar takes an archive that is cut between two files for a whole one, and reports most other
faults only at the end. This finds them at once, and tells which folder holds the data.
"""

from collections.abc import Collection, Generator, Iterator
from posixpath import commonpath, dirname
from typing import NamedTuple

from serviced_sched.model.errors import BadInput

BLOCK = 512
TOP = b"."

_DISK_BLOCK = 4096
_MAX_EXTRA_BYTES = 16 * 1024**2  # of a long name, of extended attributes, or of final padding
_SHOWN_LENGTH = 100
_FOLDERS, _WITHOUT_DATA = b"5D", b"123456"
_HARD_LINK, _OLD_SPARSE, _LONG_NAME, _LONG_LINK, _EXTENDED, _GLOBAL, _LABEL = b"1SLKxgV"
_APPLE_ATTRIBUTE = b"LIBARCHIVE.xattr.com.apple."
_DOCKER_FOLDER = b"_data"  # as in /var/lib/docker/volumes/NAME/_data


class _Next(NamedTuple):
    size: int
    is_wanted: bool = True  # if not, the bytes are only counted


class Contents(NamedTuple):
    """The part of an archive that becomes the volume."""

    folder: bytes
    is_described: bool  # whether the archive has that folder's own owner and mode
    files: int  # the entries of every kind within that folder

    @property
    def name(self) -> str:
        """The folder as it is shown, or "" for the whole archive."""
        return "" if self.folder == TOP else _shown(self.folder)


class TarScanner:
    """Raises BadInput as soon as the archive is known to be unusable."""

    def __init__(self, folder: str | None = None) -> None:
        """`folder` is the one that the user has chosen, if any."""
        self.size = self.files = self.disk_size = 0
        self.is_from_macos = self.has_ended = False
        self._is_chosen = folder is not None
        # Unless it is chosen, this is the innermost folder that holds all the entries so far.
        self._folder = None if folder is None else _normalize(folder.encode())
        self._is_described, self._files_within = False, 0
        self._last = b""
        self._steps = self._read_archive()
        self._next, self._kept = next(self._steps), bytearray()
        self._left, self._padding = self._next.size, 0

    def feed(self, data: bytes) -> None:
        self.size += len(data)
        start = 0
        while start < len(data) and not self.has_ended:
            count = min(self._left, len(data) - start)
            if self._next.is_wanted:
                self._kept += data[start : start + count]
            start, self._left = start + count, self._left - count
            while not (self._left or self.has_ended):
                self._advance()
        if self.has_ended:
            self._padding += len(data) - start
            if data[start:].strip(b"\0") or self._padding > _MAX_EXTRA_BYTES:
                raise self._damaged("it goes on after its end, as when two archives are joined")

    def finish(self, mount_paths: Collection[str], *, replaces_files: bool = False) -> Contents:
        """Call this at the end of the input. `mount_paths` are where services mount the volume."""
        if not self.size:
            raise BadInput("the archive is empty")
        if not (self.files or self.size >= BLOCK):
            raise _not_an_archive()
        if not self.has_ended:
            raise BadInput(f"the archive is cut short after {self.size} bytes{self._place()}")
        contents = Contents(self._folder or TOP, self._is_described, self._files_within)
        name = _shown(contents.folder)
        if not self._is_chosen:
            _check_expected(contents.folder, mount_paths)
        elif not (contents.is_described or contents.files):
            raise BadInput(f"--folder: the archive has no folder {name}")
        if replaces_files and not contents.files:
            # `docker run -v MISSPELT:/data ... tar` makes such an archive without any error.
            where = f"the archive's folder {name}" if contents.name else "the archive"
            raise BadInput(
                f"{where} holds no files, so the volume keeps its own; "
                "to start with an empty volume, run `volume remove`"
            )
        return contents

    def _advance(self) -> None:
        kept, self._kept = bytes(self._kept), bytearray()
        try:
            self._next = self._steps.send(kept)
        except StopIteration:
            self.has_ended = True
        except ValueError:
            raise self._damaged("a header is not valid") from None
        self._left = self._next.size

    def _read_archive(self) -> Generator[_Next, bytes, None]:
        extended: dict[bytes, bytes] = {}
        while (header := (yield _Next(BLOCK))).strip(b"\0"):
            _check_sum(header)
            kind, size = header[156], _number(header[124:136])
            if kind in (_LONG_NAME, _LONG_LINK, _EXTENDED, _GLOBAL, _LABEL):
                if size > _MAX_EXTRA_BYTES:
                    raise ValueError
                extended.update(_fields_of(kind, (yield _Next(_round_up(size, BLOCK)))[:size]))
                continue
            size = 0 if kind in _WITHOUT_DATA else int(extended.get(b"size", size))
            if size < 0:
                raise ValueError
            self._count_entry(header, extended, size)
            has_more_holes, extended = kind == _OLD_SPARSE and header[482], {}
            while has_more_holes:
                has_more_holes = (yield _Next(BLOCK))[504]
            yield _Next(_round_up(size, BLOCK), is_wanted=False)
        if not self.files or (yield _Next(BLOCK)).strip(b"\0"):
            raise ValueError

    def _count_entry(self, header: bytes, extended: dict[bytes, bytes], size: int) -> None:
        written = extended.get(b"GNU.sparse.name") or extended.get(b"path") or _name_in(header)
        link = extended.get(b"linkpath") or _text(header[157:257])
        kind, name = header[156], _normalize(written)
        for path in (written, link) if kind == _HARD_LINK else (written,):
            if b".." in path.split(b"/"):
                raise BadInput(f"the archive has the path {_shown(path)}, which leads out of it")
        is_folder = kind in _FOLDERS or written.endswith(b"/")
        self.files, self._last = self.files + 1, name
        self.disk_size += _round_up(size, _DISK_BLOCK)
        self.is_from_macos |= any(key.startswith(_APPLE_ATTRIBUTE) for key in extended)
        if not self._is_chosen:
            self._widen_folder(name, is_folder)
        if is_folder and name == self._folder:
            self._is_described = True
        elif _is_in(name, self._folder or TOP):
            self._files_within += 1

    def _widen_folder(self, name: bytes, is_folder: bool) -> None:
        """The folder need not have an entry of its own, as after `tar -c data/*`."""
        if self._folder is None and _base_name(name).startswith(b"._"):
            return  # macOS puts such a file before each entry, and so outside the first folder.
        if self._folder is None:
            self._folder = name if is_folder else dirname(name) or TOP
            if self._folder != TOP:
                self._files_within = 0
        elif not (name == self._folder or _is_in(name, self._folder)):
            self._folder = commonpath([name, self._folder]) or TOP
            self._is_described, self._files_within = False, self.files - 1

    def _damaged(self, problem: str) -> BadInput:
        if not self.files:
            return _not_an_archive()
        return BadInput(f"the archive is damaged{self._place()}: {problem}")

    def _place(self) -> str:
        return f", in or after {_shown(self._last)}" if self._last else ""


def is_header(block: bytes) -> bool:
    try:
        _check_sum(block)
    except ValueError:
        return False
    return True


def _check_expected(folder: bytes, mount_paths: Collection[str]) -> None:
    expected = {_DOCKER_FOLDER, *(_base_name(_normalize(p.encode())) for p in mount_paths)}
    if folder != TOP and _base_name(folder) not in expected:
        name = _shown(folder)
        raise BadInput(
            f"all of the archive is in its folder {name}; add `--folder {name}` if that folder is "
            "the volume, or `--folder .` if it belongs inside the volume"
        )


def _not_an_archive() -> BadInput:
    return BadInput(
        "this is not a tar archive that holds files; make one with `tar -C FOLDER -c .`"
    )


def _check_sum(header: bytes) -> None:
    if len(header) != BLOCK or sum(header) - sum(header[148:156]) + 256 != _number(header[148:156]):
        raise ValueError


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU tar writes a size of 8 GiB or more in binary.
        return int.from_bytes(field[1:])
    if (number := int(_text(field).strip() or b"0", 8)) < 0:
        raise ValueError
    return number


def _fields_of(kind: int, data: bytes) -> Iterator[tuple[bytes, bytes]]:
    if kind in (_LONG_NAME, _LONG_LINK):
        yield b"path" if kind == _LONG_NAME else b"linkpath", _text(data)
    start = 0
    while kind == _EXTENDED and start < len(data):  # Each is "LENGTH KEY=VALUE\n".
        space = data.index(b" ", start)
        if not space < (end := start + int(data[start:space])) <= len(data):
            raise ValueError
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        yield key, value
        start = end


def _name_in(header: bytes) -> bytes:
    prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
    return prefix + b"/" + _text(header[:100]) if prefix else _text(header[:100])


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _normalize(path: bytes) -> bytes:
    return b"/".join(part for part in path.split(b"/") if part not in (b"", TOP)) or TOP


def _base_name(path: bytes) -> bytes:
    return path.rpartition(b"/")[2]


def _is_in(path: bytes, folder: bytes) -> bool:
    return folder == TOP or path.startswith(folder + b"/")


def _shown(path: bytes) -> str:
    return path[:_SHOWN_LENGTH].decode(errors="replace")


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
