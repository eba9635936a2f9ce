"""Identifies a Compose project, to tell it from another whose folder has the same name.

The text of the files cannot identify it, because a project is edited, and two projects can start
from one template. So a project is identified by its folder on this machine, and by its path within
a Git repository. A repository is identified by its first commits, and also by its remotes, because
a shallow clone lacks the first commits.
"""

import re
import socket
import subprocess
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from serviced_sched.model.project import FOLDER_MARK, GIT_MARK, Project

_GIT_TIMEOUT = 30
_MAX_MARKS_PER_KIND = 4
# This matches both https://user@host:port/path and user@host:path.
_REMOTE = re.compile(r"(?:[\w+]+://(?:[^/]*@)?([^/:]+)(?::\d*)?/|(?:[^/@]*@)?([^/:]+):(?!//))(.+)")


def add_identity(project: Project) -> Project:
    """Returns the project with its location, and with the marks (digests) that identify it."""
    folder = Path(project.folder)
    marks = dict.fromkeys((_folder_mark(folder), *_git_marks(folder)))
    return replace(project, folder=_format_location(folder), marks=tuple(marks))


def _git_marks(folder: Path) -> Iterator[str]:
    if not (top := _run_git(folder, "rev-parse", "--show-toplevel")):
        return
    path_in_repository = "".join(_run_git(folder, "rev-parse", "--show-prefix"))
    for commit in _run_git(folder, "rev-list", "--max-parents=0", "HEAD")[-_MAX_MARKS_PER_KIND:]:
        yield _mark(GIT_MARK, f"{commit} {path_in_repository}")
    for line in _run_git(folder, "config", "--get-regexp", r"^remote\..*\.url$")[
        :_MAX_MARKS_PER_KIND
    ]:
        url = line.partition(" ")[2]
        if found := _REMOTE.fullmatch(url):
            path = found[3].strip("/").removesuffix(".git")
            yield _mark(
                GIT_MARK, f"{found[1] or found[2]}/{path}".lower() + f" {path_in_repository}"
            )
        else:  # The repository is a clone of a folder on this machine.
            origin = Path(top[0], url.removeprefix("file://").removesuffix("/.git"))
            yield _folder_mark(origin / path_in_repository)


def _run_git(folder: Path, *arguments: str) -> list[str]:
    """Returns the lines that Git prints, or none if Git is missing or this is no repository."""
    try:
        process = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return process.stdout.decode(errors="replace").splitlines()


def _format_location(folder: Path) -> str:
    return f"{socket.gethostname()}:{folder.resolve()}".encode(errors="replace").decode()


def _folder_mark(folder: Path) -> str:
    return _mark(FOLDER_MARK, _format_location(folder))


def _mark(kind: str, text: str) -> str:
    return kind + sha256(text.encode()).hexdigest()[:16]
