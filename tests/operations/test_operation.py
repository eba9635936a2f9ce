"""An operation is defined once, and a route, a snapshot file and a schedule all run it."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from serviced_sched.api import server
from serviced_sched.api.parameters import DryRunBody
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.cli.offline import SnapshotFile
from serviced_sched.model import api
from serviced_sched.operations import services
from serviced_sched.operations.operation import Change, ClusterView, command
from serviced_sched.operations.service_lookup import find_service
from serviced_sched.operations.visibility import resolve_name
from tests.support.api_cluster import ADMIN_TOKEN, virtual_cluster
from tests.support.api_scenario import Caller

SHOP = {"app": "shop", "services": [{"name": "web", "image": "web", "instances": 1}]}


@command("operator", per_app=True)
def grow(cluster: ClusterView, request: services.ScaleRequest) -> Change[api.SlotWithReason]:
    """Adds to a service's count. No such operation is built in."""
    old = find_service(cluster.snapshot, resolve_name(cluster, request.service))
    new = replace(old, instances=old.instances + request.instances)
    others = ", ".join(sorted(cluster.snapshot.services.keys() - {old.key}))
    answer = {"app": new.app, "service": new.name, "index": new.instances - 1, "reason": others}
    return Change(answer, [new])


router = operator_router()


@router.post("/services/{service}/grow")
@serves(grow)
def grow_by_two(service: str, body: DryRunBody) -> services.ScaleRequest:
    return services.ScaleRequest(service, 2, dry_run=body.dry_run)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "_GROUPS", (*server._GROUPS, SimpleNamespace(router=router)))
    with virtual_cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def admin(cluster):
    admin = Caller(cluster.request, [], ADMIN_TOKEN)
    admin.post("/apply", {"definitions": SHOP})
    return admin


def count(admin):
    return admin.get("/services", app="shop").json()[0]["instances"]


def post_grow(caller, status=200, **body):
    return caller.post("/services/{service}/grow", body, status, service="web").json()


def test_a_route_runs_the_operation_and_a_dry_run_stores_nothing(admin):
    assert (post_grow(admin, dry_run=True)["index"], count(admin)) == (2, 1)
    assert (post_grow(admin)["index"], count(admin)) == (2, 3)


def test_the_route_takes_its_role_and_its_app_filter_from_the_operation(admin):
    def caller(role):
        made = admin.post("/tokens/{name}", {"role": role, "apps": ["shop"]}, name=role)
        return admin.with_token(made.json()["token"])

    admin.post("/apply", {"definitions": SHOP | {"app": "blog"}})
    refused = partial(post_grow, caller("viewer"), 403)
    assert "needs the role operator" in refused(dry_run=True)["error"]
    assert "needs the role operator" in refused(unknown_key=1)["error"]  # before the body is read
    assert post_grow(caller("operator"))["reason"] == "another app's service"


def test_the_route_takes_its_response_schema_from_the_operation(cluster):
    paths = cluster.request("GET", "/openapi.json").json()["paths"]
    content = paths["/v1/services/{service}/grow"]["post"]["responses"]["200"]["content"]
    assert content["application/json"]["schema"] == {"$ref": "#/components/schemas/SlotWithReason"}


def test_a_snapshot_file_gives_the_same_answer_as_the_route(admin, tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text(json.dumps(admin.get("/snapshot").json()))
    assert SnapshotFile(path).run(grow, services.ScaleRequest("web", 2)) == post_grow(admin)


def test_a_schedule_runs_the_operation(cluster, admin, monkeypatch):
    monkeypatch.setattr(services, "scale", grow)
    schedule = {"name": "more", "action": "scale", "services": ["web"], "instances": 4, "at": "+2s"}
    admin.post("/schedules", schedule)
    cluster.run(3)
    assert count(admin) == 1 + 4


def test_a_slow_command_may_store_records_only_in_its_next_step(admin, cluster):
    slow = command("operator", slow=True)(grow.function)
    view = ClusterView(cluster.agents["a1"].cache.fresh_snapshot(), cluster.now)
    with pytest.raises(AssertionError, match="next_step"):
        slow(view, services.ScaleRequest("web", 1))
