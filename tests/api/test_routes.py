"""Tests what all routes have in common: tokens, malformed requests, errors and the manual."""

import re
import socket
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serviced_sched.formats.native.service import ServiceEntry
from tests.support.local import IDLE
from tests.support.waiting import until

MANUAL = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
PROBES = {"/healthz", "/readyz"}
OPEN = {*PROBES, "/v1/directory"}
MAPS = {"expect", "settings"}  # their keys are data
POSTS = ["/v1/plan", "/v1/apply", "/v1/services/web/scale", "/v1/commands/stop"]


def routes(http):
    paths = http.get("/openapi.json").json()["paths"]
    return [(method.upper(), path, paths[path][method]) for path in paths for method in paths[path]]


def assert_refused(response, *statuses):
    assert response.status_code in statuses, response.text
    assert response.json().keys() == {"error", "problems"}


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer", "Basic abc", b"Bearer \xff"])
def test_every_route_of_every_agent_needs_the_token(http, agent_urls, header):
    guarded = [(method, path) for method, path, _ in routes(http) if path not in OPEN]
    assert len(guarded) >= 11
    with httpx.Client(headers={"Authorization": header} if header else {}, trust_env=False) as anon:
        for url in agent_urls:
            for method, path in guarded:
                filled = path.format(
                    id="host-1-1",
                    service="web",
                    verb="stop",
                    host="h",
                    job="1",
                    filter="1",
                    name="n",
                    app="a",
                    schedule="s",
                    token_id="5d4c3b2a",
                    run="web.run-1",
                    digest="sha256:" + "0" * 64,
                )
                for target, body in ((filled, b"{}"), (path, b"{not json")):
                    response = anon.request(method, url + target, content=body)
                    assert_refused(response, 401)
                    assert response.headers["WWW-Authenticate"] == "Bearer"
            for path in (*PROBES, "/openapi.json"):
                assert anon.get(url + path).status_code == 200


def test_a_caller_without_a_token_is_refused_before_the_body_is_read(cluster):
    url = httpx.URL(cluster.server)
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(
            b"POST /v1/apply HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_the_operators_token_does_not_open_the_agents_own_route(http):
    assert_refused(http.get("/internal/logs/1"), 401)


def test_openapi_says_which_routes_need_a_token_and_can_return_errors(http):
    for _, path, operation in routes(http):
        assert ("security" in operation) == (path not in OPEN)
        assert ("4XX" in operation["responses"]) == (path not in PROBES)
        assert "422" not in operation["responses"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"null",
        b"[]",
        b"\xff\xfe\xfd",
        b'{"unknown": 1}',
        b'{"\\ud800": 1}',
        b'{"prune": "on", "instances": "1", "services": "web"}',
        b'{"prune": false, "prune": true}',
        b'{"instances": NaN}',
        b'{"instances": true}',
        b'{"instances": 1.5}',
        b'{"instances": ' + b"9" * 5000 + b"}",
        b'{"expect": {"\\ud800": "x"}}',
        b'{"services": ["\\ud800"], "app": "\\u0000"}',
        b'{"definitions": {"services": [{"name": "a", "command": "\\ud800"}]}}',
        b'{"definitions": {"services": [{"name": "a", "labels": {"\\ud800": 1}}]}}',
        b'{"definitions": {"x-deep": ' + b"[" * 100_000 + b"]" * 100_000 + b"}}",
    ],
    ids=lambda body: repr(body[:60]),
)
def test_a_malformed_body_gets_a_4xx_status(http, body):
    for path in POSTS:
        assert_refused(http.post(path, content=body), 400, 404, 409)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner),
    max_leaves=4,
)


def test_no_value_in_a_service_definition_causes_a_server_error(http):
    @settings(max_examples=300)
    @given(st.sampled_from(sorted(ServiceEntry.model_fields)), JSON)
    def check(key, value):
        body = {"definitions": {"services": [{"name": "fuzz", "command": "run", key: value}]}}
        assert http.post("/v1/plan", json=body).status_code in (200, 400)

    check()


@pytest.mark.parametrize(
    ("request_line", "status"),
    [
        ("GET /v1/nothing", 404),
        ("GET /v1/apply", 405),
        ("POST /v1/commands/explode", 400),
        ("GET /v1/events?after=yesterday", 400),
        ("GET /v1/instances?service=%ff", 404),
        ("GET /v1/instances/host-1-999999/logs", 404),
        ("GET /v1/instances/host-2-999999/logs", 404),
        ("GET /v1/instances/host-1-1/logs?tail=-1", 400),
    ],
)
def test_every_error_has_the_same_shape(http, request_line, status):
    assert_refused(http.request(*request_line.split(), content=b"{}"), status)


def test_a_body_is_json_whatever_its_content_type_and_decimals_keep_their_text(http, client):
    service = '{"name": "typed", "command": "run", "instances": 0, "environment": {"V": 1.10}}'
    response = http.post(
        "/v1/apply",
        content=f'{{"definitions": {{"services": [{service}]}}}}',
        headers={"Content-Type": "application/x-www-form-urlencoded"},
    )
    assert response.status_code == 200
    [stored] = [entry for entry in client.snapshot()["services"] if entry["name"] == "typed"]
    assert stored["environment"] == {"V": "1.10"}


def test_a_document_cannot_name_the_agents_files(http, cluster):
    path = cluster.folder / cluster.write("private.txt", "not for callers")
    service = {"name": "a", "command": "run", "configs": [{"target": "/a", "file": str(path)}]}
    response = http.post("/v1/apply", json={"definitions": {"services": [service]}})
    assert_refused(response, 400)
    assert response.json()["problems"][0]["where"].startswith("services[0].configs[0]")


def test_the_manual_names_every_route_and_field(http, client):
    web = {"name": "documented", "ports": [80]} | IDLE
    definitions = {"services": [web], "pools": [{"name": "documented"}]}
    answers = [client.plan(definitions), client.apply(definitions)]
    until(lambda: client.instances("documented")[0]["ready"])
    answers += [client.status(), client.hosts(), client.services(), client.instances()]
    job = client.reschedule("documented", 0)["job"]
    answers += [client.history("documented"), client.drain("host-1", dry_run=True)]
    answers += [client.uncordon("host-1"), client.jobs(), client.job(job), client.score()]
    answers += [client.check(), client.capacity(memory="1G"), client.explain("documented")]
    answers += [client.whoami(), client.create_token("documented", "viewer"), client.tokens()]
    answers += [client.set_grant("documented"), client.remove_grant("documented")]
    answers += [client.set_secret("a", "documented", "v"), client.remove_secret("a", "documented")]
    answers += [client.add_schedule("documented", "stop", "documented", at="+1d")]
    answers += [client.remove_schedule("default.documented"), client.rekey_secrets()]
    answers += [rule := client.add_filter("accept"), client.remove_filter(rule["id"])]
    answers += [client.events(), http.post("/v1/plan", content=b"{").json()]

    def keys_in(value):
        if isinstance(value, list):
            return {key for item in value for key in keys_in(item)}
        if not isinstance(value, dict):
            return set()
        return {*value, *keys_in([item for key, item in value.items() if key not in MAPS])}

    assert keys_in(answers) - set(re.findall(r"`(\w+)`", MANUAL)) == set()
    assert [path for method, path, _ in routes(http) if f"`{method} {path}`" not in MANUAL] == []
