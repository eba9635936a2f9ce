"""A cluster of version 0.1.0 is upgraded one host at a time, each with its own Docker daemon."""

import json

import pytest

from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

APP = "shop"
EXTERNAL = {"source": "old", "target": "/old", "name": "old", "external": True}
WRITERS = ("image", "named", "sized")


def definitions(testbed, run=1):
    def service(name, image="box:1", script="", **keys):
        command = ["sh", "-c", f"{script}exec sleep 9999"]
        quick = {"stop_grace_period": "0s", "environment": {"RUN": str(run)}}
        return {"name": name, "image": image, "command": command} | quick | keys

    write = "echo run-$RUN >> /data/rows; cat /data/rows; "
    return {
        "app": APP,
        "pools": [{"name": "default", "grace": "20s"}],
        "datastores": [{"name": "local", "path": str(testbed.private), "size": "1G"}],
        "services": [
            service("web", instances=3, strategy="prefer-separate"),
            service("checked", "box:check", "touch /tmp/ready; "),
            service("image", "box:volume", write),
            service("named", script=write, volumes=["rows:/data"]),
            service(
                "sized", script=write, volumes=[{"source": "disk", "target": "/data", "size": "1M"}]
            ),
            {"name": "once", "image": "box:1", "command": ["echo", "done"], "one_shot": True},
        ],
    }


def write_file(testbed, folder, run=1):
    (path := folder / "shop.json").write_text(json.dumps(definitions(testbed, run)))
    return path


def upgrade(agent):
    agent.stop()
    agent.source = None
    agent.start().wait_until_ready()


def make_leader(testbed, wanted):
    """Restarts the other scheduler, if that is the leader."""
    if (leader := testbed.leader()) is not wanted:
        leader.stop()
        until(lambda: wanted.client.status()["leader"] == wanted.name)
        leader.start().wait_until_ready()


def rows_of(testbed):
    return {name: testbed.run("logs", name).stdout.split() for name in WRITERS}


def data_hosts(testbed):
    return {c.service: c.host for c in testbed.docker.running(APP) if c.service in WRITERS}


@pytest.mark.parametrize("order", ["abc", "cba"], ids=["schedulers first", "the worker first"])
def test_no_container_is_replaced_and_no_data_is_lost(testbed, release, tmp_path, order):
    a, b = testbed.start("a", "b", source=release)
    [c] = testbed.start("c", role="worker", source=release)
    agents, file = {"a": a, "b": b, "c": c}, write_file(testbed, tmp_path)
    assert {agent["version"] for agent in a.client.status()["agents"]} == {"0.1.0"}
    testbed.run("apply", file, "--wait", source=release)
    before, placed = testbed.docker.containers(APP), data_hosts(testbed)

    for done, name in enumerate(order[:-1], 1):
        upgrade(new := agents[name])
        status, waiting = new.client.status(), sorted(order[done:])
        assert (status["format"], status["to_upgrade"]) == (1, waiting)
        for leader in (a, b):  # each places and removes an instance, whichever version it is
            make_leader(testbed, leader)
            for count in (4, 3):
                new.client.scale("web", count)
                testbed.settle(APP)
        until(lambda: testbed.docker.containers(APP) == before, what="the extra instance to go")

    hint = f"upgrade {order[-1]};"
    newer = {"services": [{"name": "new", "image": "box:1", "volumes": [EXTERNAL]}]}
    (tmp_path / "new.json").write_text(json.dumps(newer))
    assert hint in testbed.run("apply", tmp_path / "new.json", via=new, status=1).stderr
    assert hint in testbed.run("status", via=new).stdout
    assert hint in testbed.run("doctor", via=new, status=None).stdout

    upgrade(agents[order[-1]])
    until(lambda: a.client.status()["format"] == 2, what="the format to be raised")
    testbed.settle(APP)
    assert [event["kind"] for event in testbed.report("events")].count("upgrade") == 1
    assert testbed.docker.containers(APP) == before
    assert {row["restarts"] for row in a.client.instances()} == {0}

    testbed.run("apply", file, "--wait")
    assert testbed.docker.containers(APP) == before
    assert rows_of(testbed) == {name: ["run-1"] for name in WRITERS}

    testbed.run("apply", write_file(testbed, tmp_path, run=2), "--wait")
    until(lambda: rows_of(testbed) == {name: ["run-1", "run-2"] for name in WRITERS})
    assert data_hosts(testbed) == placed


def test_an_old_host_that_is_lost_is_repaired_and_then_does_not_block_the_upgrade(testbed, release):
    [a] = testbed.start("a", source=release)
    [b] = testbed.start("b", role="worker", source=release, session_timeout=4)
    web = definitions(testbed)["services"][0]
    app = testbed.deploy(web, pools=[{"name": "default", "grace": "5s"}])
    upgrade(a)
    b.host.power_off()

    until(lambda: [row["host"] for row in a.client.instances()] == ["a"] * 3, 60, "the repair")
    testbed.settle(app)
    assert (a.client.status()["format"], a.client.status()["to_upgrade"]) == (1, ["b"])

    testbed.run("remove-host", "b")
    until(lambda: a.client.status()["format"] == 2, what="the format to be raised")


def test_other_commands_work_while_the_store_is_in_format_1(testbed, release):
    [a] = testbed.start("a", source=release)
    [b] = testbed.start("b", role="worker", source=release)
    for run in (1, 2):
        web = definitions(testbed, run)["services"][0] | {"instances": 2}
        testbed.deploy(web, app=APP)
    assert "is version 0.1.0" in testbed.run("services", status=3).stderr
    upgrade(a)

    for command in (
        "restart web --wait",
        "rollback web --wait",
        "pause web --wait",
        "start web --wait",
        "stop web --wait",
        "start web --wait",
        "drain b --wait",
        "uncordon b",
        "rebalance --wait",
        "token create ci --role viewer",
        "grant set shop --instances 5",
        "config set max-running-jobs 3",
        "jobs filters add pause",
        "jobs filters remove 1",
        "schedule add nightly restart web --at +2h",
    ):
        testbed.run(*command.split())
        status = b.client.status()  # as the old agent reads the store
        assert status["corrupt"] == {}, command
    assert {each.host for each in testbed.docker.running(APP)} == {"a", "b"}
    testbed.run("remove", "web", "--wait")
    assert a.client.status()["format"] == 1
