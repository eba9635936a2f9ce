"""Tests creating, using, expiring and revoking tokens, through real agents."""

import json
import socket
import time
from hashlib import sha256

import httpx
import pytest

from serviced_sched.client import BadInput, Client, Denied, NotFound, Unreachable
from tests.support.local import IDLE
from tests.support.waiting import until


def denial_message(client):
    try:
        client.whoami()
    except Denied as error:
        return str(error)
    return None


def test_a_token_starts_and_stops_working_on_every_agent_at_once(client, agent_urls):
    for url in agent_urls:
        secret = client.create_token("everywhere", "viewer")["token"]
        with Client(url, secret) as viewer:
            assert viewer.whoami()["name"] == "everywhere"
            client.revoke_token("everywhere")
            assert "unknown or revoked" in denial_message(viewer)


def test_only_the_hash_is_stored_and_no_answer_shows_the_hash_or_the_secret(
    cluster, client, client_with_token
):
    made = client_with_token("viewer")
    random, digest = made.secret.partition(".")[2], sha256(made.secret.encode()).hexdigest()
    stored = b"".join(p.read_bytes() for p in (cluster.folder / "data").rglob("store.sqlite*"))
    assert digest.encode() in stored
    assert random.encode() not in stored
    shown = json.dumps([client.tokens(), client.events(), client.snapshot(), made.whoami()])
    assert random not in shown
    assert digest not in shown


def test_a_secret_works_only_complete_and_with_its_own_name(cluster, client_with_token):
    viewer, admin = client_with_token("viewer"), client_with_token("admin")
    random = viewer.secret.partition(".")[2]
    for secret in (f"{admin.name}.{random}", f"admin.{random}", viewer.secret[:-1], "a/b.c", "."):
        with Client(cluster.server, secret) as stranger:
            assert "unknown or revoked" in denial_message(stranger)


def test_a_token_expires(client, client_with_token):
    assert client_with_token("viewer", expires="30d").whoami()["expires"] == pytest.approx(
        time.time() + 30 * 86400, abs=60
    )
    assert client_with_token("viewer", expires="2100-01-01").whoami()["expires"] == 4102444800
    brief = client_with_token("admin", expires="50ms")
    assert "expired at" in until(lambda: denial_message(brief))
    assert [row["expired"] for row in client.tokens() if row["name"] == brief.name] == [True]


@pytest.mark.parametrize(
    ("name", "role", "options", "fix"),
    [
        ("admin", "admin", {}, "restart them with another"),
        ("a.b", "viewer", {}, "not a valid name"),
        ("new", "root", {}, "'viewer', 'operator' or 'admin'"),
        ("new", "admin", {"apps": ["shop"]}, "make it an operator"),
        ("new", "viewer", {"apps": [""]}, "not a valid name"),
        ("new", "viewer", {"expires": ""}, "like 30d"),
        ("new", "viewer", {"expires": "2001-01-01"}, "not in the future"),
        ("new", "viewer", {"expires": "9999-12-31T23:59-12:00"}, "too far in the future"),
    ],
)
def test_a_bad_request_makes_no_token(client, name, role, options, fix):
    before = [row["name"] for row in client.tokens()]
    with pytest.raises(BadInput, match=fix):
        client.create_token(name, role, **options)
    assert [row["name"] for row in client.tokens()] == before


def test_a_token_cannot_be_replaced_and_the_admin_token_cannot_be_revoked(
    client, client_with_token
):
    viewer = client_with_token("viewer")
    with pytest.raises(BadInput, match="revoke it first"):
        client.create_token(viewer.name, "admin")
    assert viewer.whoami()["role"] == "viewer"
    with pytest.raises(BadInput, match="restart them"):
        client.revoke_token("admin")
    with pytest.raises(NotFound):
        client.revoke_token("nobody")


def test_too_low_a_role_is_refused_before_the_body_is_read(cluster, client_with_token):
    url, secret = httpx.URL(cluster.server), client_with_token("viewer").secret
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        head = f"Host: a\r\nAuthorization: Bearer {secret}\r\nContent-Length: 99999999"
        connection.sendall(f"POST /v1/apply HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 403"


def test_a_request_stores_nothing_if_its_token_is_revoked_midway(
    cluster, client, client_with_token
):
    url, admin, body = httpx.URL(cluster.server), client_with_token("admin"), b'{"role": "admin"}'
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        head = f"Host: a\r\nAuthorization: Bearer {admin.secret}\r\nContent-Length: {len(body)}"
        connection.sendall(
            f"POST /v1/tokens/heir HTTP/1.1\r\n{head}\r\nExpect: 100-continue\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 100")  # so the token was accepted
        client.revoke_token(admin.name)
        connection.sendall(body)
        assert connection.recv(12) == b"HTTP/1.1 401"
    assert "heir" not in [row["name"] for row in client.tokens()]


@pytest.mark.full
def test_a_followed_log_ends_when_its_token_is_revoked(client, client_with_token, agent_urls):
    talker = IDLE | {"name": "talker", "command": "echo hello; exec sleep 600"}
    client.apply({"app": "followed", "services": [talker]})
    until(lambda: client.instances(app="followed")[0]["ready"])
    [instance] = client.instances(app="followed")
    readers = [client_with_token("viewer", "followed", server=url) for url in agent_urls]
    streams = [reader.logs(instance["id"], follow=True) for reader in readers]
    assert [next(stream) for stream in streams] == [b"hello\n"] * len(agent_urls)
    for reader in readers:
        client.revoke_token(reader.name)
    for stream in streams:
        with pytest.raises(Unreachable):
            next(stream)
    client.command("remove", app="followed")


def test_every_event_of_a_large_apply_names_the_token(client, client_with_token):
    operator, cursor = client_with_token("operator", "many"), client.events()["cursor"]
    services = [{"name": f"s{n}", "image": "a", "instances": 0} for n in range(205)]
    operator.apply({"app": "many", "services": services})
    events = [e for e in operator.events(cursor)["events"] if e["kind"] in ("apply", "more")]
    operator.command("remove", app="many")
    assert (len(events), events[-1]["message"]) == (200, "and 6 more")
    assert {event["by"] for event in events} == {operator.name}


def test_an_apply_with_only_a_proposal_records_an_event_with_the_token(client, client_with_token):
    operator, cursor = client_with_token("operator"), client.events()["cursor"]
    operator.apply({}, proposal=[{"service": "a.b", "index": 0, "host": "host-1"}])
    assert operator.name in [event["by"] for event in client.events(cursor)["events"]]


def test_the_cli_creates_shows_and_revokes_a_token(cluster):
    made = cluster.run("token", "create", "ci", "--role", "operator", "--app", "b", "--app", "a")
    [secret] = made.out.splitlines()
    as_ci = {"SERVICED_SCHED_TOKEN": secret}
    assert cluster.run("token", "whoami", **as_ci).rows[1][:3] == ["ci", "operator", "a,b"]
    assert "ci" in [row["name"] for row in cluster.json("token", "list")]
    assert "accepts it, as token ci" in cluster.run("doctor", **as_ci).out
    assert "token ci is limited to apps a, b" in cluster.run("snapshot", status=3, **as_ci).err
    assert "needs the role admin" in cluster.run("token", "list", status=3, **as_ci).err
    file = cluster.write("ci.json", {"app": "a", "services": [{"name": "w", "image": "a"}]})
    cluster.run("apply", file, **as_ci)
    assert "a.w: created (by ci)" in cluster.run("events", **as_ci).out
    cluster.run("remove", "w", "--wait", **as_ci)
    cluster.run("token", "revoke", "ci")
    assert "revoked" in cluster.run("ps", status=3, **as_ci).err


def test_a_secret_that_is_passed_as_a_token_name_is_not_printed(cluster, client_with_token):
    secret = client_with_token("viewer").secret
    error = cluster.run("token", "revoke", secret, status=2).err
    assert "the part before its dot" in error
    assert secret not in error


def test_token_create_prints_the_secret_to_stdout_and_the_expiry_to_stderr(cluster):
    made = cluster.run("token", "create", "brief", "--role", "viewer", "--expires", "6m")
    assert len(made.out.splitlines()) == 1
    assert made.err.startswith("Token brief expires at 2")


def test_revoking_a_token_warns_of_its_schedules(client, client_with_token):
    operator = client_with_token("operator")
    operator.add_schedule("orphan", "rebalance", at="+1h")
    (warning,) = client.revoke_token(operator.name)["warnings"]
    client.remove_schedule("orphan")
    assert warning.startswith("schedule orphan uses this token")
