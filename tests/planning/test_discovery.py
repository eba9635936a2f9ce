"""What `plan` and `apply` say of services that could not be reached."""

import pytest

from serviced_sched.planning import intents
from serviced_sched.planning.advice import advice
from tests.support.builders import cluster, definitions

RULE = {"traefik.http.routers.r.rule": "Path(`/`)"}
PORT = "traefik.http.services.s.loadbalancer.server.port"


def warnings(*services, snapshot=None):
    snapshot = snapshot or cluster("ab")
    edits = intents.apply(snapshot, definitions(*services), False, 0)
    return advice(intents.edited(snapshot, edits), edits)


def app(db, web=()):
    return {"name": "db"} | db, {"name": "web", "depends_on": ["db"]} | dict(web)


@pytest.mark.parametrize("ports", [[], [5432], ["15432:5432"], ["127.0.0.1:5432:5432"]])
def test_a_dependency_must_publish_a_port_under_its_own_number(ports):
    [warning] = warnings(*app({"ports": ports}))
    assert warning == (
        "default.db cannot be reached from another host, where web may land; publish its port "
        'under the same number, like "5432:5432", or add an `affinity` to it'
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
def test_one_that_is_published_or_always_near_is_fine(db, web):
    assert warnings(*app(db, web)) == []


def test_one_host_needs_no_port():
    assert warnings(*app({}), snapshot=cluster("a")) == []


def test_closing_a_dependencys_port_is_noticed():
    empty = cluster("ab")
    edits = intents.apply(empty, definitions(*app({"ports": ["1:1"]})), False, 0)
    [warning] = warnings({"name": "db"}, snapshot=intents.edited(empty, edits))
    assert "where web may land" in warning


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (RULE | {"traefik.enable": "true", "traefik.docker.network": "x", PORT: "80"}, None),
        ({"traefik.enable": "false", "traefik.tcp.x": ""}, None),
        (RULE | {PORT: "81"}, "add 81 to `ports`"),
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
def test_traefik_labels_that_have_no_effect_are_named(labels, said):
    found = warnings({"name": "web", "ports": [80], "labels": labels})
    assert [said in each for each in found] == [True] * bool(said)
