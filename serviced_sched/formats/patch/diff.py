"""Writes changed files as a unified diff, which `patch -p1` and `git apply` both take."""

from collections.abc import Mapping
from difflib import diff_bytes
from difflib import unified_diff as diff_lines
from io import BytesIO
from os import fsencode
from os.path import commonpath
from pathlib import Path
from typing import NamedTuple


class EditedFile(NamedTuple):
    before: bytes
    after: bytes


def unified_diff(files: Mapping[Path, EditedFile]) -> tuple[bytes, Path]:
    """Takes files by their resolved paths. Returns the diff, and the folder to apply it in.

    That is the current folder if it holds all the files, since both tools refuse a path with `..`.
    """
    folder = Path.cwd()
    if not all(path.is_relative_to(folder) for path in files):
        folder = Path(commonpath([path.parent for path in files]))
    lines = []
    for path, edited in files.items():
        name = fsencode(path.relative_to(folder))
        name += b"\t" if b" " in name else b""  # The tab shows where such a name ends.
        before, after = (BytesIO(data).readlines() for data in edited)
        for line in diff_bytes(diff_lines, before, after, b"a/" + name, b"b/" + name):
            is_whole = line.endswith(b"\n")
            lines.append(line if is_whole else line + b"\n\\ No newline at end of file\n")
    return b"".join(lines), folder
