"""Tests what a token limited to one app sees of names that look like another app's service."""

import pytest

from tests.support.api_cluster import ADMIN_TOKEN, virtual_cluster
from tests.support.api_scenario import Caller

HOST = "node1.prod"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Provides a caller for app `shop`. A host's name is also the key of another app's service."""
    with virtual_cluster(tmp_path_factory.mktemp("hidden")) as cluster:
        cluster.add_host(HOST)
        admin = Caller(cluster.request, [], ADMIN_TOKEN)
        pinned = {"image": "web", "host": HOST}
        for app, service in (
            ("node1", pinned | {"name": "prod", "ports": ["80:80"]}),
            ("shop", pinned | {"name": "web"}),
            ("shop", pinned | {"name": "proxy", "ports": ["80:80"]}),
        ):
            admin.post("/apply", {"definitions": {"app": app, "services": [service]}})
            cluster.run(2)
        made = admin.post("/tokens/{name}", {"role": "viewer", "apps": ["shop"]}, name="ci")
        yield admin.with_token(made.json()["token"])


def test_a_host_keeps_its_name_although_another_app_has_a_service_with_that_key(shop):
    assert [row["name"] for row in shop.get("/hosts").json()] == ["a1", HOST]
    assert [row["name"] for row in shop.get("/overview").json()["hosts"]] == ["a1", HOST]
    assert [row["host"] for row in shop.get("/instances", service="web").json()] == [HOST]
    assert shop.get("/services/{service}/explanation", service="web").json()["host"] == HOST


def test_messages_still_hide_the_other_apps_service(shop):
    [pending] = shop.get("/instances", service="proxy").json()
    [group] = shop.get("/overview").json()["pending"]
    for reason in (pending["reason"], group["reason"]):
        assert "taken by another app's service" in reason
        assert HOST not in reason
