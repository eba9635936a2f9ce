"""Makes the kernel follow a host's view, and puts right what others undo."""

import logging
import time
from ipaddress import IPv4Network
from pathlib import Path

from serviced_sched.model.network_view import HostView, NetworkSettings
from serviced_sched.runtime.network import flows, iptables
from serviced_sched.runtime.network.devices import Devices, Tunnels, remove_tunnels, tunnels_of
from serviced_sched.runtime.network.machine import Machine, is_port_free, read_machine
from serviced_sched.runtime.network.nftables import Nftables
from serviced_sched.runtime.network.probes import remove_recorder
from serviced_sched.runtime.network.ruleset import ruleset
from serviced_sched.runtime.network.traffic import PortKey, Targets, overlapping, targets_of

log = logging.getLogger(__name__)

_KEPT_FOR_ITS_PROGRAM = 40.0  # from when a port was last seen in use, so that a restart fits


class Dataplane:
    def __init__(self, settings: NetworkSettings, key_file: Path) -> None:
        self.machine = Machine({}, [])
        self.taken_ports: list[PortKey] = []
        self.enforced: HostView | None = None  # the view whose rules are in force
        self._settings = settings
        self._devices, self._nftables = Devices(settings, key_file), Nftables()
        self._tunnels: Tunnels | None = None  # None: the devices are to be looked at again
        self._targets = Targets({}, {})
        self._has_iptables_rules = False
        self._taken_until: dict[PortKey, float] = {}

    @property
    def next_retry(self) -> float | None:
        """When `doubt_devices` should be called, by `time.monotonic`."""
        return self._devices.wireguard.next_retry

    def doubt_devices(self) -> None:
        self._tunnels = None

    def doubt_firewall(self) -> None:
        self._has_iptables_rules = False
        self._nftables.check()

    def collision(self, view: HostView) -> IPv4Network | None:
        """A route of the host that overlaps the cluster's range."""
        return overlapping(IPv4Network(view.range), self.machine.routes)

    def apply(self, view: HostView) -> None:
        """Does only what has changed or is in doubt. Raises RuntimeFailure or OSError."""
        wanted, self.enforced, is_fresh = view, None, self._tunnels is None
        if is_fresh:
            self.machine = read_machine()
        if self.collision(view) and not view.containers:
            view = HostView()  # its routes and rules could cut the host off from its own network
        # The rules come first: they are the urgent part, and must be there before any traffic.
        self._apply_rules(view)
        if not self._has_iptables_rules:
            iptables.ensure_rules()
            self._has_iptables_rules = True
        self.enforced = wanted
        if (tunnels := tunnels_of(view, self._settings)) != self._tunnels:
            self._tunnels = None
            was_proven = self._is_tunnel_proven
            self._devices.apply(tunnels, self.machine if is_fresh else read_machine())
            self._tunnels = tunnels
            if self._is_tunnel_proven != was_proven:
                self._apply_rules(view)

    @property
    def _is_tunnel_proven(self) -> bool:
        """VXLAN has no handshake by which to tell."""
        return self._settings.kind == "vxlan" or self._devices.wireguard.has_worked

    def _find_taken_ports(self, view: HostView) -> list[PortKey]:
        settings, now, taken = self._settings, time.monotonic(), {}
        address = "" if ":" in settings.publish_address else settings.publish_address
        for port in view.ingress:
            key = port.published, port.protocol
            if (port.service, *key) in view.docker_ports:
                continue
            if key in settings.reserved_ports or not is_port_free(address, *key):
                taken[key] = now + _KEPT_FOR_ITS_PROGRAM
            elif self._taken_until.get(key, now) > now:
                taken[key] = self._taken_until[key]
        self._taken_until = taken
        return list(taken)

    def _apply_rules(self, view: HostView) -> None:
        settings, machine = self._settings, self.machine
        self.taken_ports = self._find_taken_ports(view)
        targets = targets_of(view, self.taken_ports)
        table = ruleset(
            view, settings, targets, machine.routes, machine.docker_bridges, self._is_tunnel_proven
        )
        if is_whole := self._nftables.apply(table):
            log.info("loaded the nftables table")
        if is_whole or flows.needs_cleaning(self._targets, targets):
            flows.forget_stale_flows(self._targets, targets, machine.addresses)
        self._targets = targets


def remove_network() -> None:
    """Removes our tunnels, routes and rules. Docker's networks go with their containers."""
    remove_tunnels(read_machine(), [])
    iptables.remove_rules()
    Nftables().remove()
    remove_recorder()
