"""`rollback --app`, with the real leader and workers on a virtual clock."""

import math
import random

import pytest
from msgspec.structs import replace

from serviced_sched.model.access import Token
from serviced_sched.model.errors import BadInput, Blocked, Forbidden, NotFound, Stale
from serviced_sched.model.secret import SealedSecret
from serviced_sched.operations import app_history
from serviced_sched.operations.app_rollback import (
    AppHistoryRequest,
    AppRollbackRequest,
    rollback_app,
)
from serviced_sched.operations.app_rollback import app_history as list_applies
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Put
from tests.support.builders import definitions
from tests.support.operations import Commands
from tests.support.simulation import Simulation

SWEPT = 700  # By then the leader has deleted every record that nothing needs.


@pytest.fixture
def sim(tmp_path):
    simulation = Simulation(tmp_path)
    yield simulation
    simulation.database.close()


def service(name, version=1, **keys):
    return {"name": name, "image": f"{name}:{version}", "update_config": {"monitor": 0}} | keys


def deploy(sim, *services, prune=True, seconds=20):
    sim.apply(*services, app="shop", prune=prune)
    sim.run(seconds, tick=2)


def undo(sim, to=None, token=None, seconds=20, **options):
    arguments = [token] if token else []
    answer = sim.operator.run(rollback_app, AppRollbackRequest("shop", to, **options), *arguments)
    sim.run(seconds, tick=2)
    return answer


def outcomes(answer):
    return {row["service"]: row["change"] for row in answer["changes"]}


def running(sim):
    names = {row["service"] for row in sim.ps()}
    return sorted(image for name in names for image in sim.images(name))


def token(sim, role, *apps):
    sim.operator.store([made := Token("0" * 64, role + "".join(apps), role, apps)])
    return made


def test_changed_services_go_back_added_ones_go_removed_ones_return_and_the_rest_stay(sim):
    same, pruned = service("same"), service("pruned", instances=2)
    deploy(sim, service("web", instances=2), service("count"), same, pruned)
    sim.apply(service("web"), app="other")
    sim.operator.scale("same", 2)
    sim.run(5)
    before, untouched = running(sim), sim.containers("same")
    new = service("new", volumes=["data:/data"])
    deploy(sim, service("web", 2, instances=3), service("count", instances=3), same, new)
    sim.run(SWEPT, tick=50)
    commits = sim.store.read(["meta/intents"])["meta/intents"].version
    answer = undo(sim, seconds=0)
    assert sim.store.read(["meta/intents"])["meta/intents"].version == commits + 1
    assert outcomes(answer) == {
        "web": "changed",
        "count": "changed",
        "new": "removed",
        "pruned": "created",
    }
    sim.run(30, tick=2)
    assert (running(sim), sim.containers("same")) == (before, untouched)
    assert any(("shop", "data") in runtime.stored for runtime in sim.runtimes.values())


@pytest.mark.full
def test_a_count_that_was_set_by_scale_stays_and_so_does_a_removal(sim):
    deploy(sim, service("a", instances=1), service("b", instances=1), service("c"))
    deploy(sim, service("a", 2, instances=1), service("b", 2, instances=2), service("c", 2))
    for name in "ab":
        sim.operator.scale(name, 3)
    sim.operator.command("remove", ["c"])
    answer = undo(sim, seconds=40)
    assert running(sim) == ["a:1"] * 3 + ["b:1"] * 3
    assert [warning.split()[:2] for warning in answer["warnings"][:2]] == [
        ["shop.b", "keeps"],
        ["shop.c", "stays"],
    ]


@pytest.mark.full
def test_a_service_that_was_removed_and_applied_again_goes_back_too(sim):
    for version in (1, 2):
        deploy(sim, service("web", version))
    sim.operator.command("remove", ["web"])
    deploy(sim, service("web", 3))
    assert (outcomes(undo(sim, to=1)), running(sim)) == ({"web": "changed"}, ["web:1"])


def test_a_service_that_has_rolled_back_by_itself_goes_no_further(sim):
    sim.behave("web:3", exits_after=0.1, exit_code=1, healthy_after=math.inf)
    policy = {"update_config": {"monitor": 0, "failure_action": "rollback"}}
    for version in (1, 2):
        deploy(sim, service("web", version, instances=1, **policy), service("api", version))
    deploy(sim, service("web", 3, instances=2, **policy), service("api", 3), seconds=40)
    assert running(sim) == ["api:3", "web:2", "web:2"]
    version = sim.services()["web"]["version"]
    undo(sim)
    assert (running(sim), sim.services()["web"]["version"]) == (["api:2", "web:2"], version)

    deploy(sim, service("web", 3, **policy), service("api", 2), seconds=40)
    assert outcomes(undo(sim)) == {"web": "unchanged"}
    assert running(sim) == ["api:2", "web:2"]
    undo(sim)
    assert running(sim) == ["api:1", "web:1"]


def test_repeating_goes_further_back_but_never_removes_the_app_and_to_can_be_repeated(sim):
    for version in (1, 2, 3, 3):
        deploy(sim, service("web", version))
    assert [(undo(sim)["restores"], running(sim)) for _ in "12"] == [(2, ["web:2"]), (1, ["web:1"])]
    with pytest.raises(Blocked, match="apply 1 created app shop"):
        undo(sim)
    for _ in range(3):
        undo(sim, to=3)
    assert running(sim) == ["web:3"]
    rows = sim.operator.run(list_applies, AppHistoryRequest("shop"))
    assert [row["restores"] for row in rows] == [None, None, None, 2, 1, 3]
    assert [row["number"] for row in rows if row["current"]] == [3]


@pytest.mark.full
def test_it_outlasts_a_services_own_history_but_only_ten_applies_are_kept(sim):
    for version in (1, 2):
        deploy(sim, service("web", version), seconds=4)
    deploy(sim, service("web", 3), seconds=4)
    for _ in range(12):
        sim.operator.rollback("web", sim.services()["web"]["version"] - 1)
    sim.run(SWEPT, tick=50)
    undo(sim, to=1)
    assert running(sim) == ["web:1"]
    for version in range(4, 14):
        deploy(sim, service("web", version), seconds=0)
    with pytest.raises(NotFound, match="apply 4 to 14, and not to 3"):
        undo(sim, to=3)
    undo(sim, to=4)
    assert running(sim) == ["web:1"]
    with pytest.raises(BadInput, match="as far back"):
        undo(sim)


@pytest.mark.parametrize("names", [["pg"], ["pg", "postgres"]])
@pytest.mark.parametrize("seconds", [0, 20], ids=["before it has the data", "after"])
@pytest.mark.full
def test_a_renamed_service_gets_its_name_back_with_its_data(sim, names, seconds):
    def database(name):
        return service(name, image="postgres", instances=2)

    def mounts(name):
        return {host: runtime.mounts(name) for host, runtime in sim.runtimes.items()}

    sim.behave("postgres", volumes=("/var/lib/data",))
    deploy(sim, database("db"))
    before = mounts("db")
    assert len({mount["/var/lib/data"] for each in before.values() for mount in each}) == 2
    for name in names:
        deploy(sim, database(name), seconds=seconds if name == names[-1] else 20)
    undo(sim, to=1)
    assert (mounts("db"), list(sim.services())) == (before, ["db"])


@pytest.mark.full
def test_a_stopped_service_returns_stopped_even_if_the_whole_app_was_pruned(sim):
    deploy(sim, service("web"), service("off"))
    sim.operator.command("stop", ["off"])
    sim.apply(apps=["shop"], prune=True)
    sim.run(SWEPT, tick=50)
    undo(sim)
    assert (running(sim), sim.services()["off"]["state"]) == (["web:1"], "stopped")
    sim.operator.command("remove", [], "shop")
    sim.run(8 * 86400, tick=86400)
    sim.run(SWEPT, tick=50)
    assert (sim.snapshot().applies, dict(sim.snapshot().tasks)) == ({}, {})


def test_an_app_is_not_returned_to_what_its_operator_may_not_run(sim):
    deploy(sim, service("web", privileged=True), service("api"))
    deploy(sim, service("web", 2), service("api", 2))
    with pytest.raises(Forbidden, match="privileged"):
        undo(sim, token=token(sim, "operator", "shop"))
    for stranger in (token(sim, "operator", "other"), token(sim, "viewer")):
        with pytest.raises(Forbidden):
            undo(sim, token=stranger)
    plan = undo(sim, token=token(sim, "viewer", "shop"), dry_run=True)
    assert ("would be refused" in plan["warnings"][0], len(plan["actions"])) == (True, 2)
    assert running(sim) == ["api:2", "web:2"]


@pytest.mark.full
def test_a_previewed_rollback_is_refused_after_another_apply(sim):
    for version in (1, 2):
        deploy(sim, service("web", version))
    plan = undo(sim, dry_run=True)
    deploy(sim, service("web", 3))
    with pytest.raises(Stale):
        undo(sim, expect=plan["expect"])


def test_a_missing_secret_stops_it_and_a_newer_one_is_a_warning(sim):
    sealed = SealedSecret("shop", "key", b"", "", sim.now, sim.now)
    sim.operator.store([sealed])
    deploy(sim, service("web", secrets=["key"]))
    deploy(sim, service("web", 2))
    sim.operator.store([], ["secrets/shop.key"])
    with pytest.raises(Blocked, match=r"secret set shop\.key"):
        undo(sim)
    sim.operator.store([replace(sealed, updated=sim.now)])
    assert "has been set since" in undo(sim)["warnings"][0]


@pytest.mark.full
def test_an_apply_that_repairs_a_record_is_not_taken_to_have_added_the_service(sim):
    deploy(sim, service("web"), service("api"))
    key = "services/shop.web"
    sim.store.commit([Put(key, b"{", sim.store.read([key])[key].version)])
    restarted = Commands(sim.store, StoreCache(sim.store, sim.clock, lambda: None), sim.clock)
    restarted.apply(definitions(service("web"), service("api", 2), app="shop"))
    assert outcomes(undo(sim)) == {"api": "changed"}


@pytest.mark.full
def test_an_apply_that_is_too_large_to_record_is_stored_but_is_not_half_undone(sim, monkeypatch):
    deploy(sim, service("web"))
    monkeypatch.setattr(app_history, "_MAX_HISTORY_BYTES", 100)
    deploy(sim, service("web", 2))
    with pytest.raises(Blocked, match="too many services"):
        undo(sim)
    assert running(sim) == ["web:2"]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.full
def test_any_kept_apply_can_be_returned_to_from_any_other(sim, seed):
    def state():
        live = (s for s in sim.snapshot().services.values() if s.state != "removed")
        return {s.name: (s.task.image, s.instances) for s in live}

    draw, states = random.Random(seed), {0: {}}
    for _ in range(25):
        last = max(states)
        if last and draw.random() < 0.4:
            target = draw.choice([number for number in states if number >= last - 10])
            undo(sim, to=target, seconds=0)
            assert state() == states[target]
        else:
            names = draw.sample("abcd", draw.randint(1, 3))
            counts = [*range(3), "per-host"]
            services = (
                service(n, draw.randint(1, 2), instances=draw.choice(counts)) for n in names
            )
            deploy(sim, *services, prune=draw.random() < 0.5, seconds=draw.choice([0, 4]))
        states[sim.snapshot().applies["shop"].applies[-1].number] = state()
