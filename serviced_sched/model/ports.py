"""The claims by which an instance holds fixed host ports.

`port:80/tcp` holds the port on every address, unless the instance also has claims like
`address:80/tcp=10.0.0.5`. An older agent knows only the first kind, so it errs on the safe side.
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
            bound.setdefault(f"{port.published}/{port.protocol}", set()).add(_address(port))
    claims = []
    for name, addresses in bound.items():
        claims.append(_PORT + name)
        if ALL_ADDRESSES not in addresses:
            claims += (f"{_ADDRESS}{name}={address}" for address in sorted(addresses))
    return tuple(claims)


def host_ports(task: Task, *, is_networked: bool) -> tuple[Port, ...]:
    """The ports that a copy takes on its host. The cluster network forwards its ingress ports."""
    if is_networked and task.needs_address and any(port.ingress for port in task.ports):
        return tuple(port for port in task.ports if not port.ingress)
    return task.ports


def fixed_ports(ports: Iterable[Port]) -> dict[str, bool]:
    """Each, like `80/tcp`, with whether it is an ingress port."""
    return {f"{port.published}/{port.protocol}": port.ingress for port in ports if port.published}


def claimed_ports(claims: Iterable[str] | None) -> list[tuple[str, str]]:
    """Each held port, like `80/tcp`, with each address that it is held on."""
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


def _address(port: Port) -> str:
    """The default address is a setting of each agent, so it may be any."""
    if not port.host_ip:
        return ALL_ADDRESSES
    address = ip_address(port.host_ip)
    address = getattr(address, "ipv4_mapped", None) or address
    return ALL_ADDRESSES if address.is_unspecified else str(address)
