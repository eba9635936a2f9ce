"""The `Runtime` that runs each copy as a Docker container."""

import socket
import threading
import time
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path

from docker import APIClient
from docker.errors import APIError, ImageNotFound, NotFound

from serviced_sched.model.builds import Names, is_build_of, is_built
from serviced_sched.model.debug import Exec
from serviced_sched.model.names import is_run_key, split_key
from serviced_sched.model.network import Attachment
from serviced_sched.model.pressure import Supply
from serviced_sched.model.quoted_output import QuotedAction
from serviced_sched.model.storage import FoundVolume
from serviced_sched.model.task import Task, Volume
from serviced_sched.runtime.blob_folder import BlobFolder
from serviced_sched.runtime.common import (
    ALL_IPV4_ADDRESSES,
    TaskFile,
    local_address_for,
    no_such_copy,
    not_running,
)
from serviced_sched.runtime.docker import hooks
from serviced_sched.runtime.docker.cgroups import Cgroups
from serviced_sched.runtime.docker.cluster_bridges import ClusterBridges
from serviced_sched.runtime.docker.console import ExecConsole, WaitingConsoles
from serviced_sched.runtime.docker.container import (
    PREFIX,
    BridgeLink,
    Document,
    Owner,
    attachment_of,
    container_config,
    declared_volumes,
    on_cluster_network,
    on_local_bridge,
    parse_container,
    uses_host_network,
)
from serviced_sched.runtime.docker.engine import Engine
from serviced_sched.runtime.docker.exec import CommandRunner
from serviced_sched.runtime.docker.exits import ExitReasons
from serviced_sched.runtime.docker.fetched_images import FetchedImages
from serviced_sched.runtime.docker.files import (
    FileVolumes,
    file_archive,
    files_to_copy,
    read_secrets,
)
from serviced_sched.runtime.docker.helpers import HelperContainers
from serviced_sched.runtime.docker.images import (
    fetch_image,
    image_health_check,
    inspect_task_image,
    local_names,
    missing_image,
)
from serviced_sched.runtime.docker.import_gate import check_shell, start_hooks, with_gate
from serviced_sched.runtime.docker.kept_images import keep_build
from serviced_sched.runtime.docker.local_bridges import LocalBridges
from serviced_sched.runtime.docker.logs import read_log, read_timed_log
from serviced_sched.runtime.docker.meter import ContainerMeter
from serviced_sched.runtime.docker.mounts import (
    ensure_volumes,
    list_volumes,
    prepare_folders,
    remove_volume,
)
from serviced_sched.runtime.docker.options import check_nothing_dropped
from serviced_sched.runtime.docker.supplies import DockerSupplies
from serviced_sched.runtime.docker.volume_store import DockerVolumeStore
from serviced_sched.runtime.interface import (
    Console,
    CopyRef,
    Observed,
    Reading,
    RuntimeDown,
    RuntimeFailure,
    TimedOutput,
)
from serviced_sched.runtime.loopback import open_socket_in

_SETTLE_SECONDS = 30  # how long the daemon may take to finish an earlier agent's request
_RETRY_SECONDS = 0.2
_OBSERVE_TIMEOUT = 30
_PULL_TIMEOUT = 600


class DockerRuntime:
    def __init__(
        self,
        cluster: str,
        host: str,
        publish_address: str,
        local_bridges: LocalBridges | None = None,
        fetched: FetchedImages | None = None,
        blobs: BlobFolder | None = None,
    ) -> None:
        self._local_bridges = local_bridges or LocalBridges(cluster, host, None)
        self._owner = Owner(cluster, host)
        self._fetched, self._blobs = fetched, blobs
        self._cluster_bridges = ClusterBridges(self._owner)
        self._has_recovered = False
        self._publish_address = publish_address
        self._engine = Engine()
        self._commands = CommandRunner()
        self._consoles = WaitingConsoles(self._engine)
        cgroups = Cgroups()
        self._meter = ContainerMeter(self._engine, cgroups)
        self._supplies = DockerSupplies(self._engine, cgroups)
        self._files = FileVolumes(self._owner, blobs)
        self._helpers = HelperContainers(self._engine, self._owner)
        self.data = DockerVolumeStore(self._engine, self._owner, self._helpers)
        self._observing = threading.Lock()
        self._inspected: dict[CopyRef, tuple[Hashable, Observed]] = {}
        # These are inspected again, since a whole run can fit between two identical listings.
        self._started_since: set[CopyRef] = set()
        self._starting: set[CopyRef] = set()
        self._builds: dict[tuple[str, str], Names] = {}  # by tag and image id

    def observe(self) -> list[Observed]:
        try:
            with self._observing, self._engine.session("list containers", _OBSERVE_TIMEOUT) as api:
                self._recover_networks(api)
                self._files.sweep(api)
                self._helpers.sweep(api)
                while self._started_since:
                    self._inspected.pop(self._started_since.pop(), None)
                self._inspected = self._inspect_changed(api)
                return [seen for _, seen in self._inspected.values()]
        except RuntimeFailure as error:
            raise RuntimeDown(str(error)) from error

    def _recover_networks(self, api: APIClient) -> None:
        if not self._has_recovered:
            with suppress(APIError):  # the next call tries again; listing containers must go on
                self._local_bridges.recover(api)
                self._cluster_bridges.recover(api)
                self._has_recovered = True

    def measure(self, copies: Sequence[Observed]) -> dict[CopyRef, Reading]:
        return self._meter.measure(copies)

    def supplies(self) -> list[Supply]:
        return self._supplies.measure()

    def prepare(self, task: Task) -> Names:
        with self._engine.session(f"fetch {task.image}", _PULL_TIMEOUT) as api:
            fetched = self._fetched
            pulling = partial(fetched.fetching, api, task.exact_image) if fetched else nullcontext
            names = fetch_image(api, task, pulling)
            if not is_built(names[0]):  # That has a tag of its own.
                keep_build(api, task.image, names[0], self._mark_of)
            if fetched:
                fetched.note_use({task.exact_image, *names})
            return names

    def start(self, ref: CopyRef, task: Task) -> None:
        self._starting.add(ref)
        try:
            self._start(ref, task)
        finally:
            self._starting.discard(ref)

    def _start(self, ref: CopyRef, task: Task) -> None:
        with self._engine.session(QuotedAction.START_CONTAINER) as api:
            prepare_folders(api, self._owner.cluster, task)
            task = ensure_volumes(api, self._owner, split_key(ref.service)[0], task)
            found = self._find(api, ref)
            if found and found["State"]["Running"]:
                return
            # A container stays on its first network, since Docker cannot change its DNS server.
            attachment = attachment_of(found) if found else task.attachment
            if attachment and task.needs_address:
                if task.attachment and task.attachment.address == attachment.address:
                    attachment = task.attachment  # its MTU may have changed
                self._run_on_cluster_network(api, ref, task, found, attachment)
            elif self._is_on_local_bridge(found) if found else task.needs_address:
                self._run_on_local_bridges(api, ref, task, found)
            else:
                self._run(api, ref, task, found or self._create(api, ref, task))

    def _is_on_local_bridge(self, container: Document) -> bool:
        return self._local_bridges.is_local_bridge(container["HostConfig"]["NetworkMode"])

    def _run_on_cluster_network(
        self,
        api: APIClient,
        ref: CopyRef,
        task: Task,
        found: Document | None,
        attachment: Attachment,
    ) -> None:
        with self._cluster_bridges.joining(api, attachment) as network:
            name = network["Name"]
            container = found or self._create(
                api, ref, task, lambda c: on_cluster_network(c, name, attachment, task)
            )
            _connect(api, container, name, network["Id"], address=attachment.address)
            self._run(api, ref, task, container)

    def _run_on_local_bridges(
        self, api: APIClient, ref: CopyRef, task: Task, found: Document | None
    ) -> None:
        with self._local_bridges.joining(api, ref, task) as links:
            first = links[0]
            if found:
                _check_name_server(found, first, task)
            container = found or self._create(
                api, ref, task, lambda c: on_local_bridge(c, first, ref, task)
            )
            for link in links:
                _connect(api, container, link.name, link.id, aliases=link.aliases)
            self._run(api, ref, task, container)

    def _run(self, api: APIClient, ref: CopyRef, task: Task, container: Document) -> None:
        seen = parse_container(ref, container)
        if seen.state in ("running", "paused"):
            return
        # This covers an existing container too, whose agent may have died before copying the files.
        if seen.state == "created":
            check_nothing_dropped(container, task.container)
            check_shell(api, container)
            if files := files_to_copy(task, container):
                self._copy_files(seen.id, files)
        try:
            with self._local_bridges.dns_clients.starting(
                api, split_key(ref.service)[0], container
            ):
                self._consoles.start(api, ref, task, container)
            hooks.run_post_start(api, seen.id, start_hooks(container, task))
        finally:
            self._started_since.add(ref)

    def image_volumes(self, task: Task) -> list[str]:
        with self._engine.session("inspect the image") as api:
            return declared_volumes(inspect_task_image(api, task))

    def volumes(self) -> list[FoundVolume]:
        with self._engine.session("list volumes", _OBSERVE_TIMEOUT) as api:
            return list_volumes(api, self._owner)

    def remove_volume(self, app: str, volume: Volume) -> None:
        if volume.type == "bind":
            self.data.remove_disk(volume)
            return
        with self._engine.session("remove the volume", _PULL_TIMEOUT) as api:
            remove_volume(api, self._owner, app, volume)

    def pause(self, ref: CopyRef) -> None:
        with self._engine.session("pause the container") as api:
            seen = parse_container(ref, self._get(api, ref))
            if seen.state == "running":
                api.pause(seen.id)

    def resume(self, ref: CopyRef) -> None:
        with self._engine.session("resume the container") as api:
            seen = parse_container(ref, self._get(api, ref))
            if seen.state == "paused":
                api.unpause(seen.id)

    def stop(self, ref: CopyRef) -> None:
        with self._engine.session("stop the container") as api, suppress(NotFound):
            if container := self._find(api, ref):
                _stop(api, container)

    def remove(self, ref: CopyRef) -> None:
        with self._engine.session("remove the container") as api:
            if container := self._find(api, ref):
                with suppress(NotFound):
                    _stop(api, container)
                    _delete(api, container["Id"], anonymous_volumes=is_run_key(ref.service))
                self._commands.forget(container["Id"])
                self._local_bridges.dns_clients.forget(container["Id"])
                for network in container["NetworkSettings"]["Networks"] or ():
                    self._cluster_bridges.prune(api, network)
                    self._local_bridges.prune(api, network)
            self._files.remove(api, ref)
        self._consoles.forget(ref)

    def execute(self, ref: CopyRef, command: Sequence[str], timeout: float) -> tuple[int, str]:
        with self._engine.session("run a command in the container") as api:
            seen = parse_container(ref, self._get(api, ref))
            if seen.state != "running":
                raise not_running(ref)
            return self._commands.run(api, seen.id, command, timeout)

    def open_console(self, ref: CopyRef, request: Exec) -> Console:
        with self._engine.session("run a command in the container") as api:
            seen = parse_container(ref, self._get(api, ref))
            if seen.state != "running":
                raise not_running(ref)
            return ExecConsole(self._engine, api, seen.id, request)

    def take_console(self, ref: CopyRef) -> Console:
        return self._consoles.take(ref)

    def address(self, ref: CopyRef, target: int) -> tuple[str, int]:
        # This is not the published port, as Docker's proxy accepts connections when nothing
        # listens.
        with self._engine.session("find the container's address") as api:
            container = self._get(api, ref)
        if not container["State"]["Running"]:
            raise not_running(ref)
        if uses_host_network(container):
            return local_address_for(ALL_IPV4_ADDRESSES), target
        for network in container["NetworkSettings"]["Networks"].values():
            if network["IPAddress"]:
                return network["IPAddress"], target
        raise RuntimeFailure("the container has no IP address; check Docker's bridge network")

    def private_socket(self, ref: CopyRef, family: socket.AddressFamily) -> socket.socket | None:
        with self._engine.session("find the container's network") as api:
            container = self._get(api, ref)
        if not container["State"]["Running"]:
            raise not_running(ref)
        if uses_host_network(container):
            return None
        return open_socket_in(Path(container["NetworkSettings"]["SandboxKey"]), family)

    def secrets(self, ref: CopyRef) -> list[bytes]:
        with self._engine.session("find what to mask in the container's output") as api:
            container = self._find(api, ref)
            return read_secrets(api, container) if container else []

    def logs(self, ref: CopyRef, tail: int | None, follow: bool) -> Generator[bytes, None, None]:
        with self._engine.session("read the container's log") as api:
            yield from read_log(api, self._get(api, ref), tail, follow)

    def timed_logs(
        self, ref: CopyRef, tail: int | None, follow: bool, since: float | None
    ) -> Generator[list[TimedOutput], None, None]:
        with self._engine.session("read the container's log") as api:
            yield from read_timed_log(api, self._get(api, ref), tail, follow, since)

    def _inspect_changed(self, api: APIClient) -> dict[CopyRef, tuple[Hashable, Observed]]:
        inspected, changed, check_of = {}, [], cache(partial(image_health_check, api))
        for listed in api.containers(all=True, filters={"label": self._owner.label_filters()}):
            ref = self._owner.recognise(listed["Names"] or [], listed["Labels"])
            if ref is None:
                continue
            fingerprint = _fingerprint(listed)
            known = self._inspected.get(ref)
            if known and known[0] == fingerprint:
                inspected[ref] = known
                continue
            if listed["State"] == "created" and ref in self._starting:
                # Inspecting it would block the worker's loop until it has started.
                inspected[ref] = None, Observed(ref, listed["Id"], "created")
                continue
            with suppress(NotFound):  # removed since the listing
                container = _inspect(api, listed["Id"])
                self._local_bridges.dns_clients.record(split_key(ref.service)[0], container)
                seen = parse_container(ref, container)._replace(
                    build=self._build_of(api, container)
                )
                if known and (known[1].id, known[1].started_at) == (seen.id, seen.started_at):
                    seen = seen._replace(image_check=known[1].image_check)
                elif container["State"]["Running"]:
                    seen = seen._replace(image_check=check_of(container["Image"]))
                changed.append((fingerprint, seen))
        exits = ExitReasons(api, self._owner.label_filters())
        for fingerprint, seen in changed:
            inspected[seen.ref] = fingerprint, exits.add_reason(seen)
        return inspected

    def _build_of(self, api: APIClient, container: Document) -> Names:
        image, image_id = container["Config"]["Image"], container["Image"]
        if is_build_of(image, image) or is_built(image):  # it was created from a build's name
            return image, image_id
        if (image, image_id) not in self._builds:
            self._builds[image, image_id] = local_names(api, image_id, image)
            # An older agent may have started it without this tag.
            keep_build(api, image, image_id, self._mark_of)
        return self._builds[image, image_id]

    def _mark_of(self, image_id: str) -> str:
        return self._fetched.mark_of(image_id) if self._fetched else ""

    def _find(self, api: APIClient, ref: CopyRef) -> Document | None:
        container = self._inspect_by_name(api, ref)
        return container if container and self._owns(container, ref) else None

    def _get(self, api: APIClient, ref: CopyRef) -> Document:
        if container := self._find(api, ref):
            return container
        raise no_such_copy(ref)

    def _inspect_by_name(self, api: APIClient, ref: CopyRef) -> Document | None:
        try:
            return _inspect(api, self._owner.container_name(ref))
        except NotFound:
            return None

    def _owns(self, container: Document, ref: CopyRef) -> bool:
        labels = container["Config"]["Labels"] or {}
        return self._owner.recognise([container["Name"]], labels) == ref

    def _create(
        self,
        api: APIClient,
        ref: CopyRef,
        task: Task,
        with_network: Callable[[Document], Document] = dict,
    ) -> Document:
        cores = api.info()["NCPU"] if task.limits and task.limits.cpu else 0
        config = container_config(self._owner, ref, task, self._publish_address, cores)
        with self._files.mounted(api, ref, task, with_gate(api, config, task)) as config:
            return self._create_from(api, ref, task, with_network(config))

    def _create_from(self, api: APIClient, ref: CopyRef, task: Task, config: Document) -> Document:
        name = self._owner.container_name(ref)
        platform = task.container.platform or None
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            try:
                created = api.create_container_from_config(config, name, platform)  # type: ignore[no-untyped-call, unused-ignore]
                return _inspect(api, created["Id"])
            except ImageNotFound as error:
                raise missing_image(task) from error
            except APIError as error:
                if error.status_code != HTTPStatus.CONFLICT or time.monotonic() > deadline:
                    raise
            # While a container is being created or removed, its name is taken but shows nothing.
            if holder := self._inspect_by_name(api, ref):
                if self._owns(holder, ref):
                    return holder
                raise RuntimeFailure(
                    f"the name {name} is held by a container that this agent did not make; "
                    "rename or remove it"
                )
            time.sleep(_RETRY_SECONDS)

    def _copy_files(self, container: str, files: list[TaskFile]) -> None:
        with self._engine.session("copy the config files") as api:
            # Otherwise Docker would delete a folder at a file's target, even within a mount.
            api.params = {"noOverwriteDirNonDir": "true"}
            api.put_archive(container, "/", file_archive(files))


def _inspect(api: APIClient, container: str) -> Document:
    document: Document = api.inspect_container(container)
    return document


def _is_connected(container: Document, name: str, network_id: str) -> bool:
    """Whether the container is on this network, and not on a pruned one of the same name."""
    joined = container["NetworkSettings"]["Networks"].get(name)
    return joined is not None and joined["NetworkID"] in ("", name, network_id)


def _connect(
    api: APIClient,
    container: Document,
    name: str,
    network_id: str,
    address: str | None = None,
    aliases: Sequence[str] = (),
) -> None:
    if not _is_connected(container, name, network_id):
        if name in container["NetworkSettings"]["Networks"]:
            api.disconnect_container_from_network(container["Id"], name, force=True)
        api.connect_container_to_network(container["Id"], name, address, aliases=list(aliases))


def _check_name_server(container: Document, link: BridgeLink, task: Task) -> None:
    """Refuses a container whose network was pruned, as its DNS server may now be another app's."""
    servers = (container["HostConfig"]["Dns"] or [])[:1]
    is_stale = servers and servers[0] not in (*link.servers[:1], *task.container.dns)
    if is_stale and not _is_connected(container, link.name, link.id):
        raise RuntimeFailure("its network has been removed; restart the service")


def _fingerprint(listed: Document) -> Hashable:
    """Returns the parts of a listing that change with the state. Each run has new endpoints."""
    networks = (listed.get("NetworkSettings") or {}).get("Networks") or {}
    endpoints = frozenset(network["EndpointID"] for network in networks.values())
    return listed["Id"], listed["State"], endpoints


def _stop(api: APIClient, container: Document) -> None:
    if container["State"]["Paused"]:
        api.unpause(container["Id"])
    if container["State"]["Running"]:
        # Passing the grace period makes the SDK wait that much longer for the answer.
        api.stop(container["Id"], timeout=hooks.run_pre_stop(api, container))


def _delete(api: APIClient, container: str, *, anonymous_volumes: bool = False) -> None:
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        try:
            api.remove_container(container, v=anonymous_volumes, force=True)
        except APIError as error:
            if error.status_code != HTTPStatus.CONFLICT or time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_SECONDS)  # a removal is already under way
        else:
            return


def clusters_with_containers(host: str) -> list[str]:
    """Returns the ids of the clusters that have a container here, under this host's name."""
    with Engine().session("list the containers") as api:
        found = api.containers(all=True, filters={"label": f"{PREFIX}.host={host}"})
    return sorted({each["Labels"][f"{PREFIX}.cluster"] for each in found})
