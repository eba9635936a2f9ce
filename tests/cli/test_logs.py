"""`logs` with several services, times and replaced containers, and a failed update's last lines."""

import time
from types import SimpleNamespace

import pytest

from serviced_sched.cli.commands.logs import _find_previous, parse_since
from serviced_sched.cli.failure_logs import Failure, choose_failing
from serviced_sched.cli.log_reader import LogQuery, LogSource, print_logs
from serviced_sched.cli.output import Format
from serviced_sched.client import Unreachable
from serviced_sched.model.logs import format_stamp
from tests.support.waiting import until

NIGHTLY = {"name": "nightly", "command": "true", "schedule": "0 3 29 2 *"}
CRASH = "echo Panic; printf 'KeyError: \\033[2J\\n'; exit 3"


def saying(*words, then="exec sleep 600"):
    return {"command": "; ".join([*(f"echo {word}" for word in words), then])}


def test_since_takes_a_duration_a_time_or_unix_seconds():
    assert parse_since("10m") == pytest.approx(time.time() - 600, abs=60)
    assert parse_since("90") == pytest.approx(time.time() - 90, abs=60)
    for text in ("2030-01-01T01:00+01:00", "2030-01-01T00:00:00.000000000Z", "1893456000"):
        assert parse_since(text) == 1893456000
    for text in ("", "-5m", "yesterday", "nan", "1e99"):
        with pytest.raises(ValueError, match="neither"):
            parse_since(text)


def test_many_logs_are_merged_by_time_and_one_that_fails_hides_no_other(capsysbinary):
    class Agent:
        def logs(self, id, **_):
            if id == "7":
                raise Unreachable("host h is unreachable")
            data = b"".join(format_stamp(n) + b"%d\n" % n for n in range(int(id), 4000, 40))
            yield from (data[start : start + 1000] for start in range(0, len(data), 1000))

    sources = [LogSource("default", "web", n, "h", str(n)) for n in range(40)]
    assert print_logs(Agent(), sources, LogQuery(), Format.table) == 3
    out, err = capsysbinary.readouterr()
    assert out.splitlines() == [b"web/%d | %d" % (n % 40, n) for n in range(4000) if n % 40 != 7]
    assert err == b"error: web/7: host h is unreachable\n"


def test_the_failing_container_is_one_of_the_failed_version():
    def row(id, version, **fields):
        usual = dict.fromkeys(("previous", "ready", "failed"), False)
        usual |= {"ended_at": None, "started_at": None}
        return usual | {"app": "a", "service": "web", "id": id, "version": version} | fields

    def chosen(rows, *failure):
        return (choose_failing(rows, Failure("a.web", *failure)) or {}).get("id")

    crashed_long_ago = row("old", 1, failed=True, ready=True)
    assert chosen([crashed_long_ago], 2) is None  # The new image cannot be pulled.
    replaced = row("replaced", 1, failed=True, previous=True, ended_at=5)
    assert chosen([replaced, row("starting", 1)], 1) == "starting"
    kept = [row("crashed", 2, failed=True, ended_at=5), row("sibling", 2, started_at=4, ended_at=6)]
    assert chosen([*kept, row("back", 3)], 2, True) == "crashed"


def test_previous_does_not_deny_a_log_that_a_silent_host_may_have(capsys):
    listed = {"logs": [], "unreachable": {f"h{n}": f"h{n} is down" for n in range(12)}}
    client = SimpleNamespace(log_list=lambda **_: listed)
    assert _find_previous(client, [], "shop") == ([], 3)
    errors = capsys.readouterr().err
    assert "2 more hosts did not answer" in errors
    assert "no kept log of a replaced container on the hosts that answered" in errors


def test_a_rolled_back_update_prints_its_last_lines_and_previous_has_them(live, app):
    policy = {"update_config": {"monitor": 0, "failure_action": "rollback"}}
    app.run(web=saying("good") | policy)
    assert "has no kept log" in live.run("logs", app["web"], "--previous", status=1).err
    bad = app.file(web={"command": CRASH, "healthcheck": {"test": "false"}} | policy)
    failed = live.run("apply", bad, "--wait", "-o", "json", status=1)
    assert "  | Panic\n  | KeyError: \\x1b[2J\n" in failed.err
    previous = live.run("logs", f"{app['web']}/0", "--previous")
    assert previous.out.startswith("Panic\nKeyError: \x1b[2J\n")
    assert "version 2 on host-" in previous.err
    assert "last exit code 3" in previous.err
    watched = live.run("jobs", "watch", failed.json["jobs"][0], status=1)
    assert "  | Panic\n" in watched.err


@pytest.mark.full
def test_a_first_version_that_fails_or_never_gets_ready_prints_its_last_lines(live, app):
    never = {"healthcheck": {"test": "false", "start_period": "1h"}}
    file = app.file(web={"command": CRASH, "restart_policy": {"condition": "none"}} | never)
    assert "  | Panic\n" in live.run("apply", file, "--wait", status=1).err
    live.run("apply", app.file(slow=saying("loading") | never), "--prune")
    until(lambda: app.instances("slow")[0]["container"] and live.run("logs", app["slow"]).out)
    assert "  | loading\n" in live.run("start", app["slow"], "--wait", "--timeout", 0, status=1).err


@pytest.mark.full
def test_several_services_are_labelled_and_merged_by_time(live, app, tmp_path):
    def then_say(word, after):
        return f"until [ -e {tmp_path}/{after} ]; do sleep 0.05; done; echo {word}; exec sleep 600"

    app.run(
        web=saying("one", then=then_say("three", "web")),
        db=saying(then=then_say("two", "db")),
        off={"instances": 0},
    )
    for name, word in (("db", "two"), ("web", "three")):
        (tmp_path / name).touch()
        until(lambda word=word: word in live.run("logs", "--app", app.name).out)
    web, db = app["web"], app["db"]
    expected = [f"{web}/0 | one", f"{db}/0 | two", f"{web}/0 | three"]
    assert live.run("logs", "--app", app.name).out.splitlines() == expected
    assert live.run("logs", db, web, f"{web}/0").out.splitlines() == expected
    assert (
        live.run("logs", "db", "web", "off", "--app", app.name, status=1).out.splitlines()
        == expected
    )
    stamp = live.run("logs", db, "--timestamps").out.split()[0]
    later = live.json(
        "logs", db, web, "--since", live.run("logs", web, "--timestamps").rows[0][0], "--timestamps"
    )
    assert later[-2]["time"] == pytest.approx(parse_since(stamp), abs=1e-5)
    assert live.run("logs", db, web, "--since", stamp).out.splitlines() == expected[1:]
    assert live.run("logs", web, "--since", "2099-01-01").out == ""
    for words in (
        [],
        [web, "--since", "soon"],
        [web, "--previous", "-f"],
        ["nothing", "--previous"],
    ):
        live.run("logs", *words, status=2)


@pytest.mark.full
def test_following_goes_on_through_restarts_and_replacements_with_each_line_once(
    live, app, tmp_path
):
    def version(name):
        crash_once = (
            f"[ -e {tmp_path}/{name} ] || {{ touch {tmp_path}/{name}; echo crash; exit 1; }}"
        )
        serve = f"trap 'echo bye {name}; exit' TERM; echo up {name}; while :; do sleep 0.05; done"
        return {"command": f"exec 2>/dev/null; {crash_once}; {serve}"}

    app.run(web=version("v1"))
    until(lambda: "up v1" in live.run("logs", app["web"]).out)
    follower = live.start("logs", app["web"], "--follow", "--tail", 1)
    until(lambda: follower.out)
    live.run("apply", app.file(web=version("v2")))
    until(lambda: "up v2" in follower.out)
    live.run("remove", app["web"])
    assert follower.process.wait(60) == 0
    assert follower.out.splitlines() == ["up v1", "bye v1", "crash", "up v2", "bye v2"]
    assert follower.err == ""
    assert live.run("logs", app["web"], "--previous", "--tail", 1).out == "bye v2\n"


@pytest.mark.full
def test_names_with_no_log_get_a_hint_or_a_refusal(live, app):
    live.run("apply", live.write("cron.json", {"app": app.name, "services": [NIGHTLY]}))
    for flags in ([], ["--previous"]):
        assert (
            f"`runs logs {app['nightly']}`"
            in live.run("logs", app["nightly"], *flags, status=1).err
        )
        assert f"app {app.name} has no" in live.run("logs", "--app", app.name, *flags, status=1).err
        for name in ("", "a b", "caf\udce9", "/0", "web/x"):
            assert live.run("logs", name, *flags, status=2).err.startswith("error: ")
            live.run("logs", "--app", name, *flags, status=2)


@pytest.mark.full
def test_previous_shows_a_container_that_was_replaced_for_being_unhealthy(live, app, tmp_path):
    check = {"test": f"test ! -e {tmp_path}/sick", "interval": 0.2, "retries": 1}
    command = f"rm {tmp_path}/sick 2>/dev/null && echo second || echo first; exec sleep 600"
    app.run(web={"command": command, "healthcheck": check})
    [before] = app.instances()
    (tmp_path / "sick").touch()
    until(lambda: (row := app.instances()[0])["restarts"] and row["ready"])
    assert app.instances()[0]["id"] == before["id"]
    outputs = [live.run("logs", app["web"], *flags).out for flags in ([], ["--previous"])]
    assert outputs == ["second\n", "first\n"]
