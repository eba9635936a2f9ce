"""What tells one Compose project from another in a folder of the same name.

The files' text cannot: a project is edited, and two projects can start from one template. So a
project is known by its folder on this machine, and by its path within a Git repository. The
repository is known by its first commits, and by its remotes, since a shallow clone lacks those.
"""

import re
import socket
import subprocess
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from serviced_sched.model.project import FOLDER_MARK, GIT_MARK, Project

_GIT_SECONDS = 30
_MOST_OF_A_KIND = 4
# Both https://user@host:port/path and user@host:path.
_REMOTE = re.compile(r"(?:[\w+]+://(?:[^/]*@)?([^/:]+)(?::\d*)?/|(?:[^/@]*@)?([^/:]+):(?!//))(.+)")


def identified(project: Project) -> Project:
    folder = Path(project.folder)
    marks = dict.fromkeys((_folder_mark(folder), *_git_marks(folder)))
    return replace(project, folder=_place(folder), marks=tuple(marks))


def _git_marks(folder: Path) -> Iterator[str]:
    if not (top := _git(folder, "rev-parse", "--show-toplevel")):
        return
    within = "".join(_git(folder, "rev-parse", "--show-prefix"))
    for commit in _git(folder, "rev-list", "--max-parents=0", "HEAD")[-_MOST_OF_A_KIND:]:
        yield _mark(GIT_MARK, f"{commit} {within}")
    for line in _git(folder, "config", "--get-regexp", r"^remote\..*\.url$")[:_MOST_OF_A_KIND]:
        url = line.partition(" ")[2]
        if found := _REMOTE.fullmatch(url):
            path = found[3].strip("/").removesuffix(".git")
            yield _mark(GIT_MARK, f"{found[1] or found[2]}/{path}".lower() + f" {within}")
        else:  # a clone of a folder on this machine
            origin = Path(top[0], url.removeprefix("file://").removesuffix("/.git"))
            yield _folder_mark(origin / within)


def _git(folder: Path, *arguments: str) -> list[str]:
    """The lines that it prints. There are none without Git, or outside a repository."""
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.decode(errors="replace").splitlines()


def _place(folder: Path) -> str:
    return f"{socket.gethostname()}:{folder.resolve()}".encode(errors="replace").decode()


def _folder_mark(folder: Path) -> str:
    return _mark(FOLDER_MARK, _place(folder))


def _mark(kind: str, text: str) -> str:
    return kind + sha256(text.encode()).hexdigest()[:16]
