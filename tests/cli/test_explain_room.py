import json

import pytest

from serviced_sched.cli.commands.explain import _print_explanation
from tests.support.local import Machine


@pytest.fixture
def run(tmp_path):
    with Machine(tmp_path) as machine:

        def run(*command, status, pinned=False, **pool):
            homes = {"x": "a", "y": "b"}
            small = [
                {"name": n, "memory": "2G"} | ({"host": h} if pinned else {})
                for n, h in homes.items()
            ]
            document = {
                "pools": [{"name": "default"} | pool],
                "hosts": [{"name": name, "cores": 4, "memory": "4G"} for name in "ab"],
                "services": [*small, {"name": "big", "memory": "3G", "priority": 1}],
                "placements": [{"service": name, "host": home} for name, home in homes.items()],
            }
            file = machine.write("cluster.json", document)
            return machine.run(*command, "--cluster", file, status=status).out

        yield run


def test_explain_names_the_settings_that_would_make_room(run):
    out = run("explain", "big", status=1)
    assert "1 move would make room on a:\n  x/0 from a to b\nTo allow this, set `make_room" in out
    assert "would make room on a:\n  x/0 on a\nTo allow this, set `preempt: true`" in out


def test_explain_does_not_count_hidden_instances_as_none(run, capsys):
    report = json.loads(run("explain", "big", "-o", "json", status=1))
    report["make_room"]["moves"] = report["preempt"]["victims"] = []  # as a limited token gets it

    _print_explanation(report)

    out = capsys.readouterr().out
    assert "Moving other apps' instances would make room on a.\nTo allow this" in out
    assert "Stopping other apps' instances of lower priority would make room on a.\n" in out


def test_explain_says_why_nothing_can_move(run):
    out = run("explain", "big", status=1, pinned=True, make_room=True)
    assert "x/0 cannot move, as it is pinned to a" in out
    assert "y/0 cannot move, as it is pinned to b" in out


def test_where_the_pool_allows_them_the_moves_are_shown_as_planned(run):
    out = run("explain", "big", status=0, make_room=True)
    assert "x/0 from a to b" in out
    assert "To allow" not in out
    assert "to make room for default.big" in run("plan", status=0, make_room=True)
