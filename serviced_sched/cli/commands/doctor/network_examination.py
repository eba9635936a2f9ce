"""Gathers what the network's checks need, with whichever access doctor has."""

from collections.abc import Iterator, Sequence
from functools import partial

import msgspec

from serviced_sched.agent.network.paths import STEPS, examine_paths
from serviced_sched.cli.commands.doctor.facts import ClusterFacts, StoreAnswer
from serviced_sched.cli.commands.doctor.findings import Finding, skipped, warning
from serviced_sched.cli.commands.doctor.network_checks import (
    check_host_network,
    check_network,
    check_paths,
)
from serviced_sched.cli.commands.doctor.subject import Subject
from serviced_sched.cli.deadline import Attempt
from serviced_sched.client import Client, Denied, SchedulerError
from serviced_sched.model.network import DEFAULT_RANGE
from serviced_sched.model.network_paths import PathReport
from serviced_sched.store.mirror import Mirror

_LONGEST_STEP = 30.0  # that the API allows


def examine_network(
    subject: Subject,
    facts: ClusterFacts | None,
    store: StoreAnswer | None,
    timeout: float,
    path_hosts: Sequence[str],
) -> Iterator[Finding]:
    """A cluster that does without the network gets one line about it."""
    mirror = store.mirror if store else None
    if subject.host and subject.host.network:
        address_range = mirror.snapshot.settings.network_range if mirror else DEFAULT_RANGE
        yield from check_host_network(subject.host.network, address_range)
    if not facts:
        return
    yield from check_network(facts)
    if not path_hosts and all(host.network == "local" for host in facts.hosts):
        return
    patience = 2 * timeout
    attempt = Attempt(partial(_test_paths, subject, mirror, path_hosts, patience), patience)
    try:
        report = attempt.result(if_late=None)
    except Denied as error:  # the token is limited to some apps
        yield skipped("network-path", str(error))
        return
    except SchedulerError as error:
        fix = "run doctor on a host, or name another agent with --server"
        yield warning("network-path", f"the agent did not test the paths: {error}", fix)
        return
    if report:
        yield from check_paths(report)
    else:
        message = f"the test of the paths did not end in {patience:g} s"
        yield warning("network-path", message, "run doctor again with a longer --timeout")


def _test_paths(
    subject: Subject, mirror: Mirror | None, only: Sequence[str], patience: float
) -> PathReport | None:
    """Whoever reads the store may call the agents. With only a token, an agent does that."""
    step = min(patience / (STEPS + 1), _LONGEST_STEP)
    if mirror and subject.host:
        origin = subject.host.settings.name
        return examine_paths(
            mirror.snapshot.hosts, mirror.agents, origin, only, subject.ca_file, step
        )
    with Client(subject.server, subject.token, timeout=patience, ca_file=subject.ca_file) as client:
        return msgspec.convert(client.network_paths(only, timeout=step), PathReport)
