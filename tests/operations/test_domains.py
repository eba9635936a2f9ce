"""Tests that each host name in Traefik's rules belongs to one app."""

import pytest

from serviced_sched.model.access import Grant
from serviced_sched.model.errors import BadInput
from serviced_sched.operations import endpoints
from serviced_sched.operations.edits import edit_for_rollback, edits_for_apply, snapshot_after
from serviced_sched.operations.listings.query import EVERYTHING, Selection
from serviced_sched.operations.listings.views import Views
from serviced_sched.operations.warnings import find_warnings
from tests.support.builders import cluster, definitions

WWW = "Host(`www.example`)"


def routed_service(app, rule=WWW, name="web"):
    return {
        "app": app,
        "name": name,
        "ports": [80],
        "labels": {"traefik.http.routers.r.rule": rule},
    }


def after_apply(snapshot, *services, prune=False):
    return snapshot_after(snapshot, edits_for_apply(snapshot, definitions(*services), prune, 0))


def stored_unchecked(*services):
    """Stores the services without checking for conflicts, as the previous release did."""
    snapshot = cluster("a")
    for edit in edits_for_apply(snapshot, definitions(*services), False, 0):
        snapshot.set_service(edit.after)
    return snapshot


def routers(snapshot, wanted=EVERYTHING):
    found = endpoints.find_published(Views(snapshot), wanted)
    return endpoints.traefik_configuration(snapshot, found).get("http", {}).get("routers", {})


@pytest.mark.parametrize("rule", [WWW, "Host(`other`) || host(`WWW.Example.`) && Path(`/x`)"])
def test_a_second_app_is_refused(rule):
    snapshot = after_apply(cluster("a"), routed_service("shop"))
    with pytest.raises(
        BadInput, match=r"www\.example is already routed to shop\.web.*grant set blog"
    ):
        after_apply(snapshot, routed_service("blog", rule))
    assert len(routers(after_apply(snapshot, routed_service("shop", rule, "api")))) == 2


def test_a_name_can_pass_to_another_app_in_one_apply_but_not_to_two():
    snapshot = after_apply(cluster("a"), routed_service("shop"))
    moved = after_apply(snapshot, routed_service("blog"), routed_service("shop", "Host(`new`)"))
    assert routers(moved)["blog.web.r"]["rule"] == WWW
    with pytest.raises(BadInput, match="already routed"):
        after_apply(cluster("a"), routed_service("shop"), routed_service("blog"))
    with pytest.raises(BadInput, match="already routed"):
        snapshot_after(moved, [edit_for_rollback(moved, moved.services["shop.web"], None, 0)])


def test_in_a_stored_conflict_the_oldest_service_is_served_and_the_other_gets_a_warning():
    snapshot = stored_unchecked(
        routed_service("blog", "Host(`b`)", "old"), routed_service("shop"), routed_service("blog")
    )
    assert list(routers(snapshot)) == ["blog.old.r", "shop.web.r"]
    assert list(routers(snapshot, Selection(within=("blog",)))) == ["blog.old.r"]
    edits = edits_for_apply(snapshot, definitions(routed_service("blog")), False, 0)
    [warning] = find_warnings(snapshot_after(snapshot, edits), edits)
    assert "no router for host name www.example, which belongs to shop.web" in warning
    with pytest.raises(BadInput, match="already routed"):
        after_apply(snapshot, routed_service("blog", WWW, "old"))


def test_both_sides_of_a_stored_conflict_are_served_until_the_format_allows_grants():
    snapshot = stored_unchecked(routed_service("shop"), routed_service("blog"))
    snapshot.format = 1
    assert list(routers(snapshot)) == ["blog.web.r", "shop.web.r"]


def test_a_grant_lets_an_app_share_a_name_without_taking_it():
    snapshot = after_apply(
        cluster("a"), routed_service("blog", "Host(`b`)"), routed_service("shop")
    )
    snapshot.grants["blog"] = Grant("blog", shared_domains=("*.Example",))
    snapshot = after_apply(snapshot, routed_service("blog", f"{WWW} && PathPrefix(`/blog`)"))
    assert list(routers(snapshot)) == ["blog.web.r", "shop.web.r"]
    with pytest.raises(BadInput, match="already routed"):
        after_apply(snapshot, routed_service("third"))


def test_a_rule_for_any_host_excludes_other_apps_names_and_keeps_its_priority():
    anywhere = "PathPrefix(`/`)"
    snapshot = after_apply(
        cluster("a"),
        routed_service("shop"),
        routed_service("shop", anywhere, "rest"),
        routed_service("blog", anywhere),
    )
    found = routers(snapshot)
    assert found["shop.rest.r"] == {"rule": anywhere, "service": "shop.rest.r"}
    assert found["blog.web.r"]["rule"] == rf"({anywhere}) && !HostRegexp(`(?i)^(www\.example)\.?$`)"
    assert found["blog.web.r"]["priority"] == len(anywhere)
    assert routers(snapshot, Selection(within=("blog",)))["blog.web.r"]["rule"] == anywhere
