"""Every command that changes something has a dry run, and a dry run stores nothing.

A new command fails here until it takes --dry-run, or is listed as one that changes nothing.
"""

import inspect

import pytest
import typer

from serviced_sched.cli.main import app as cli
from serviced_sched.client import Blocked, Client, Forbidden, Stale
from serviced_sched.store import records
from tests.support.api_cluster import virtual_cluster
from tests.support.api_scenario import exchanges, operations
from tests.support.artifacts import stored_blobs
from tests.support.local import IDLE, Machine
from tests.support.waiting import until

# `backup` writes only the file that it is given, and `secret keygen` only prints.
CHANGE_NOTHING = """
    backup, ca certificate, ca status, capacity, check, config get, config list, context list,
    convert, doctor, events, explain, grant list, history, hosts, images,
    jobs filters list, jobs list,
    jobs show, jobs watch, join-token list, logs, plan, ps, schedule list, schema, score,
    secret keygen, secret list, services, snapshot, stats, status, token list, token whoami,
    volume list, brake list, dashboard, runs list, runs logs, runs show, recommend
"""
# These run an agent or a part of one until they are stopped.
SERVERS = """
    agent, network serve, kubernetes address, kubernetes admit, kubernetes bootstrap,
    kubernetes join, kubernetes secrets
"""
READING_POSTS = {
    "/v1/plan",
    "/v1/backup",
    "/v1/secrets/{app}/{name}/compare",
    "/v1/apps/{app}/blobs/find",
}

# Each would change the cluster below, or this machine, if it were not a dry run.
DRY_RUNS = {
    "apply new.json": "shop.new created",
    "up new.json --data-dir new": "shop.new created",
    "scale web 2": "start",
    "start off": "start",
    "stop web": "stop",
    "pause web": "pause",
    "restart web": "replace",
    "hold web": "held",
    "release db": "held",
    "remove --app shop": "shop.web removed",
    "rollback web": "environment",
    "rollback --app shop": "App shop would return to its state before apply 2",
    "volume adopt data": "This would adopt volume shop.data",
    "volume remove data": "This would delete the data of volume shop.data",
    "cordon host-1": "host-1: would be cordoned",
    "uncordon host-3": "host-3: would be uncordoned",
    "drain host-1": "Nothing was changed",
    "reschedule web/0": "Nothing was changed",
    "rebalance": "",
    "brake release": "Nothing was changed",
    "jobs cancel JOB": "would be cancelled",
    "jobs priority JOB low": "priority would be",
    "jobs filters add pause": "filter 2 would be added",
    "jobs filters remove 1": "filter 1 would be removed",
    "config set auto-rebalance yes": "auto-rebalance would be yes",
    "init --max-running-jobs 3": "would have these settings",
    "init --data-dir new --max-running-jobs 3": "would have these settings",
    "token create new --role viewer": "token new would be created",
    "token revoke ci": "token ci would be revoked",
    "grant set shop --cpu 9": "Nothing was changed",
    "grant remove other": "would be removed",
    "secret set shop.key": "shop.key would be changed",
    "secret create shop.new": "shop.new would be created",
    "secret remove shop.key": "shop.key would be removed",
    "secret rekey": "0 secrets would be encrypted",
    "schedule add day start web --at +1h": "shop.day would start",
    "schedule remove night": "shop.night would be removed",
    "login SERVER --context other": "would log in",
    "context use up": "up would be current",
    "logout mine": "mine would be removed",
}


def names(text):
    return {" ".join(name.split()) for name in text.split(",")}


def commands(group, path=()):
    """Yields each command's name with its options. A group counts if it has options of its own."""
    for name, command in group.commands.items():
        options = {option for parameter in command.params for option in parameter.opts}
        is_group = hasattr(command, "commands")
        if is_group:
            yield from commands(command, (*path, name))
        if not is_group or "--dry-run" in options:
            yield " ".join((*path, name)), options


def test_every_command_has_a_dry_run_or_changes_nothing():
    found = commands(typer.main.get_command(cli))
    lacking = {name for name, options in found if "--dry-run" not in options}
    assert lacking == names(CHANGE_NOTHING) | names(SERVERS)


def test_every_method_of_the_client_that_changes_something_has_a_dry_run():
    lacking = {
        name
        for name, method in inspect.getmembers(Client, inspect.isfunction)
        if not name.startswith("_") and "dry_run" not in inspect.signature(method).parameters
        if any(f'"{verb}"' in inspect.getsource(method) for verb in ("POST", "PUT", "DELETE"))
    }
    assert lacking == {"plan", "backup", "compare_secret", "find_blobs"}


@pytest.mark.full
def test_every_route_that_changes_something_has_a_dry_run_that_stores_nothing(tmp_path):
    """Sends each command of the scenario as a dry run first, which must have the same status."""
    with virtual_cluster(tmp_path) as cluster:
        send, store, rehearsed = cluster.request, cluster.agents["a1"].store, set()

        def contents():
            feed = store.feed(lambda: None, folders=records.durable_folders())
            found = feed.poll(fresh=True)
            feed.close()
            return found, stored_blobs(cluster.agents["a1"].artifacts.folder)

        def rehearse_and_send(method, path, **options):
            body = options.get("json") or {}
            is_read = path in READING_POSTS or path.endswith(("/compare", "/find"))
            if method == "GET" or is_read or body.get("dry_run"):
                return send(method, path, **options)
            before = contents()
            place = "params" if "content" in options else "json"  # A blob is its request's body.
            dry = send(method, path, **options | {place: body | {"dry_run": True}})
            assert contents() == before, path
            real = send(method, path, **options)
            if real.status_code != 403:  # A viewer may preview some of what it may not do.
                assert dry.status_code == real.status_code, f"{path}: {dry.text}"
            if dry.is_success:
                assert not dry.json().get("token"), path
            if contents() != before:
                rehearsed.add(real.request.url.path)
            return real

        cluster.request = rehearse_and_send
        routes = {each.route for each in exchanges(cluster) if each.request.url.path in rehearsed}
        changing = {route for method, route in operations(cluster) if method != "GET"}
        # The scenario's secrets have the current key already, so that command stores nothing.
        assert changing - routes == READING_POSTS | {"/v1/secrets/rekey"}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("dry")) as machine:
        machine.up("--hosts", 3)
        client = machine.client
        machine.write("new.json", {"app": "shop", "services": [IDLE | {"name": "new"}]})
        client.cordon("host-3")
        for value in "12":
            web = IDLE | {"name": "web", "environment": {"V": value}}
            db = IDLE | {"name": "db", "volumes": ["data:/data"]}
            client.apply({"app": "shop", "services": [web, db, IDLE | {"name": "off"}]})
            until(lambda: all(row["settled"] for row in client.services()))
        client.command("stop", "db", "off")
        until(lambda: not client.instances("db", "off"))
        client.command("hold", "db")
        client.add_filter("pause", when="kind = drain")
        machine.job = client.drain("host-3")["job"]
        client.set_secret("shop", "key", "value")
        client.set_grant("other", instances=1)
        client.add_schedule("night", "stop", "web", at="+1h")
        client.create_token("ci", "viewer")
        machine.run("login", machine.server, "--context", "mine", stdin=machine.token)
        yield machine


def state_of(machine):
    """Every stored command is an event, so the first half of the cursor counts them."""
    files = {path: path.read_bytes() for path in (machine.folder / "config").rglob("*.*")}
    cursor = machine.client.events()["cursor"].partition(".")[0]
    return cursor, files, sorted(machine.folder.iterdir())


@pytest.mark.full
@pytest.mark.parametrize("line", DRY_RUNS)
def test_a_dry_run_says_what_it_would_do_and_changes_nothing(shop, line):
    words = line.replace("JOB", shop.job).replace("SERVER", shop.server).split()
    before = state_of(shop)
    assert DRY_RUNS[line] in shop.run(*words, "--dry-run", stdin=shop.token).out
    if words[0] != "up":  # It prints no JSON.
        shop.json(*words, "--dry-run", stdin=shop.token)
    assert state_of(shop) == before


@pytest.mark.full
def test_a_dry_run_is_refused_where_the_command_would_be(shop):
    secret = shop.client.create_token("other", "operator", apps=["other"])["token"]
    with Client(shop.server, secret) as other, pytest.raises(Forbidden):
        other.remove_schedule("shop.night", dry_run=True)
    assert "is a token named ci" in (
        shop.run("token", "create", "ci", "--role", "admin", "--dry-run", status=2).err
    )


@pytest.mark.full
def test_a_confirmed_preview_is_refused_once_the_service_has_changed(shop):
    client = shop.client
    plan = client.scale("db", 3, dry_run=True)
    unchanged = client.scale("db", 1, dry_run=True)
    client.scale("db", 2, expect=client.scale("db", 2, dry_run=True)["expect"])
    for count, stale in ((3, plan), (1, unchanged)):
        with pytest.raises(Stale):
            client.scale("db", count, expect=stale["expect"])
    assert client.services("db")[0]["instances"] == 2


def test_a_dry_run_is_not_sent_where_an_old_agent_would_carry_it_out(monkeypatch):
    sent = []
    monkeypatch.setattr(Client, "_call", lambda _, *call, **__: sent.append(call) or {"format": 1})
    with Client("127.0.0.1:1", "token") as client, pytest.raises(Blocked, match="upgraded"):
        client.revoke_token("ci", dry_run=True)
    assert sent == [("GET", "/v1/status")]
