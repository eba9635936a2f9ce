"""Tests the warnings of `plan` and `apply` about services that could not be reached."""

import pytest

from serviced_sched.model.endpoints import ROUTED_STOP_DELAY, stop_delay_of
from serviced_sched.model.network import HostNetwork
from serviced_sched.operations.edits import edits_for_apply, snapshot_after
from serviced_sched.operations.warnings import find_warnings
from tests.support.builders import cluster, definitions, host

RULE = {"traefik.http.routers.r.rule": "Path(`/`)"}
NETWORK = HostNetwork("wireguard", "key", 4981)
PORT = "traefik.http.services.s.loadbalancer.server.port"


def warnings(*services, snapshot=None):
    snapshot = snapshot or cluster("ab")
    edits = edits_for_apply(snapshot, definitions(*services), False, 0)
    return find_warnings(snapshot_after(snapshot, edits), edits)


def app(db, web=()):
    return {"name": "db"} | db, {"name": "web", "depends_on": ["db"]} | dict(web)


@pytest.mark.parametrize("ports", [[], [5432], ["15432:5432"], ["127.0.0.1:5432:5432"]])
def test_local_hosts_reach_only_a_port_that_is_published_under_its_own_number(ports):
    [warning] = warnings(*app({"ports": ports}))
    assert warning == (
        "default.db cannot be reached from another host, where web may land, as some hosts lack "
        "the cluster network; run their agents with `--network wireguard`, "
        "or add an `affinity` to it"
    )


@pytest.mark.parametrize(
    ("db", "web"),
    [
        ({"ports": ["5432:5432"]}, {}),
        ({"network_mode": "host"}, {}),
        ({"one_shot": True}, {}),
        ({"instances": "per-host"}, {}),
        ({"host": "a"}, {"host": "a"}),
        ({}, {"affinity": ["db"]}),
        ({"volumes": ["data:/data"]}, {"volumes": ["data:/data:ro"]}),
    ],
)
def test_there_is_no_warning_about_a_peer_that_is_published_or_on_the_same_host(db, web):
    assert warnings(*app(db, web)) == []


def test_one_host_needs_no_port():
    assert warnings(*app({}), snapshot=cluster("a")) == []


SPLIT_APPS = {
    "a peer named only in the environment": (
        {"name": "db"},
        {"name": "web", "environment": {"DATABASE_URL": "postgres://db:5432/blog"}},
    ),
    "another port than the published one": app(
        {"ports": ["24091:24091"]}, {"environment": {"QUEUE": "db:24092"}}
    ),
}


@pytest.mark.parametrize("services", SPLIT_APPS.values(), ids=SPLIT_APPS)
def test_an_app_across_hosts_gets_a_warning_only_without_the_cluster_network(services):
    [warning] = warnings(*services)
    assert warning.startswith("default.db cannot be reached from another host, where web may")
    networked = [host(name, network=NETWORK) for name in "ab"]
    assert warnings(*services, snapshot=cluster(networked)) == []
    assert warnings(*services, snapshot=cluster([*networked, host("c", pool="other")])) == []
    assert warnings(*services, snapshot=cluster([*networked, host("c")])) == [warning]


def test_hosts_on_one_machine_need_no_port():
    hosts = [host(name, address="127.0.0.1") for name in "ab"]
    assert warnings(*app({}), snapshot=cluster(hosts)) == []


@pytest.mark.parametrize(
    ("web", "is_named"),
    [
        ({"environment": {"DB_HOST": "db"}}, True),
        ({"environment": {"URL": "postgres://me:pw@db/shop"}}, True),
        ({"environment": {"URL": "https://pg.internal"}}, True),
        ({"command": "serve --database=db:5432"}, True),
        ({"environment": {"DB_USER": "db"}}, False),
        ({"environment": {"URL": "postgres://db:1234@elsewhere/db"}}, False),
        ({"environment": {"URL": "https://db.example.com:443"}}, False),
        ({"depends_on": ["db"]}, False),
    ],
)
def test_a_peer_that_is_named_must_share_a_network(web, is_named):
    db = {"name": "db", "aliases": ["pg.internal"], "networks": {"back": {"internal": True}}}
    expected = (
        "default.db is named by web, but shares no network with it; "
        "add a common one to their `networks`"
    )
    assert warnings(db, {"name": "web"} | web) == ([expected] if is_named else [])


def test_removing_the_published_port_of_a_dependency_gives_a_warning():
    empty = cluster("ab")
    edits = edits_for_apply(empty, definitions(*app({"ports": ["1:1"]})), False, 0)
    [warning] = warnings({"name": "db"}, snapshot=snapshot_after(empty, edits))
    assert "where web may land" in warning


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (RULE | {"traefik.enable": "true", "traefik.docker.network": "x", PORT: "80"}, None),
        ({"traefik.enable": "false", "traefik.tcp.x": ""}, None),
        (RULE | {PORT: "81"}, "add 81 to `ports`"),
        (RULE | {PORT: "65536"}, "has no port"),
        ({"traefik.http.routers.r.rule": "Path(`/`)) || (Path(`/`)"}, "correct its rule"),
        (RULE | {PORT: "web"}, "is given no route, as label"),
        (RULE | {"traefik.http.routers.r.tls": "yes"}, "is given no route, as label"),
        (RULE | {"traefik.http.routers.r.service": "api@internal"}, "must name one of"),
        (RULE | {"traefik.http.middlewares.m.compress": "true"}, "is not passed on"),
        (RULE | {"traefik.http.routers.r.middleware": "auth@file"}, "is given no route"),
        (RULE | {"traefik.http.routers.other.middlewares": "auth@file"}, "is given no route"),
        (RULE | {"Traefik.http.routers.R.middlewares": "auth@file"}, None),
        ({"traefik.http.routers.r.rule": "Path(`\x7f`)"}, "is given no route"),
        ({f"traefik.http.routers.{'r' * 64}.rule": "Path(`/`)"}, "is given no route"),
        ({"traefik.http.routers.r.priority": "1"}, "has no rule"),
        ({"traefik.enable": "true"}, "add a label traefik.http.routers.NAME.rule"),
    ],
)
def test_traefik_labels_that_have_no_effect_are_named(labels, expected):
    found = warnings({"name": "web", "ports": [80], "labels": labels})
    assert [expected in each for each in found] == ([True] if expected else [])


def test_a_routed_service_on_a_shared_network_needs_no_published_port():
    web = {"name": "web", "labels": RULE | {PORT: "80"}, "networks": {"edge": {"external": True}}}
    assert warnings(web) == []
    assert stop_delay_of(definitions(web).services[0].task) == ROUTED_STOP_DELAY
