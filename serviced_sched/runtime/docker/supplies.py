"""Measures the memory and the disks that a Docker daemon's containers share."""

import platform
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from serviced_sched.model.pressure import Supply
from serviced_sched.runtime.docker.cgroups import Cgroups
from serviced_sched.runtime.docker.container import Document
from serviced_sched.runtime.docker.engine import Engine
from serviced_sched.runtime.docker.images import images_folder
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.supplies import disk_supplies, machine_memory

_TIMEOUT = 5


class _Daemon(NamedTuple):
    is_local: bool  # It runs on the agent's kernel, and not on another machine or in a VM.
    folders: list[Path]


class DockerSupplies:
    def __init__(self, engine: Engine, cgroups: Cgroups) -> None:
        self._engine, self._cgroups = engine, cgroups
        self._daemon: _Daemon | None = None

    def measure(self) -> list[Supply]:
        if not self._daemon:
            with suppress(RuntimeFailure), self._engine.session("find its disk", _TIMEOUT) as api:
                self._daemon = _describe(api.info())
        if not (self._daemon and self._daemon.is_local):
            return []
        return [machine_memory(), *self._cgroups.supplies(), *disk_supplies(self._daemon.folders)]


def _describe(info: Document) -> _Daemon:
    own = platform.release(), psutil.virtual_memory().total
    if (info.get("KernelVersion"), info.get("MemTotal")) != own:
        return _Daemon(False, [])
    top = Path(info["DockerRootDir"])
    return _Daemon(True, [top, top / "volumes", Path(images_folder(info))])
