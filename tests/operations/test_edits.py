"""Tests how apply, scale and other commands change services, and which changes are refused."""

import pytest

from serviced_sched.model.errors import BadInput, NotFound, Stale
from serviced_sched.model.task import Task, revision_of
from serviced_sched.operations.edits import (
    edit_for_command,
    edit_for_scale,
    edits_for_apply,
    find_targets,
    select_planned_edits,
    snapshot_after,
)
from serviced_sched.operations.service_lookup import find_service
from tests.support.builders import cluster, definitions, redefine, service


def after_apply(snapshot, *services, prune=False, **top):
    return snapshot_after(
        snapshot, edits_for_apply(snapshot, definitions(*services, **top), prune, 7)
    )


def outcomes(snapshot, *services, prune=False, **top):
    edits = edits_for_apply(snapshot, definitions(*services, **top), prune, 9)
    return {edit.subject: edit.outcome for edit in edits}


def test_a_revision_id_is_the_same_in_every_release():
    assert revision_of(Task(image="a")) == "a4db6e5b124155fd"
    assert revision_of(Task(image="a", stop_grace_period=10)) == "a4db6e5b124155fd"
    one, other = ({"A": "1", "B": "2"}, {"B": "2", "A": "1"})
    assert revision_of(Task(environment=one)) == revision_of(Task(environment=other))


def test_applying_again_changes_nothing():
    snapshot = after_apply(cluster("a"), {"name": "web"})
    assert outcomes(snapshot, {"name": "web"}) == {"default.web": "unchanged"}


def test_applying_keeps_the_run_state_and_the_live_count_unless_a_count_is_given():
    snapshot = cluster("a", [service("web", 5, state="stopped")])
    web = after_apply(snapshot, {"name": "web", "image": "v2"}).services["default.web"]
    assert (web.state, web.instances, web.task.image) == ("stopped", 5, "v2")
    assert (
        after_apply(snapshot, {"name": "web", "instances": 2}).services["default.web"].instances
        == 2
    )


def test_a_kept_count_is_brought_within_new_bounds():
    after = after_apply(cluster("a", [service("web", 5)]), {"name": "web", "max_instances": 3})
    assert after.services["default.web"].instances == 3


def test_applying_a_service_that_is_being_removed_creates_it_afresh():
    snapshot = cluster("a", [service("web", 5, state="removed")])
    web = after_apply(snapshot, {"name": "web"}).services["default.web"]
    assert (web.state, web.instances) == ("running", 1)


def test_pruning_touches_only_the_apps_in_the_files():
    snapshot = cluster("a", [service("old", app="shop"), service("old", app="blog")])
    assert outcomes(snapshot, {"name": "web"}, app="shop", prune=True) == {
        "shop.web": "created",
        "shop.old": "removed",
    }


@pytest.mark.parametrize(
    ("services", "message"),
    [
        (
            [{"name": n, "depends_on": [d]} for n, d in ("ab", "bc", "ca")],
            "service a: depends_on is a cycle: a -> b -> c -> a;",
        ),
        (
            [{"name": "api", "depends_on": ["dbb"]}, {"name": "db"}],
            "no service dbb; did you mean db",
        ),
        (
            [{"name": "api", "start_level": 1, "depends_on": ["db"]}, {"name": "db"}],
            "depends on db, whose start_level is later",
        ),
        ([{"name": "api", "strategy": "pakc"}], "did you mean pack"),
    ],
)
def test_what_could_never_start_is_refused(services, message):
    with pytest.raises(BadInput, match=message):
        after_apply(cluster("a"), *services)


def test_a_cycle_through_a_stored_service_is_refused():
    snapshot = cluster("a", [service("db"), service("api", depends_on=("db",))])
    with pytest.raises(BadInput, match="cycle"):
        after_apply(snapshot, {"name": "db", "depends_on": ["api"]})


def test_a_service_cannot_be_removed_while_another_depends_on_it():
    snapshot = cluster("a", [service("db"), service("api", depends_on=("db",))])
    with pytest.raises(BadInput, match="service api: it depends on db; remove both"):
        snapshot_after(snapshot, [edit_for_command("remove", snapshot.services["default.db"], 0)])


def test_scaling_obeys_the_bounds_but_may_always_go_to_zero():
    web = service("web", 2, min_instances=2, max_instances=3)
    assert [edit_for_scale(web, count).after.instances for count in (0, 3)] == [0, 3]
    for count, limit in ((1, "min_instances is 2"), (4, "max_instances is 3"), (-1, "not -1")):
        with pytest.raises(BadInput, match=limit):
            edit_for_scale(web, count)


def test_starting_an_app_skips_its_stopped_manual_services():
    snapshot = cluster(
        "a", [service("auto", state="stopped"), service("mail", launch="manual", state="stopped")]
    )
    assert [s.name for s in find_targets(snapshot, "start", [], "default")] == ["auto"]
    assert [s.name for s in find_targets(snapshot, "start", ["mail"], None)] == ["mail"]


def test_a_name_in_two_apps_must_be_qualified():
    snapshot = cluster("a", [service("web", app="shop"), service("web", app="blog")])
    assert find_service(snapshot, "shop.web").app == "shop"
    with pytest.raises(BadInput, match=r"say blog\.web or shop\.web"):
        find_service(snapshot, "web")
    with pytest.raises(NotFound, match="did you mean web"):
        find_service(snapshot, "wbe")


def test_a_saved_plan_is_stale_only_if_a_service_that_it_touches_has_changed():
    snapshot = after_apply(cluster("a"), {"name": "web"}, {"name": "db"})
    wanted = definitions({"name": "web", "image": "v2"}, {"name": "db"})
    web, _ = edits_for_apply(snapshot, wanted, False, 0)
    expected = {web.subject: web.expectation}

    redefine(snapshot, "db", priority=3)
    assert select_planned_edits(edits_for_apply(snapshot, wanted, False, 0), expected) == [web]
    redefine(snapshot, "web", instances=2)
    with pytest.raises(Stale, match=r"default\.web changed"):
        select_planned_edits(edits_for_apply(snapshot, wanted, False, 0), expected)
