"""Sends invalid names and text through the client and over HTTP. None may reach a store key."""

import json
from urllib.parse import quote

import pytest

from serviced_sched.client import BadInput, Client
from tests.support.awkward import AWKWARD, HARMLESS, NOT_UTF8, NUL

INVALID_NAMES = (
    AWKWARD,
    "..",
    "../status",
    "a/b",
    "a%2Fb",
    "a?b",
    "-a",
    "a\n",
    NUL,
    NOT_UTF8,
    "Zoë",
)
CALLS_WITH_A_NAME = {
    "explain": lambda client, name: client.explain(name),
    "scale": lambda client, name: client.scale(name, 1),
    "history": lambda client, name: client.history(name),
    "rollback": lambda client, name: client.rollback(name),
    "command": lambda client, name: client.command(name, "web"),
    "logs": lambda client, name: list(client.logs(name)),
    "cordon": Client.cordon,
    "drain": Client.drain,
    "job": Client.job,
    "cancel": Client.cancel,
    "remove_filter": Client.remove_filter,
    "remove_schedule": Client.remove_schedule,
    "create_token": lambda client, name: client.create_token(name, "viewer"),
    "revoke_token": Client.revoke_token,
    "secret's app": lambda client, name: client.set_secret(name, "a", b"value"),
    "secret": lambda client, name: client.set_secret("a", name, b"value"),
    "remove_grant": Client.remove_grant,
    "app": lambda client, name: client.apply({"app": name, "services": [_IDLE]}),
    "service": lambda client, name: client.apply({"services": [_IDLE | {"name": name}]}),
    "pool": lambda client, name: client.apply({"pools": [{"name": name}]}),
    "datastore": lambda client, name: client.apply({"datastores": [_STORE | {"name": name}]}),
}
_IDLE = {"name": "a", "command": "true", "instances": 0}
_STORE = {"path": "/data", "size": "1G"}


@pytest.mark.parametrize("call", CALLS_WITH_A_NAME)
def test_an_invalid_name_reaches_no_other_route_and_no_store_key(client, call):
    for name in INVALID_NAMES:
        with pytest.raises(BadInput) as refusal:
            CALLS_WITH_A_NAME[call](client, name)
        assert "openapi.json" not in str(refusal.value), name  # the answer to an unknown route


@pytest.mark.full
def test_no_route_accepts_an_invalid_name_in_its_path(http):
    routes = http.get("/openapi.json").json()["paths"]
    asked = [(method, path) for path in routes if "{" in path for method in routes[path]]
    assert asked
    for method, path in asked:
        for name in ("%2E%2E", "%00", "%FF", "a%0A", quote(AWKWARD.replace("/", ""), safe="")):
            url = "/".join(name if "{" in step else step for step in path.split("/"))
            body = {"role": "viewer"} if "tokens" in path else {}
            assert http.request(method, url, json=body).status_code in (400, 404), url


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/filters", {"action": "accept", "reason": "TEXT"}),
        ("/v1/filters", {"action": "accept", "when": "app = 'TEXT'"}),
        ("/v1/commands/restart", {"services": ["TEXT"]}),
        ("/v1/hosts/host-3/drain", {"job": {"reason": "TEXT"}}),
        ("/v1/hosts/host-3/drain", {"job": {"after": ["TEXT"]}}),
        ("/v1/grants/a", {"hosts": ["TEXT"]}),
        ("/v1/apply", {"definitions": {"services": [_IDLE | {"labels": {"TEXT": "a"}}]}}),
        ("/v1/apply", {"definitions": {"services": [_IDLE | {"requires": "a = 'TEXT'"}]}}),
    ],
)
def test_text_that_utf8_cannot_hold_is_refused(http, path, body):
    content = json.dumps(body).replace("TEXT", json.dumps(HARMLESS + "\ud800").strip('"'))
    answer = http.post(path, content=content, headers={"Content-Type": "application/json"})
    assert answer.status_code in (400, 404), answer.text
    assert "openapi.json" not in answer.text
