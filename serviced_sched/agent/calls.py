"""Decides how one agent verifies another that it calls."""

import ssl
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import httpx

from serviced_sched.agent.config import AgentConfig
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import Unreachable
from serviced_sched.model.identity import Authority, tls_name
from serviced_sched.security.tls import (
    KeyPair,
    client_context,
    explain_tls_error,
    named_context,
    peer_lacks_tls,
)
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Store


class AgentVerifier(NamedTuple):
    """Verifies a host that has an identity by its name, and any other host by its address."""

    ca_file: Path | None  # for the hosts that have their operator's certificates
    cluster_cas: Callable[[], str]  # returns the CAs of the hosts that have an identity, in PEM
    own: KeyPair | None = None  # By this, such a host knows that a scheduler is calling.

    @classmethod
    def of_agent(cls, config: AgentConfig, store: Store) -> Self:
        def cluster_cas() -> str:
            if config.identity:
                return config.identity.cas()
            key = records.AUTHORITIES.key("hosts")
            authority = layout.fetch(store, key, Authority, records.remedy(key))
            return authority.bundle if authority else ""

        return cls(
            config.ca_file, cluster_cas, config.identity.key_pair if config.identity else None
        )

    def context(self, host: str, member: Member) -> ssl.SSLContext | bool:
        """Returns the `verify` of an httpx client that calls only this agent. It may block."""
        if member.url.startswith("http:"):
            return False  # This skips the system's CAs, which are slow to load.
        if not member.has_identity:
            return client_context(self.ca_file)
        if not (cas := self.cluster_cas()):
            raise Unreachable("the store has lost the cluster's CA; restore a backup")
        return named_context(tls_name(host), cas, self.own)


def explain_refusal(error: ssl.SSLError, host: str, member: Member, ca_setting: str) -> str:
    """Returns why the handshake with an agent failed, and the fix, as words to follow its name."""
    if member.has_identity and not peer_lacks_tls(error):
        reason = getattr(error, "verify_message", error.reason)
        return (
            f"has no valid certificate of host {host} ({reason}); check its --advertise, and see "
            "`ca status` and that agent's log"
        )
    return "; ".join(explain_tls_error(error, httpx.URL(member.url).host, ca_setting))
