"""Runs the probes that apply, in parallel and each with a deadline, and then the checks."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial

from serviced_sched import __version__
from serviced_sched.cli.deadline import BackgroundCall
from serviced_sched.cli.doctor import cluster_checks, host_checks, security_checks
from serviced_sched.cli.doctor.cluster_checks import CLUSTER_CHECKS, check_cluster
from serviced_sched.cli.doctor.findings import Finding, ok, skipped
from serviced_sched.cli.doctor.identity_checks import JoinedHostProbe, probe_if_joined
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
from serviced_sched.runtime.helper_files import rsync_problem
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
    joined = probe_if_joined(scope.host, timeout)
    if joined and joined.knows_it_was_removed:  # The others refuse it, and so would seem down.
        return [joined.check_scheduler_identity(None)]
    opt_in = scope.host and BackgroundCall(
        partial(security_checks.check_opt_in, scope.host), timeout
    )
    if scope.host:
        findings, members, store = _check_local_host(scope.host, timeout)
    else:
        checks = ("settings", "listen", "data-dir", "docker", "rsync", "zookeeper")
        findings, members, store = [skipped(check, _NO_SETTINGS) for check in checks], [], None
    answer = agent_call.result(if_late=AgentAnswer("silent")) if agent_call else None
    # A host's own certificate renews itself, and has a check of its own.
    served = b"" if joined else certificate_call.result(if_late=b"")
    certificates = security_checks.find_certificates(scope, served, members)
    facts = (store.facts if store else None) or (answer.facts if answer else None)
    return [
        *findings,
        *(joined.findings(store) if joined else ()),
        *_check_agent(scope, answer, store, joined),
        *security_checks.check_token_files(scope),
        security_checks.check_token(scope, answer, store),
        security_checks.check_https(scope, facts),
        *(opt_in.result(if_late=[]) if opt_in and answer and answer.state == "absent" else ()),
        *security_checks.check_certificates(certificates, datetime.now(UTC)),
        *_check_quorum_from_afar(scope, answer),
        *_check_cluster(scope, answer, store),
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
    rsync = BackgroundCall(rsync_problem, timeout) if "worker" in settings.roles else None
    members, store = _probe_zookeeper(host, timeout)
    late = f"does not answer in {timeout:g} s"
    findings = [
        ok("settings", f"{settings.name} ({', '.join(settings.roles)}), from {host.origin}"),
        host_checks.check_listen(host, listen.result(if_late=f"the name server {late}")),
        host_checks.check_data_dir(folder, data_dir.result(if_late=(folder, late))),
        host_checks.check_docker(docker.result(if_late=Daemon(problem=f"Docker {late}")))
        if docker
        else skipped("docker", "this host is not a worker that offers it"),
        host_checks.check_rsync(rsync.result(if_late=f"rsync {late}; check its installation"))
        if rsync
        else skipped("rsync", "this host is not a worker"),
        *_check_zookeeper(host, members, store),
    ]
    return findings, members, store


def _check_zookeeper(
    host: LocalHost, members: list[EnsembleMember], store: StoreAnswer | None
) -> Iterator[Finding]:
    if not host.ensemble:
        yield skipped("zookeeper", "a worker that has joined talks only to the schedulers")
        return
    timeout = host.settings.session_timeout
    if host.member:
        yield from cluster_checks.check_managed_members(host.member, members, timeout)
    else:
        yield from cluster_checks.check_ensemble(members, timeout)
    yield from cluster_checks.check_store(store, host.ensemble.root or "/")
    yield security_checks.check_zookeeper_tls(host.ensemble)
    if host.member:
        yield skipped("acls", "the managed ZooKeeper admits only the schedulers' certificates")
    else:
        yield security_checks.check_acls(store)


def _check_agent(
    scope: CheckScope,
    answer: AgentAnswer | None,
    store: StoreAnswer | None,
    joined: JoinedHostProbe | None,
) -> Iterator[Finding]:
    if joined and joined.is_worker:
        yield joined.check_own_agent()
        if not answer:
            return
    yield security_checks.check_agent(scope, answer, store)


def _check_quorum_from_afar(scope: CheckScope, answer: AgentAnswer | None) -> Iterator[Finding]:
    has_probed = scope.host and scope.host.ensemble
    if not has_probed and answer and answer.facts and answer.facts.zookeeper:
        yield cluster_checks.check_failures_survived(answer.facts.zookeeper.members)


def _probe_zookeeper(
    host: LocalHost, timeout: float
) -> tuple[list[EnsembleMember], StoreAnswer | None]:
    if not host.ensemble:
        return [], None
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


def _check_cluster(
    scope: CheckScope, answer: AgentAnswer | None, store: StoreAnswer | None
) -> Iterator[Finding]:
    # The store needs neither a token nor a running agent.
    was_read = store is not None and not store.problem
    source = store if was_read else answer
    if source and source.facts:
        yield from check_cluster(source.facts, __version__)
    else:
        why = "there is no cluster yet" if was_read else "the cluster could not be read"
        if scope.host and not scope.host.ensemble and not scope.token:
            why = "run doctor on a scheduler, or give a token"
        yield from (skipped(check, why) for check in CLUSTER_CHECKS)
