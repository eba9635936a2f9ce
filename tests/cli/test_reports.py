import pytest
import yaml

from serviced_sched import __version__
from tests.support.waiting import until

REPORTS = ["ps", "services", "hosts", "status", "snapshot", "events", "plan"]
VERBS = ["start web", "stop web", "pause web", "restart web", "remove web", "scale web 1"]
COMMANDS = [words.split() for words in (*REPORTS, *VERBS, "logs web", "apply one.yaml")]


def test_the_json_of_each_report_holds_its_promised_fields(live, app):
    app.run(web={"instances": 2, "cpu": 0.5, "memory": "1G", "strategy": "pack"})
    live.run("apply", app.file(huge={"memory": "1T"}))

    rows = live.json("ps", "--app", app.name)
    assert [(r["app"], r["service"], r["index"], r["host"], r["state"]) for r in rows] == [
        (app.name, "huge", 0, None, "pending"),
        (app.name, "web", 0, "host-1", "running"),
        (app.name, "web", 1, "host-1", "running"),
    ]
    host = live.json("hosts")[0]
    assert (host["name"], host["state"]) == ("host-1", "ready")
    assert host["reserved"] == {"cpu": 1, "memory": 2 << 30}
    status = live.json("status")
    assert (status["leader"], status["instances"]) == ("host-1", {"running": 2, "pending": 1})
    [web] = live.json("services", app["web"])
    assert (web["ready"], web["wanted"], web["settled"]) == (2, 2, True)
    [pending] = live.json("plan", status=1)["pending"]
    assert pending.keys() == {"app", "service", "index", "reason"}


def test_each_report_is_a_table_on_stdout(live, app):
    app.run(web={"memory": "1G"})
    results = {name: live.run(name) for name in REPORTS}
    assert {result.err for result in results.values()} == {""}
    assert results["ps"].rows[1][:4] == [f"{app['web']}/0", "host-1", "running", "healthy"]
    assert results["services"].rows[1] == [app["web"], "running", "1/1", "balance", "default"]
    assert results["hosts"].rows[1] == [
        "host-1",
        "ready",
        "default",
        "0/8",
        "1G/8G",
        "1",
        "process",
    ]
    assert ["Leader:", "host-1"] in results["status"].rows
    assert yaml.safe_load(results["snapshot"].out)["placements"][0]["host"] == "host-1"
    assert f"{app['web']}: created" in results["events"].out


def test_ps_shows_why_an_instance_keeps_restarting(live, app):
    live.run("apply", app.file(bad={"command": "exit 7", "healthcheck": None}))
    line = until(lambda: next((x for x in live.run("ps").out.splitlines() if "next try" in x), ""))
    assert "restarting" in line
    assert "code 7" in line


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_silent_agent_or_a_wrong_token_is_status_3(live, command):
    live.write("one.yaml", "services: [{name: web, command: run}]")
    absent = live.run(*command, "--server", live.deaf_address, status=3)
    assert f"no agent answers at http://{live.deaf_address}" in absent.err
    denied = live.run(*command, "-o", "json", SERVICED_SCHED_TOKEN="wrong", status=3)
    assert "token was refused" in denied.err
    assert absent.out == denied.out == ""


def test_flags_override_the_environment_before_or_after_the_command(live):
    wrong = {"SERVICED_SCHED_SERVER": live.deaf_address, "SERVICED_SCHED_TOKEN": "wrong"}
    token = live.write("token", f"\ufeff{live.token}\r\n")
    flags = ["--server", live.server, "--token-file", token, "-o", "json"]
    assert live.run("status", *flags, **wrong).json["leader"] == "host-1"
    assert live.run(*flags, "status", **wrong).json["leader"] == "host-1"


def test_a_variable_may_name_the_tokens_file(live):
    good, bad = live.write("token", f"\ufeff{live.token}\r\n"), live.write("bad", "wrong")
    no_up = {"XDG_STATE_HOME": live.folder / "elsewhere"}
    live.run("status", status=3, **no_up)
    live.run("status", SERVICED_SCHED_TOKEN_FILE=f"{good}\r", **no_up)
    live.run("status", SERVICED_SCHED_TOKEN_FILE=bad, status=3)
    live.run("status", SERVICED_SCHED_TOKEN_FILE=bad, SERVICED_SCHED_TOKEN=live.token)
    live.run("status", "--token-file", good, SERVICED_SCHED_TOKEN_FILE="absent")
    refusal = live.run("status", SERVICED_SCHED_TOKEN_FILE="absent", status=2).err
    assert "SERVICED_SCHED_TOKEN_FILE: absent: cannot be read" in refusal
    checks = live.json("doctor", SERVICED_SCHED_TOKEN_FILE="absent", status=1)["checks"]
    assert ("token-file", "failed") in [(each["check"], each["status"]) for each in checks]


@pytest.mark.parametrize("content", ["", "one\ntwo", "caf\xe9"])
def test_a_bad_token_is_refused_with_its_source(machine, content):
    file = machine.write("secret.txt", content)
    assert "secret.txt: a token is" in machine.run("ps", "--token-file", file, status=2).err
    refusal = machine.run("ps", SERVICED_SCHED_TOKEN=content or " ", status=2)
    assert "SERVICED_SCHED_TOKEN: a token is" in refusal.err


def test_a_command_that_changes_something_refuses_a_snapshot(machine):
    file = machine.write("a.yaml", "services: [{name: web, command: run}]")
    assert "--cluster" in machine.run("--cluster", file, "apply", file, status=2).err
    assert "--cluster" in machine.run("stop", "web", "--cluster", file, status=2).err


def test_the_version_is_shown(machine):
    assert machine.run("--version").out == f"serviced-sched {__version__}\n"
