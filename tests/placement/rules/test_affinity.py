import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.model.service import Affinity
from serviced_sched.model.task import Task
from tests.support.builders import G, cluster, host, reasons, redefine, service, spread, where

ZONED = [host(name, labels={"zone": name[0]}) for name in ("x1", "x2", "y1", "y2")]


def outcome(*arguments, **keywords):
    return preview(cluster(*arguments, **keywords), 0).outcome


def terms_for(name="", **fields):
    return (Affinity(name, **fields),)


@pytest.mark.parametrize(("first", "second"), [("web", "db"), ("db", "web")])
def test_anti_affinity_holds_whichever_came_first(first, second):
    services = [service("web", anti_affinity=terms_for("db")), service("db")]
    result = outcome("a", services, {first: "a"})
    owner = "its" if second == "web" else "default.web's"
    assert reasons(result, second) == {0: f"a has default.{first}, against {owner} anti-affinity"}


def test_anti_affinity_to_a_tag_keeps_one_per_zone_and_refuses_hosts_with_no_zone():
    web = service("web", 3, tags=("front",), anti_affinity=terms_for(tag="front", per="zone"))
    result = outcome(ZONED, [web])
    assert where(result, "web") == {0: "x1", 1: "y1"}
    assert "is in zone x, which has default.web" in reasons(result, "web")[2]
    assert where(outcome([*ZONED, host("z")], [web]), "web") == {0: "x1", 1: "y1"}


def test_a_host_without_the_label_is_refused_to_both_sides_of_a_hard_anti_affinity():
    services = [service("web", anti_affinity=terms_for("db", per="zone")), service("db")]
    result = outcome("z", services)
    assert reasons(result, "web") == {0: "z has no label zone, which its anti-affinity needs"}
    assert "which default.web's anti-affinity needs" in reasons(result, "db")[0]
    soft = service("web", 2, anti_affinity=terms_for("web", per="zone", soft=True))
    assert where(outcome("z", [soft]), "web") == {0: "z", 1: "z"}


def test_soft_terms_outrank_the_strategy_and_give_way_when_hosts_are_full():
    near = service("near", 2, memory=4 * G, affinity=terms_for("db", soft=True))
    assert where(outcome("ab", [service("db"), near], {"db": "b"}), "near") == {0: "b", 1: "a"}
    far = service("far", 3, memory=4 * G, strategy="pack", anti_affinity=terms_for("db", soft=True))
    assert spread(outcome("ab", [service("db"), far], {"db": "a"}), "far") == {"b": 2, "a": 1}


def test_an_instance_waits_for_the_service_that_its_affinity_names():
    result = outcome("a", [service("web", affinity=terms_for("db")), service("db", 0)])
    assert reasons(result, "web") == {0: "a has no instance of db, which its affinity needs"}


def test_a_pair_goes_where_both_fit_even_if_the_follower_is_listed_first():
    web = service("web", memory=3 * G, affinity=terms_for("db"))
    db = service("db", memory=3 * G, strategy="pack")
    result = outcome([host("a", memory=4 * G), host("b")], [web, db])
    assert where(result, "web") == where(result, "db") == {0: "b"}


def test_services_that_name_each_other_start_together():
    pair = [
        service("web", 2, affinity=terms_for("db")),
        service("db", 2, affinity=terms_for("web")),
    ]
    result = outcome("abc", pair)
    assert spread(result, "web") == spread(result, "db") == {"a": 2}


def test_a_soft_affinity_in_the_other_direction_does_not_relax_a_hard_one():
    db = service("db", memory=9 * G, affinity=terms_for("web", soft=True))
    assert where(outcome("a", [service("web", affinity=terms_for("db")), db]), "web") == {}


def test_a_group_starts_in_a_zone_even_if_a_member_runs_outside_every_zone():
    web = service("web", tags=("t",), affinity=terms_for(tag="t", per="zone"))
    result = outcome([*ZONED, host("z")], [service("db", tags=("t",)), web], {"db": "z"})
    assert where(result, "web") == {0: "x1"}


def test_a_target_is_placed_beside_a_follower_that_runs_without_it():
    services = [service("web", affinity=terms_for("db")), service("db")]
    assert where(outcome("ab", services, {"web": "b"}), "db") == {0: "b"}


def test_a_target_that_cannot_join_a_lone_follower_is_still_updated_in_place():
    services = [service("web", memory=8 * G, affinity=terms_for("db")), service("db")]
    snapshot = cluster("ab", services, {"web": "b", "db": "a"})
    redefine(snapshot, "db", task=Task(image="db2"))
    assert [(a.kind, a.host) for a in preview(snapshot, 0).actions] == [("replace", "a")]
