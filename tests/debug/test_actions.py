"""Commands by name: a native file's `actions`, and serviced's `Actions` and `Commands`."""

import json

import pytest

from serviced_sched.client import BadInput, Forbidden, NotFound
from serviced_sched.formats.load import load_definitions

ACTIONS = {"greet": "echo hunter4 @{index} $COLOUR", "words": ["printf", "%s|", "$COLOUR"]}
KEYS = {"instances": 2, "templated": True, "environment": {"COLOUR": "red"}}


@pytest.fixture(scope="module")
def site(processes):
    processes.deploy("acting", actions=ACTIONS, **KEYS)
    return processes


def test_an_action_runs_with_further_arguments(site):
    client = site.admin
    assert client.exec("acting", action="greet", index=1).stdout == b"hunter4 1 red\n"
    assert (
        client.exec("acting", ["a; b", "$X"], action="greet").stdout == b"hunter4 0 red a; b $X\n"
    )
    assert client.exec("acting", ["a b"], action="words").stdout == b"$COLOUR|a b|"
    assert site.events("exec")[-1]["message"] == "ran action words"
    with pytest.raises(NotFound, match="no action named 'gret'; it has greet, words"):
        client.exec("acting", action="gret")


def test_viewers_see_only_the_names_of_actions(site):
    snapshot = site.token("viewer").snapshot()
    [entry] = [each for each in snapshot["services"] if each["name"] == "acting"]
    assert (sorted(entry["actions"]), "hunter4" in json.dumps(snapshot)) == (sorted(ACTIONS), False)
    with pytest.raises(BadInput, match="placeholders"):
        site.define("copy", actions=entry["actions"])


def test_changing_an_action_replaces_nothing_and_needs_the_services_privileges(site):
    [entry] = [each for each in site.admin.snapshot()["services"] if each["name"] == "acting"]
    document = {"services": [entry | {"actions": ACTIONS | {"more": "true"}}]}
    with pytest.raises(Forbidden, match="needs process"):
        site.token("operator", "shop").apply(document)
    plan = site.admin.plan(document)
    assert (plan["changes"][0]["fields"], plan["actions"]) == (["actions"], [])


@pytest.mark.parametrize("actions", [{"a": ""}, {"a": None}, {"a": []}, {"a b": "true"}, ["true"]])
def test_a_bad_action_is_refused(site, actions):
    with pytest.raises(BadInput, match=r"services\[0\]\.actions"):
        site.define("bad", actions=actions)


def test_serviceds_actions_and_commands_become_actions(tmp_path):
    definition = {
        "Name": "zope",
        "Command": "serve",
        "Instances": {"Min": 1},
        "Actions": {"debug": "{{.Name}} debug {{.InstanceID}}", "odd": "show {{.ID}}"},
        "Commands": {
            "debug": {"Command": "debugger", "CommitOnSuccess": False, "Description": "Debugs"},
            "install": {"Command": "install", "CommitOnSuccess": True},
        },
        "Runs": {"help": "help.sh", "install": "install"},
    }
    (path := tmp_path / "zope.json").write_text(json.dumps(definition))
    definitions, [warning] = load_definitions([path])
    expected = {"debug": "zope debug @{index}", "run-debug": "debugger", "help": "help.sh"}
    assert definitions.services[0].actions == expected
    assert warning.splitlines()[1:] == [
        "  commands left out, as CommitOnSuccess would change the image: install in zope",
        "  actions left out, for their name or a template form: odd in zope",
    ]
