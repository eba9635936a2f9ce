"""The `Runtime` that runs each copy as a plain process, under a small supervisor of its own."""

import os
import re
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from serviced_sched.model.builds import Names
from serviced_sched.model.debug import Exec
from serviced_sched.model.names import check_name, split_key
from serviced_sched.model.pressure import Supply
from serviced_sched.model.quoted_output import QuotedAction
from serviced_sched.model.storage import FoundVolume
from serviced_sched.model.task import Task, Volume
from serviced_sched.runtime.common import failing_to, local_address_for, no_such_copy, not_running
from serviced_sched.runtime.data_folders import (
    cluster_of,
    read_folder_lock,
    remove_disk,
    remove_folder,
)
from serviced_sched.runtime.interface import (
    Console,
    CopyRef,
    Observed,
    Reading,
    RuntimeDown,
    RuntimeFailure,
    TimedOutput,
)
from serviced_sched.runtime.process.console import ProcessConsole
from serviced_sched.runtime.process.copy_folder import CopyFolder
from serviced_sched.runtime.process.launch import Launch, account_for, launch_for
from serviced_sched.runtime.process.meter import measure_trees
from serviced_sched.runtime.process.output import read_log, read_timed_log, run_beside
from serviced_sched.runtime.process.ports import choose_endpoints
from serviced_sched.runtime.process.root_folder import (
    build_root,
    make_enterable,
    prepare_mounts,
    source_of,
)
from serviced_sched.runtime.process.volume_store import ProcessVolumeStore
from serviced_sched.runtime.supplies import (
    disk_supplies,
    machine_memory,
    memory_supplies,
    own_memory_group,
)

_COPY_NAME = re.compile(r"(?P<service>.+)\.(?P<slot>[0-9]+)\.(?P<serial>[0-9]+)")

# The hosts of `up` share one machine's ports, and a chosen port looks free until it is bound.
_choosing_ports = threading.Lock()
_folders_of_all_runtimes: set[Path] = set()


class ProcessRuntime:
    def __init__(self, cluster: str, host: str, publish_address: str, folder: Path) -> None:
        self._cluster, self._publish_address = cluster, publish_address
        self._copies = folder.resolve() / "copies" / cluster / host
        # This path has no cluster id, so that another cluster can find a volume and adopt it.
        self._volumes = folder.resolve() / "volumes" / host
        self.data = ProcessVolumeStore(cluster, self._volumes, self._live_roots)
        with _choosing_ports:
            _folders_of_all_runtimes.add(self._copies)

    def observe(self) -> list[Observed]:
        with failing_to("list processes", RuntimeDown):
            return [_observe(ref, copy) for ref, copy in _copies_in(self._copies)]

    def measure(self, copies: Sequence[Observed]) -> dict[CopyRef, Reading]:
        supervisors = {}
        for copy in copies:
            with suppress(OSError):
                if (run := self._folder(copy.ref).latest_run()) and run.state != "exited":
                    supervisors[copy.ref] = run.session
        return dict(measure_trees(supervisors))

    def supplies(self) -> list[Supply]:
        """The processes inherit the agent's cgroup. The folders appear with the first of them."""
        folders = (self._copies, self._volumes)
        nearest = (next(filter(os.path.exists, (each, *each.parents))) for each in folders)
        return [machine_memory(), *memory_supplies([own_memory_group()]), *disk_supplies(nearest)]

    def prepare(self, task: Task) -> Names:
        """A process has nothing to fetch."""
        return ()

    def start(self, ref: CopyRef, task: Task) -> None:
        with failing_to(QuotedAction.START_PROCESS):
            copy = self._folder(ref)
            if copy.is_live():
                return
            account = account_for(task.user)
            make_enterable(copy.path)
            app_volumes = self._volumes / split_key(ref.service)[0]
            prepare_mounts(task, app_volumes, self._cluster, account)
            if copy.latest_run() is None:
                build_root(copy.root, task, app_volumes, account)
                if task.secrets:
                    copy.save_secrets(task.revealed)
            else:
                task = replace(task, revealed=copy.read_secrets())
            with _choosing_ports:
                previous = copy.read_launch()
                endpoints = choose_endpoints(
                    task.ports,
                    self._publish_address,
                    previous.endpoints if previous else (),
                    _ports_of_others(copy) if task.ports else set(),
                )
                launch = launch_for(task, account, copy.root, endpoints, self._publish_address)
                copy.save_launch(launch)
            copy.spawn_supervisor()

    def image_volumes(self, task: Task) -> list[str]:
        return []

    def volumes(self) -> list[FoundVolume]:
        with failing_to("list volumes"):
            folders = (path for path in self._volumes.glob("*/[!.]*") if path.is_dir())
            return [self._describe_volume(folder) for folder in folders]

    def _describe_volume(self, folder: Path) -> FoundVolume:
        owner, lock = cluster_of(folder), 0
        with suppress(RuntimeFailure):  # A damaged lock is reported by whatever uses the volume.
            lock = read_folder_lock(folder)
        foreign = "" if owner == self._cluster else owner
        return FoundVolume(folder.name, folder.parent.name, foreign, lock)

    def remove_volume(self, app: str, volume: Volume) -> None:
        if volume.type == "bind":
            remove_disk(volume, self._cluster)
        elif not volume.name:
            with failing_to("remove the volume"):
                folder = source_of(volume, self._volumes / check_name(app))
                remove_folder(folder, self._cluster, adopted=volume.adopted)

    def pause(self, ref: CopyRef) -> None:
        with failing_to("pause the process"):
            self._existing_folder(ref).pause()

    def resume(self, ref: CopyRef) -> None:
        with failing_to("resume the process"):
            self._existing_folder(ref).resume()

    def stop(self, ref: CopyRef) -> None:
        with failing_to("stop the process"):
            self._folder(ref).stop()

    def remove(self, ref: CopyRef) -> None:
        with failing_to("remove the process"):
            copy = self._folder(ref)
            copy.stop()
            copy.delete()

    def execute(self, ref: CopyRef, command: Sequence[str], timeout: float) -> tuple[int, str]:
        with failing_to("run a command beside the process"):
            if not command:
                raise RuntimeFailure("there is no command to run")
            return run_beside(self._launch_in_state(ref, "running"), command, timeout)

    def open_console(self, ref: CopyRef, request: Exec) -> Console:
        with failing_to("run a command beside the process"):
            return ProcessConsole(self._launch_in_state(ref, "running"), request)

    def take_console(self, ref: CopyRef) -> Console:
        raise RuntimeFailure("only a container can be attached to")

    def address(self, ref: CopyRef, target: int) -> tuple[str, int]:
        with failing_to("find the process's address"):
            launch = self._launch_in_state(ref, "running", "paused")
        host, port = next(
            (
                (endpoint.host_ip, endpoint.published)
                for endpoint in launch.endpoints
                if (endpoint.target, endpoint.protocol) == (target, "tcp")
            ),
            (launch.bind_address, target),
        )
        return local_address_for(host), port

    def secrets(self, ref: CopyRef) -> list[bytes]:
        with failing_to("find what to mask in the process's output"):
            return list(self._folder(ref).read_secrets().values())

    def logs(self, ref: CopyRef, tail: int | None, follow: bool) -> Generator[bytes, None, None]:
        with failing_to("read the process's log"):
            copy = self._existing_folder(ref)
            yield from read_log(copy.path, tail, _until_run_ends(copy, follow))

    def timed_logs(
        self, ref: CopyRef, tail: int | None, follow: bool, since: float | None
    ) -> Generator[list[TimedOutput], None, None]:
        with failing_to("read the process's log"):
            copy = self._existing_folder(ref)
            yield from read_timed_log(copy.path, tail, _until_run_ends(copy, follow))

    def _live_roots(self) -> dict[str, Path]:
        """Returns the root folder of each running or paused process of any cluster, by name."""
        hosts = self._copies.parents[1].glob("*/*")
        copies = (copy for host in hosts for _, copy in _copies_in(host))
        return {copy.path.name: copy.root for copy in copies if copy.is_live()}

    def _folder(self, ref: CopyRef) -> CopyFolder:
        return CopyFolder(self._copies / f"{ref.service}.{ref.slot}.{ref.serial}")

    def _existing_folder(self, ref: CopyRef) -> CopyFolder:
        copy = self._folder(ref)
        if not copy.path.is_dir():
            raise no_such_copy(ref)
        return copy

    def _launch_in_state(self, ref: CopyRef, *states: str) -> Launch:
        copy = self._existing_folder(ref)
        run, launch = copy.latest_run(), copy.read_launch()
        if not (run and launch and run.state in states):
            raise not_running(ref)
        return launch


def _until_run_ends(copy: CopyFolder, follow: bool) -> Callable[[], bool]:
    """Returns a function that says whether a reader of the log should wait for more."""
    followed = copy.latest_run() if follow else None

    def is_still_running() -> bool:
        if followed is None or (run := copy.latest_run()) is None:
            return False
        return run.state != "exited" and run.started_at == followed.started_at

    return is_still_running


def _copies_in(folder: Path) -> list[tuple[CopyRef, CopyFolder]]:
    try:
        paths = sorted(folder.iterdir())
    except FileNotFoundError:
        return []
    return [
        (CopyRef(name["service"], int(name["slot"]), int(name["serial"])), CopyFolder(path))
        for path in paths
        if (name := _COPY_NAME.fullmatch(path.name))
    ]


def _ports_of_others(copy: CopyFolder) -> set[int]:
    return {
        endpoint.published
        for folder in _folders_of_all_runtimes
        if folder.is_dir()
        for _, other in _copies_in(folder)
        if other.path != copy.path and (launch := other.read_launch())
        for endpoint in launch.endpoints
    }


def _observe(ref: CopyRef, copy: CopyFolder) -> Observed:
    copy_id = sha256(bytes(copy.path)).hexdigest()
    run = copy.latest_run()
    if run is None:
        return Observed(ref, copy_id, "created")
    launch = None if run.state == "exited" else copy.read_launch()
    return Observed(
        ref,
        copy_id,
        run.state,
        run.started_at,
        run.finished_at,
        run.exit_code,
        endpoints=launch.endpoints if launch else (),
        ended_by="signal" if run.stopped else "itself",
    )
