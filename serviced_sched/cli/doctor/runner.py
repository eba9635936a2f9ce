"""Runs the probes that apply, in parallel and each with a deadline, and then the checks."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial

from serviced_sched import __version__
from serviced_sched.cli.deadline import BackgroundCall
from serviced_sched.cli.doctor import cluster_checks, host_checks, security_checks
from serviced_sched.cli.doctor.cluster_checks import CLUSTER_CHECKS, check_cluster
from serviced_sched.cli.doctor.findings import Finding, ok, skipped
from serviced_sched.cli.doctor.network_checks import run_network_checks
from serviced_sched.cli.doctor.probes import (
    AgentAnswer,
    CheckScope,
    LocalHost,
    StoreAnswer,
    ask_agent,
    ask_store,
)
from serviced_sched.runtime.docker.engine import Daemon, probe_daemon
from serviced_sched.store.zookeeper.diagnostics import EnsembleMember, probe_member

_NO_SETTINGS = "needs an agent's settings: run doctor on a host, or pass --config or --zookeeper"


def run_checks(scope: CheckScope, timeout: float, path_hosts: Sequence[str] = ()) -> list[Finding]:
    """Returns every finding, after at most four times the timeout.

    One timeout is for ZooKeeper's members, one for the store, and two for the network paths.
    """
    agent_call = None
    if scope.server:
        ask = partial(ask_agent, scope.destination, timeout)
        agent_call = BackgroundCall(ask, timeout)
    fetch = partial(security_checks.fetch_certificate, scope.destination, timeout)
    certificate_call = BackgroundCall(fetch, timeout)
    if scope.host:
        findings, members, store = _check_local_host(scope.host, timeout)
    else:
        checks = ("settings", "listen", "data-dir", "docker", "zookeeper")
        findings, members, store = [skipped(check, _NO_SETTINGS) for check in checks], [], None
    answer = agent_call.result(if_late=AgentAnswer("silent")) if agent_call else None
    certificates = security_checks.find_certificates(
        scope, certificate_call.result(if_late=b""), members
    )
    facts = (store.facts if store else None) or (answer.facts if answer else None)
    return [
        *findings,
        security_checks.check_agent(scope, answer, store),
        *security_checks.check_token_files(scope),
        security_checks.check_token(scope, answer, store),
        security_checks.check_https(scope, facts),
        *security_checks.check_certificates(certificates, datetime.now(UTC)),
        *_check_cluster(answer, store),
        *run_network_checks(scope, facts, store, timeout, path_hosts),
    ]


def _check_local_host(
    host: LocalHost, timeout: float
) -> tuple[list[Finding], list[EnsembleMember], StoreAnswer | None]:
    settings = host.settings
    folder = settings.data_dir
    runs_docker = "worker" in settings.roles and "docker" in settings.runtimes
    docker = BackgroundCall(partial(probe_daemon, timeout), timeout) if runs_docker else None
    listen = BackgroundCall(partial(host_checks.find_listen_problem, host.listen[0]), timeout)
    data_dir = BackgroundCall(
        partial(host_checks.find_data_dir_problem, folder, settings.name), timeout
    )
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
    host: LocalHost, timeout: float
) -> tuple[list[EnsembleMember], StoreAnswer | None]:
    wanted, security = host.settings.session_timeout, host.ensemble.security
    calls = {
        server: BackgroundCall(partial(probe_member, server, wanted, timeout, security), timeout)
        for server in dict.fromkeys(host.ensemble.servers)
    }
    members = [
        call.result(if_late=EnsembleMember(server, "silent", "timed out"))
        for server, call in calls.items()
    ]
    if not (serving := tuple(member.server for member in members if member.state == "serving")):
        return members, None
    store_call = BackgroundCall(
        partial(ask_store, host.ensemble._replace(servers=serving), timeout), timeout
    )
    late = StoreAnswer(problem=f"the store could not be read in {timeout:g} s")
    return members, store_call.result(if_late=late)


def _check_cluster(answer: AgentAnswer | None, store: StoreAnswer | None) -> Iterator[Finding]:
    # The store needs neither a token nor a running agent.
    was_read = store is not None and not store.problem
    source = store if was_read else answer
    if source and source.facts:
        yield from check_cluster(source.facts, __version__)
    else:
        why = "there is no cluster yet" if was_read else "the cluster could not be read"
        yield from (skipped(check, why) for check in CLUSTER_CHECKS)
