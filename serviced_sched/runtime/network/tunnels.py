"""Keeps the tunnel devices, their routes and our bridges' settings in line with the view."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from serviced_sched.model.network import OWN_DEVICES, bridge_of, subnet_of
from serviced_sched.model.network_view import HostView, NetworkSettings
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.network import vxlan
from serviced_sched.runtime.network.kernel_state import (
    TUNNEL_DEVICES,
    KernelState,
    read_kernel_state,
)
from serviced_sched.runtime.network.routing import routes_by_peer
from serviced_sched.runtime.network.tools import run_batch
from serviced_sched.runtime.network.wireguard import WireGuard, WireGuardPeer


class Tunnels(NamedTuple):
    address: str  # this host's tunnel address
    wireguard: dict[str, WireGuardPeer]  # by public key
    vxlan: dict[str, tuple[str, int]]  # by tunnel address
    routes: dict[str, str]  # each destination, with its VXLAN peer; empty for WireGuard
    # The cluster addresses of containers that are still on a local bridge.
    translated: frozenset[str]


def tunnels_of(view: HostView, settings: NetworkSettings) -> Tunnels:
    translated = frozenset(each.address for each in view.containers if each.own_address)
    tunnels = Tunnels(view.tunnel_address, {}, {}, {}, translated)
    for host, subnets in routes_by_peer(view).items():
        peer = view.peers[host]
        address, port = view.address_of(peer), peer.network.port
        if settings.kind == peer.network.kind == "vxlan":
            if address and ":" not in address:
                tunnels.vxlan[peer.tunnel_address] = address, port + 1
                tunnels.routes.update(dict.fromkeys(subnets, peer.tunnel_address))
        else:
            endpoint = address and (
                f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
            )
            tunnels.wireguard[peer.network.public_key] = WireGuardPeer(endpoint, frozenset(subnets))
            tunnels.routes.update(dict.fromkeys(subnets, ""))
    return tunnels


class TunnelDevices:
    def __init__(self, settings: NetworkSettings, key_file: Path) -> None:
        self._settings = settings
        self.wireguard = WireGuard(key_file, settings.port)

    def apply(self, tunnels: Tunnels, kernel: KernelState) -> None:
        """Raises RuntimeFailure."""
        settings, wireguard = self._settings, self.wireguard.device
        wanted = [wireguard] if settings.kind == "wireguard" or tunnels.wireguard else []
        if settings.kind == "vxlan":
            wanted.append(vxlan.DEVICE)
        kept = [name for name in wanted if self._is_usable(name, kernel)]
        remove_tunnels(kernel, kept)
        for name in wanted:
            if name not in kept:
                self._create(name, kernel)
        if kept != wanted:
            kernel = read_kernel_state()
        run_batch(
            "ip", [c for name in wanted for c in self._device_commands(name, tunnels, kernel)]
        )
        if wireguard in wanted:
            self.wireguard.configure(tunnels.wireguard)
        if vxlan.DEVICE in wanted:
            vxlan.configure(tunnels.vxlan, settings.vxlan_port)
        run_batch("ip", self._route_commands(tunnels, kernel, wanted))
        run_batch("ip", _translated_address_commands(tunnels.translated, kernel))
        _tune_bridges(kernel)

    def _create(self, name: str, kernel: KernelState) -> None:
        if name == vxlan.DEVICE:
            address = self._settings.address
            vxlan.create(self._settings.vxlan_port, address if address in kernel.addresses else "")
        else:
            self.wireguard.create()

    def _is_usable(self, name: str, kernel: KernelState) -> bool:
        if name not in kernel.devices:
            return False
        details = kernel.devices[name].get("linkinfo", {}).get("info_data", {})
        return name != vxlan.DEVICE or details.get("port") == self._settings.vxlan_port

    def _device_commands(self, name: str, tunnels: Tunnels, kernel: KernelState) -> list[str]:
        device, mtu, commands = kernel.devices.get(name, {}), kernel.mtu(self._settings), []
        if device.get("mtu") != mtu or "UP" not in device.get("flags", ()):
            commands.append(f"link set {name} mtu {mtu} up")
        if not tunnels.address:
            return commands
        if name == vxlan.DEVICE and device.get("address") != vxlan.mac_of(tunnels.address):
            commands.append(f"link set {name} address {vxlan.mac_of(tunnels.address)}")
        present = kernel.addresses_of(name)
        if tunnels.address not in present:
            commands.append(f"address add {tunnels.address}/32 dev {name}")
        commands += (
            f"address del {old}/32 dev {name}" for old in present if old != tunnels.address
        )
        return commands

    def _route_commands(
        self, tunnels: Tunnels, kernel: KernelState, devices: list[str]
    ) -> list[str]:
        present = {
            entry["dst"] if "/" in entry["dst"] else f"{entry['dst']}/32": entry
            for entry in kernel.route_entries
            if entry.get("dev") in devices and "table" not in entry
        }
        commands = [
            f"route del {destination} dev {entry['dev']}"
            for destination, entry in present.items()
            if destination not in tunnels.routes
        ]
        for destination, via in tunnels.routes.items():
            if destination not in present or present[destination].get("gateway", "") != via:
                next_hop = (
                    f"via {via} dev {vxlan.DEVICE} onlink"
                    if via
                    else f"dev {self.wireguard.device}"
                )
                commands.append(f"route replace {destination} {next_hop}")
        return commands


def remove_tunnels(kernel: KernelState, kept: list[str]) -> None:
    """Deletes our tunnel devices, except `kept`.

    `wireguard-go` exits when its device is deleted.
    """
    names = (name for name in kernel.devices if name.startswith(TUNNEL_DEVICES))
    run_batch("ip", [f"link delete {name}" for name in names if name not in kept])


def _translated_address_commands(translated: frozenset[str], kernel: KernelState) -> list[str]:
    """Puts each translated address on its bridge, so that containers there find it by ARP."""
    wanted = {(bridge_of(subnet_of(address)), address) for address in translated}
    present = {
        (name, entry["local"])
        for name, device in kernel.devices.items()
        if name.startswith(OWN_DEVICES) and not name.startswith(TUNNEL_DEVICES)
        for entry in device["addr_info"]
        if entry["family"] == "inet" and entry["prefixlen"] == 32
    }
    # Docker gives a bridge its gateway first, which must stay its first address.
    missing = (each for each in wanted - present if kernel.addresses_of(each[0]))
    commands = [f"address del {address}/32 dev {name}" for name, address in present - wanted]
    return commands + [f"address add {address}/32 dev {name}" for name, address in missing]


def _tune_bridges(kernel: KernelState) -> None:
    """Sets hairpin mode and `route_localnet`, for which Docker's bridges have no option."""
    # An instance's connection to its own service may be sent back through the same bridge port.
    ports = (
        name
        for name, device in kernel.devices.items()
        if device.get("master", "").startswith(OWN_DEVICES)
        and not device.get("linkinfo", {}).get("info_slave_data", {}).get("hairpin")
    )
    with suppress(RuntimeFailure):  # a container has gone meanwhile
        run_batch("bridge", [f"link set dev {name} hairpin on" for name in ports])
    for name in kernel.devices:
        if name.startswith(OWN_DEVICES):
            with suppress(FileNotFoundError):
                setting = Path("/proc/sys/net/ipv4/conf", name, "route_localnet")
                if setting.read_text().strip() != "1":
                    setting.write_text("1")
