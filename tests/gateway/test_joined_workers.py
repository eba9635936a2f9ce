"""Joined workers' agents, against real schedulers."""

from serviced_sched.store import records
from tests.support.builders import definitions
from tests.support.waiting import until


def test_a_joined_worker_runs_a_service_and_restarts_it_without_a_scheduler(cluster):
    cluster.start_worker("a")
    cluster.operator.set_secret(cluster.issuer.keyring, "default", "pw", b"hunter22")
    cluster.operator.apply(definitions({"name": "db", "secrets": ["pw"]}))
    [first] = until(lambda: cluster.running("a"))
    assert list(cluster.runtimes["a"].secrets(first.ref)) == [b"hunter22"]

    cluster.schedulers["s1"].stop()
    until(lambda: not cluster.workers["a"].is_ready)
    cluster.runtimes["a"].crash(first.ref)
    [second] = until(lambda: cluster.running("a"))
    assert second.ref == first.ref
    assert len(cluster.runtimes["a"].starts) == 2
    assert list(cluster.runtimes["a"].secrets(first.ref)) == [b"hunter22"]


def test_an_agent_that_stops_is_gone_at_once(cluster):
    cluster.start_worker("a")
    assert cluster.get(records.AGENTS, "a")
    cluster.stop_worker("a")
    assert not cluster.get(records.AGENTS, "a")
