"""A viewer sees the names of variables and configs, and nothing that depends on their values."""

import math
import re
from contextlib import contextmanager
from itertools import product

import pytest

from serviced_sched.model.errors import BadInput, Blocked, NotFound
from serviced_sched.model.quoted_output import hide_quotes, hide_quotes_in_error
from serviced_sched.runtime.docker.engine import failure
from tests.api.test_route_access import EXPECTED
from tests.support.api_cluster import ADMIN_TOKEN, virtual_cluster
from tests.support.api_scenario import Caller
from tests.support.local import Machine

CANARY = "canary"
PLACEHOLDER = re.compile(r"<hidden:[0-9a-f]{8}>")


def definitions(value):
    """Returns an app that has the value in each place that is hidden."""
    hook = {"command": ["hook", value], "environment": {"KEY": value}}
    options = {"type": "nfs", "o": f"addr=nas,password={value}", "device": f":/{value}"}
    web = {
        "name": "stripes",
        "image": "web:1",
        "instances": 2,
        "cpu": 1,
        "memory": "1G",
        "command": f"serve --password {value}",
        "entrypoint": ["start", value],
        "environment": {"PASSWORD": value, "URL": f"http://{value}:80", "EMPTY": ""},
        "configs": [{"target": "/etc/web.conf", "content": f"password {value}\n"}],
        "healthcheck": {"test": ["CMD", "ok", value]},
        "ports": ["80"],
        "labels": {
            "traefik.enable": "true",
            "traefik.http.routers.web.rule": "Host(`shop.example`)",
            "traefik.http.middlewares.login.basicauth.users": value,
        },
        "volumes": [{"source": "files", "target": "/files", "driver_opts": options}],
        "logging": {"driver": "splunk", "options": {"splunk-token": value}},
        "annotations": {"key": value},
        "post_start": [hook],
        "pre_stop": [hook],
        "update_config": {"monitor": 0},
    }
    shared = [{"source": "files", "target": "/elsewhere", "driver_opts": options}]
    check = {"test": ["CMD", "check", value], "interval": "1s", "retries": 1}
    sick = {"name": "sick", "image": "sick:1", "healthcheck": check, "volumes": shared}
    broken = {"name": "broken", "image": "broken:1", "command": ["run", value]}
    path = {"http": {"port": 80, "path": f"/ping?key={value}"}}
    idle = {"name": "idle", "image": "idle:1", "instances": 0, "healthcheck": path}
    return {"app": "zebra", "services": [web, sick, broken, idle]}


def make_failures_quote_commands(runtime):
    """Real programs and Docker repeat their arguments in their errors."""
    start, execute = runtime.start, runtime.execute

    def quoting_start(ref, task):
        if task.image == "broken:1":
            raise failure("start the container", f"exec: {task.command}: not found")
        start(ref, task)

    runtime.start = quoting_start
    runtime.execute = lambda ref, words, limit: (execute(ref, words, limit)[0], " ".join(words))


def create_token(admin, role, *apps):
    name = "-".join((role, *apps))
    return admin.post("/tokens/{name}", {"role": role, "apps": apps}, name=name).json()["token"]


@contextmanager
def troubled_cluster(folder, value):
    """The app has a history, a finished update, stalled ones, failures and a schedule."""
    with virtual_cluster(folder) as cluster:
        cluster.add_host("a2")
        cluster.behave("sick:1", healthy_after=math.inf)
        for runtime in cluster.runtimes.values():
            make_failures_quote_commands(runtime)
        admin = cluster.admin = Caller(cluster.request, [], ADMIN_TOKEN)
        for version in "12":
            admin.post("/apply", {"definitions": definitions(value + version)})
            cluster.run(12, tick=2)
        once = {"name": "nightly", "action": "restart", "app": "zebra", "at": "+1s"}
        admin.post("/schedules", once)
        one_off = {"command": [value], "environment": {"A": value}}
        admin.post("/services/{service}/one-off", one_off, service="stripes")
        admin.post("/services/{service}/one-off", one_off, service="broken")
        cluster.run(4, tick=2)
        cluster.tokens = [create_token(admin, "viewer"), create_token(admin, "viewer", "zebra")]
        cluster.viewer = admin.with_token(cluster.tokens[0])
        yield cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with troubled_cluster(tmp_path_factory.mktemp("hidden"), CANARY) as cluster:
        yield cluster


def sweep(cluster, token):
    """Calls each route of the OpenAPI document with each name that fits. Yields the responses."""
    admin, headers = cluster.admin, {"Authorization": f"Bearer {token}"}
    names = {
        "service": ["stripes", "sick", "broken", "idle"],
        "id": [row["id"] for row in admin.get("/instances").json() if row["id"]],
        "job": [row["id"] for row in admin.get("/jobs").json()],
        "run": [row["id"] for row in admin.get("/runs").json()],
        "host": ["a1", "a2"],
        "app": ["zebra"],
        "verb": ["restart", "remove"],
    }
    paths = cluster.request("GET", "/openapi.json").json()["paths"]
    for path, method in ((each, verb.upper()) for each in paths for verb in paths[each]):
        route, parameters = f"{method} {path}", re.findall(r"{(\w+)}", path)
        calls = [(call.body, call.query) for call in EXPECTED.get(route, ())]
        if method == "GET":
            calls = [(None, None), *(call for call in calls if call[1])]
        elif token == ADMIN_TOKEN:
            continue
        else:
            calls += [({}, None), ({"dry_run": True}, None)]
        for values in product(*(names.get(name, ["x"]) for name in parameters)):
            url = path.format(**dict(zip(parameters, values, strict=True)))
            for body, params in calls:
                yield route, cluster.request(method, url, json=body, params=params, headers=headers)


def leaking_routes(cluster, answers):
    """A revision counts too, since it is a hash against which guesses can be tested."""
    stored = [key.partition("/")[2] for key in cluster.written if key.startswith("revisions/")]
    leak = re.compile("|".join([CANARY, *stored]))
    return {route for route, response in answers if leak.search(response.text)}


@pytest.mark.full
def test_the_sweep_finds_values_in_an_administrators_answers(cluster):
    routes = ("snapshot", "events", "instances", "services", "overview", "jobs")
    routes += ("services/{service}/history",)
    found = leaking_routes(cluster, sweep(cluster, ADMIN_TOKEN))
    assert found >= {f"GET /v1/{route}" for route in routes}


def test_no_route_shows_a_viewer_a_value(cluster):
    answers = [answer for token in cluster.tokens for answer in sweep(cluster, token)]
    assert leaking_routes(cluster, answers) == set()
    allowed = {route for route, response in answers if response.status_code != 403}
    answered = {route for route, response in answers if response.status_code in (200, 412)}
    answered.add("GET /v1/directory")  # Only a joined host has one, and it reads no record.
    assert allowed - answered == set(), "give `sweep` the names that these routes need"


@pytest.mark.full
def test_a_viewers_answers_do_not_depend_on_the_values(cluster, tmp_path):
    """So no hash, tag or cursor can confirm a guess. Keyed digests are the only exception."""

    def answers(cluster):
        def mask(text):
            return re.sub(r'(revision|previous)":"\w{16}', "", PLACEHOLDER.sub("", text))

        unsteady = ("GET /metrics", "GET /v1/overview")  # They report the real clock's work.
        found = sweep(cluster, cluster.tokens[0])
        texts = [(route, mask(response.text)) for route, response in found if route not in unsteady]
        return [*texts, cluster.viewer.with_token(cluster.tokens[1]).get("/overview").json()]

    expected = answers(cluster)
    with troubled_cluster(tmp_path, "another-value") as other:
        assert answers(other) == expected


def test_a_viewers_snapshot_keeps_the_names(cluster):
    web = cluster.viewer.get("/snapshot").json()["services"][0]
    assert list(web["environment"]) == ["PASSWORD", "URL", "EMPTY"]
    assert web["configs"][0]["target"] == "/etc/web.conf"
    values = [*web["environment"].values(), web["configs"][0]["content"]]
    assert all(map(PLACEHOLDER.fullmatch, values))


def test_an_operator_sees_the_values(cluster):
    token = create_token(cluster.admin, "operator")
    web = cluster.admin.with_token(token).get("/snapshot").json()["services"][0]
    assert web["environment"]["PASSWORD"] == f"{CANARY}2"


def test_a_viewers_history_still_says_what_changed(cluster):
    def changes(caller):
        rows = caller.get("/services/{service}/history", service="stripes").json()
        return [row | {"revision": ""} for row in rows]

    assert changes(cluster.viewer) == changes(cluster.admin)
    assert "environment" in str(changes(cluster.viewer))


def test_a_viewers_plan_is_the_same_for_a_right_guess_and_a_wrong_one(cluster):
    right, old, wrong = (
        cluster.viewer.post("/plan", {"definitions": definitions(guess)}).json()
        for guess in (f"{CANARY}2", f"{CANARY}1", "wrong")
    )
    assert right == old == wrong
    assert "hidden from viewers" in right["warnings"][-1]


def test_a_viewers_plan_shows_a_new_variable_but_cannot_be_applied(cluster):
    file = definitions(f"{CANARY}2")
    file["services"][0]["environment"]["NEW"] = "1"
    plan = cluster.viewer.post("/plan", {"definitions": file}).json()
    changed = {row["service"]: row["fields"] for row in plan["changes"] if row["fields"]}
    assert changed == {"stripes": ["environment"]}
    refusal = cluster.admin.post("/apply", {"definitions": file, "expect": plan["expect"]}, 400)
    assert "plan again with an operator's token" in refusal.text


def test_placeholders_are_not_stored(cluster):
    before = cluster.admin.get("/snapshot").json()
    for service in cluster.viewer.get("/snapshot").json()["services"]:
        body = {"definitions": {"services": [service]}}
        assert "placeholders" in cluster.admin.post("/apply", body, 400).text
        assert "placeholders" in str(cluster.admin.post("/plan", body).json()["warnings"])
    assert cluster.admin.get("/snapshot").json() == before


@pytest.mark.full
@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("ps", 0),
        ("check", 1),
        ("plan", 0),
        ("rebalance", 0),
        ("capacity stripes", 0),
        ("drain a2", 1),  # It moves one instance, and the unfinished update blocks another.
    ],
)
def test_a_viewers_snapshot_gives_the_same_analysis_offline(cluster, tmp_path, command, status):
    def analyse(caller):
        with Machine(tmp_path) as machine:
            file = machine.write("cluster.json", caller.get("/snapshot").json())
            result = machine.run(*command.split(), "--cluster", file, "-o", "json", status=status)
        return re.sub(r"'revision': '\w+'", "", str(hide_quotes(result.json)))

    assert analyse(cluster.viewer) == analyse(cluster.admin)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("health check failed: exit code 1", "health check failed: exit code 1"),
        ("health check failed: exit code 1: a\nb", "health check failed: exit code 1: <hidden>"),
        ("web/0: health check failed: GET /?k gave 500", "web/0: health check failed: <hidden>"),
        (str(failure("run post_start", "login")), "cannot run post_start: <hidden>"),
        ("cannot start the process: login", "cannot start the process: <hidden>"),
        ("cannot split 'login \"' into words", "cannot split: <hidden>"),
        ("revisions/0123456789abcdef is damaged", "revisions/<hidden> is damaged"),
        ("cannot fetch web:1: not found", "cannot fetch web:1: not found"),
    ],
)
def test_a_message_loses_only_what_it_quotes(message, shown):
    assert hide_quotes({"rows": [{"reason": message}]}) == {"rows": [{"reason": shown}]}
    for kind in (Blocked, BadInput, NotFound):
        hidden = hide_quotes_in_error(kind(message))
        assert (type(hidden), str(hidden)) == (kind, shown)
