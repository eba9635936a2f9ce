"""Runs the probes that apply, side by side and each under a deadline, and then the checks.

The command itself.
"""

import logging
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from serviced_sched import __version__
from serviced_sched.cli.deadline import Attempt
from serviced_sched.cli.doctor import cluster_checks, host_checks, security_checks
from serviced_sched.cli.doctor import security_checks as access_checks
from serviced_sched.cli.doctor.cluster_checks import CLUSTER_CHECKS, check_cluster
from serviced_sched.cli.doctor.findings import Finding, as_json, ok, passed, print_findings, skipped
from serviced_sched.cli.doctor.network_checks import examine_network
from serviced_sched.cli.doctor.probes import (
    AgentAnswer,
    StoreAnswer,
    Subject,
    ThisHost,
    ask_agent,
    ask_store,
)
from serviced_sched.cli.options import CaFile, Format, Output, TokenFile, parsed
from serviced_sched.cli.output import print_json
from serviced_sched.cli.store_options import Root, ZooKeeper
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import parse_duration
from serviced_sched.runtime.docker.engine import Daemon, probe_daemon
from serviced_sched.store.zookeeper.diagnostics import EnsembleMember, probe_member

_NO_SETTINGS = "needs an agent's settings: run doctor on a host, or pass --config or --zookeeper"


def examine(subject: Subject, timeout: float, path_hosts: Sequence[str] = ()) -> list[Finding]:
    """Takes four times the timeout at most: ZooKeeper's members, the store, and twice for paths."""
    asking = None
    if subject.server:
        ask = partial(ask_agent, subject.server, subject.token, timeout, subject.ca_file)
        asking = Attempt(ask, timeout)
    fetch = partial(security_checks.served_certificate, subject.server, subject.ca_file, timeout)
    served = Attempt(fetch, timeout)
    if subject.host:
        findings, members, store = _examine_host(subject.host, timeout)
    else:
        checks = ("settings", "listen", "data-dir", "docker", "zookeeper")
        findings, members, store = [skipped(check, _NO_SETTINGS) for check in checks], [], None
    answer = asking.result(if_late=AgentAnswer("silent")) if asking else None
    certificates = security_checks.certificates_of(subject, served.result(if_late=b""), members)
    facts = (store.facts if store else None) or (answer.facts if answer else None)
    return [
        *findings,
        access_checks.check_agent(subject, answer, store),
        *access_checks.check_token_files(subject),
        access_checks.check_token(subject, answer, store),
        security_checks.check_https(subject, facts),
        *security_checks.check_certificates(certificates, datetime.now(UTC)),
        *_cluster_findings(answer, store),
        *examine_network(subject, facts, store, timeout, path_hosts),
    ]


def _examine_host(
    host: ThisHost, timeout: float
) -> tuple[list[Finding], list[EnsembleMember], StoreAnswer | None]:
    settings = host.settings
    folder = settings.data_dir
    runs_docker = "worker" in settings.roles and "docker" in settings.runtimes
    docker = Attempt(partial(probe_daemon, timeout), timeout) if runs_docker else None
    listen = Attempt(partial(host_checks.listen_obstacle, host.listen[0]), timeout)
    data_dir = Attempt(partial(host_checks.data_dir_obstacle, folder, settings.name), timeout)
    members, store = _probe_zookeeper(host, timeout)
    late = f"does not answer in {timeout:g} s"
    findings = [
        ok("settings", f"{settings.name} ({', '.join(settings.roles)}), from {host.origin}"),
        host_checks.check_listen(host, listen.result(if_late=f"the name server {late}")),
        host_checks.check_data_dir(folder, data_dir.result(if_late=(folder, late))),
        host_checks.check_docker(docker.result(if_late=Daemon(problem=f"Docker {late}")))
        if docker
        else skipped("docker", "this host is not a worker that offers it"),
        *cluster_checks.check_ensemble(members, settings.session_timeout),
        *cluster_checks.check_store(store, host.ensemble.root or "/"),
        security_checks.check_zookeeper_tls(host.ensemble),
        security_checks.check_acls(store),
    ]
    return findings, members, store


def _probe_zookeeper(
    host: ThisHost, timeout: float
) -> tuple[list[EnsembleMember], StoreAnswer | None]:
    wanted, security = host.settings.session_timeout, host.ensemble.security
    attempts = {
        server: Attempt(partial(probe_member, server, wanted, timeout, security), timeout)
        for server in dict.fromkeys(host.ensemble.servers)
    }
    members = [
        attempt.result(if_late=EnsembleMember(server, "silent", "timed out"))
        for server, attempt in attempts.items()
    ]
    if not (serving := tuple(member.server for member in members if member.state == "serving")):
        return members, None
    reading = Attempt(partial(ask_store, host.ensemble._replace(servers=serving), timeout), timeout)
    late = StoreAnswer(problem=f"the store could not be read in {timeout:g} s")
    return members, reading.result(if_late=late)


def _cluster_findings(answer: AgentAnswer | None, store: StoreAnswer | None) -> Iterator[Finding]:
    # The store needs neither a token nor a running agent.
    was_read = store is not None and not store.problem
    source = store if was_read else answer
    if source and source.facts:
        yield from check_cluster(source.facts, __version__)
    else:
        why = "there is no cluster yet" if was_read else "the cluster could not be read"
        yield from (skipped(check, why) for check in CLUSTER_CHECKS)


INSTALLED_CONFIG = Path("/etc/serviced-sched/agent.yaml")
_MAX_TIMEOUT = 3600.0


def doctor(
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar="SERVICED_SCHED_CONFIG",
            help=f"The agent's settings. Default, unless a server is named: {INSTALLED_CONFIG}.",
        ),
    ] = None,
    zookeeper: ZooKeeper = None,
    root: Root = None,
    server: Annotated[
        str | None,
        typer.Option(
            metavar="ADDR", help="Any agent. Default: SERVICED_SCHED_SERVER, or this host's own."
        ),
    ] = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    host: Annotated[
        list[str] | None,
        typer.Option(
            "--host",
            metavar="NAME",
            help="Test the network between these. Default: up to 16.",
        ),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to wait for each answer.")
    ] = "10s",
    output: Output = Format.table,
) -> None:
    """Check this host and its cluster, and print the fix for each failure. Changes nothing."""
    pass
    from serviced_sched.cli.doctor.probes import subject_of

    patience = parsed("timeout", _patience, timeout)
    # What the store would log is among the findings.
    logging.getLogger("serviced_sched").addHandler(logging.NullHandler())
    flags = {"zookeeper": zookeeper, "root": root, "ca_file": ca_file}
    if host and len(set(host)) < 2:
        raise BadInput("--host: a path has two ends; give it for at least two hosts")
    subject = subject_of(config, INSTALLED_CONFIG, flags, server, token_file)
    findings = examine(subject, patience, host or ())
    if output is Format.json:
        print_json(as_json(findings))
    else:
        print_findings(findings)
    raise typer.Exit(0 if passed(findings) else 1)


def _patience(text: str) -> float:
    if not 0 < (seconds := parse_duration(text)) <= _MAX_TIMEOUT:
        raise ValueError("it must be longer than zero and at most 1h, like 10s")
    return seconds
