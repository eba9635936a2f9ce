"""Checks access to the agent, the token and its file, TLS, ZooKeeper's ACLs and certificates."""

import shlex
import socket
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from cryptography import x509

from serviced_sched.cli.doctor.cluster_checks import is_loopback
from serviced_sched.cli.doctor.findings import (
    RESTART,
    SEE_LOG,
    Finding,
    failed,
    format_names,
    ok,
    skipped,
    warning,
)
from serviced_sched.cli.doctor.probes import (
    AgentAnswer,
    CheckScope,
    ClusterFacts,
    LocalHost,
    StoreAnswer,
    TokenFile,
)
from serviced_sched.cli.launch.process import url_of
from serviced_sched.client.destination import Destination
from serviced_sched.model.access import ADMIN
from serviced_sched.model.errors import BadInput
from serviced_sched.security.tls import client_context
from serviced_sched.store.zookeeper.config import NO_SECURITY, EnsembleAddress
from serviced_sched.store.zookeeper.diagnostics import EnsembleMember

_GIVE_TOKEN = "set SERVICED_SCHED_TOKEN or `token-file` to the token that the schedulers have"


_EXPIRY_WARNING = timedelta(days=30)
# A short-lived certificate gets its warning when this share of its lifetime is left. Tools that
# renew automatically do so when a third is left.
_EXPIRY_WARNING_SHARE = 0.25


class Certificate(NamedTuple):
    origin: str
    expires: datetime
    lifetime: timedelta


def check_agent(
    scope: CheckScope, answer: AgentAnswer | None, store: StoreAnswer | None
) -> Finding:
    if answer is None:
        return skipped("agent", "its port is picked at each start; name it with --server")
    server = scope.server
    match answer.state:
        case "absent" if scope.server_is_local:
            return _report_not_running(scope, store)
        case "absent":
            fix = (
                "start the agent, or name another with --server; by default it is on loopback only"
            )
            return failed("agent", f"no agent answers at {server} ({answer.detail})", fix)
        case "silent":
            fix = (
                f"check any firewall, and see {SEE_LOG} there; for a large cluster, raise --timeout"
            )
            return failed("agent", f"{server} does not answer in time", fix)
        case "not-an-agent":
            fix = "check the address and its scheme, or give `listen` a port that is free"
            return failed("agent", f"what answers at {server} is not an agent", fix)
        case "tls":
            return failed("agent", answer.detail, answer.fix)
        case "no-store":
            fix = f"run `serviced-sched doctor` on that agent's host, and see {SEE_LOG} there"
            return failed("agent", f"{server} answers, but cannot serve: {answer.detail}", fix)
    return _check_agent_is_in_cluster(scope, answer, store)


def check_token(
    scope: CheckScope, answer: AgentAnswer | None, store: StoreAnswer | None
) -> Finding:
    state = answer.state if answer else None
    is_scheduler = scope.host is not None and "scheduler" in scope.host.settings.roles
    if scope.token_file and scope.token_file.problem:
        return skipped("token", "its file could not be read")
    if scope.token and scope.host and scope.host.settings.identity:
        return _check_token_of_joined_host(scope, answer)
    if not scope.token:
        if is_scheduler:
            fix = f"{_GIVE_TOKEN} (`openssl rand -hex 24` makes the first), or set `role: worker`"
            return failed("token", "this host is a scheduler, and has no token", fix)
        if scope.host:
            return skipped("token", "a worker needs none")
        return failed("token", "none was given", _GIVE_TOKEN)
    if state == "denied":
        return failed("token", f"{scope.server} refuses it", _GIVE_TOKEN)
    if answer and state == "answered" and answer.token_name != ADMIN:
        if is_scheduler:
            return failed(
                "token", f"it is token {answer.token_name}, not the cluster's", _GIVE_TOKEN
            )
        return ok("token", f"{scope.server} accepts it, as token {answer.token_name}")
    # A scheduler accepts its own token whatever the others have, so only the store can tell.
    if store and store.token:
        if sha256(scope.token.encode()).hexdigest() == store.token.sha256:
            return ok("token", "it is the cluster's")
        fix = f"{_GIVE_TOKEN}; to change the cluster's, restart every scheduler with the new one"
        return failed("token", "it is not the cluster's", fix)
    if state == "answered":
        return ok("token", f"{scope.server} accepts it")
    return skipped("token", "there is no agent or cluster to try it on")


def _check_token_of_joined_host(scope: CheckScope, answer: AgentAnswer | None) -> Finding:
    if answer and answer.state == "denied":
        fix = f"give a token from `token create`; a scheduler replaces its own after {RESTART}"
        return failed("token", f"{scope.server} refuses it", fix)
    if answer and answer.state == "answered":
        return ok("token", f"{scope.server} accepts it, as token {answer.token_name}")
    return skipped("token", "there is no agent or cluster to try it on")


def check_token_files(scope: CheckScope) -> Iterator[Finding]:
    metrics = scope.host.metrics_token_file if scope.host else None
    if not scope.token_file:
        yield skipped("token-file", "none is named")
    yield from (_check_token_file(file) for file in (scope.token_file, metrics) if file)


def check_https(scope: CheckScope, facts: ClusterFacts | None) -> Finding:
    urls = {agent.url for agent in facts.agents} if facts else set()
    if host := scope.host:
        tls = bool(host.settings.key_pair or host.settings.identity)
        urls.add(url_of(host.listen[0] or "0.0.0.0", host.listen[1], tls=tls))
    if scope.server and not scope.server_is_local:
        urls.add(scope.server)
    if plain := [url for url in urls if url.startswith("http:") and not is_loopback(url)]:
        return warning(
            "https",
            f"tokens and logs cross the network in clear text, at {format_names(plain)}",
            "set `tls-cert-file`, `tls-key-file` and `ca-file` on each agent",
        )
    return ok("https", "no plain HTTP is served off loopback")


def check_opt_in(host: LocalHost) -> list[Finding]:
    """It only warns, since the unit may set the variable, and `doctor` does not see that."""
    try:
        host.check_exposure()
    except BadInput:
        fix = (
            "use `bootstrap` and `join`, or set up TLS and passwords; on a network that you trust, "
            "set `insecure: true`"
        )
        return [warning("insecure", "the agent would refuse to start open beyond loopback", fix)]
    return []


def check_zookeeper_tls(ensemble: EnsembleAddress) -> Finding:
    if ensemble.security.ca_file:
        return ok("zookeeper-tls", f"members are verified against {ensemble.security.ca_file}")
    if all(is_loopback(f"//{server}") for server in ensemble.servers):
        return ok("zookeeper-tls", "there is none, but every member is on loopback")
    what = "the password and the records" if ensemble.security.user else "the records"
    fix = "give ZooKeeper a secureClientPort, list that in `zookeeper`, and set `zookeeper-ca-file`"
    return warning("zookeeper-tls", f"{what} cross the network in clear text", fix)


def check_acls(store: StoreAnswer | None) -> Finding:
    if not store or not (audit := store.audit):
        return skipped("acls", "there is no cluster to examine")
    if audit.other_worker_password:
        fix = "copy `zookeeper-worker-password-file` from another scheduler"
        return failed("acls", "this scheduler's worker password is not the cluster's", fix)
    if audit.open:
        return warning(
            "acls",
            f"anyone who reaches ZooKeeper may use {format_names(audit.open)}",
            "set `zookeeper-worker-password-file` on every host, and "
            f"`zookeeper-scheduler-password-file` on the schedulers; then run {RESTART} on each, "
            "schedulers last. A parent that others share needs a `setAcl` of your own",
        )
    if audit.unexpected:
        return warning(
            "acls",
            f"{format_names(audit.unexpected)}: not the expected ACL",
            f"run {RESTART} on a scheduler; delete, with zkCli, any that this does not repair",
        )
    return ok("acls", f"all {audit.total} znodes are protected")


def fetch_certificate(destination: Destination, timeout: float) -> bytes:
    """Returns the agent's certificate, or nothing if it does not verify. `check_agent` says why."""
    url = urlsplit(destination.servers[0])
    with suppress(OSError):
        if url.scheme == "https":
            context = destination.tls() or client_context(None)
            with (
                socket.create_connection((url.hostname, url.port or 443), timeout) as plain,
                context.wrap_socket(plain, server_hostname=url.hostname) as secured,
            ):
                return secured.getpeercert(binary_form=True) or b""
    return b""


def find_certificates(
    scope: CheckScope, served: bytes, members: Sequence[EnsembleMember]
) -> Iterator[Certificate]:
    shown = {f"the certificate of ZooKeeper at {m.server}": m.certificate for m in members}
    for origin, data in (shown | {f"the certificate of {scope.server}": served}).items():
        if data:
            yield _summarize_certificate(origin, x509.load_der_x509_certificate(data))
    pairs, ca_files = [], [scope.ca_file]
    if host := scope.host:
        security = host.ensemble.security if host.ensemble else NO_SECURITY
        pairs = [host.settings.key_pair, security.key_pair]
        ca_files.append(security.ca_file)
    for pair in dict.fromkeys(filter(None, pairs)):
        # A chain is valid only until its first certificate expires.
        yield from _read_certificates(pair.certificate)[:1]
    for path in dict.fromkeys(filter(None, ca_files)):
        # A CA bundle may keep old CAs that have been replaced, so only the last to expire counts.
        yield from _read_certificates(path)[-1:]


def check_certificates(certificates: Iterable[Certificate], now: datetime) -> list[Finding]:
    ordered = sorted(certificates, key=lambda each: each.expires)
    if not ordered:
        return [skipped("certificates", "none was seen")]
    findings = []
    fix = "renew it; an agent loads new files without a restart"
    for origin, expires, lifetime in ordered:
        if expires <= now:
            findings.append(
                failed("certificates", f"{origin} expired on {format_time(expires)}", fix)
            )
        elif expires - now < min(_EXPIRY_WARNING, lifetime * _EXPIRY_WARNING_SHARE):
            findings.append(
                warning("certificates", f"{origin} expires on {format_time(expires)}", fix)
            )
    first = ordered[0]
    return findings or [
        ok("certificates", f"{first.origin} expires first, on {format_time(first.expires)}")
    ]


def _report_not_running(scope: CheckScope, store: StoreAnswer | None) -> Finding:
    message = f"none runs on this host, at {scope.server}"
    agents = store.facts.agents if store and store.facts else []
    for agent in agents:
        if scope.host and agent.name == scope.host.settings.name:
            return warning(
                "agent",
                f"{message}, yet the name {agent.name} is in use, at {agent.url}",
                f"if that is another host, choose another `name`; otherwise run {RESTART}",
            )
    return warning("agent", message, f"run `systemctl enable --now serviced-sched`; see {SEE_LOG}")


def _check_agent_is_in_cluster(
    scope: CheckScope, answer: AgentAnswer, store: StoreAnswer | None
) -> Finding:
    if scope.host and store and not store.problem:
        name, stored = scope.host.settings.name, store.facts
        if answer.facts and answer.facts.cluster != (stored.cluster if stored else None):
            return failed(
                "agent",
                f"{scope.server} is in another cluster than these settings lead to: "
                + answer.facts.store,
                f"check `zookeeper` and `root`; if they were changed on purpose, run {RESTART}",
            )
        if scope.server_is_local and not (stored and any(a.name == name for a in stored.agents)):
            return failed(
                "agent",
                f"{scope.server} answers, but the cluster has no agent named {name}",
                f"see {SEE_LOG}; if the settings have changed since it started, run {RESTART}",
            )
    return ok("agent", f"{scope.server} answers")


def _check_token_file(file: TokenFile) -> Finding:
    path = shlex.quote(str(file.path))
    if file.denied:
        fix = f"run doctor as the agent's user (with sudo), and let that user read {path}"
        return failed("token-file", file.problem, fix)
    if file.problem:
        fix = (
            f"copy it from a scheduler, or make the first with `(umask 077; openssl rand -hex 24 > "
            f"{path})`; a worker can leave the setting out"
        )
        return failed("token-file", file.problem, fix)
    found = f"{file.path} has mode {stat.S_IMODE(file.mode):04o}"
    if file.mode & (stat.S_IROTH | stat.S_IWOTH):
        return warning("token-file", f"{found}, which is open to every user", f"chmod 600 {path}")
    return ok("token-file", found)


def _read_certificates(path: Path) -> list[Certificate]:
    """Returns the certificates in a PEM file, in the order in which they expire."""
    # OpenSSL has loaded the file, and it accepts more formats than this parser.
    with suppress(OSError, ValueError):
        found = x509.load_pem_x509_certificates(path.read_bytes())
        return sorted(_summarize_certificate(str(path), each) for each in found)
    return []


def _summarize_certificate(origin: str, certificate: x509.Certificate) -> Certificate:
    end = certificate.not_valid_after_utc
    return Certificate(origin, end, end - certificate.not_valid_before_utc)


def format_time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d at %H:%M} UTC"
