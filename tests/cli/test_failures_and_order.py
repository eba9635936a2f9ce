"""`--wait` ends at a failure, and `up` keeps an app's order from one run to the next."""

import pytest

from tests.support.waiting import until

LONG_WAIT = ("--wait", "--timeout", 3600)


def test_a_wait_ends_at_a_failed_migration_and_names_it(live, app):
    migrate = {
        "command": "exit 3",
        "one_shot": True,
        "healthcheck": {"disable": True},
        "restart_policy": {"condition": "none"},
    }
    file = app.file(migrate=migrate, web={"depends_on": ["migrate"]})
    err = live.run("apply", file, *LONG_WAIT, status=1).err
    assert f"error: {app['migrate']}: migrate/0: exited with code 3" in err
    assert f"error: {app['web']}: waiting for migrate, which has failed" in err


def test_a_first_deploy_must_stay_ready_for_its_monitor(live, app):
    # The instance stays ready until the test has seen it so, and then creates this file.
    flag = live.folder / f"{app.name}.crash"
    web = {
        "command": f"until test -e {flag}; do sleep 0.1; done; exit 5",
        "restart_policy": {"condition": "none"},
        "update_config": {"monitor": "1h"},
    }
    waiting = live.start("apply", app.file(web=web), *LONG_WAIT)
    until(lambda: "checking that it stays ready for 3600 s" in waiting.err)
    flag.touch()
    assert waiting.process.wait(60) == 1
    assert "exited with code 5" in waiting.err


def test_a_wait_ends_when_its_update_stalls(live, app):
    app.run(web={})
    broken = app.file(web={"command": "exit 4", "healthcheck": {"test": "false"}})
    last = live.run("apply", broken, *LONG_WAIT, status=1).err.splitlines()[-1]
    assert last.startswith(f"error: {app['web']}: its update is stalled: web/0 on ")
    assert last.endswith("exited with code 4")


@pytest.mark.full
def test_up_starts_an_app_in_order_again_after_ctrl_c(machine):
    ready, log = machine.folder / "ready", machine.folder / "log"
    services = [
        {
            "name": "web",
            "command": f"echo web >> {log}; exec sleep 600",
            "depends_on": ["migrate"],
        },
        {
            "name": "migrate",
            "command": f"echo migrate >> {log}",
            "one_shot": True,
            "depends_on": ["db"],
        },
        {
            "name": "db",
            "command": f"sleep 0.5; echo db >> {log}; touch {ready}; exec sleep 600",
            "healthcheck": {"test": f"test -f {ready}"},
        },
    ]
    file = machine.write("app.json", {"app": "shop", "services": services})
    for _ in range(2):
        up = machine.up(file)
        until(lambda: log.exists() and len(log.read_text().split()) == 3)
        assert log.read_text().split() == ["db", "migrate", "web"]
        up.signal()
        ready.unlink()
        log.unlink()
