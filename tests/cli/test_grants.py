import pytest

from tests.support.local import IDLE

SNAPSHOT = """
app: shop
services: [{name: web, image: nginx, instances: 2, cpu: 0.5, memory: 1G}]
hosts: [{name: a, cores: 4, memory: 8G}]
placements: [{service: web, host: a}]
grants: [{app: "*", hosts: [a], networks: [edge-*], quota: {memory: 4G}}]
"""


def test_a_snapshot_lists_each_apps_use_against_its_quota(machine):
    format_names = machine.run("grant", "list", "--cluster", machine.write("c.yaml", SNAPSHOT))
    assert format_names.rows[1:] == [
        ["*", "any", "a", "any", "-", "-/4G", "-", "edge-*"],
        ["shop", "*", "any", "a", "any", "0.5", "1G/4G", "1", "edge-*"],
    ]


def test_a_grant_is_changed_part_by_part(live, app):
    first = live.run("grant", "set", app.name, "--host", "nosuch-*", "--cpu", 2, "--instances", 0)
    assert "no host matches nosuch-*" in first.err
    row = live.json("grant", "set", app.name, "--unset", "host", "--allow", "process")
    assert (row["hosts"], row["privileges"]) == (None, ["process"])
    assert row["quota"] == {"cpu": 2, "memory": None, "instances": 0}
    assert live.json("grant", "set", app.name, "--network", "edge-*")["networks"] == ["edge-*"]
    assert live.json("grant", "set", app.name, "--unset", "network")["networks"] == []
    shared = live.json("grant", "set", app.name, "--shared-domain", "*.example")["shared_domains"]
    assert shared == ["*.example"]
    assert live.json("grant", "set", app.name, "--unset", "shared-domain")["shared_domains"] == []
    file = live.write("g.json", {"app": app.name, "services": [{"name": "web"} | IDLE]})
    assert "over its quota of 0 instances" in live.run("apply", file).err
    live.run("grant", "remove", app.name)
    assert app.name not in [row["app"] for row in live.json("grant")]
    assert "no grant of its own" in live.run("grant", "remove", app.name, status=2).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "say what to set"),
        (["--allow", "proces"], "did you mean process?"),
        (["--host", "a,b"], "not one name or glob"),
        (["--memory", "lots"], "memory"),
        (["--cpu", "1", "--unset", "cpu"], "contradict"),
    ],
)
def test_a_mistake_stores_nothing(live, options, message):
    assert message in live.run("grant", "set", "*", *options, status=2).err
    assert live.json("grant") == []
