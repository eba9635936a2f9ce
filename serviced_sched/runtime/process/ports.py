"""Chooses the host ports on which a process is to listen."""

import errno
import socket
from collections.abc import Sequence, Set

from serviced_sched.model.report import Endpoint
from serviced_sched.model.task import Port
from serviced_sched.runtime.common import ALL_IPV4_ADDRESSES
from serviced_sched.runtime.interface import RuntimeFailure

_ATTEMPTS = 100


def choose_endpoints(
    ports: Sequence[Port], publish_address: str, previous: Sequence[Endpoint], taken: Set[int]
) -> tuple[Endpoint, ...]:
    """Chooses one host port for each target, since one variable tells the process where to listen.

    A dynamic port stays as in `previous` while it is free, and is never one of `taken`.
    """
    by_target: dict[int, list[Port]] = {}
    for port in ports:
        address = port.host_ip or publish_address
        by_target.setdefault(port.target, []).append(
            Port(port.target, port.published, port.protocol, _empty_if_all(address))
        )
    earlier = {endpoint.target: endpoint.published for endpoint in previous}
    unavailable = {*taken, *(port.published for port in ports if port.published)}

    endpoints = []
    for target, same_target in by_target.items():
        number = _fixed_port(same_target) or _dynamic_port(
            same_target, earlier.get(target), unavailable
        )
        unavailable.add(number)
        endpoints += [Endpoint(target, number, port.protocol, port.host_ip) for port in same_target]
    return tuple(dict.fromkeys(endpoints))


def _empty_if_all(address: str) -> str:
    return "" if address == ALL_IPV4_ADDRESSES else address


def _fixed_port(same_target: list[Port]) -> int | None:
    numbers = {port.published for port in same_target if port.published}
    if not numbers:
        return None
    if len(numbers) > 1:
        raise RuntimeFailure(
            f"port {same_target[0].target} is published twice, and a process listens on only one; "
            "give each its own target"
        )
    (number,) = numbers
    if not _is_free(same_target, number):
        raise RuntimeFailure(f"port {number} is already in use on this host")
    return number


def _dynamic_port(same_target: list[Port], earlier: int | None, unavailable: Set[int]) -> int:
    number = earlier
    for _ in range(_ATTEMPTS):
        if number and number not in unavailable and _is_free(same_target, number):
            return number
        number = _try_binding(same_target[0], 0)
    raise RuntimeFailure(f"no free port was found for port {same_target[0].target}")


def _is_free(same_target: list[Port], number: int) -> bool:
    return all(_try_binding(port, number) for port in same_target)


def _try_binding(port: Port, number: int) -> int | None:
    """Returns the port that was bound, or None if it is in use."""
    family = socket.AF_INET6 if ":" in port.host_ip else socket.AF_INET
    kind = socket.SOCK_STREAM if port.protocol == "tcp" else socket.SOCK_DGRAM
    try:
        with socket.socket(family, kind) as probe:
            if port.protocol == "tcp":  # the last run's closed connections do not count
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((port.host_ip, number))
            return int(probe.getsockname()[1])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        where = f"{port.host_ip or ALL_IPV4_ADDRESSES}:{number or port.target}"
        raise RuntimeFailure(f"cannot listen on {where}: {error.strerror}") from error
