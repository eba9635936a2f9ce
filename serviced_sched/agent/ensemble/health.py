"""Asks the members of ZooKeeper how they are, over the same TLS as any client."""

import re
import socket
import ssl
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from cryptography import x509

from serviced_sched.agent.ensemble.configuration import Voters, parse_voters
from serviced_sched.agent.ensemble.folder import Credentials
from serviced_sched.model.ensemble import ZooKeeperMember
from serviced_sched.security.certificates import read_holder
from serviced_sched.security.tls import client_context

_TIMEOUT = 3.0
_MAX_REPLY = 64 * 1024


class Health(NamedTuple):
    up: frozenset[int]  # the members that serve clients
    voters: Voters | None  # the newest that any of them has
    # A member has a certificate from a successor of our CAs. A rotation waits for every member, so
    # the cluster no longer counts this host as one.
    is_fenced: bool


class _Reply(NamedTuple):
    text: str = ""
    issuer: str = ""  # of a certificate that was verified


def check_health(
    members: Iterable[ZooKeeperMember], credentials: Credentials, timeout: float = _TIMEOUT
) -> Health:
    replies = _ask_all(members, credentials, b"conf", timeout)
    # A host that has joined again has a new id at the old address, so the id must match.
    serving = {
        member: parse_voters(reply.text, int(version[1], 16))
        for member, reply in replies.items()
        if re.search(rf"^serverId={member}$", reply.text, re.MULTILINE)
        and (version := re.search(r"^version=([0-9a-f]+)", reply.text, re.MULTILINE))
    }
    known = {"", *credentials.trust().trusted}
    return Health(
        frozenset(serving),
        max(serving.values(), key=lambda voters: voters.version, default=None),
        any(reply.issuer not in known for reply in replies.values()),
    )


def find_leader(members: Iterable[ZooKeeperMember], credentials: Credentials) -> int:
    """Returns the id of ZooKeeper's leader, or 0."""
    replies = _ask_all(members, credentials, b"srvr", _TIMEOUT)
    return next((member for member, reply in replies.items() if "Mode: leader" in reply.text), 0)


def _ask_all(
    members: Iterable[ZooKeeperMember], credentials: Credentials, command: bytes, timeout: float
) -> dict[int, _Reply]:
    context = client_context(credentials.ca_file, credentials.security.key_pair)
    with ThreadPoolExecutor(thread_name_prefix="zookeeper-health") as threads:
        asked = {each.id: threads.submit(_ask, each, context, command, timeout) for each in members}
    return {member: reply.result() for member, reply in asked.items()}


def _ask(
    member: ZooKeeperMember, context: ssl.SSLContext, command: bytes, timeout: float
) -> _Reply:
    text = issuer = ""
    with (
        suppress(OSError),
        socket.create_connection((member.address, member.port), timeout) as plain,
        context.wrap_socket(plain, server_hostname=member.address) as secure,
    ):
        issuer = read_holder(x509.load_der_x509_certificate(secure.getpeercert(True) or b"")).issuer
        secure.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        secure.sendall(command)
        with secure.makefile("rb") as reply:
            text = reply.read(_MAX_REPLY).decode(errors="replace")
    return _Reply(text, issuer)
