"""What `recommend` prints. The answers are the real operations', on a stored history."""

import subprocess

import pytest

from serviced_sched.cli.target import Target
from serviced_sched.model.use_history import DAY, HOUR, Level, Span, UseHistory
from serviced_sched.operations import recommendations
from serviced_sched.operations.listings.query import Selection
from serviced_sched.operations.operation import ClusterView
from serviced_sched.operations.recommendations import RecommendRequest
from serviced_sched.store import layout
from serviced_sched.store.interface import Put
from tests.support.simulation import EPOCH, Simulation

M = 1024**2
FILE = """\
services:
  - {name: web, image: a, instances: 3, memory: 5G}  # a guess
  - {name: db, image: a, memory: 1G}
  - {name: new, image: a, memory: 1G}
"""


class SimulatedClient:
    apps = ()

    def __init__(self, sim):
        self.sim = sim

    def measured(self, name, memory, seconds=DAY):
        span = Span(int(EPOCH), seconds, Level(200, 200), Level(memory * M, memory * M), 0, 0)
        self.sim.store.commit(
            [Put(f"use/default.{name}", layout.encode(UseHistory((span,))), None)]
        )

    def whoami(self):
        return {"apps": self.apps}

    def recommend(self, *names, **options):
        return self._ask(recommendations.recommendations, names, **options)

    def recommended_hosts(self, *names, **options):
        return self._ask(recommendations.hosts, names, **options)

    def _ask(self, operation, names, app=None, min_history=None):
        request = RecommendRequest(Selection(names, app))
        request = request if min_history is None else request._replace(min_history=min_history)
        return operation(ClusterView(self.sim.snapshot(), EPOCH, cache=self.sim.cache), request)


@pytest.fixture
def client(machine, monkeypatch):
    sim = Simulation(machine.folder)
    sim.apply(
        {"name": "web", "image": "a", "instances": 3, "memory": "5G"},
        *({"name": name, "image": "a", "memory": "1G"} for name in ("db", "new")),
    )
    sim.run(1)
    machine.write("shop.yaml", FILE)
    client = SimulatedClient(sim)
    client.measured("db", 100, HOUR)
    monkeypatch.setattr(Target, "connect", lambda _: client)
    yield client
    sim.database.close()


def test_the_table_ends_with_the_hosts_unless_the_token_is_limited(machine, client):
    client.measured("web", 400)
    lines = [" ".join(words) for words in machine.run("recommend").rows]
    assert lines[1:] == [
        "db 60m 0.2 0 0.21 100M 1G 105M provisional until it has 12h of history",
        "new 0s ? 0 ? ? 1G ? not measured yet",
        "web 24h 0.2 0 0.21 400M 5G 420M",
        "",
        "The proposals would free 2 hosts.",
        "Hosts in use: 3. After `rebalance --consolidate`: 3 with the present reservations, "
        "1 with the proposals.",
    ]
    client.apps = ("default",)
    assert len(machine.run("recommend").rows) == 4


@pytest.mark.parametrize(
    ("memory", "words"),
    [(7000, ["need 1 more host", "1 new host"]), (9000, ["not all fit", "3 instances would be"])],
)
def test_larger_proposals_say_what_is_missing(machine, client, memory, words):
    client.measured("web", memory)
    out = machine.run("recommend", "--count-hosts").out
    assert all(each in out for each in words), out


def test_the_patch_leaves_out_what_is_provisional(machine, client):
    client.measured("web", 400)
    result = machine.run("recommend", "--patch", "shop.yaml")
    assert "default.db: provisional" in result.err
    subprocess.run(["git", "apply"], input=result.out, text=True, cwd=machine.folder, check=True)
    patched = FILE.replace("memory: 5G", "cpu: 0.21, memory: 420M")
    assert (machine.folder / "shop.yaml").read_text() == patched
    again = machine.run("recommend", "--patch", "shop.yaml")
    assert (again.out, "nothing to change" in again.err) == ("", True)
    assert (
        "105M" in machine.run("recommend", "db", "--patch", "shop.yaml", "--min-history", "1h").out
    )


def test_a_file_of_another_app_is_refused(machine, client):
    name = machine.write("other.yaml", f"app: other\n{FILE}")
    assert "other.web" in machine.run("recommend", "--patch", name, status=2).err
