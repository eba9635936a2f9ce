"""A day in a cluster's life, which calls every `/v1` operation.

with virtual_cluster(folder) as cluster:
    for method, route, request, response in exchanges(cluster):
        ...
"""

import dataclasses
import gzip
import time
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

import httpx

from serviced_sched.agent.identity.enrol import enrol_scheduler
from serviced_sched.model.devices import Device
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.store.interface import Put
from serviced_sched.store.layout import EMPTY, RESTORED
from tests.support.api_apps import (
    API,
    DB,
    INFRASTRUCTURE,
    ML,
    OPS,
    SHOP,
    WEB,
    shop_with,
    too_large_for_one_commit,
)
from tests.support.api_cluster import ADMIN_TOKEN
from tests.support.artifacts import Image, digest
from tests.support.builders import G

DRY_RUN = {"dry_run": True}


class Exchange(NamedTuple):
    method: str
    route: str  # as the OpenAPI document spells it
    request: httpx.Request
    response: httpx.Response


class Caller:
    """Calls the API with one token. Each call asserts its status, and is added to `log`.

    A keyword fills the route's parameter of that name, or else goes in the query.
    """

    def __init__(self, request, log, token):
        self._request, self._log, self._token = request, log, token

    def with_token(self, token):
        return Caller(self._request, self._log, token)

    def unlogged(self):
        return Caller(self._request, [], self._token)

    def get(self, route, status=200, **parameters):
        return self._call("GET", route, None, status, parameters)

    def post(self, route, body=None, status=200, **parameters):
        return self._call("POST", route, body, status, parameters)

    def _call(self, method, route, body, status, parameters):
        route = f"/v1{route}"
        query = {name: value for name, value in parameters.items() if f"{{{name}}}" not in route}
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        content = {"content": body} if isinstance(body, bytes) else {"json": body}
        response = self._request(
            method, route.format(**parameters), params=query, headers=headers, **content
        )
        assert response.status_code == status, f"{method} {response.url}: {response.text}"
        self._log.append(Exchange(method, route, response.request, response))
        return response


def exchanges(cluster):
    """Yields each request with its response. Each stage builds on the stages before it."""
    log = []
    admin = Caller(cluster.request, log, ADMIN_TOKEN)
    for stage in (
        _set_up,
        _deploy,
        _read_everything,
        _filter_and_page,
        _ask_what_if,
        _make_mistakes,
        _use_limited_tokens,
        _exceed_a_quota,
        _update_services,
        _queue_jobs,
        _run_batches,
        _manage_volumes,
        _lose_hosts,
        _manage_identities,
        _send_an_image,
        _clean_up,
    ):
        stage(cluster, admin)
        yield from log
        log.clear()


def operations(cluster):
    """The method and route of every `/v1` operation in the OpenAPI document."""
    paths = cluster.request("GET", "/openapi.json").json()["paths"]
    return {(m.upper(), route) for route in paths for m in paths[route] if route.startswith("/v1/")}


def _set_up(cluster, admin):
    gpus = tuple(Device(f"gpu{n}", "gpu", "T4", f"/dev/gpu{n}") for n in range(2))
    cluster.add_host("a2", labels={"zone": "a"}, reserve_cpu=500, reserve_memory=G)
    cluster.add_host("b1", labels={"zone": "b"}, devices=gpus)
    cluster.add_host("b2", labels={"zone": "b"})
    cluster.add_host("spare", labels={"zone": "b"}, burst=True)
    cluster.add_host("s1", pool="safe")
    cluster.add_host("s2", pool="safe")
    cluster.behave("probe:1", output=b"listening\nready\n")
    cluster.behave("cache:1", volumes=("/var/log/cache",))
    cluster.behave("migrate:1", exits_after=1)
    cluster.behave("crash:1", exits_after=1, exit_code=137, oom_killed=True)
    cluster.behave("private:1", pullable=False)
    cluster.behave("web:bad", startable=False)
    for runtime in cluster.runtimes.values():
        runtime.load("api:1", "sha256:" + "a" * 64)
    cluster.run(2)

    admin.get("/services")
    admin.post("/settings", {"settings": {"max-running-jobs": 9}, "init": True})
    admin.post("/settings", {"settings": {"rebalance-settle": "1m", "predictive-queue": False}})
    admin.post("/apply", {"definitions": INFRASTRUCTURE})
    admin.post("/plan", {"definitions": SHOP})
    admin.post("/secrets/{app}/{name}", {"value": "first"}, app="shop", name="password")
    admin.post("/secrets/{app}/{name}", {"base64": "AAEC"}, app="ml", name="unused")
    admin.post("/secrets/{app}/{name}/compare", {"value": "first"}, app="shop", name="password")
    admin.post("/secrets/{app}/{name}/compare", {"value": "other"}, app="shop", name="password")
    admin.post("/secrets/rekey")
    grant = {
        "pools": ["default"],
        "hosts": ["a*", "b*"],
        "datastores": ["nfs"],
        "networks": ["proxy"],
        "shared_domains": ["*.example"],
        "cpu": 16,
        "memory": "24G",
        "instances": 20,
    }
    admin.post("/grants/{app}", grant, app="shop")
    admin.post("/grants/{app}", {"privileges": ["process"], "instances": 2}, app="guest")


def _deploy(cluster, admin):
    optimize = {"optimize": {"time_limit": "1m", "fewest_hosts": True}}
    spread_out = {"services": [{"name": "batch", "image": "batch", "instances": 4, "cpu": 1}]}
    admin.post("/plan", {"definitions": spread_out} | optimize)
    plan = admin.post("/plan", {"definitions": SHOP}).json()
    admin.post("/apply", {"definitions": SHOP, "expect": plan["expect"]})
    admin.get("/instances")
    cluster.run(5)
    admin.post("/plan", {"definitions": ML})
    suggestion = {"service": "ml.train", "index": 0, "host": "b1", "claims": ["device:gpu1=500"]}
    admin.post("/apply", {"definitions": ML, "proposal": [suggestion]})
    cluster.run(1)
    admin.post("/plan", {"definitions": OPS} | optimize)
    admin.post("/apply", {"definitions": OPS} | optimize)
    nightly = {"cron": "0 2 * * *", "timezone": "Europe/Berlin"}
    admin.post("/schedules", {"name": "nightly", "action": "restart", "app": "shop"} | nightly)
    admin.post("/schedules", {"name": "even", "action": "rebalance", "cron": "0 3 * * 0"})
    once = {"name": "once", "action": "scale", "services": ["api"], "instances": 5, "at": "+3s"}
    admin.post("/schedules", once)
    admin.post("/hosts/{host}/cordon", host="spare")
    cluster.run(12)
    admin.post("/secrets/{app}/{name}", {"value": "second"}, app="shop", name="password")


def _read_everything(_cluster, admin):
    _read_state(admin)
    for route in ("/settings", "/secrets", "/grants", "/schedules", "/whoami", "/score"):
        admin.get(route)
    for route in ("/stats", "/stats/services", "/stats/hosts"):
        admin.get(route)
        admin.get(route, app="shop", host="a1")
    for route in ("/recommendations", "/recommendations/hosts"):
        admin.get(route, app="shop", min_history=0)
    for route in ("/endpoints", "/endpoints/prometheus", "/endpoints/traefik"):
        admin.get(route)
        admin.get(route, network="proxy")
    for service in ("web", "db", "train", "huge", "report", "probe", "ledger", "crash"):
        admin.get("/services/{service}/explanation", service=service)
    admin.get("/services/{service}/explanation", service="ml.huge", index=1)
    admin.get("/network/paths", host=["a1", "b1", "nowhere"])
    admin.get("/backup")
    admin.post("/backup", {"passphrase": "a long enough phrase"})
    [probe] = admin.get("/instances", service="probe", host="a1").json()
    admin.get("/instances/{id}/logs", id=probe["id"])
    admin.get("/instances/{id}/logs", id=probe["id"], tail=1)


def _read_state(caller):
    for route in ("/status", "/hosts", "/services", "/instances", "/volumes", "/jobs", "/brake"):
        caller.get(route)
    caller.get("/snapshot")
    _wait_for_overview(caller.unlogged())
    tag = caller.get("/overview").json()["tag"]
    caller.get("/overview", unless=tag)


def _wait_for_overview(caller):
    """The agent assesses redundancy on a thread of its own, and by the real clock."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        overview = caller.get("/overview").json()
        if not overview["lag"] and overview["assessment"] and overview["assessment"]["current"]:
            return
        time.sleep(0.2)
    raise AssertionError("the overview stays out of date")


def _filter_and_page(_cluster, admin):
    for route in ("/hosts", "/services", "/instances"):
        _read_two_pages(admin, route)
        admin.get(route, pool="safe")
    admin.get("/hosts", state="cordoned")
    admin.get("/hosts", host="b1")
    admin.get("/services", app="ml")
    admin.get("/services", key=["shop.web", "shop.gone"])
    admin.get("/instances", state=["pending", "failed"])
    admin.get("/instances", app="shop", host="b1")
    admin.get("/endpoints", service="web", port=80)
    admin.get("/endpoints", app="shop", network="shop.back")
    admin.get("/endpoints", service="gone")


def _read_two_pages(caller, route):
    link = caller.get(route, limit=2).links["next"]["url"]
    caller.get(route, limit=2, after=parse_qs(urlsplit(link).query)["after"][0])


def _ask_what_if(_cluster, admin):
    admin.get("/check", time_limit="1m")
    admin.get("/check", lose="zone", time_limit="1m")
    admin.get("/capacity", service="api")
    admin.get("/capacity", cpu="1", memory="2G", pool="safe", lose="host")
    admin.post("/plan", {"without": ["zone=b"]})
    admin.post("/plan", {"definitions": shop_with(DB, API | {"image": "api:2"}), "prune": True})
    admin.post("/commands/{verb}", DRY_RUN | {"app": "shop"}, verb="restart")
    plan = admin.post("/services/{service}/scale", DRY_RUN | {"instances": 7}, service="api").json()
    admin.post(
        "/services/{service}/scale", {"instances": 1, "expect": plan["expect"]}, 409, service="web"
    )
    admin.post("/rebalance", DRY_RUN)
    admin.post("/rebalance", DRY_RUN | {"consolidate": True, "pool": "default", "max_moves": 4})
    admin.post("/hosts/{host}/drain", DRY_RUN, host="b1")
    admin.post("/hosts/{host}/drain", DRY_RUN | {"ignore_soft": True}, host="s1")
    admin.post("/services/{service}/reschedule", DRY_RUN | {"index": 0}, service="api")


def _make_mistakes(_cluster, admin):
    admin.with_token("").get("/status", 401)
    admin.with_token("wrong").get("/status", 401)
    admin.get("/hosts", 400, limit=0)
    admin.get("/instances", 400, state="asleep")
    admin.get("/instances", 404, service="wbe")
    admin.get("/capacity", 400)
    admin.get("/jobs/{job}", 404, job="99")
    admin.get("/instances/{id}/logs", 404, id="a1-999")
    misspelt = {"services": [{"name": "bad name", "imgae": "x", "memory": "much"}]}
    admin.post("/apply", {"definitions": misspelt}, 400)
    admin.post("/apply", {"definition": {}}, 400)
    admin.post("/apply", {"definitions": SHOP, "expect": {"shop.web": "stale"}}, 409)
    admin.post("/services/{service}/scale", {"instances": "two"}, 400, service="web")
    admin.post("/services/{service}/scale", {"instances": 2}, 400, service="probe")
    admin.post("/commands/{verb}", {"app": "shop"}, 400, verb="explode")
    admin.post("/hosts/{host}/cordon", None, 404, host="a9")
    admin.post("/hosts/{host}/remove", {}, 412, host="a2")
    admin.post("/hosts/{host}/dead", {}, 412, host="a2")
    admin.post("/volumes/remove", {"name": "cache"}, 412)
    admin.post("/secrets/{app}/{name}/remove", None, 412, app="shop", name="password")
    admin.post("/settings", {"settings": {"brake-share": "lots"}}, 400)
    admin.post("/schedules", {"name": "x", "action": "stop", "app": "ml", "cron": "daily"}, 400)


def _use_limited_tokens(_cluster, admin):
    def create(name, **body):
        return admin.with_token(admin.post("/tokens/{name}", body, name=name).json()["token"])

    viewer = create("watcher", role="viewer")
    viewer.post("/hosts/{host}/drain", DRY_RUN, host="spare")
    viewer.post("/hosts/{host}/drain", {}, 403, host="spare")

    shop = create("shop-ci", role="operator", apps=["shop"], expires="30d")
    admin.get("/tokens")
    for route in (
        *("/whoami", "/status", "/hosts", "/services", "/instances", "/volumes", "/jobs"),
        *("/brake", "/secrets", "/grants", "/schedules", "/settings", "/events", "/overview"),
        *("/endpoints", "/endpoints/prometheus", "/endpoints/traefik"),
    ):
        shop.get(route)
    for route in ("/snapshot", "/check", "/score", "/tokens", "/backup"):
        shop.get(route, 403)
    shop.get("/capacity", service="api")
    shop.get("/services/{service}/explanation", service="web")
    shop.get("/services/{service}/explanation", 403, service="ml.train")
    shop.get("/services/{service}/history", 403, service="train")
    shop.post("/plan", {"definitions": shop_with(API | {"privileged": True})})
    shop.post("/plan", {"without": ["b1"]})
    shop.post("/apply", {"definitions": ML}, 403)
    shop.post("/services/{service}/scale", {"instances": 4}, service="api")
    shop.post("/services/{service}/reschedule", DRY_RUN | {"index": 0}, service="api")

    ml = create("ml-ci", role="viewer", apps=["ml"])
    ml.get("/instances")
    ml.get("/services/{service}/explanation", service="huge", index=1)


def _exceed_a_quota(cluster, admin):
    admin.post("/grants/{app}", {"instances": 12, "memory": None}, app="shop")
    admin.post("/services/{service}/scale", {"instances": 8}, service="api")
    cluster.run(1)
    admin.get("/grants")
    admin.get("/services/{service}/explanation", service="api")
    admin.post("/services/{service}/scale", {"instances": 4}, service="api")
    cluster.run(2)


def _update_services(cluster, admin):
    cursor = admin.get("/events").json()["cursor"]
    update = {"definitions": shop_with(WEB | {"image": "web:2"}), "job": {"reason": "release"}}
    admin.post("/apply", update)
    cluster.run(1)
    admin.get("/instances", service="web")
    admin.get("/services", service="web")
    cluster.run(20, tick=2)
    admin.post("/apply", {"definitions": shop_with(WEB | {"image": "web:bad"})})
    cluster.run(40, tick=2)
    admin.get("/services", rolled_back=True)
    admin.get("/logs", app="shop")
    admin.get("/services/{service}/history", service="web")
    admin.post("/services/{service}/rollback", DRY_RUN | {"to": 1}, service="web")
    admin.post("/services/{service}/rollback", {"to": 2}, service="web")
    admin.post("/services/{service}/rollback", {"to": 1}, service="web")
    cluster.run(20, tick=2)
    extra = {"name": "extra", "image": "extra", "instances": 0}
    admin.post("/apply", {"definitions": shop_with(extra)})
    admin.post("/apps/{app}/rollback", DRY_RUN, app="shop")
    admin.post("/apps/{app}/rollback", {}, app="shop")
    admin.get("/apps/{app}/history", app="shop")
    for verb in ("pause", "start", "hold", "release", "restart", "stop"):
        admin.post("/commands/{verb}", {"services": ["cache"]}, verb=verb)
        cluster.run(1)
        admin.get("/services", service="cache")
    admin.get("/events", after=cursor)


def _queue_jobs(cluster, admin):
    pause = admin.post("/filters", {"action": "pause", "when": "kind = drain", "reason": "freeze"})
    admin.post("/filters", {"action": "rate-limit", "limit": 2, "priority": 5})
    admin.get("/filters")
    drain = admin.post("/hosts/{host}/drain", {"job": {"priority": "low"}}, host="b1").json()["job"]
    later = {"job": {"after": [f"{drain}:done"], "reason": "rate-limit:1:moves"}}
    rebalance = admin.post("/rebalance", later | {"max_moves": 2}).json()["job"]
    admin.post("/services/{service}/reschedule", {"index": 0}, service="api")
    cluster.run(2)
    admin.post("/jobs/{job}/priority", {"priority": "high"}, job=drain)
    admin.get("/status")
    admin.get("/jobs/{job}", job=rebalance)
    admin.post("/filters/{filter}/remove", filter=pause.json()["id"])
    cluster.run(10, tick=2)
    for job in admin.get("/jobs").json():
        admin.get("/jobs/{job}", job=job["id"])
    _read_two_pages(admin, "/jobs")
    admin.get("/jobs", state="running", host="b1")
    admin.get("/hosts", host="b1")
    admin.post("/jobs/{job}/cancel", job=rebalance)
    admin.post("/hosts/{host}/uncordon", host="b1")
    cluster.run(4)
    admin.post("/rebalance", {"max_moves": 2})
    cluster.run(10, tick=2)


def _manage_volumes(cluster, admin):
    admin.post("/volumes/adopt", {"name": "shop.cache"})
    cluster.run(2)
    admin.post("/volumes/remove", DRY_RUN | {"name": "cache", "app": "shop"})
    admin.post("/volumes/remove", {"name": "cache"})
    admin.get("/volumes")
    cluster.run(2)


def _lose_hosts(cluster, admin):
    cluster.runtimes["s2"].down = True
    cluster.stop_agents("b1", "b2")
    cluster.run(30, tick=5)
    _read_state(admin)
    admin.get("/instances/{id}/logs", 503, id="b1-1")
    admin.post("/brake/release", DRY_RUN)
    admin.post("/brake/release", {"pool": "default"})
    cluster.run(10, tick=2)
    admin.get("/hosts")
    admin.get("/instances")
    admin.get("/services/{service}/explanation", service="train")
    admin.post("/hosts/{host}/dead", DRY_RUN, host="b2")
    admin.post("/hosts/{host}/dead", {}, host="b2")
    admin.post("/hosts/{host}/remove", DRY_RUN | {"force": True}, host="b1")
    admin.post("/hosts/{host}/remove", {"force": True}, host="b1")
    cluster.run(4)
    admin.get("/hosts")


def _run_batches(cluster, admin):
    tasks = {"completions": 3, "parallelism": 2, "retries": 1}
    services = [
        {"name": "import", "image": "migrate:1", "batch": tasks},
        {"name": "broken", "image": "crash:1", "batch": tasks},
        {"name": "giant", "image": "migrate:1", "batch": 1, "cpu": 999},
        {"name": "dump", "image": "migrate:1", "schedule": "* * * * *"},
    ]
    admin.post("/apply", {"definitions": {"app": "etl", "services": services}})
    admin.post("/services/{service}/runs", DRY_RUN, service="dump")
    admin.post("/services/{service}/runs", {}, service="dump")
    admin.post("/services/{service}/runs", {}, 412, service="dump")
    one_off = admin.post("/services/{service}/one-off", {"command": ["sh"]}, service="giant").json()
    for seconds in (1, 3, 60):
        cluster.run(seconds)
        admin.post("/runs/{run}/renew", run=one_off["id"])
        for route in ("/services", "/instances", "/overview", "/volumes", "/endpoints", "/score"):
            admin.get(route)
        for row in admin.get("/runs", app="etl").json():
            admin.get("/runs/{run}", run=row["id"])
    admin.get("/snapshot")
    admin.get("/runs", state="failed", limit=1)
    admin.post("/runs/{run}/cancel", {}, run=one_off["id"])
    waiting = admin.post("/services/{service}/one-off", {}, service="giant").json()
    admin.post("/runs/{run}/cancel", {}, run=waiting["id"])
    admin.get("/runs/{run}", 404, run="etl.dump.run-99")
    admin.post("/commands/{verb}", {"app": "etl"}, verb="remove")
    cluster.run(2)


def _manage_identities(cluster, admin):
    admin.post("/join-tokens", {}, 412)
    agent = cluster.agents["a1"]
    folder, url = IdentityFolder(agent.config.data_dir, "a1"), "https://10.0.0.1:4980"
    enrol_scheduler(agent.store, folder, agent.keyring, "a1", [], [url], manages_zookeeper=False)
    agent.config = dataclasses.replace(agent.config, identity=folder)
    admin.get("/directory")
    token = admin.post("/join-tokens", {"host": "c1", "expires": "1h"}).json()
    admin.get("/join-tokens")
    admin.post("/join-tokens/{token_id}/revoke", token_id=token["id"])
    admin.post("/ca/rotate", {})
    admin.get("/ca")


def _send_an_image(_cluster, admin):
    image = Image((b"a layer",))
    for content in (*image.layers, image.config):
        where = {"app": "shop", "digest": digest(content)}
        admin.post("/apps/{app}/blobs/{digest}", gzip.compress(content), **where)
    admin.post("/apps/{app}/blobs/find", {"digests": [image.ref.digest]}, app="shop")
    document = {"app": "shop", "services": [{"name": "built", "image": "built", "instances": 0}]}
    admin.post("/apply", {"definitions": document, "builds": {"shop.built": image.build}})
    admin.get("/images")


def _clean_up(cluster, admin):
    admin.post("/schedules/{schedule}/remove", schedule="shop.nightly")
    admin.post("/secrets/{app}/{name}/remove", app="ml", name="unused")
    admin.post("/grants/{app}/remove", app="guest")
    admin.post("/tokens/{name}/revoke", name="watcher")
    admin.post("/commands/{verb}", {"app": "ml"}, verb="remove")
    admin.post("/apply", {"definitions": too_large_for_one_commit()})
    cluster.run(4)
    admin.get("/services")

    store = cluster.agents["a1"].store
    store.commit([Put(RESTORED, EMPTY, None), Put("pools/damaged", b"{", None)])
    cluster.run(1)
    admin.get("/status")
    admin.get("/brake")
    admin.post("/brake/release", {})
