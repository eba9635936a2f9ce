"""Is anything sent in clear, open to all, or about to expire?"""

import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from cryptography import x509

from serviced_sched.cli.commands.doctor.cluster_checks import is_loopback
from serviced_sched.cli.commands.doctor.facts import ClusterFacts, StoreAnswer
from serviced_sched.cli.commands.doctor.findings import (
    RESTART,
    Finding,
    failed,
    listed,
    ok,
    skipped,
    warning,
)
from serviced_sched.cli.commands.doctor.subject import Subject
from serviced_sched.cli.launching.serving import url_of
from serviced_sched.model.tls import client_context
from serviced_sched.store.zookeeper.address import Address
from serviced_sched.store.zookeeper.probe import Member

_NOTICE = timedelta(days=30)
_NOTICE_SHARE = 0.25  # of a short life; tools that renew by themselves do so with a third left


class Certificate(NamedTuple):
    origin: str
    expires: datetime
    life: timedelta


def check_https(subject: Subject, facts: ClusterFacts | None) -> Finding:
    urls = {agent.url for agent in facts.agents} if facts else set()
    if host := subject.host:
        tls = host.settings.key_pair is not None
        urls.add(url_of(host.listen[0] or "0.0.0.0", host.listen[1], tls=tls))
    if subject.server and not subject.server_is_own:
        urls.add(subject.server)
    if plain := [url for url in urls if url.startswith("http:") and not is_loopback(url)]:
        return warning(
            "https",
            f"tokens and logs cross the network in clear, at {listed(plain)}",
            "set `tls-cert-file`, `tls-key-file` and `ca-file` on each agent",
        )
    return ok("https", "no plain HTTP is served off loopback")


def check_zookeeper_tls(ensemble: Address) -> Finding:
    if ensemble.security.ca_file:
        return ok("zookeeper-tls", f"members are verified against {ensemble.security.ca_file}")
    if all(is_loopback(f"//{server}") for server in ensemble.servers):
        return ok("zookeeper-tls", "there is none, but every member is on loopback")
    what = "the password and the records" if ensemble.security.user else "the records"
    fix = "give ZooKeeper a secureClientPort, list that in `zookeeper`, and set `zookeeper-ca-file`"
    return warning("zookeeper-tls", f"{what} cross the network in clear", fix)


def check_acls(store: StoreAnswer | None) -> Finding:
    if not store or not (audit := store.audit):
        return skipped("acls", "there is no cluster to examine")
    if audit.other_worker_password:
        fix = "copy `zookeeper-worker-password-file` from another scheduler"
        return failed("acls", "this scheduler's worker password is not the cluster's", fix)
    if audit.open:
        return warning(
            "acls",
            f"anyone who reaches ZooKeeper may use {listed(audit.open)}",
            "set `zookeeper-worker-password-file` on every host, and "
            f"`zookeeper-scheduler-password-file` on the schedulers; then run {RESTART} on each, "
            "schedulers last. A parent that others share needs a `setAcl` of your own",
        )
    if audit.astray:
        return warning(
            "acls",
            f"{listed(audit.astray)}: not the ACL that is due",
            f"run {RESTART} on a scheduler; delete, with zkCli, any that this does not repair",
        )
    return ok("acls", f"all {audit.total} znodes are protected")


def served_certificate(server: str | None, ca_file: Path | None, timeout: float) -> bytes:
    """Empty unless it verifies; the agent's own check says why not."""
    url = urlsplit(server or "")
    with suppress(OSError):
        if url.scheme == "https":
            context = client_context(ca_file)
            with (
                socket.create_connection((url.hostname, url.port or 443), timeout) as plain,
                context.wrap_socket(plain, server_hostname=url.hostname) as secured,
            ):
                return secured.getpeercert(binary_form=True) or b""
    return b""


def certificates_of(
    subject: Subject, served: bytes, members: Sequence[Member]
) -> Iterator[Certificate]:
    shown = {f"the certificate of ZooKeeper at {m.server}": m.certificate for m in members}
    for origin, data in (shown | {f"the certificate of {subject.server}": served}).items():
        if data:
            yield _dates(origin, x509.load_der_x509_certificate(data))
    pairs, authorities = [], [subject.ca_file]
    if host := subject.host:
        pairs = [host.settings.key_pair, host.ensemble.security.key_pair]
        authorities.append(host.ensemble.security.ca_file)
    for pair in dict.fromkeys(filter(None, pairs)):
        yield from _in_file(pair.certificate)[:1]  # a chain ends with its first link
    for path in dict.fromkeys(filter(None, authorities)):
        yield from _in_file(path)[-1:]  # a bundle may well keep authorities that have been replaced


def _in_file(path: Path) -> list[Certificate]:
    """The first to expire comes first."""
    with suppress(OSError, ValueError):  # OpenSSL has loaded it, and knows more forms
        found = x509.load_pem_x509_certificates(path.read_bytes())
        return sorted(_dates(str(path), each) for each in found)
    return []


def _dates(origin: str, certificate: x509.Certificate) -> Certificate:
    end = certificate.not_valid_after_utc
    return Certificate(origin, end, end - certificate.not_valid_before_utc)


def check_certificates(certificates: Iterable[Certificate], now: datetime) -> list[Finding]:
    ordered = sorted(certificates, key=lambda each: each.expires)
    if not ordered:
        return [skipped("certificates", "none was seen")]
    findings = []
    fix = "renew it; an agent takes up new files with no restart"
    for origin, expires, life in ordered:
        if expires <= now:
            findings.append(failed("certificates", f"{origin} expired on {_day(expires)}", fix))
        elif expires - now < min(_NOTICE, life * _NOTICE_SHARE):
            findings.append(warning("certificates", f"{origin} expires on {_day(expires)}", fix))
    first = ordered[0]
    return findings or [
        ok("certificates", f"{first.origin} expires first, on {_day(first.expires)}")
    ]


def _day(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d at %H:%M} UTC"
