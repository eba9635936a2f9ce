"""Schedules on ZooKeeper, while leaders are killed."""

import pytest

from tests.support.waiting import until


@pytest.mark.full
def test_each_occurrence_fires_once_across_a_killed_leader(cluster, service):
    def outcomes():
        return {row["name"]: row["outcome"] for row in client.schedules()}

    # Calls go to the worker, since an agent abandons a call after half of its session timeout.
    worker = cluster.launch("a", role="worker")
    schedulers = [cluster.launch(n, role="scheduler", session_timeout=4) for n in ("s1", "s2")]
    cluster.join(*schedulers, worker)
    client = worker.client
    names = ("before", "between", "after")
    app = cluster.deploy(*map(service, names))

    # The schedules are restarts, since a second firing of any other command would not show.
    client.add_schedule("before", "restart", "before", app=app, at="+0.1s")
    until(lambda: outcomes()["before"], what="the first leader to fire")
    (leader := cluster.leader()).kill()
    client.add_schedule("between", "restart", "between", app=app, at="+0.1s")
    assert outcomes()["between"] is None
    until(lambda: outcomes()["between"], what="the second leader to fire")
    client.add_schedule("after", "restart", "after", app=app, at="+0.1s")
    until(lambda: outcomes()["after"], what="a later occurrence")
    until(lambda: all(job["ended"] for job in client.jobs()), what="the restarts to end")

    assert {leader, cluster.leader()} == set(schedulers)
    assert outcomes() == dict.fromkeys(names, "fired")
    jobs = [(job["reason"], job["state"]) for job in client.jobs()]
    assert jobs == [(f"schedule {app}.{name}", "done") for name in names]
    messages = [event["message"].split(":")[0] for event in client.events()["events"]]
    assert [messages.count(f"{app}.{name} fired") for name in names] == [1, 1, 1]
