import pytest

UNREACHABLE = {"state": "unreachable", "unreachable_since": 0}
SPLIT = {
    "time": 600,
    "hosts": [{"name": "a"} | UNREACHABLE, {"name": "b"} | UNREACHABLE, {"name": "c"}],
    "services": [{"name": "web", "instances": 2}, {"name": "db", "on_disconnect": "wait"}],
    "placements": [
        {"service": "web", "index": 0, "host": "a"},
        {"service": "web", "index": 1, "host": "b"},
        {"service": "db", "host": "a"},
    ],
}


@pytest.fixture
def split(machine):
    return "--cluster", machine.write("split.json", SPLIT)


def started(report):
    return [(action["service"], action["index"]) for action in report["actions"]]


def test_brake_status_and_hosts_all_show_the_brake(machine, split):
    reason = "2 of 3 hosts of pool default vanished at once"
    assert reason in machine.run("brake", *split, status=1).out
    assert reason in machine.run("status", *split).out
    assert "until `brake release`" in machine.run("hosts", *split).out


def test_brake_release_and_declare_dead_can_be_previewed(machine, split):
    released = machine.json("brake", "release", *split)
    assert started(released) == [("web", 0), ("web", 1)]
    assert "The brake would be released." in machine.run("brake", "release", *split).out
    assert "`declare-dead a`" in released["pending"][0]["reason"]
    assert ("db", 0) in started(machine.json("declare-dead", "a", *split))


def test_brake_release_and_declare_dead_change_nothing_in_a_healthy_cluster(live):
    assert live.run("brake").out == "The brake is off.\n"
    assert "Nothing was changed" in live.run("brake", "release").out
    name = live.client.hosts()[0]["name"]
    assert "its agent answers" in live.run("declare-dead", name, status=1).err
