"""Each host name in Traefik's rules has one app."""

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


def routed(app, rule=WWW, name="web"):
    return {
        "app": app,
        "name": name,
        "ports": [80],
        "labels": {"traefik.http.routers.r.rule": rule},
    }


def applied(snapshot, *services, prune=False):
    return snapshot_after(snapshot, edits_for_apply(snapshot, definitions(*services), prune, 0))


def stored_unchecked(*services):
    """As the previous release would have."""
    snapshot = cluster("a")
    for edit in edits_for_apply(snapshot, definitions(*services), False, 0):
        snapshot.set_service(edit.after)
    return snapshot


def routers(snapshot, wanted=EVERYTHING):
    found = endpoints.find_published(Views(snapshot), wanted)
    return endpoints.traefik_configuration(snapshot, found).get("http", {}).get("routers", {})


@pytest.mark.parametrize("rule", [WWW, "Host(`other`) || host(`WWW.Example.`) && Path(`/x`)"])
def test_a_second_app_is_refused(rule):
    snapshot = applied(cluster("a"), routed("shop"))
    with pytest.raises(
        BadInput, match=r"www\.example is already routed to shop\.web.*grant set blog"
    ):
        applied(snapshot, routed("blog", rule))
    assert len(routers(applied(snapshot, routed("shop", rule, "api")))) == 2


def test_a_name_can_pass_to_another_app_in_one_apply_but_not_to_two():
    snapshot = applied(cluster("a"), routed("shop"))
    moved = applied(snapshot, routed("blog"), routed("shop", "Host(`new`)"))
    assert routers(moved)["blog.web.r"]["rule"] == WWW
    with pytest.raises(BadInput, match="already routed"):
        applied(cluster("a"), routed("shop"), routed("blog"))
    with pytest.raises(BadInput, match="already routed"):
        snapshot_after(moved, [edit_for_rollback(moved, moved.services["shop.web"], None, 0)])


def test_of_a_stored_clash_only_the_oldest_is_served_and_the_other_is_told():
    snapshot = stored_unchecked(routed("blog", "Host(`b`)", "old"), routed("shop"), routed("blog"))
    assert list(routers(snapshot)) == ["blog.old.r", "shop.web.r"]
    assert list(routers(snapshot, Selection(within=("blog",)))) == ["blog.old.r"]
    edits = edits_for_apply(snapshot, definitions(routed("blog")), False, 0)
    [warning] = find_warnings(snapshot_after(snapshot, edits), edits)
    assert "no router for host name www.example, which belongs to shop.web" in warning
    with pytest.raises(BadInput, match="already routed"):
        applied(snapshot, routed("blog", WWW, "old"))


def test_a_stored_clash_is_served_until_a_grant_can_be_stored():
    snapshot = stored_unchecked(routed("shop"), routed("blog"))
    snapshot.format = 1
    assert list(routers(snapshot)) == ["blog.web.r", "shop.web.r"]


def test_a_grant_lets_an_app_share_a_name_without_taking_it():
    snapshot = applied(cluster("a"), routed("blog", "Host(`b`)"), routed("shop"))
    snapshot.grants["blog"] = Grant("blog", shared_domains=("*.Example",))
    snapshot = applied(snapshot, routed("blog", f"{WWW} && PathPrefix(`/blog`)"))
    assert list(routers(snapshot)) == ["blog.web.r", "shop.web.r"]
    with pytest.raises(BadInput, match="already routed"):
        applied(snapshot, routed("third"))


def test_a_rule_for_any_host_is_kept_off_other_apps_names_and_keeps_its_rank():
    anywhere = "PathPrefix(`/`)"
    snapshot = applied(
        cluster("a"), routed("shop"), routed("shop", anywhere, "rest"), routed("blog", anywhere)
    )
    found = routers(snapshot)
    assert found["shop.rest.r"] == {"rule": anywhere, "service": "shop.rest.r"}
    assert found["blog.web.r"]["rule"] == rf"({anywhere}) && !HostRegexp(`(?i)^(www\.example)\.?$`)"
    assert found["blog.web.r"]["priority"] == len(anywhere)
    assert routers(snapshot, Selection(within=("blog",)))["blog.web.r"]["rule"] == anywhere
