"""The Python client against a real agent. `tests/client` has the tests that need none."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from serviced_sched.client import BadInput, Client, Denied, NotFound, Stale, Unreachable
from tests.support.local import IDLE
from tests.support.waiting import until

MANUAL = Path(__file__).parents[2] / "docs" / "api.md"


def test_a_service_is_driven_from_apply_to_removal(client):
    web = IDLE | {"name": "web", "command": "echo one; echo two; exec sleep 600"}
    cursor = client.events()["cursor"]
    client.apply({"app": "py", "services": [web]})
    client.scale("py.web", 2)
    until(lambda: client.services("web", app="py")[0]["ready"] == 2)
    for row in client.instances(app="py"):
        until(lambda id=row["id"]: b"".join(client.logs(id, tail=1)) == b"two\n")
    client.command("remove", "py.web")
    kinds = [e["kind"] for e in client.events(cursor)["events"] if e["app"] == "py"]
    assert [kind for kind in kinds if kind in ("apply", "scale", "remove")] == [
        "apply",
        "scale",
        "remove",
    ]


def test_each_kind_of_error_has_its_own_exception(cluster, client):
    with pytest.raises(BadInput) as caught:
        client.apply({"services": [{"name": "a", "memroy": 1}, {"name": "b", "cpu": "lots"}]})
    assert [p.where for p in caught.value.problems] == ["services[0].memroy", "services[1].cpu"]
    with pytest.raises(NotFound, match="no service named 'nothing'"):
        client.scale("nothing", 1)
    with pytest.raises(NotFound):
        list(client.logs("host-1-999999"))
    with pytest.raises(BadInput, match="verb"):
        client.command("explode", "web")
    with pytest.raises(Stale):
        client.apply({}, expect={"default.web": "absent"})
    with Client(cluster.server, "wrong") as unauthorised, pytest.raises(Denied):
        unauthorised.hosts()
    with (
        Client(cluster.deaf_address, "any") as absent,
        pytest.raises(Unreachable, match="no agent"),
    ):
        absent.hosts()


def test_the_manuals_example_runs(cluster):
    [example] = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    result = subprocess.run(
        [sys.executable, "-c", example], env=cluster.env, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert len(cluster.client.instances("shop.clock")) == 3
    cluster.client.command("remove", app="shop")
