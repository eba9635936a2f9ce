"""Packs the files and folders that a project mounts read-only, and uploads them."""

import hashlib
import tempfile
from collections.abc import Sequence
from os.path import normpath, realpath, relpath
from pathlib import Path

from serviced_sched.cli.output import print_message
from serviced_sched.client import Client
from serviced_sched.formats.native.source import combine_problems
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.local_sources import LocalMount
from serviced_sched.model.names import split_key
from serviced_sched.model.units import format_size
from serviced_sched.runtime.project_archive import list_members, write_archive


class MountedFiles:
    """The archives of some mounts. What is uploaded is what was read here, even after an edit."""

    def __init__(self, mounts: Sequence[LocalMount]) -> None:
        self.digests: dict[LocalMount, str] = {}
        self.missing: list[Problem] = []
        self._folder = tempfile.TemporaryDirectory(prefix="serviced-sched-") if mounts else None
        packed: dict[Path, str] = {}
        problems: list[Problem] = []
        for mount in mounts:
            try:
                path = _resolve(mount)
                self.digests[mount] = packed[path] = packed.get(path) or self._pack(path, mount)
            except FileNotFoundError as error:
                message = (
                    f"{error.filename} does not exist, so it cannot be sent; check the path, "
                    "or set `send: false` on the mount if the hosts have it"
                )
                self.missing.append(Problem(message, mount.where))
            except OSError as error:
                message = f"cannot pack {error.filename or mount.path}: {error.strerror or error}"
                problems.append(Problem(message, mount.where))
            except ValueError as error:
                problems.append(Problem(str(error), mount.where))
            except BadInput as error:
                problems += error.problems
        if problems:
            raise combine_problems(problems)

    def upload(self, client: Client) -> None:
        by_app: dict[str, dict[str, Path]] = {}
        for mount, digest in self.digests.items():
            by_app.setdefault(split_key(mount.service)[0], {})[digest] = mount.path
        for app, paths in by_app.items():
            stored = client.find_blobs(app, list(paths))["stored"]
            for digest in (digest for digest in paths if digest not in stored):
                with self._archive(digest).open("rb") as file:
                    size = client.upload_blob(app, digest, file)["size"]
                print_message("note", f"sent {paths[digest]} ({format_size(size)})")

    def _pack(self, path: Path, mount: LocalMount) -> str:
        members, new = list_members(path, mount.where), self._archive("new")
        with new.open("w+b") as file:
            write_archive(members, file)
            file.seek(0)
            digest = "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
        new.rename(self._archive(digest))
        return digest

    def _archive(self, digest: str) -> Path:
        assert self._folder
        return Path(self._folder.name, digest)


def _resolve(mount: LocalMount) -> Path:
    """Follows the links in the mount's own path, unless they lead out of the project."""
    real, project = Path(realpath(mount.path, strict=True)), Path(realpath(mount.project))
    as_written = Path(normpath(project / relpath(mount.path, mount.project)))
    if not (real.is_relative_to(project) or real in (as_written, mount.path)):
        raise ValueError(
            f"a symbolic link leads from {mount.path} to {real}, which is outside the project; "
            "to send that, name it as the source and set `send: true`"
        )
    return real
