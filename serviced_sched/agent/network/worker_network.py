"""A worker's side of the cluster network. It builds the host's view, and sends it to the daemon."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.agent.dns.resolver import resolve_host
from serviced_sched.agent.network.daemon_manager import DaemonManager
from serviced_sched.agent.network.local_containers import docker_ports, local_containers
from serviced_sched.agent.network.protocol import DaemonFolder, Request, Status
from serviced_sched.agent.network.record_watcher import RecordWatcher
from serviced_sched.agent.network.view import (
    build_view,
    is_published,
    records_of,
    with_ip_addresses,
)
from serviced_sched.agent.system import Loop
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.host import Host
from serviced_sched.model.network import Attachment, HostNetwork
from serviced_sched.model.network_view import HostView, LocalContainer, NetworkSettings
from serviced_sched.model.report import NetworkReport
from serviced_sched.model.task import Protocol, Task
from serviced_sched.runtime.interface import Observed, RuntimeFailure
from serviced_sched.store.interface import Store, StoreUnavailable

log = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0  # a dead daemon is noticed this late; other changes wake the loop
_FAULT_ADVICE = "; or, to do without it, run the agent with --network local"
_FRESH_FOR, _RETRY_AFTER = 60.0, 5.0
_FIRST_LOOKUP_WAIT = 1.0
_LOOKUP_THREADS = 8


class _LocalState(NamedTuple):
    """What the worker last observed on its host."""

    containers: tuple[LocalContainer, ...]
    docker_ports: tuple[tuple[str, int, Protocol], ...]
    is_ahead: bool = False


class WorkerNetwork:
    """Runs `step` on a loop of its own, so that a slow Docker delays no change of the rules.

    The worker and its background operations call the other methods.
    """

    def __init__(
        self,
        settings: NetworkSettings,
        folder: DaemonFolder,
        store: Store,
        loop: Callable[[str, Callable[[], float]], Loop],
        wake_worker: Callable[[], None],
    ) -> None:
        self._daemon = DaemonManager(folder, settings)
        self.identity = HostNetwork(settings.kind, self._daemon.public_key, settings.port)
        self.agent_dns_port = 0
        self.fault = ""
        self.report: NetworkReport | None = None
        self.loop = loop("the network loop", self.step)
        self._store, self._wake, self._wake_worker = store, self.loop.wake, wake_worker
        self._addresses = _AddressCache(self._wake)
        self._view = folder.saved_view()
        # The view's number; random, so that it differs from an earlier agent's.
        self._number = secrets.randbits(48)
        self._member: tuple[Host, RecordWatcher] | None = None
        self._local = _LocalState((), ())
        self._inputs: object = None  # what `_local` was computed from
        self._selected: tuple[_LocalState, HostView] | None = None
        self._wanted: dict[int, LocalContainer] = {}  # by serial
        self._in_place: dict[int, LocalContainer] = {}
        self._is_in_use, self._mtu = False, 0

    def join(self, cluster: str, host: Host) -> None:
        """Starts the loop, from the view that the previous agent left. Call it only once."""
        if self._view.cluster != cluster:
            self._view = self._daemon.stop_previous_daemon(cluster, host.name) or HostView(cluster)
        view = self._view
        self._local = _LocalState(view.containers, view.docker_ports)
        watcher = RecordWatcher(self._store, cluster, self._wake, records_of(view), view.range)
        self._member = host, watcher
        self.step()
        self.loop.start()

    def step(self) -> float:
        try:
            view, status = self._current_view(), self._daemon.status()
            if view != self._view:
                self._view, self._number = view, self._number + 1
            if status.number != self._number:
                status = self._daemon.request(Request("apply", self._view, self._number))
        except RuntimeFailure as error:
            status = Status(fault=str(error), mtu=self._mtu)
        self._update_status(status)
        return _IDLE_SECONDS

    def observe(
        self,
        document: HostAssignments,
        tasks: Mapping[str, Task],
        seen: Mapping[int, Observed],
        *,
        is_ahead: bool,
    ) -> None:
        """Takes the worker's latest state. `seen` has every container that exists, by serial."""
        if (inputs := (document, seen, is_ahead, len(tasks))) == self._inputs:
            return
        self._inputs, self._is_in_use = inputs, document.subnets is not None
        containers = local_containers(document, tasks, seen, self._local.containers)
        self._wanted = {each.serial: each for each in containers}
        local = _LocalState(containers, docker_ports(document, tasks, seen), is_ahead)
        if local != self._local:
            self._local = local
            self._wake()

    def is_in_place(self, serial: int) -> bool:
        """Whether the container's rules and names are in force."""
        wanted = self._wanted.get(serial)
        return wanted is not None and self._in_place.get(serial) == wanted

    def is_pending(self, serial: int) -> bool:
        """Whether a start must wait, because the container's rules and names are not ready."""
        return serial in self._wanted and not (self.fault or self.is_in_place(serial))

    def attachment(self, serial: int, task: Task) -> Attachment | None:
        """Returns the container's place on the cluster network, or None if it needs none.

        Raises RuntimeFailure rather than let a container start without its network.
        """
        if not (self._is_in_use and task.needs_address):
            return None
        if not (container := self._in_place.get(serial)):
            cause = self.fault or "it has no address yet; the range may be used up"
            raise RuntimeFailure(f"it cannot join the cluster network: {cause}")
        return Attachment(container.address, self._mtu, container.group.internal)

    def _current_view(self) -> HostView:
        assert self._member
        (host, watcher), local = self._member, self._local
        selected = self._selected[1] if self._selected and self._selected[0] == local else None
        while True:  # each round may bring records that refer to further ones
            with suppress(StoreUnavailable):
                watcher.poll(is_ahead=local.is_ahead)
            if not watcher.take_changed() and selected:
                break
            selected, keys = build_view(host, local.containers, watcher.records)
            watcher.watch(keys)
        self._selected = local, selected
        named = [peer.address for peer in selected.peers.values()]
        named += (name for each in selected.endpoints.values() for name in each.hosts)
        addresses = self._addresses.resolve(named)
        return replace(
            selected,
            cluster=self._view.cluster,
            range=watcher.range,
            endpoints=with_ip_addresses(selected.endpoints, addresses),
            addresses={name: found for name, found in addresses.items() if found != name},
            docker_ports=local.docker_ports,
            agent_dns_port=self.agent_dns_port,
        )

    def _update_status(self, status: Status) -> None:
        fault, view, before = (
            status.fault and status.fault + _FAULT_ADVICE,
            self._view,
            self._in_place,
        )
        if status.has_rules:
            # A container stays in place, even if a record has yet to catch up with a change.
            known = {(each.serial, each.address) for each in before.values()}
            in_place = {
                each.serial: each
                for each in view.containers
                if (each.serial, each.address) in known or is_published(each, view)
            }
        else:
            in_place = {}
        if fault != self.fault:
            log.warning("%s", fault or "the cluster network works again")
        latest = fault, status.report, in_place, status.mtu
        if latest != (self.fault, self.report, before, self._mtu):
            self._mtu = status.mtu
            self.fault, self.report, self._in_place = latest[:3]
            self._wake_worker()


class _AddressCache:
    """Resolves the names that hosts advertise, in the background, and caches the addresses."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._known: dict[str, str] = {}
        self._due: dict[str, float] = {}
        self._threads = ThreadPoolExecutor(_LOOKUP_THREADS, "resolve")

    def resolve(self, names: Iterable[str]) -> dict[str, str]:
        """Returns each name's address. If a lookup fails, that is the last one known, or ""."""
        wanted, now, first_lookups = set(names), time.monotonic(), []
        for name in wanted:
            if self._due.get(name, now) > now:
                continue
            is_new, self._due[name] = name not in self._due, now + _RETRY_AFTER
            try:
                self._known[name], self._due[name] = str(ip_address(name)), float("inf")
            except ValueError:
                lookup = self._threads.submit(self._look_up, name)
                if is_new:
                    first_lookups.append(lookup)
        wait(first_lookups, _FIRST_LOOKUP_WAIT)
        return {name: self._known.get(name, "") for name in wanted}

    def _look_up(self, name: str) -> None:
        if address := resolve_host(name):
            before, self._known[name] = self._known.get(name), address
            self._due[name] = time.monotonic() + _FRESH_FOR
            if address != before:
                self._on_change()
