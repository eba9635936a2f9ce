"""Tests what each kind of token may store and see, through real agents."""

import json
from itertools import count

import pytest

from serviced_sched.client import Forbidden, NotFound
from serviced_sched.model.access import Grant, Token
from serviced_sched.model.cluster import Settings
from serviced_sched.model.host import Cordon, Pool
from serviced_sched.model.job import Filter, Job
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import HostDevice, Task, Ulimit, Volume
from serviced_sched.operations.permissions import check_writes
from tests.support.local import IDLE
from tests.support.waiting import until

WEB = {"name": "web", "image": "nginx", "instances": 0}
MOUNTING = WEB | {"volumes": ["/etc:/host"]}
TOKENS = {
    "viewer": Token("", "t", "viewer"),
    "others": Token("", "t", "operator", ("blog",)),
    "own": Token("", "t", "operator", ("shop",)),
    "operator": Token("", "t", "operator"),
    "admin": Token("", "t", "admin"),
}
_SERIALS = count(1)


@pytest.fixture
def apps(client):
    """Provides two app names, so similar that "did you mean" would suggest each for the other."""
    serial = next(_SERIALS)
    names = f"team{serial}a", f"team{serial}b"
    yield names
    left = [row for row in client.services() if row["app"] in names and row["state"] != "removed"]
    if left:
        client.command("remove", *(f"{row['app']}.{row['service']}" for row in left))


def app_file(app, *services):
    return {"app": app, "services": list(services)}


def allowed_tokens(snapshot, records=(), deletions=()):
    allowed = []
    for name, token in TOKENS.items():
        try:
            check_writes(token, snapshot, records, deletions)
        except Forbidden:
            continue
        allowed.append(name)
    return allowed


def tokens_at_least(weakest):
    names = list(TOKENS)
    return names[names.index(weakest) :]


@pytest.mark.parametrize(
    ("record", "weakest"),
    [
        (Service("web", "shop"), "own"),
        (Service("web", "shop", priority=-5), "own"),
        (Service("web", "shop", priority=1), "operator"),
        (Job("restart", service="shop.web"), "own"),
        (Job("restart", service="shop.web", priority=-1), "operator"),
        (SealedSecret("shop", "key", ""), "own"),
        (Schedule("shop.nightly", "stop", "shop"), "own"),
        (Schedule("nightly", "rebalance"), "operator"),
        (Job("drain", host="a"), "operator"),
        (Job("rebalance"), "operator"),
        (Cordon("a"), "operator"),
        (Cordon("a", removed=True), "admin"),
        (Pool("default"), "others"),
        (Pool("default", preempt=True), "admin"),
        (Datastore("root", "/", 1), "admin"),
        (Settings(), "admin"),
        (Filter("1", "accept"), "admin"),
        (Grant("shop"), "admin"),
        (Token("", "new"), "admin"),
    ],
    ids=str,
)
def test_each_record_needs_its_role(record, weakest):
    assert allowed_tokens(Snapshot(), [record]) == tokens_at_least(weakest)


@pytest.mark.parametrize(
    ("key", "weakest"),
    [
        ("secrets/shop.key", "own"),
        ("schedules/shop.nightly", "own"),
        ("cordons/a", "operator"),
        *(
            (f"{folder}/shop", "admin")
            for folder in ("hosts", "grants", "tokens", "filters", "new")
        ),
    ],
)
def test_each_deletion_needs_its_role(key, weakest):
    snapshot = Snapshot(schedules={"shop.nightly": Schedule("shop.nightly", "stop", "shop")})
    assert allowed_tokens(snapshot, deletions=[key]) == tokens_at_least(weakest)


@pytest.mark.parametrize(
    ("privilege", "task"),
    [
        ("privileged", Task("a", privileged=True)),
        ("host-mounts", Task("a", volumes=(Volume("bind", "/", "/host", read_only=True),))),
        ("host-network", Task("a", network_mode="host")),
        ("capabilities", Task("a", cap_add=("SYS_ADMIN",))),
        ("capabilities", Task("a", ulimits=(Ulimit("rtprio", 99, 99),))),
        ("privileged", Task("a", security_opt=("no-new-privileges", "seccomp=unconfined"))),
        ("devices", Task("a", host_devices=(HostDevice("/dev/sda", "/dev/sda"),))),
        ("process", Task(command="id")),
    ],
)
def test_root_on_a_host_needs_an_administrator_or_the_apps_grant(privilege, task):
    records = [Service("web", "shop", task)]
    assert allowed_tokens(Snapshot(), records) == ["admin"]
    for app, weakest in (("shop", "own"), ("*", "own"), ("blog", "admin")):
        granted = Snapshot(grants={app: Grant(app, privileges=(privilege,))})
        assert allowed_tokens(granted, records) == tokens_at_least(weakest)
    removed = Snapshot(services={"shop.web": Service("web", "shop", task, state="removed")})
    assert allowed_tokens(removed, records) == ["admin"]


def test_an_operator_runs_what_an_administrator_applied_but_cannot_alter_it(
    client, client_with_token, apps
):
    app, operator = apps[0], client_with_token("operator", apps[0])
    client.apply(app_file(app, MOUNTING))
    operator.command("stop", "web")
    operator.scale("web", 1)
    operator.apply(app_file(app, MOUNTING | {"memory": "1M"}))
    operator.command("restart", "web")
    altered = app_file(app, MOUNTING | {"command": "id"})
    assert "would be refused" in operator.plan(altered)["warnings"][0]
    assert client.plan(altered)["warnings"] == []
    with pytest.raises(Forbidden, match="needs host-mounts"):
        operator.apply(altered)
    operator.apply(app_file(app, WEB))
    assert "host-mounts" in operator.rollback("web", dry_run=True)["warnings"][0]
    with pytest.raises(Forbidden, match="needs host-mounts"):
        operator.rollback("web")


def test_a_privileged_services_volume_cannot_be_written_from_another(
    client, client_with_token, apps
):
    app, operator = apps[0], client_with_token("operator")
    privileged = WEB | {"volumes": ["/etc:/host", "code:/code"]}
    client.apply(app_file(app, privileged))
    operator.apply(app_file(app, WEB | {"name": "reader", "volumes": ["code:/code:ro"]}))
    writer = WEB | {"name": "writer", "volumes": ["code:/code"]}
    with pytest.raises(Forbidden, match="would write volume code"):
        operator.apply(app_file(app, privileged, writer))  # Alone, it would look like a rename.


def test_a_limited_token_joins_another_apps_network_once_it_is_granted(
    client, client_with_token, apps
):
    (own, other), operator = apps, client_with_token("operator", apps[0])
    client.apply(app_file(other, WEB))
    joining = app_file(own, WEB | {"networks": {f"{other}_default": {"external": True}}})
    assert "would be refused" in operator.plan(joining)["warnings"][0]
    with pytest.raises(Forbidden, match=f"would share network {other}_default"):
        operator.apply(joining)
    assert client.set_grant(own, networks=[f"{other}_*"])["networks"] == [f"{other}_*"]
    operator.apply(joining)
    (stored,) = (each for each in client.snapshot()["services"] if each["app"] == own)
    assert stored["networks"][f"{other}_default"]["owner"] == other
    assert [row["change"] for row in operator.apply(joining)["changes"]] == ["unchanged"]
    operator.apply(app_file(own, WEB))
    assert client.set_grant(own, networks=None)["networks"] == []
    with pytest.raises(Forbidden, match="would share network"):
        operator.rollback("web")
    client.remove_grant(own)


def test_a_pool_in_a_file_is_refused_only_if_it_differs(client, client_with_token, apps):
    app, operator, pool = (
        apps[0],
        client_with_token("operator", apps[0]),
        {"name": apps[0], "grace": 5},
    )
    client.apply({"pools": [pool]})
    operator.apply(app_file(app, WEB) | {"pools": [pool]})
    with pytest.raises(Forbidden, match=f"pool {app} needs the role admin.*leave it out"):
        operator.apply(app_file(app, WEB | {"name": "other"}) | {"pools": [pool | {"grace": 6}]})
    assert [row["service"] for row in operator.services()] == ["web"]


def test_a_limited_token_cannot_reach_another_app_through_its_own_file(
    client, client_with_token, apps
):
    (own, other), operator = apps, client_with_token("operator", apps[0])
    client.apply(app_file(other, WEB))
    attempts = [
        app_file(own, WEB | {"app": other}),
        app_file(own, WEB) | {"apps": [other]},
        app_file(own, WEB | {"anti_affinity": [{"service": f"{other}.web"}]}),
        app_file(own, WEB | {"affinity": [{"tag": "db"}]}),
    ]
    for definitions in attempts:
        for call in (operator.plan, operator.apply):
            with pytest.raises(Forbidden):
                call(definitions, prune=True)
    for solver in ({"optimize": {}}, {"proposal": [{"service": "a.b", "index": 0, "host": "a"}]}):
        with pytest.raises(Forbidden, match="no app limit"):
            operator.apply(app_file(own, WEB), **solver)
    assert operator.services() == []
    assert client.services(app=other)[0]["state"] == "running"


def test_the_error_says_that_an_app_key_is_outside_the_tokens_apps(client_with_token, apps):
    with pytest.raises(Forbidden, match="an `app` of the definitions is outside that limit"):
        client_with_token("operator", apps[0]).apply(
            app_file(apps[0], WEB, WEB | {"name": "stray", "app": "typo"})
        )


def test_a_limited_token_may_keep_the_priority_and_affinity_that_an_administrator_set(
    client, client_with_token, apps
):
    (own, other), operator = apps, client_with_token("operator", apps[0])
    favoured = WEB | {"priority": 5, "anti_affinity": [{"service": f"{other}.web"}]}
    client.apply(app_file(own, favoured))
    operator.apply(app_file(own, favoured | {"image": "newer"}))
    with pytest.raises(Forbidden, match="priority"):
        operator.apply(app_file(own, favoured | {"priority": 6}))


def test_a_name_is_looked_up_only_in_the_tokens_apps(client, client_with_token, apps):
    (own, other), operator = apps, client_with_token("operator", apps[0])
    client.apply(app_file(other, WEB, WEB | {"name": "ledger"}, WEB | {"name": "webs"}))
    with pytest.raises(NotFound) as caught:
        operator.services(app=own)
    assert "did you mean" not in str(caught.value)
    operator.apply(app_file(own, WEB))
    assert operator.command("stop", "web")["changes"][0]["app"] == own
    assert operator.status()["services"] == {"stopped": 1}

    def refusal(name):
        with pytest.raises((Forbidden, NotFound)) as caught:
            operator.history(name)
        return type(caught.value), str(caught.value).replace(name, "NAME")

    assert refusal("ledger") == refusal("absent")
    assert refusal(f"{other}.web") == refusal(f"{other}.absent") == refusal("absent.web")
    assert "did you mean" not in refusal("ledgers")[1]
    assert other not in refusal(f"{own}.ledger")[1]
    hinted = operator.plan(app_file(own, WEB | {"affinity": [{"service": "ledger"}]}))["warnings"]
    assert hinted == [f"{own}.web: there is no service ledger"]


def test_a_reason_does_not_name_another_apps_instance(client, client_with_token, apps):
    (own, other), viewer = apps, client_with_token("viewer", apps[0])
    pinned = IDLE | {"name": "web", "host": "host-1"}
    client.apply(app_file(other, pinned | {"anti_affinity": [{"service": f"{own}.web"}]}))
    until(lambda: client.instances(app=other)[0]["host"])
    client.apply(app_file(own, pinned))
    until(lambda: f"{other}.web" in client.instances(app=own)[0]["reason"])
    for answer in (viewer.instances(), viewer.explain("web"), viewer.plan(), viewer.services()):
        assert "another app's service" in json.dumps(answer)
        assert other not in json.dumps(answer)


def test_a_limited_token_controls_only_its_own_jobs(client, client_with_token, apps, http):
    (own, other), operator = apps, client_with_token("operator", apps[0])
    for app in apps:
        client.apply(app_file(app, IDLE | {"name": "web"}))
    until(lambda: all(client.instances(app=app)[0]["ready"] for app in apps))
    [theirs] = client.command("restart", app=other)["jobs"]

    def restart(**job):
        headers = {"Authorization": f"Bearer {operator.secret}"}
        return http.post("/v1/commands/restart", json={"app": own, "job": job}, headers=headers)

    assert restart(after=[theirs]).status_code == restart(priority="high").status_code == 403
    [mine] = restart(priority="low").json()["jobs"]
    assert [(job["id"], job["by"]) for job in operator.jobs()] == [(mine, operator.name)]
    assert operator.cancel(mine)["id"] == mine
