"""Sets up the VXLAN device and its peers. Entries are static, so nothing is flooded or learnt."""

from collections.abc import Mapping
from ipaddress import IPv4Address

from serviced_sched.runtime.network.kernel_state import TUNNEL_DEVICES
from serviced_sched.runtime.network.tools import run_batch, run_json, run_tool

DEVICE = f"{TUNNEL_DEVICES}vxlan"
_NETWORK_ID = "4980"


def mac_of(tunnel_address: str) -> str:
    """Derives a MAC address from the tunnel address, so that hosts need not exchange them."""
    return (b"\x02\x53" + IPv4Address(tunnel_address).packed).hex(":")


def create(port: int, own_address: str) -> None:
    """Creates the device. It sends from `own_address`, if given, since peers accept no other."""
    options = "id", _NETWORK_ID, "dstport", str(port), "nolearning"
    source = ("local", own_address) if own_address else ()
    run_tool("ip", "link", "add", DEVICE, "type", "vxlan", *options, *source)


def configure(peers: Mapping[str, tuple[str, int]], own_port: int) -> None:
    """Sets the peers, given as each one's address and port by its tunnel address."""
    neighbours = {
        n["dst"]: n.get("lladdr") for n in run_json("ip", "-4", "neigh", "show", "dev", DEVICE)
    }
    commands = [f"neigh del {address} dev {DEVICE}" for address in neighbours.keys() - peers.keys()]
    commands += (
        f"neigh replace {address} lladdr {mac_of(address)} dev {DEVICE} nud permanent"
        for address in peers
        if neighbours.get(address) != mac_of(address)
    )
    run_batch("ip", commands)

    entries = run_json("bridge", "fdb", "show", "dev", DEVICE)
    present = {e["mac"]: (e["dst"], e.get("port", own_port)) for e in entries if "dst" in e}
    wanted = {mac_of(address): endpoint for address, endpoint in peers.items()}
    commands = [f"fdb del {mac} dev {DEVICE}" for mac in present.keys() - wanted.keys()]
    commands += (
        f"fdb replace {mac} dev {DEVICE} dst {address} port {port} self permanent"
        for mac, (address, port) in wanted.items()
        if present.get(mac) != (address, port)
    )
    run_batch("bridge", commands)
