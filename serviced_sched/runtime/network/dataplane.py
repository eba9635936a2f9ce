"""Applies a host's view to the kernel, and repairs what other programs change."""

import logging
import time
from ipaddress import IPv4Network
from pathlib import Path

from serviced_sched.model.network_view import HostView, NetworkSettings
from serviced_sched.runtime.network import conntrack, iptables
from serviced_sched.runtime.network.kernel_state import KernelState, is_port_free, read_kernel_state
from serviced_sched.runtime.network.nftables import Nftables
from serviced_sched.runtime.network.probes import remove_recorder
from serviced_sched.runtime.network.routing import PortKey, Targets, overlapping_route, targets_of
from serviced_sched.runtime.network.ruleset import build_ruleset
from serviced_sched.runtime.network.tunnels import (
    TunnelDevices,
    Tunnels,
    remove_tunnels,
    tunnels_of,
)

log = logging.getLogger(__name__)

# After a program was last seen on a port, the port stays its own for this long, so it can restart.
_PORT_RESERVED_SECONDS = 40.0


class Dataplane:
    def __init__(self, settings: NetworkSettings, key_file: Path) -> None:
        self.kernel = KernelState({}, [])
        self.taken_ports: list[PortKey] = []
        self.enforced: HostView | None = None  # the view whose rules are in force
        self._settings = settings
        self._devices, self._nftables = TunnelDevices(settings, key_file), Nftables()
        self._tunnels: Tunnels | None = None  # None if the devices must be checked again
        self._targets = Targets({}, {})
        self._has_iptables_rules = False
        self._taken_until: dict[PortKey, float] = {}

    @property
    def next_retry(self) -> float | None:
        """When `recheck_devices` should next be called, by `time.monotonic`."""
        return self._devices.wireguard.next_retry

    def recheck_devices(self) -> None:
        self._tunnels = None

    def recheck_firewall(self) -> None:
        self._has_iptables_rules = False
        self._nftables.check()

    def conflicting_route(self, view: HostView) -> IPv4Network | None:
        """Returns a route of the host that overlaps the cluster's range, if there is one."""
        return overlapping_route(IPv4Network(view.range), self.kernel.routes)

    def apply(self, view: HostView) -> None:
        """Applies only what has changed or must be rechecked. Raises RuntimeFailure or OSError."""
        wanted, self.enforced, must_read = view, None, self._tunnels is None
        if must_read:
            self.kernel = read_kernel_state()
        if self.conflicting_route(view) and not view.containers:
            view = HostView()  # its routes and rules could cut the host off from its own network
        # The rules come first: they are the urgent part, and must be there before any traffic.
        self._apply_rules(view)
        if not self._has_iptables_rules:
            iptables.ensure_rules()
            self._has_iptables_rules = True
        self.enforced = wanted
        if (tunnels := tunnels_of(view, self._settings)) != self._tunnels:
            self._tunnels = None
            had_worked = self._has_tunnel_worked
            self._devices.apply(tunnels, self.kernel if must_read else read_kernel_state())
            self._tunnels = tunnels
            if self._has_tunnel_worked != had_worked:
                self._apply_rules(view)

    @property
    def _has_tunnel_worked(self) -> bool:
        """Always true for VXLAN, which has no handshake that could tell."""
        return self._settings.kind == "vxlan" or self._devices.wireguard.has_worked

    def _find_taken_ports(self, view: HostView) -> list[PortKey]:
        settings, now, taken = self._settings, time.monotonic(), {}
        address = "" if ":" in settings.publish_address else settings.publish_address
        for port in view.ingress:
            key = port.published, port.protocol
            if (port.service, *key) in view.docker_ports:
                continue
            if key in settings.reserved_ports or not is_port_free(address, *key):
                taken[key] = now + _PORT_RESERVED_SECONDS
            elif self._taken_until.get(key, now) > now:
                taken[key] = self._taken_until[key]
        self._taken_until = taken
        return list(taken)

    def _apply_rules(self, view: HostView) -> None:
        settings, kernel = self._settings, self.kernel
        self.taken_ports = self._find_taken_ports(view)
        targets = targets_of(view, self.taken_ports)
        table = build_ruleset(
            view, settings, targets, kernel.routes, kernel.docker_bridges, self._has_tunnel_worked
        )
        if was_reloaded := self._nftables.apply(table):
            log.info("loaded the nftables table")
        if was_reloaded or conntrack.needs_cleaning(self._targets, targets):
            conntrack.delete_stale_flows(self._targets, targets, kernel.addresses)
        self._targets = targets


def remove_network() -> None:
    """Removes our tunnels, routes and rules.

    Docker's networks are removed with their containers.
    """
    remove_tunnels(read_kernel_state(), [])
    iptables.remove_rules()
    Nftables().remove()
    remove_recorder()
