"""The claims by which an instance holds fixed host ports.

`port:80/tcp` holds the port on every address, unless the instance also has claims like
`address:80/tcp=10.0.0.5`. An older agent knows only the first kind, so it treats the port as taken
on every address, which is safe.
"""

from collections.abc import Iterable
from functools import lru_cache
from ipaddress import ip_address

from serviced_sched.model.task import Port, Task

ALL_ADDRESSES = ""
_PORT, _ADDRESS = "port:", "address:"


@lru_cache(maxsize=1024)
def port_claims(ports: tuple[Port, ...]) -> tuple[str, ...]:
    bound: dict[str, set[str]] = {}
    for port in ports:
        if port.published:
            bound.setdefault(f"{port.published}/{port.protocol}", set()).add(_claimed_address(port))
    claims = []
    for name, addresses in bound.items():
        claims.append(_PORT + name)
        if ALL_ADDRESSES not in addresses:
            claims += (f"{_ADDRESS}{name}={address}" for address in sorted(addresses))
    return tuple(claims)


def host_ports(task: Task, *, is_networked: bool) -> tuple[Port, ...]:
    """Returns the ports that an instance binds on its host.

    On the cluster network, ingress ports are forwarded instead.
    """
    if is_networked and task.needs_address and any(port.ingress for port in task.ports):
        return tuple(port for port in task.ports if not port.ingress)
    return task.ports


def fixed_ports(ports: Iterable[Port]) -> dict[str, bool]:
    """Returns whether each fixed port, like `80/tcp`, is an ingress port."""
    return {f"{port.published}/{port.protocol}": port.ingress for port in ports if port.published}


def claimed_ports(claims: Iterable[str] | None) -> list[tuple[str, str]]:
    """Returns each claimed port, like `80/tcp`, paired with each address that it is held on."""
    names, addresses = [], dict[str, list[str]]()
    for claim in claims or ():
        if claim.startswith(_PORT):
            names.append(claim.removeprefix(_PORT))
        elif claim.startswith(_ADDRESS):
            name, _, address = claim.removeprefix(_ADDRESS).partition("=")
            addresses.setdefault(name, []).append(address)
    return [(name, address) for name in names for address in addresses.get(name, [ALL_ADDRESSES])]


def addresses_clash(one: str, other: str) -> bool:
    return one == other or ALL_ADDRESSES in (one, other)


def _claimed_address(port: Port) -> str:
    """Returns the address that a port is claimed on.

    Each agent has its own default address, so a port that names none claims all addresses.
    """
    if not port.host_ip:
        return ALL_ADDRESSES
    address = ip_address(port.host_ip)
    address = getattr(address, "ipv4_mapped", None) or address
    return ALL_ADDRESSES if address.is_unspecified else str(address)
