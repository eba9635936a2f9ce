"""Kept logs on hosts that have joined, and that call each other over TLS."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from serviced_sched.client import Forbidden, NotFound
from serviced_sched.model.access import ADMINISTRATOR
from serviced_sched.model.logs import KeptLog
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.logs import LogListRequest, list_logs, log_rows
from tests.support import builders
from tests.support.builders import host
from tests.support.joining import Cluster
from tests.support.waiting import until


def previous_of(kept):
    [row] = (row for row in log_rows(Snapshot(), [], kept) if row["previous"])
    return row["id"]


def life(serial, started, ended, **fields):
    return KeptLog("shop.web", 0, serial, ended, started_at=started, **fields)


def test_the_previous_container_is_the_last_that_was_replaced():
    crashed_successor = life(1, 20, 25)
    assert previous_of({"a": [life(1, 1, 10)], "b": [crashed_successor]}) == "b-1"
    assert previous_of({"a": [life(2, 11, 40)], "b": [crashed_successor]}) == "a-2"
    returned_late = life(1, 11, 99, was_lost=True)
    assert previous_of({"a": [returned_late], "b": [life(1, 1, 12)]}) == "a-1"
    assert previous_of({"a": [returned_late], "b": [life(1, 1, 12), life(2, 30, 40)]}) == "b-2"


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.workers = {name: cluster.add(name) for name in "ab"}
        yield cluster


def deploy(cluster, image, **keys):
    web = {"name": "web", "image": image, "healthcheck": {"test": "ok", "interval": 0.1}} | keys
    web["update_config"] = {"monitor": 0} | keys.get("update_config", {})
    [change] = cluster.admin.apply({"app": "shop", "services": [web]})["changes"]
    until(lambda: cluster.admin.services()[0]["settled"])
    return change["version"]


def previous(client):
    listed = client.log_list("shop.web")
    [row] = (row for row in listed["logs"] if row["previous"])
    return row, b"".join(client.logs(row["id"], number=row["number"], kept=True))


@pytest.mark.full
def test_the_previous_log_comes_from_another_host_after_its_agent_has_restarted(cluster):
    a = cluster.workers["a"]
    deploy(cluster, "web:1", host="a")
    [old] = cluster.admin.instances()
    deploy(cluster, "web:1", host="b", environment={"V": "2"})
    until(lambda: not a.runtime.observe())
    a.restart()
    viewer = cluster.first.client(cluster.admin.create_token("v", "viewer", apps=["shop"])["token"])
    row, output = previous(viewer)
    assert (row["host"], row["version"], row["failed"], output) == (
        "a",
        1,
        False,
        b"hello from a\n",
    )
    with pytest.raises(NotFound):
        list(cluster.admin.logs(old["id"]))

    stranger = cluster.first.client(
        cluster.admin.create_token("s", "viewer", apps=["bank"])["token"]
    )
    refusals = set()
    for id in (old["id"], cluster.admin.instances()[0]["id"], "a-99", "nowhere-1"):
        with pytest.raises(Forbidden) as refusal:
            list(stranger.logs(id, kept=True))
        refusals.add(str(refusal.value))
    assert len(refusals) == 1
    assert stranger.log_list(app="bank")["logs"] == []
    with pytest.raises(Forbidden):
        stranger.log_list("shop.web")

    cluster.admin.command("remove", "web")
    until(lambda: not cluster.admin.services())
    assert previous(viewer)[1] == b"hello from b\n"
    a.stop()
    listed = until(lambda: (found := viewer.log_list(app="shop"))["unreachable"] and found)
    assert (list(listed["unreachable"]), [row["host"] for row in listed["logs"]]) == (["a"], ["b"])


@pytest.mark.full
@pytest.mark.parametrize("order", ["stop-first", "start-first"])
def test_after_a_rollback_the_previous_container_is_the_one_that_crashed(cluster, order):
    for worker in cluster.workers.values():
        crash = {"exits_after": 0.2, "exit_code": 3, "healthy_after": math.inf}
        worker.runtime.behave("web:2", output=b"Traceback\n", **crash)
    policy = {"update_config": {"order": order, "failure_action": "rollback"}}
    deploy(cluster, "web:1", **policy)
    bad = deploy(cluster, "web:2", **policy)
    until(lambda: (row := cluster.admin.services()[0])["rolled_back"] and row["settled"])
    row, output = previous(cluster.admin)
    assert (row["version"], row["failed"], row["exit_code"]) == (bad, True, 3)
    assert set(output.splitlines()) == {b"Traceback"}
    deploy(cluster, "web:1", environment={"V": "4"}, **policy)
    assert previous(cluster.admin)[1].startswith(b"hello from")


def test_every_host_is_asked_unless_the_answer_says_otherwise():
    hosts = [host(f"h{n:03}") for n in range(450)]
    hosts += [host(name, pool=name, unreachable_since=1) for name in ("default", "other")]
    logs = {"h000": [life(1, 1, 10)], "h449": [life(1, 11, 20)]}

    def find_kept_logs(names, *_):
        down = {name: "it is down" for name in names if not name.startswith("h")}
        return {name: logs.get(name, []) for name in names if name not in down}, down

    def listed(**options):
        snapshot = builders.cluster(hosts, [builders.service("web", app="shop")])
        cache = SimpleNamespace(snapshot=snapshot, event_pages={})
        view = SimpleNamespace(
            token=ADMINISTRATOR,
            snapshot=snapshot,
            cache=SimpleNamespace(current=lambda: nullcontext(cache)),
            agent=SimpleNamespace(find_kept_logs=find_kept_logs),
        )
        answer = list_logs(view, LogListRequest(app="shop", **options))
        [row] = (row for row in answer["logs"] if row["previous"])
        return row["host"], list(answer["unreachable"]), answer["not_asked"]

    assert listed() == ("h449", ["default"], 0)
    assert listed(max_hosts=200) == ("h000", [], 251)
