"""Sockets that become readable when the host's firewall, devices or routes change."""

import socket

_NETLINK_NETFILTER = 12
_NFTABLES_GROUP = 1 << 6
_LINK_GROUP, _IPV4_ADDRESS_GROUP, _IPV4_ROUTE_GROUP = 0x1, 0x10, 0x40


def firewall_events() -> socket.socket:
    return _subscribed(_NETLINK_NETFILTER, _NFTABLES_GROUP)


def device_events() -> socket.socket:
    return _subscribed(socket.NETLINK_ROUTE, _LINK_GROUP | _IPV4_ADDRESS_GROUP | _IPV4_ROUTE_GROUP)


def has_events(events: socket.socket) -> bool:
    """Discards them, since the reader looks at the state itself."""
    has_any = False
    while True:
        try:
            events.recv(1)
        except BlockingIOError:
            return has_any
        except OSError:  # there were more than its buffer holds
            pass
        has_any = True


def _subscribed(protocol: int, groups: int) -> socket.socket:
    events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
    events.bind((0, groups))
    return events
