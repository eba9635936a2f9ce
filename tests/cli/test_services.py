import signal

import pytest

from tests.support.local import IDLE
from tests.support.waiting import until


def states(app):
    return [row["state"] for row in app.instances()]


def test_scale_keeps_the_lowest_indexes_and_obeys_the_bounds(live, app):
    app.run(web={"min_instances": 2, "max_instances": 4})
    kept = [row["id"] for row in app.instances()]

    assert live.run("scale", app["web"], 4, "--wait").out == f"{app['web']}: scaling to 4\n"
    assert states(app) == ["running"] * 4
    assert "max_instances is 4" in live.run("scale", app["web"], 5, status=2).err
    assert "min_instances is 2" in live.run("scale", app["web"], 1, status=2).err
    [change] = live.json("scale", app["web"], 2, "--wait")["changes"]
    assert (change["change"], change["fields"]) == ("changed", ["instances"])
    assert [row["id"] for row in app.instances()] == kept
    live.run("scale", app["web"], 0, "--wait")
    assert states(app) == []


@pytest.mark.parametrize("form", ["table", "json"])
def test_each_verb_reaches_its_state(live, app, form):
    def do(verb, doing):
        result = live.run(verb, app["web"], "--wait", "-o", form)
        if form == "json":
            assert [change["service"] for change in result.json["changes"]] == ["web"]
        else:
            job = f"Job: {live.client.jobs()[-1]['id']}\n" if doing == "restarting" else ""
            assert result.out == f"{app['web']}: {doing}\n{job}"
        return result.err.splitlines()[-1].removeprefix(f"{app['web']}: ")

    app.run(web={})
    [first] = app.instances()
    assert (do("pause", "pausing"), states(app)) == ("paused", ["paused"])
    assert do("start", "starting") == do("start", "unchanged (running)") == "1/1 ready"
    assert app.instances()[0]["id"] == first["id"]
    assert do("restart", "restarting") == "1/1 ready"
    assert app.instances()[0]["id"] != first["id"]
    assert (do("stop", "stopping"), states(app)) == ("stopped", [])
    assert (do("remove", "removing"), app.services()) == ("removed", {})


def test_an_ambiguous_name_is_refused_with_the_choices(live, app, other_app):
    app.run(twin={"instances": 0})
    other_app.run(twin={"instances": 0})
    for command in (["stop"], ["ps"], ["logs"], ["services"], ["remove"]):
        refusal = live.run(*command, "twin", status=2).err
        assert app["twin"] in refusal
        assert other_app["twin"] in refusal
    assert "ambiguous" in live.run("scale", "twin", 1, status=2).err
    live.run("stop", "twin", "--app", app.name)
    assert [a.services()["twin"]["state"] for a in (app, other_app)] == ["stopped", "running"]


def test_one_unknown_name_leaves_every_service_unchanged(live, app):
    app.run(worker={"instances": 0})
    assert "did you mean worker?" in live.run("stop", "worker", "wroker", status=2).err
    assert app.services()["worker"]["state"] == "running"


@pytest.mark.parametrize("name", ["web/0", "..", ".", "", "a?b", "a b", "%2F", "caf\udce9", "网"])
def test_an_impossible_name_is_bad_input_to_every_command(live, name):
    for command in (["scale", name, 1], ["stop", name], ["ps", name], ["logs", name]):
        assert live.run(*command, status=2).err.startswith("error: ")
    live.run("ps", "--app", name, status=2)


def test_a_verb_needs_a_service_or_an_app(live):
    assert "--app" in live.run("remove", status=2).err


def test_a_wait_that_times_out_says_why_and_exits_with_1(live, app):
    file = app.file(huge={"memory": "1T"})
    assert live.json("apply", file)["changes"]
    until(lambda: "memory" in app.instances()[0]["reason"])
    result = live.run("apply", file, "--wait", "--timeout", "300ms", "-o", "json", status=1)
    assert result.json["changes"][0]["service"] == "huge"
    assert f"error: not done after 0.3 s:\n  {app['huge']}: 0/1 ready" in result.err
    assert "memory" in result.err.splitlines()[-1]
    live.run("scale", app["huge"], 2, "--wait", "--timeout", 0, status=1)


def test_a_bad_timeout_is_refused_before_anything_is_stored(live, app):
    refusal = live.run("apply", app.file(web={}), "--wait", "--timeout", "soon", status=2)
    assert "--timeout" in refusal.err
    assert not app.services()


@pytest.mark.full
def test_a_wait_ends_near_its_deadline_when_the_agent_hangs(machine):
    up = machine.up()
    file = machine.write("huge.json", {"services": [IDLE | {"name": "huge", "memory": "900T"}]})
    waiting = machine.start("apply", file, "--wait", "--timeout", 5)
    until(lambda: "0/1 ready" in waiting.err)
    up.process.send_signal(signal.SIGSTOP)
    try:
        assert waiting.process.wait(45) == 3
    finally:
        up.process.terminate()  # in this order, as a shell ends a suspended job
        up.process.send_signal(signal.SIGCONT)
    assert up.process.wait(45) == 0
    assert "stopped answering" in waiting.err
