"""Decides what becomes of each mount of a project's path, on hosts that cannot see the project.

A read-only path is sent. A writable one is data, so it stays a path on the instance's host. It is
created there only if it is empty here too, since an empty folder must never stand in for files.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import structs

from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import Problem
from serviced_sched.model.local_sources import LocalMount
from serviced_sched.model.service import Service
from serviced_sched.model.task import ProjectFiles, Volume, revision_of
from serviced_sched.model.units import format_list

# Git cannot hold an empty folder, so projects keep one of these in it.
_PLACEHOLDER_FILES = frozenset({".gitkeep", ".keep", ".gitignore"})
_MAX_PATHS = 10


@dataclass
class MountPlan:
    sent: list[LocalMount] = field(default_factory=list)
    created: list[LocalMount] = field(default_factory=list)  # the host creates it if it must
    expected: list[LocalMount] = field(default_factory=list)  # the host must have it
    conflicts: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def plan_mounts(definitions: Definitions) -> MountPlan:
    plan, mounts = MountPlan(), definitions.local.mounts
    written = _find_written_paths(definitions)
    with_files = {path for path in written if not _is_empty(path)}
    for mount in mounts:
        path = mount.path
        # What one service writes and another reads is data too, which a copy would not follow.
        is_data = not written.isdisjoint((path, *path.parents))
        if mount.must_send or not (is_data or (mount.create and _is_empty(path))):
            plan.sent.append(mount)
            plan.conflicts += _find_hidden_writes(mount, written, mounts)
        elif _may_create(mount, with_files):
            plan.created.append(mount)
            if path in with_files:
                plan.warnings.append(
                    f"{mount.where}: the files in {path} are not sent, and a host that lacks "
                    "the path creates it empty, as this mount asks"
                )
        else:
            plan.expected.append(mount)
    if paths := sorted({str(mount.path) for mount in plan.expected}):
        plan.warnings.append(
            f"{format_list(paths, _MAX_PATHS)}: a path that a service can write to is not sent, "
            "and an instance fails to start on a host that lacks it. To send it, mount it "
            "read-only (:ro) everywhere; for data, copy it to the same path on a host"
        )
    return plan


def with_host_folders(definitions: Definitions, plan: MountPlan) -> Definitions:
    """Marks the paths that hosts create. Each data path also gets its place in the project.

    By that, the cluster finds a folder again when the project is applied from somewhere else.
    """
    changes: dict[str, dict[str, dict[str, object]]] = defaultdict(dict)
    for mounts, create in ((plan.created, True), (plan.expected, False)):
        for mount in mounts:
            if mount.path.is_relative_to(mount.project):
                relative = str(mount.path.relative_to(mount.project))
                changes[mount.service][mount.target] = {"create": create, "project_path": relative}

    def change(service: Service) -> Service:
        fields = changes[service.key]
        volumes = (structs.replace(v, **fields.get(v.target, {})) for v in service.task.volumes)
        return _with_mounts(service, tuple(volumes), service.task.project_files)

    services = (change(s) if s.key in changes else s for s in definitions.services)
    return replace(definitions, services=tuple(services))


def with_project_files(definitions: Definitions, digests: Mapping[LocalMount, str]) -> Definitions:
    """Replaces these bind mounts with the archives that have these digests."""
    files: dict[str, list[ProjectFiles]] = defaultdict(list)
    for mount, digest in digests.items():
        files[mount.service].append(ProjectFiles(mount.target, digest))

    def change(service: Service) -> Service:
        targets = {each.target for each in files[service.key]}
        volumes = tuple(v for v in service.task.volumes if v.target not in targets)
        return _with_mounts(service, volumes, (*service.task.project_files, *files[service.key]))

    services = (change(s) if s.key in files else s for s in definitions.services)
    return replace(definitions, services=tuple(services))


def _with_mounts(
    service: Service, volumes: tuple[Volume, ...], files: tuple[ProjectFiles, ...]
) -> Service:
    task = structs.replace(service.task, volumes=volumes, project_files=files)
    return structs.replace(service, task=task, revision=revision_of(task))


def _find_written_paths(definitions: Definitions) -> set[Path]:
    """Returns the projects' paths that any service mounts writable, however it names them."""
    local = definitions.local
    written = {*local.written_by_others, *(m.path for m in local.mounts if not m.read_only)}
    for project in {mount.project for mount in local.mounts}:
        volumes = (v for service in definitions.services for v in service.task.volumes)
        paths = (Path(v.source) for v in volumes if v.type == "bind" and not v.read_only)
        written.update(path for path in paths if path.is_relative_to(project))
    return written


def _find_hidden_writes(
    mount: LocalMount, written: Collection[Path], mounts: Collection[LocalMount]
) -> list[Problem]:
    """Refuses a folder with a writable path inside, unless the service mounts that over it."""
    if mount.must_send:
        return []
    for path in sorted(path for path in written if path.is_relative_to(mount.path)):
        target = Path(mount.target, path.relative_to(mount.path))
        own = (other for other in mounts if other.service == mount.service)
        if not any(other.path == path and Path(other.target) == target for other in own):
            message = (
                f"{mount.path} would be sent as a copy, which would not show what is written to "
                f"{path}; mount that at {target} too, or set `send: true` on this mount to send "
                "it anyway, or `send: false` to use the host's folder"
            )
            return [Problem(message, mount.where)]
    return []


def _may_create(mount: LocalMount, with_files: Collection[Path]) -> bool:
    if mount.create is not None:
        return mount.create
    path = mount.path
    # Creating this path would also create its parents, which would then lack their files.
    if any(each in with_files for each in (path, *path.parents)):
        return False
    return path.is_relative_to(mount.project) and (os.path.isdir(path) or is_folder_name(path))  # noqa: PTH112 (never raises)


def is_folder_name(path: Path) -> bool:
    """A name with a suffix is most likely meant to be a file, which a folder cannot replace."""
    return path.suffix in ("", ".d")


def _is_empty(path: Path) -> bool:
    try:
        with os.scandir(path) as entries:
            return all(entry.name in _PLACEHOLDER_FILES for entry in entries)
    except FileNotFoundError:
        return not path.is_symlink()
    except OSError:  # It is a file, or a folder that only a database's user may read.
        return False
