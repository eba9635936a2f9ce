import json
import stat
from collections import Counter

import pytest

from tests.support.waiting import until


def outcomes(result):
    return {change["service"]: change["change"] for change in result["changes"]}


def ids(app, *names):
    return [row["id"] for row in app.instances(*names)]


def stored_state(live):
    """Returns values that any write changes, since each write adds an event in the same commit."""
    return live.client.events()["cursor"].partition(".")[0], live.client.snapshot()["services"]


def test_applying_twice_changes_nothing(live, app):
    first = app.run(web={"instances": 2})
    assert first.out == f"{app['web']} created\n"
    assert first.err.splitlines()[-1] == f"{app['web']}: 2/2 ready"
    before = stored_state(live), ids(app)

    assert app.run(web={"instances": 2}).out == f"{app['web']} unchanged\n"
    assert outcomes(live.json("apply", app.file(web={"instances": 2}))) == {"web": "unchanged"}
    assert live.run("plan", app.file(web={"instances": 2})).out == "Plan: no instance changes.\n"
    assert (stored_state(live), ids(app)) == before


def test_a_manual_stop_and_a_live_count_survive_apply(live, app):
    app.run(web={}, db={})
    live.run("scale", app["web"], 2)
    live.run("stop", app["db"])

    assert "(it is stopped)" in app.run(web={"cpu": 0.1}, db={"cpu": 0.1}).out
    assert [(row["service"], row["state"]) for row in app.instances()] == [("web", "running")] * 2
    app.run(web={"instances": 1}, db={})
    assert len(app.instances()) == 1


def test_prune_touches_only_the_apps_of_its_files(live, app, other_app):
    other_app.run(web={})
    app.run(web={}, old={})
    untouched = ids(other_app) + ids(app, "web")

    assert outcomes(live.json("apply", app.file(web={}))) == {"web": "unchanged"}
    assert "1 to stop" in live.run("plan", app.file(web={}), "--prune").out
    pruned = live.json("apply", app.file(web={}), "--prune", "--wait")
    assert outcomes(pruned) == {"web": "unchanged", "old": "removed"}
    assert ids(other_app) + ids(app) == untouched


def test_standard_input_is_applied(live, app):
    text = f"app: {app.name}\nservices: [{{name: web, command: run, instances: 0}}]"
    assert outcomes(live.json("apply", "-", stdin=text)) == {"web": "created"}


def test_a_file_that_defines_nothing_causes_a_warning(live):
    result = live.run("apply", live.write("none.yaml", "services: []"))
    assert (result.out, result.err) == ("", "warning: there was nothing to apply\n")


@pytest.mark.parametrize(
    ("entries", "line", "message"),
    [
        ("- {name: b, command: x, memroy: 1G}", 4, "did you mean memory?"),
        ("- {name: b, command: x, strategy: pakc}", 4, "did you mean pack?"),
        ("- {name: b, command: x, depends_on: [goood]}", 4, "did you mean good?"),
        ("- {name: b}", 4, "nothing to run"),
        ("pools:\n- {name: p, strategy: pakc}", 5, "did you mean pack?"),
        (
            "- {name: b, command: x, depends_on: [c]}\n- {name: c, command: x, depends_on: [b]}",
            4,
            "cycle: b -> c -> b",
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_stores_nothing(live, app, entries, line, message):
    head = f"app: {app.name}\nservices:\n- {{name: good, command: x}}\n"
    before = stored_state(live)
    result = live.run("apply", app.file(fine={}), live.write("bad.yaml", head + entries), status=2)
    assert result.err.startswith(f"error: bad.yaml:{line}: ")
    assert message in result.err
    assert result.out == ""
    assert stored_state(live) == before


def test_a_cycle_through_a_stored_service_is_refused_at_the_line_that_closes_it(live, app):
    app.run(a={"instances": 0, "depends_on": ["b"]}, b={"instances": 0})
    text = f"app: {app.name}\nservices:\n- {{name: b, command: x, depends_on: [a]}}"
    refusal = live.run("apply", live.write("closing.yaml", text), status=2).err
    assert refusal.startswith("error: closing.yaml:3: ")
    assert "cycle" in refusal


def test_only_the_first_25_problems_are_printed(live, app):
    file = live.write("many.json", {"services": [{"name": f"s{n}"} for n in range(100)]})
    lines = live.run("apply", file, status=2).err.splitlines()
    assert (len(lines), lines[-1]) == (26, "error: and 75 more problems")


def test_a_plan_shows_an_update_writes_nothing_and_is_refused_once_stale(live, app):
    v1, v2 = ({"environment": {"VERSION": version}} for version in ("v1", "v2"))
    app.run(web=v1 | {"instances": 3}, db={})
    before = stored_state(live), app.instances()

    file = app.file(web=v2 | {"instances": 4}, db={})
    plan = live.json("plan", file, "--out", "update.plan")
    assert Counter((a["service"], a["action"]) for a in plan["actions"]) == {
        ("web", "replace"): 3,
        ("web", "start"): 1,
    }
    assert {action["host"] for action in plan["actions"]} <= {"host-1", "host-2", "host-3"}
    assert outcomes(plan) == {"web": "changed", "db": "unchanged"}
    table = live.run("plan", file)
    format_names = [row[:3] for row in table.rows if row[:1] in (["replace"], ["start"])]
    assert format_names == [
        [a["action"], f"{app['web']}/{a['index']}", a["from"] or a["host"]] for a in plan["actions"]
    ]
    assert app["db"] not in table.out
    assert (stored_state(live), app.instances()) == before

    app.run(web={"environment": {"VERSION": "someone else's"}})
    before = stored_state(live)
    refusal = live.run("apply", "--plan", "update.plan", status=1)
    assert f"{app['web']} changed after this plan was made" in refusal.err
    assert stored_state(live) == before


def test_a_saved_plan_places_instances_as_shown_even_if_its_source_file_changes(live, app):
    app.run(web={"instances": 2, "memory": "1G"}, db={"memory": "3G"})
    web = {"instances": 4, "memory": "2G", "environment": {"VERSION": "v2"}}
    plan = live.json("plan", app.file(web=web, db={"memory": "3G"}), "--out", "fresh.plan")
    assert stat.S_IMODE((live.folder / "fresh.plan").stat().st_mode) == 0o600
    app.file(something={})
    live.run("restart", app["db"], "--wait")  # the plan does not touch it

    assert outcomes(live.json("apply", "--plan", "fresh.plan", "--wait")) == {"web": "changed"}
    keys = ("app", "service", "index", "host")
    assert [{key: row[key] for key in keys} for row in app.instances()] == [
        row for row in plan["placements"] if row["app"] == app.name
    ]


def test_a_saved_plan_prunes_only_what_it_showed(live, app):
    idle = {"instances": 0}
    app.run(web=idle, old=idle)
    live.run("plan", app.file(web=idle), "--prune", "--out", "prune.plan")
    app.run(newcomer=idle)
    assert outcomes(live.json("apply", "--plan", "prune.plan", "--wait")) == {"old": "removed"}
    assert sorted(app.services()) == ["newcomer", "web"]


def capture_listings(live):
    """Returns listings and snapshots of one state, or None if a host's load changed meanwhile."""
    listings = {command: live.json(command) for command in ("hosts", "ps", "services")}
    texts = {form: live.run("snapshot", "-o", form).out for form in ("table", "json")}
    return (listings, texts) if live.json("hosts") == listings["hosts"] else None


def test_a_live_snapshot_gives_the_same_plan_offline(live, app):
    app.run(web={"instances": 3, "memory": "1G"}, db={"memory": "4G", "strategy": "pack"})
    file = app.file(
        web={"instances": 5, "memory": "2G", "environment": {"V": "2"}}, huge={"memory": "1T"}
    )
    expected = live.json("plan", file, status=1)
    assert [row["service"] for row in expected["pending"]] == ["huge"]
    listings, texts = until(lambda: capture_listings(live))
    for form, text in texts.items():
        saved = live.write(f"snapshot-{form}", text)
        assert live.json("plan", file, "--cluster", saved, status=1) == expected
        for command, rows in listings.items():
            assert live.json(command, "--cluster", saved) == rows


def serviced_files(live, app, command):
    web = {"Name": "web", "Command": command, "Instances": {"Min": 1, "Max": 2}, "Launch": "auto"}
    tool = {"Name": "tool", "Command": "true", "Instances": {"Min": 1}, "Launch": "manual"}
    live.write(f"{app.name}/service.json", {"Name": app.name})
    live.write(f"{app.name}/web/service.json", web | {"Tags": ["x"], "PIDFile": "/pid"})
    live.write(f"{app.name}/tool/service.json", tool)
    template = {"ID": "", "Name": "t", "Services": [{"Name": app.name, "Services": [tool, web]}]}
    return app.name, live.write(f"{app.name}-template.json", template)


def test_serviceds_tree_and_template_go_through_plan_apply_and_convert(live, app):
    tree, template = serviced_files(live, app, "echo {{.Name}}-{{.InstanceID}}; exec sleep 600")
    for source in (tree, template):
        [action] = live.json("plan", source)["actions"]
        assert (action["action"], action["service"]) == ("start", "web")

    applied = live.run("apply", tree, "--wait", "-o", "json")
    assert outcomes(applied.json) == {"tool": "created", "web": "created"}
    assert applied.err.count("warning:") == 1
    assert "PIDFile" in applied.err
    assert app.services()["tool"]["state"] == "stopped"
    until(lambda: live.run("logs", app["web"]).out == "web-0\n")
    assert "max_instances is 2" in live.run("scale", app["web"], 3, status=2).err

    as_yaml = live.write("converted.yaml", live.run("convert", tree).out)
    as_json = live.write("converted.json", json.dumps(live.json("convert", template)))
    for source in (template, as_yaml, as_json):
        assert set(outcomes(live.json("apply", source)).values()) == {"unchanged"}


def test_an_unexpanded_command_is_planned_but_not_applied(live, app):
    tree, _ = serviced_files(live, app, "run {{mystery .}}")
    assert "1 to start" in live.run("plan", tree, "--out", "unexpanded.plan").out
    refusal = live.run("apply", tree, status=2).err
    assert f"error: {tree}/web/service.json: service web: its command holds" in refusal
    refusal = live.run("apply", "--plan", "unexpanded.plan", status=2).err
    assert refusal.startswith("error: unexpanded.plan: service web: its command holds")
    assert not app.services()


def test_a_wait_ends_when_a_one_shot_completes_or_an_instance_is_left_down(live, app):
    job = {"command": "true", "healthcheck": None, "one_shot": True}
    live.run("apply", app.file(job=job), "--wait")
    down = {
        "command": "exit 3",
        # Otherwise it could count as ready for the moment that it runs.
        "healthcheck": {"test": "false"},
        "restart_policy": {"condition": "none"},
    }
    run = live.run("apply", app.file(job=job, down=down), "--wait", status=1)
    assert "down/0: exited with code 3, and its restart condition is none" in run.err
    assert "not done after" not in run.err
    assert sorted(row["state"] for row in app.instances()) == ["completed", "exited"]
