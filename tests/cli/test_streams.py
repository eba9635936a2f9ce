import json
import os
import subprocess

import pytest

from tests.support.waiting import until

TICKING = {"command": "while :; do echo tick $SERVICED_SCHED_INDEX; sleep 0.05; done"}
GREETING = {
    "command": "echo one; echo two from $SERVICED_SCHED_HOST; exec sleep 600",
    "instances": 2,
    "strategy": "require-separate",
}


def test_logs_come_from_every_host_and_can_be_narrowed(live, app):
    app.run(web=GREETING)
    web = app["web"]
    until(lambda: len(live.run("logs", web).out.splitlines()) == 4)
    assert sorted(live.run("logs", web).out.splitlines()) == [
        f"{web}/0 | one",
        f"{web}/0 | two from host-1",
        f"{web}/1 | one",
        f"{web}/1 | two from host-2",
    ]
    assert live.run("logs", f"{web}/1", "--tail", 1).out == "two from host-2\n"
    assert live.json("logs", f"{web}/0", "-n", 1) == [
        {"app": app.name, "service": "web", "index": 0, "host": "host-1", "line": "two from host-1"}
    ]
    for target in (f"{web}/2", f"{web}/", f"{web}/x", f"{web}/{'9' * 5000}"):
        assert live.run("logs", target, status=2).out == ""


def test_logs_reach_a_pipe_byte_for_byte(live, app):
    app.run(web={"command": r"printf 'a\tb\033[1m\377\r\n'; exec sleep 600"})
    assert until(lambda: live.run("logs", app["web"]).out) == "a\tb\x1b[1m\udcff\r\n"
    assert live.json("logs", app["web"])[0]["line"] == "a\tb\x1b[1m\ufffd\r"


def test_a_service_that_has_not_started_has_no_logs(live, app):
    live.run("apply", app.file(huge={"memory": "1T"}, off={"instances": 0}))
    assert "has not started" in live.run("logs", app["huge"], status=1).err
    assert "has no instances" in live.run("logs", app["off"], status=1).err


def test_followed_logs_go_on_until_ctrl_c_or_the_instances_end(live, app):
    app.run(web=TICKING | {"instances": 2, "strategy": "require-separate"})
    plain = live.start("logs", app["web"], "--follow", "--tail", 0)
    as_json = live.start("logs", app["web"], "-f", "-n", 0, "-o", "json")
    until(lambda: all(f"/{n} | tick {n}" in plain.out for n in (0, 1)))
    assert (plain.signal(), plain.err.strip()) == (130, "")

    until(lambda: "tick 0" in as_json.out and "tick 1" in as_json.out)
    live.run("stop", app["web"])
    assert as_json.process.wait(60) == 0
    assert {json.loads(line)["line"] for line in as_json.out.splitlines()} == {"tick 0", "tick 1"}


def test_events_show_a_command_and_its_effects(live, app):
    app.run(web={})

    def history():
        return [(e["kind"], e["host"]) for e in live.json("events") if e["app"] == app.name]

    until(lambda: len(history()) == 3)
    assert history() == [("apply", None), ("start", "host-1"), ("ready", "host-1")]


def test_followed_events_come_once_each_until_ctrl_c(live, app):
    app.run(web={"instances": 0})
    follower = live.start("events", "--follow", "-o", "json")
    until(lambda: f'"{app.name}"' in follower.out)
    live.run("stop", app["web"])
    live.run("start", app["web"])

    def kinds():
        events = map(json.loads, follower.out.split("\n")[:-1])
        return [event["kind"] for event in events if event["app"] == app.name]

    until(lambda: "start" in kinds())
    assert (follower.signal(), follower.err.strip()) == (130, "")
    assert kinds() == ["apply", "stop", "start"]


@pytest.mark.parametrize("command", ["logs web -f", "events -f", "ps -o json", "snapshot"])
def test_a_closed_pipe_ends_a_command_quietly(live, app, command):
    app.run(web=TICKING)
    ours, theirs = os.pipe()
    # It closes first. Otherwise all the output might fit into the pipe before it closes.
    os.close(ours)
    process = live.spawn(*command.split(), stdout=theirs, stderr=subprocess.PIPE)
    os.close(theirs)
    assert (process.wait(60), process.stderr.read()) == (141, b"")


def test_events_take_a_tail_as_logs_do(live, app):
    live.run("apply", app.file(web={"instances": 0}, db={"instances": 0}))
    assert len(live.json("events", "--tail", 1)) == 1
    assert live.json("events", "-n", 0) == []
