"""Tests what an apply decides about shared networks and ingress ports."""

from itertools import permutations
from unittest.mock import Mock

import pytest

from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.write import snapshot_document, to_yaml
from serviced_sched.model.access import Grant, Token
from serviced_sched.model.errors import BadInput, Forbidden
from serviced_sched.model.network import HostNetwork
from serviced_sched.model.ports import fixed_ports
from serviced_sched.model.usage import Usage
from serviced_sched.operations.edits import (
    edit_for_command,
    edit_for_rollback,
    edits_for_apply,
    snapshot_after,
)
from serviced_sched.operations.permissions import check_writes
from serviced_sched.operations.visibility import AppFilter
from serviced_sched.operations.warnings import find_warnings
from tests.support.builders import cluster, definitions, host

NETWORK = HostNetwork("wireguard", "key", 4981)
INGRESS = {"target": 80, "published": 80, "mode": "ingress"}
TENANT = Token("", "t", "operator", ("shop",))


class StoredCluster:
    """Two hosts, with services stored but never placed. It caches usage like the store cache."""

    def __init__(self, network=NETWORK):
        self.snapshot = cluster([host(name, network=network) for name in "ab"])
        self.snapshot.cached_usage = Usage()

    def edits(self, app, name="web", **keys):
        return edits_for_apply(self.snapshot, definitions({"name": name} | keys, app=app), False, 0)

    def store(self, edits):
        self.snapshot = snapshot_after(self.snapshot, edits)
        self.warnings = find_warnings(self.snapshot, edits)
        return edits[0].outcome

    def apply(self, app, **keys):
        return self.store(self.edits(app, **keys))

    def command(self, verb, app):
        self.store([edit_for_command(verb, self.snapshot.services[f"{app}.web"], 0)])

    def group(self, app, name="web"):
        return self.snapshot.services[f"{app}.{name}"].task.group(app, name)


def external(name):
    return {"networks": {name: {"external": True}}}


@pytest.mark.parametrize("order", list(permutations(["my_proxy", "shop", "blog"])), ids="-".join)
def test_apps_join_another_apps_network_in_whatever_order_they_are_applied(order):
    files = {"my_proxy": {}} | dict.fromkeys(("shop", "blog"), external("my_proxy_default"))
    stored = StoredCluster()
    for app in order:
        stored.apply(app, **files[app])
    expected = "my_proxy.default" if order[0] == "my_proxy" else "@my_proxy_default"
    assert {stored.group(app).networks for app in files} == {(expected,)}
    assert [stored.apply(app, **files[app]) for app in files] == ["unchanged"] * 3


def test_apps_share_a_network_when_they_are_applied_together():
    stored = StoredCluster()
    both = definitions(
        {"app": "shop", "name": "web"} | external("proxy_default"), {"app": "proxy", "name": "web"}
    )
    stored.store(edits_for_apply(stored.snapshot, both, False, 0))
    assert stored.group("shop").networks == stored.group("proxy").networks == ("proxy.default",)
    assert {e.outcome for e in edits_for_apply(stored.snapshot, both, False, 0)} == {"unchanged"}


def test_two_apps_networks_stay_separate_even_if_their_docker_names_are_equal():
    stored = StoredCluster()
    stored.apply("a_b", networks={"c": {"internal": False}})
    stored.apply("a", networks={"b_c": {"internal": False}})
    assert (stored.group("a_b").networks, stored.group("a").networks) == (("a_b.c",), ("a.b_c",))


@pytest.mark.parametrize(("declared", "name"), [({}, "data_back"), ({"name": "vault"}, "vault")])
def test_an_internal_network_stays_internal_for_external_users_after_its_owner_is_removed(
    declared, name
):
    stored = StoredCluster()
    stored.apply("data", networks={"back": {"internal": True} | declared})
    stored.apply("shop", **external(name))
    assert stored.group("shop").internal
    stored.command("remove", "data")
    assert stored.apply("shop", **external(name)) == "unchanged"
    stored.apply("data", networks={"back": {"internal": False} | declared})
    assert stored.group("shop").networks == stored.group("data").networks
    assert stored.apply("shop", **external(name)) == "changed"
    assert not stored.group("shop").internal


def test_declaring_a_network_internal_warns_about_services_that_joined_it_earlier():
    stored = StoredCluster()
    stored.apply("shop", **external("vault"))
    assert stored.warnings == []
    stored.apply("data", networks={"back": {"internal": True, "name": "vault"}})
    (warning,) = stored.warnings
    assert warning.startswith("network vault is internal, but services that joined it earlier")


def test_a_rollback_returns_to_the_network_as_it_is_now():
    stored = StoredCluster()
    stored.apply("shop", **external("proxy_default"))
    stored.apply("shop")
    stored.apply("proxy")
    stored.store([edit_for_rollback(stored.snapshot, stored.snapshot.services["shop.web"], 1, 0)])
    assert stored.group("shop").networks == ("proxy.default",)


def test_a_snapshot_file_keeps_the_resolved_networks(tmp_path):
    stored = StoredCluster(network=None)
    stored.apply("proxy", networks={"default": {"internal": True}})
    stored.apply("shop", **external("proxy_default"))
    stored.apply("shop", image="newer", **external("proxy_default"))
    (path := tmp_path / "cluster.yaml").write_text(to_yaml(snapshot_document(stored.snapshot, 1)))
    read = load_snapshot(path)[0]
    assert read.services["shop.web"].task == stored.snapshot.services["shop.web"].task
    assert read.history["shop.web.1"].task == stored.snapshot.history["shop.web.1"].task


@pytest.mark.parametrize(
    "keys", [external("edge"), external("proxy_default"), {"networks": {"a": {"name": "edge"}}}]
)
def test_a_limited_token_needs_a_grant_to_share_a_network(keys):
    stored = StoredCluster()
    stored.apply("proxy")
    records = [edit.after for edit in stored.edits("shop", **keys)]
    check_writes(Token("", "t", "operator"), stored.snapshot, records, ())
    for grants in ({}, {"shop": Grant("shop")}, {"shop": Grant("shop", networks=("other",))}):
        stored.snapshot.grants = grants
        with pytest.raises(Forbidden, match="grant set shop --network "):
            check_writes(TENANT, stored.snapshot, records, ())
    stored.snapshot.grants = {"*": Grant("*", networks=("edge", "proxy_*"))}
    check_writes(TENANT, stored.snapshot, records, ())


def test_naming_a_network_after_a_shared_one_does_not_avoid_the_grant():
    stored = StoredCluster()
    stored.apply("billing", **external("shop_db"))
    (edit,) = stored.edits("shop", networks={"db": {"internal": False}})
    with pytest.raises(Forbidden, match="would share network shop_db"):
        check_writes(TENANT, stored.snapshot, [edit.after], ())


def test_a_limited_token_may_use_its_own_networks_and_scale_what_an_administrator_shared():
    stored = StoredCluster()
    stored.apply("shop", name="db")
    stored.apply("shop", **external("edge"))
    allowed = stored.edits("shop", name="job", **external("shop_default"))
    allowed += stored.edits("shop", instances=3, **external("edge"))
    check_writes(TENANT, stored.snapshot, [edit.after for edit in allowed], ())
    (altered,) = stored.edits("shop", command="id", **external("edge"))
    with pytest.raises(Forbidden):
        check_writes(TENANT, stored.snapshot, [altered.after], ())


def test_a_renamed_service_with_an_ingress_port_is_told_to_prune():
    stored = StoredCluster()
    stored.apply("blog", ports=[INGRESS])
    with pytest.raises(BadInput, match="if one replaces the other, apply with --prune"):
        stored.apply("blog", name="edge", ports=[INGRESS])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (INGRESS, INGRESS, "already answers on every host for blog.web"),
        (INGRESS, "127.0.0.1:80:8080", "already answers on every host for blog.web"),
        ("80:80", INGRESS, "cannot answer on every host, as blog.web publishes it too"),
    ],
)
def test_an_ingress_port_has_one_service(first, second, message):
    stored = StoredCluster()
    stored.apply("blog", ports=[first])
    stored.command("stop", "blog")
    with pytest.raises(BadInput, match=f"service web: port 80/tcp {message}; publish") as caught:
        stored.apply("shop", ports=[second])
    assert "blog" not in str(AppFilter(TENANT, stored.snapshot).filter_error(caught.value))
    stored.command("remove", "blog")
    assert stored.apply("shop", ports=[second]) == "created"


def test_one_apply_may_hand_a_port_over_but_not_give_it_to_two():
    stored = StoredCluster()
    stored.apply("shop", ports=[INGRESS])
    new = {"name": "new", "ports": [INGRESS]}
    stored.store(
        edits_for_apply(stored.snapshot, definitions(new, {"name": "web"}, app="shop"), False, 0)
    )
    with pytest.raises(BadInput, match=r"for shop\.new"):
        stored.store(
            [edit_for_rollback(stored.snapshot, stored.snapshot.services["shop.web"], 1, 0)]
        )
    empty, twice = StoredCluster(), definitions(new, new | {"name": "twin"})
    with pytest.raises(BadInput) as caught:
        empty.store(edits_for_apply(empty.snapshot, twice, False, 0))
    assert len(caught.value.problems) == 1


def test_a_port_conflict_from_before_the_cluster_network_blocks_no_other_change():
    stored = StoredCluster(network=None)
    for app in ("shop", "blog"):
        stored.apply(app, ports=[INGRESS])
        assert stored.warnings == []
    stored.snapshot.hosts["a"] = host("a", network=NETWORK)
    assert stored.apply("shop", image="newer", ports=[INGRESS]) == "changed"


def test_the_work_of_these_checks_does_not_grow_with_the_cluster(monkeypatch):
    def services_read(others):
        stored = StoredCluster()
        for n in range(others):
            stored.apply(f"app{n}", ports=["443:443", "80:80/udp"])
        read = Mock(wraps=fixed_ports)
        for module in ("model.usage", "operations.checks.ingress"):
            monkeypatch.setattr(f"serviced_sched.{module}.fixed_ports", read)
        stored.apply("shop", ports=[INGRESS], **external("app0_default"))
        assert stored.group("shop").networks == ("app0.default",)
        return read.call_count

    assert 0 < services_read(1) == services_read(20)


def test_applying_says_when_a_port_starts_or_stops_answering_on_every_host():
    stored = StoredCluster()
    stored.apply("shop", ports=["80:80"])
    assert stored.warnings == []
    stored.apply("shop", ports=[INGRESS], instances=5)
    (warning,) = stored.warnings
    assert warning.startswith("shop.web: port 80/tcp will begin to answer on every host; ")
    stored.apply("shop", ports=[INGRESS], image="newer")
    assert stored.warnings == []
    stored.apply("shop", ports=["80:80"], instances=1)
    assert stored.warnings == [
        "shop.web: port 80/tcp will stop answering on every host, "
        "and answer only on those that run the service"
    ]


def test_local_hosts_mention_an_ingress_port_only_if_its_instances_do_not_fit():
    stored = StoredCluster(network=None)
    stored.apply("shop", ports=[INGRESS], instances=2)
    assert stored.warnings == []
    stored.apply("shop", ports=[INGRESS], instances=3)
    (warning,) = stored.warnings
    assert "instances share an ingress port only on the cluster network" in warning
