"""Requests wait for an election of the managed ZooKeeper, but not for a long outage."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from serviced_sched.agent.patience import Patience
from serviced_sched.model.errors import Unreachable
from serviced_sched.store.interface import StoreUnavailable
from tests.simulation.memory_store import Connection
from tests.support.waiting import until


def test_only_the_start_of_an_outage_is_waited_for():
    patience, attempts = Patience(0.3), []

    def attempt():
        attempts.append(time.monotonic())
        raise StoreUnavailable("no quorum")

    start = time.monotonic()
    patience.note_answer()
    with pytest.raises(StoreUnavailable):
        patience.retry(attempt)
    assert attempts[-1] - start > 0.2
    attempts.clear()
    with pytest.raises(StoreUnavailable):
        patience.retry(attempt)
    assert len(attempts) == 1


@pytest.mark.full
def test_a_commit_whose_outcome_is_unknown_is_not_repeated(cluster, monkeypatch):
    monkeypatch.setattr(cluster.first.agent.patience, "_seconds", 30)
    real = Connection.commit

    def lose_the_answer(self, operations):
        real(self, operations)
        if any(each.key.startswith("join-tokens/") for each in operations):
            raise StoreUnavailable("the connection was lost")

    monkeypatch.setattr(Connection, "commit", lose_the_answer)
    with pytest.raises(Unreachable, match="either whole or not at all"):
        cluster.token()
    assert len(cluster.admin.join_tokens()) == 1


@pytest.mark.full
def test_reads_writes_and_logs_outlast_a_short_outage(cluster, monkeypatch):
    monkeypatch.setattr(cluster.first.agent.patience, "_seconds", 30)
    [instance], admin, refusals = cluster.run_on(cluster.add("a")), cluster.admin, count()

    def refuse(_):
        next(refusals)
        raise StoreUnavailable("no quorum")

    for client in admin, cluster.first.client("shared-token"):  # Only the first needs the store.
        with ThreadPoolExecutor() as threads:
            with monkeypatch.context() as patch:
                patch.setattr(Connection, "check_open", refuse)
                calls = [
                    threads.submit(client.hosts),
                    threads.submit(client.create_join_token),
                    threads.submit(list, client.logs(instance)),
                ]
                enough = next(refusals) + 60
                until(lambda enough=enough: next(refusals) > enough)
                assert not any(each.done() for each in calls)
            assert all(each.result() for each in calls)
