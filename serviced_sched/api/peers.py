"""Tells routes who is at the other end of a connection, which uvicorn leaves out of the scope."""

import asyncio
from ipaddress import ip_address
from typing import Any, NamedTuple

from starlette.requests import HTTPConnection

_KEY = "peer"


class Peer(NamedTuple):
    certificate: bytes | None = None  # in DER; the handshake has verified it
    # Its address, if it runs on this machine. No header can change this, unlike `request.client`.
    local_address: str = ""


def with_peer(state: dict[str, Any], transport: asyncio.BaseTransport) -> dict[str, Any]:
    """Returns the state that uvicorn is to copy into the scope of this connection's requests."""
    tls = transport.get_extra_info("ssl_object")
    own, other = transport.get_extra_info("sockname"), transport.get_extra_info("peername")
    is_local = own and other and (own[0] == other[0] or ip_address(other[0]).is_loopback)
    certificate = tls.getpeercert(binary_form=True) if tls else None
    return state | {_KEY: Peer(certificate, other[0] if is_local else "")}


def peer_of(connection: HTTPConnection) -> Peer:
    peer: Peer = getattr(connection.state, _KEY, Peer())
    return peer
