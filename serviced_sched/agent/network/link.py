"""A worker's side of the cluster network: from its document and the records to the daemon."""

import logging
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.agent.network.addresses import HostAddresses
from serviced_sched.agent.network.containers import docker_ports, local_containers
from serviced_sched.agent.network.control import DaemonControl
from serviced_sched.agent.network.follower import RecordFollower
from serviced_sched.agent.network.protocol import Folder, Request, Status
from serviced_sched.agent.network.view import (
    is_published,
    records_of,
    select,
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

_REST = 1.0  # how late a dead daemon is noticed; every other change wakes the loop
_WAY_OUT = "; or, to do without it, run the agent with --network local"


class _Own(NamedTuple):
    """What the worker last saw."""

    containers: tuple[LocalContainer, ...]
    docker_ports: tuple[tuple[str, int, Protocol], ...]
    is_ahead: bool = False


class NetworkLink:
    """`step` runs on a loop of its own, so that a slow Docker holds up no change of rules.

    The worker and its chores call the other methods.
    """

    def __init__(
        self,
        settings: NetworkSettings,
        folder: Folder,
        store: Store,
        loop: Callable[[str, Callable[[], float]], Loop],
        wake_worker: Callable[[], None],
    ) -> None:
        self._control = DaemonControl(folder, settings)
        self.identity = HostNetwork(settings.kind, self._control.public_key, settings.port)
        self.agent_dns_port = 0
        self.fault = ""
        self.report: NetworkReport | None = None
        self.loop = loop("the network loop", self.step)
        self._store, self._wake, self._wake_worker = store, self.loop.wake, wake_worker
        self._addresses = HostAddresses(self._wake)
        self._view = folder.saved_view()
        self._number = secrets.randbits(48)  # of that view; no earlier agent's can be taken for it
        self._member: tuple[Host, RecordFollower] | None = None
        self._own = _Own((), ())
        self._inputs: object = None  # from which `_own` was made
        self._selected: tuple[_Own, HostView] | None = None
        self._wanted: dict[int, LocalContainer] = {}  # by serial
        self._in_place: dict[int, LocalContainer] = {}
        self._is_in_use, self._mtu = False, 0

    def join(self, cluster: str, host: Host) -> None:
        """Call it once. It starts the loop, which goes on from where the last agent left off."""
        if self._view.cluster != cluster:
            self._view = self._control.end_predecessor(cluster, host.name) or HostView(cluster)
        view = self._view
        self._own = _Own(view.containers, view.docker_ports)
        follower = RecordFollower(self._store, cluster, self._wake, records_of(view), view.range)
        self._member = host, follower
        self.step()
        self.loop.start()

    def step(self) -> float:
        try:
            view, status = self._current_view(), self._control.status()
            if view != self._view:
                self._view, self._number = view, self._number + 1
            if status.number != self._number:
                status = self._control.ask(Request("apply", self._view, self._number))
        except RuntimeFailure as error:
            status = Status(fault=str(error), mtu=self._mtu)
        self._take_in(status)
        return _REST

    def observe(
        self,
        document: HostAssignments,
        tasks: Mapping[str, Task],
        seen: Mapping[int, Observed],
        *,
        is_ahead: bool,
    ) -> None:
        """`seen` is by serial, and has every container that exists."""
        if (inputs := (document, seen, is_ahead, len(tasks))) == self._inputs:
            return
        self._inputs, self._is_in_use = inputs, document.subnets is not None
        containers = local_containers(document, tasks, seen, self._own.containers)
        self._wanted = {each.serial: each for each in containers}
        own = _Own(containers, docker_ports(document, tasks, seen), is_ahead)
        if own != self._own:
            self._own = own
            self._wake()

    def is_in_place(self, serial: int) -> bool:
        wanted = self._wanted.get(serial)
        return wanted is not None and self._in_place.get(serial) == wanted

    def is_pending(self, serial: int) -> bool:
        """Whether a start should wait, because the container's rules and names are on their way."""
        return serial in self._wanted and not (self.fault or self.is_in_place(serial))

    def attachment(self, serial: int, task: Task) -> Attachment | None:
        """Raises RuntimeFailure rather than let a container start without its network."""
        if not (self._is_in_use and task.needs_address):
            return None
        if not (container := self._in_place.get(serial)):
            cause = self.fault or "it has no address yet; the range may be used up"
            raise RuntimeFailure(f"it cannot join the cluster network: {cause}")
        return Attachment(container.address, self._mtu, container.group.internal)

    def _current_view(self) -> HostView:
        assert self._member
        (host, follower), own = self._member, self._own
        selected = self._selected[1] if self._selected and self._selected[0] == own else None
        while True:  # each round may bring records that refer to further ones
            with suppress(StoreUnavailable):
                follower.poll(is_ahead=own.is_ahead)
            if not follower.take_news() and selected:
                break
            selected, keys = select(host, own.containers, follower.records)
            follower.follow(keys)
        self._selected = own, selected
        named = [peer.address for peer in selected.peers.values()]
        named += (name for each in selected.endpoints.values() for name in each.hosts)
        addresses = self._addresses.of(named)
        return replace(
            selected,
            cluster=self._view.cluster,
            range=follower.range,
            endpoints=with_ip_addresses(selected.endpoints, addresses),
            addresses={name: found for name, found in addresses.items() if found != name},
            docker_ports=own.docker_ports,
            agent_dns_port=self.agent_dns_port,
        )

    def _take_in(self, status: Status) -> None:
        fault, view, before = status.fault and status.fault + _WAY_OUT, self._view, self._in_place
        if status.has_rules:
            # One that was in place stays so, though a record has yet to catch up with a change.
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
        news = fault, status.report, in_place, status.mtu
        if news != (self.fault, self.report, before, self._mtu):
            self._mtu = status.mtu
            self.fault, self.report, self._in_place = news[:3]
            self._wake_worker()
