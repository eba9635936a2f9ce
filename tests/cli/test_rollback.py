import pytest

from tests.support.waiting import until

BROKEN = {"command": "exit 3", "healthcheck": {"test": "false"}}
SNAPSHOT = """
services: [{name: web, image: "web:2", version: 2}]
history: [{name: web, image: "web:1", version: 1}]
hosts: [{name: a}]
placements: [{service: web, host: a}]
"""


def test_a_snapshot_has_its_history_and_previews_a_rollback(machine):
    cluster = ["--cluster", machine.write("cluster.yaml", SNAPSHOT)]
    rows = machine.run("history", "web", *cluster).rows
    assert rows[1:] == [["1", "web:1"], ["2", "(current)", "web:2", "image"]]
    assert "Plan: 1 to replace." in machine.run("rollback", "web", *cluster).out
    assert "it has 1, 2" in machine.run("rollback", "web", "--to", 9, *cluster, status=2).err


def test_a_wait_fails_when_its_version_is_rolled_back(live, app):
    app.run(web={})
    file = app.file(web=BROKEN | {"update_config": {"failure_action": "rollback"}})
    last = live.run("apply", file, "--wait", "--timeout", 90, status=1).err.splitlines()[-1]
    assert last.startswith(f"error: {app['web']}: version 2 was rolled back: web/0 on ")
    assert app.services()["web"]["ready"] == 1
    assert "rolled back: web/0" in live.run("services", app["web"]).out
    assert f"Rolled back: {app['web']}" in live.run("status").out
    assert [row["restores"] for row in live.json("history", app["web"])] == [None, None, 1]
    app.run(web={})  # an old rollback does not fail a later wait


def test_a_stalled_update_is_shown_and_can_be_rolled_back(live, app):
    app.run(web={})
    file = app.file(web=BROKEN)
    live.run("apply", file)
    until(lambda: "stalled: web/0" in live.run("services", app["web"]).out)
    assert "stalled: web/0" in live.run("apply", file, "--wait", "--timeout", 0, status=1).err

    assert live.json("rollback", app["web"], "--dry-run", status=0)["actions"]
    assert app.services()["web"]["version"] == 2
    assert live.run("rollback", app["web"], "--wait").err.endswith("1/1 ready\n")
    assert "rolled back to version 1" in live.run("history", app["web"]).out


@pytest.mark.full
def test_a_whole_app_is_rolled_back_and_its_applies_are_listed(live, app):
    app.run(web={}, old={})
    live.run("apply", app.file(web={"environment": {"V": "2"}}, new={"user": "x"}), "--prune")
    rolled = live.run("rollback", "--app", app.name, "--wait").out
    assert rolled.startswith(f"App {app.name} returns to its state before apply 2 (--to 1).\n")
    assert sorted((row["service"], row["ready"]) for row in app.instances()) == [
        ("old", True),
        ("web", True),
    ]
    table = live.run("history", "--app", app.name)
    assert (table.rows[1][:2], table.rows[2][-3:]) == (["1", "(current)"], ["new", "web", "old"])
    assert len(live.json("history", "web", "--app", app.name)) == 3
    assert "created app" in live.run("rollback", "--app", app.name, status=1).err
    for words in ([], ["--app", "nothing"], ["--app", app.name, "--to", 9], ["--app", ""]):
        live.run("rollback", *words, status=2)
