"""Calls every route with no token, a viewer's token and another app's. List new routes here."""

from typing import NamedTuple, get_args

import httpx
import pytest

from serviced_sched.api.routing import access_of
from serviced_sched.operations.edits import Verb
from serviced_sched.operations.operation import Access
from tests.support.local import IDLE
from tests.support.waiting import until

APP, SERVICE, OTHER_APP = "zebra", "stripes", "okapi"
FILE = {"app": APP, "services": [IDLE | {"name": SERVICE, "instances": 2}]}
NIGHTLY = {"name": "nightly", "action": "stop", "app": APP, "cron": "0 3 29 2 *"}
DRY = {"dry_run": True}


class Call(NamedTuple):
    """A request, and the status that each caller gets. Any name in the request belongs to APP."""

    viewer: int
    other_app: int  # for an operator of another app
    body: dict | None = None
    query: dict | None = None
    anonymous: int = 401
    shows_app: bool = (
        False  # The viewer sees APP, so there is something to hide from the other app.
    )


OPEN = Call(200, 200, anonymous=200)
FOR_ALL = Call(200, 200)
FILTERED = Call(200, 200, shows_app=True)
VIEWER_ONLY = Call(200, 403)
NEITHER = Call(403, 403)


def refused(**body):
    return NEITHER._replace(body=body)


def dry_run_only(**body):
    return [refused(**body), Call(200, 403, body | DRY)]


SELECTIONS = [
    FILTERED,
    Call(200, 403, query={"app": APP}),
    Call(200, 403, query={"service": SERVICE}),
]
EXPECTED = {
    "GET /healthz": [OPEN],
    "GET /readyz": [OPEN],
    "GET /metrics": [VIEWER_ONLY],
    "GET /v1/whoami": [FOR_ALL],
    "GET /v1/status": [FOR_ALL],
    "GET /v1/overview": [FILTERED],
    "GET /v1/hosts": [FOR_ALL],
    "GET /v1/services": SELECTIONS,
    "GET /v1/instances": SELECTIONS,
    "GET /v1/stats": SELECTIONS,
    "GET /v1/stats/services": SELECTIONS,
    "GET /v1/stats/hosts": [FOR_ALL, *SELECTIONS[1:]],
    "GET /v1/recommendations": SELECTIONS,
    "GET /v1/recommendations/hosts": [VIEWER_ONLY],
    "GET /v1/endpoints": [FOR_ALL, *SELECTIONS[1:]],
    "GET /v1/endpoints/prometheus": [FOR_ALL, *SELECTIONS[1:]],
    "GET /v1/endpoints/traefik": [FOR_ALL, *SELECTIONS[1:]],
    "GET /v1/logs": SELECTIONS[1:],
    "GET /v1/instances/{id}/logs": [VIEWER_ONLY, VIEWER_ONLY._replace(query={"kept": True})],
    "GET /v1/services/{service}/explanation": [VIEWER_ONLY],
    "GET /v1/services/{service}/history": [VIEWER_ONLY],
    "GET /v1/network/paths": [VIEWER_ONLY],
    "GET /v1/snapshot": [VIEWER_ONLY],
    "GET /v1/events": [FILTERED],
    "POST /v1/plan": [FILTERED._replace(body={}), Call(200, 403, {"definitions": FILE})],
    "POST /v1/apply": [refused(definitions=FILE), refused(definitions={"apps": [APP]}, prune=True)],
    "POST /v1/services/{service}/scale": dry_run_only(instances=2),
    "POST /v1/commands/{verb}": [*dry_run_only(app=APP), refused(services=[SERVICE])],
    "POST /v1/services/{service}/rollback": dry_run_only(to=1),
    "GET /v1/apps/{app}/history": [VIEWER_ONLY],
    "POST /v1/apps/{app}/rollback": dry_run_only(to=1),
    "POST /v1/services/{service}/reschedule": dry_run_only(index=0),
    "POST /v1/hosts/{host}/cordon": [NEITHER],
    "POST /v1/hosts/{host}/uncordon": [NEITHER],
    "POST /v1/hosts/{host}/drain": dry_run_only(),
    "POST /v1/hosts/{host}/remove": [refused(force=True), Call(412, 403, DRY)],  # it is alive
    "POST /v1/hosts/{host}/dead": [refused(), Call(412, 403, DRY)],
    "GET /v1/brake": [FOR_ALL],
    "POST /v1/brake/release": dry_run_only(),
    "GET /v1/score": [VIEWER_ONLY],
    "POST /v1/rebalance": dry_run_only(),
    "GET /v1/check": [VIEWER_ONLY],
    "GET /v1/capacity": [
        Call(200, 200, query={"memory": "1G"}),
        Call(200, 403, query={"service": SERVICE}),
    ],
    "GET /v1/jobs": [FILTERED],
    "GET /v1/jobs/{job}": [VIEWER_ONLY],
    "POST /v1/jobs/{job}/cancel": [NEITHER],
    "POST /v1/jobs/{job}/priority": [refused(priority="low")],
    "GET /v1/filters": [VIEWER_ONLY],
    "POST /v1/filters": [refused(action="pause")],
    "POST /v1/filters/{filter}/remove": [NEITHER],
    "GET /v1/settings": [FOR_ALL],
    "POST /v1/settings": [refused(settings={"auto-rebalance": "yes"})],
    "GET /v1/volumes": [FILTERED],
    "POST /v1/volumes/adopt": [refused(name="data", app=APP)],
    "POST /v1/volumes/remove": [refused(name="data", app=APP), Call(403, 404, {"name": "data"})],
    "GET /v1/runs": SELECTIONS,
    "GET /v1/runs/{run}": [VIEWER_ONLY],
    "POST /v1/runs/{run}/renew": [NEITHER],
    "POST /v1/runs/{run}/cancel": [refused(), refused(**DRY)],
    "POST /v1/services/{service}/runs": [refused(), refused(**DRY)],
    "POST /v1/services/{service}/one-off": [refused(command=["true"]), refused(**DRY)],
    "GET /v1/schedules": [FILTERED],
    "POST /v1/schedules": [
        refused(**NIGHTLY),
        refused(**NIGHTLY | {"app": None, "services": [SERVICE]}),
        refused(**NIGHTLY | {"app": None, "action": "rebalance"}),
    ],
    "POST /v1/schedules/{schedule}/remove": [NEITHER],
    "GET /v1/images": [Call(403, 200)],
    "POST /v1/apps/{app}/blobs/find": [refused(digests=[])],
    "POST /v1/apps/{app}/blobs/{digest}": [NEITHER],
    "GET /v1/backup": [NEITHER],
    "POST /v1/backup": [refused(passphrase="a long enough phrase")],
    "GET /v1/tokens": [NEITHER],
    "POST /v1/tokens/{name}": [refused(role="admin")],
    "POST /v1/tokens/{name}/revoke": [NEITHER],
    "GET /v1/directory": [Call(404, 404, anonymous=404)],  # It is open, but this cluster has no CA.
    "GET /v1/join-tokens": [NEITHER],
    "POST /v1/join-tokens": [refused(role="scheduler")],
    "POST /v1/join-tokens/{token_id}/revoke": [NEITHER],
    "GET /v1/ca": [Call(412, 403)],
    "POST /v1/ca/rotate": [refused(force=True)],
    "GET /v1/grants": [FILTERED],
    "POST /v1/grants/{app}": [refused(privileges=["privileged"])],
    "POST /v1/grants/{app}/remove": [NEITHER],
    "GET /v1/secrets": [FILTERED],
    "POST /v1/secrets/rekey": [NEITHER],
    "POST /v1/secrets/{app}/{name}": [refused(value="changed")],
    "POST /v1/secrets/{app}/{name}/compare": [refused(value="guess")],
    "POST /v1/secrets/{app}/{name}/remove": [NEITHER],
}


@pytest.fixture
def path_values(client):
    """Gives APP one record of each kind, and provides the values for each parameter of a path."""
    client.set_secret(APP, "key", "value")
    client.set_grant(APP, instances=10)
    client.apply({"app": APP, "services": [IDLE | {"name": SERVICE, "volumes": ["data:/d"]}]})
    client.add_schedule("nightly", "stop", app=APP, cron=NIGHTLY["cron"])
    until(lambda: client.services(app=APP)[0]["settled"])
    [job] = client.command("restart", app=APP)["jobs"]
    until(lambda: client.job(job)["state"] == "done" and client.services(app=APP)[0]["settled"])
    [instance] = client.instances(app=APP)
    run = client.start_one_off(SERVICE, ["true"], detach=True)["id"]
    until(lambda: client.get_run(run)["ended"] and len(client.instances(app=APP)) == 1)
    yield {
        "run": [run],
        "service": [SERVICE, f"{APP}.{SERVICE}"],
        "verb": get_args(Verb),
        "id": [instance["id"]],
        "host": [instance["host"]],
        "job": [job],
        "filter": ["1"],
        "token_id": ["5d4c3b2a"],
        "schedule": [f"{APP}.nightly"],
        "app": [APP],
        "name": ["key"],
        "digest": ["sha256:" + "0" * 64],
    }
    client.remove_schedule(f"{APP}.nightly")
    client.command("remove", app=APP)
    client.remove_grant(APP)


def fill_path(path, path_values):
    paths = [path]
    for name, values in path_values.items():
        paths = list({each.replace(f"{{{name}}}", value) for each in paths for value in values})
    return sorted(paths)


def stored_state(client):
    """Returns what commands can write, except for what the leader may change in the meantime."""
    return {
        "commands' events": client.events()["cursor"].partition(".")[0],
        "services": client.services(app=APP),
        "jobs": [job for job in client.jobs() if job["app"] == APP],
        "cordons": [host["cordoned"] for host in client.hosts()],
        "tokens": client.tokens(),
        "grants": client.grants(),
        "secrets": client.secrets(),
        "schedules": client.schedules(),
        "runs": client.runs(),
        "volumes": client.volumes(),
        "filters": client.filters(),
        "settings": client.settings(),
    }


def test_every_route_is_listed_in_this_file(http):
    paths = http.get("/openapi.json").json()["paths"]
    assert {f"{method.upper()} {path}" for path in paths for method in paths[path]} == {*EXPECTED}


def test_a_route_that_declares_no_access_needs_an_administrator():
    assert access_of(lambda: None) == Access("admin", per_app=False, viewer_dry_run=False)


def test_no_route_lets_a_stranger_a_viewer_or_another_app_do_more_than_it_may(
    client, agent_urls, client_with_token, path_values
):
    secrets = {
        "anonymous": None,
        "viewer": client_with_token("viewer").secret,
        "other_app": client_with_token("operator", OTHER_APP).secret,
    }
    requests = [
        (url, route.split()[0], path, call)
        for url in (agent_urls[0], agent_urls[-1])  # a scheduler, and a plain worker
        for route, calls in EXPECTED.items()
        for path in fill_path(route.split()[1], path_values)
        for call in calls
    ]
    before, failures = stored_state(client), []
    with httpx.Client(trust_env=False, timeout=60) as http:
        for url, method, path, call in requests:
            for who, secret in secrets.items():
                headers = {"Authorization": f"Bearer {secret}"} if secret else {}
                response = http.request(
                    method, url + path, json=call.body, params=call.query, headers=headers
                )
                # Only a bare name, which the caller gave, may be quoted back.
                text = response.text.replace(f"no service named '{SERVICE}'", "")
                shown = APP in text or SERVICE in text
                leaks = shown and who != "viewer"
                shows_nothing = call.shows_app and who == "viewer" and not shown
                if response.status_code != getattr(call, who) or leaks or shows_nothing:
                    failures.append((who, method, path, response.status_code, text[:200]))
    assert failures == []
    assert stored_state(client) == before


def test_an_apps_own_operator_may_use_its_secrets_and_schedules(client, client_with_token):
    operator = client_with_token("operator", "giraffe")
    client.set_grant("giraffe", privileges=["process"])
    operator.set_secret("giraffe", "key", "value")
    operator.apply({"app": "giraffe", "services": [IDLE | {"name": "neck", "instances": 0}]})
    made = operator.add_schedule("nightly", "stop", "neck", cron=NIGHTLY["cron"])
    assert made["by"] == operator.name
    for rows in (operator.secrets(), operator.schedules(), operator.grants()):
        assert [row["app"] for row in rows] == ["giraffe"]
    operator.remove_schedule(made["id"])
    operator.remove_secret("giraffe", "key")
    operator.command("remove", "neck")
    client.remove_grant("giraffe")
