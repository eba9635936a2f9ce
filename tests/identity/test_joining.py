"""Join tokens, and hosts that join a real scheduler with them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from serviced_sched.agent.identity import schedulers
from serviced_sched.model.errors import BadInput, Blocked, Denied, Forbidden, NameHeld, Unreachable
from serviced_sched.model.joining import JoinAnswer
from serviced_sched.security.join_token import format_join_token, parse_join_token
from serviced_sched.store import records
from tests.support.joining import Cluster
from tests.support.local import Machine
from tests.support.waiting import until

full = pytest.mark.full


@pytest.fixture
def traffic(monkeypatch):
    """The URL, the request and the answer of each call that a host makes to join or renew."""
    calls, real = [], schedulers.call

    def call(url, context, body, kind):
        calls.append(entry := [url, msgspec.json.encode(body).decode(), None])
        entry[2] = msgspec.json.encode(answer := real(url, context, body, kind)).decode()
        return answer

    monkeypatch.setattr(schedulers, "call", call)
    return calls


def altered(token, **changes):
    return format_join_token(parse_join_token(token)._replace(**changes))


def test_a_worker_keeps_its_private_key_and_gets_no_other_key(cluster, traffic):
    host = cluster.host("a")
    # The role in the token's text is only a hint.
    answer = host.join(altered(cluster.token(), role="scheduler"))
    assert (answer.role, answer.secret_keys, answer.token) == ("worker", (), "")
    files = {each.name: each.stat().st_mode & 0o077 for each in host.folder.path.iterdir()}
    assert files == {"ca.pem": 0, "host.pem": 0, "enrolment.json": 0}
    host.start()
    cluster.run_on(host)
    first_line_of_key = host.folder.host_file.read_text().splitlines()[1]
    assert traffic
    for secret in first_line_of_key, "PRIVATE KEY", cluster.first.keys[0]:
        assert secret not in str(traffic)


@full
def test_a_token_that_is_not_valid_admits_nobody(cluster):
    host, good, revoked = cluster.host("a"), cluster.token(), cluster.token()
    cluster.admin.revoke_join_token(revoked)
    expired = cluster.token(expires="1s")
    until(lambda: len(cluster.admin.join_tokens()) == 1)
    mistyped = good[:20] + ("A" if good[20] != "A" else "B") + good[21:]
    for token, error, words in [
        (revoked, Denied, "expired or been revoked"),
        (expired, Denied, "by this host's clock"),
        (altered(expired, expires=time.time() + 60), Denied, "expired or been revoked"),
        (altered(good, secret="00" * 16), Denied, "expired or been revoked"),
        (mistyped, BadInput, "mistyped or cut short"),
        (good[:-3], BadInput, "mistyped or cut short"),
        (good[:-3] + "\N{HORIZONTAL ELLIPSIS}", BadInput, "mistyped or cut short"),
        ("", BadInput, "not a join token"),
        (cluster.first.folder.token_file.read_text(), BadInput, "not a join token"),
    ]:
        with pytest.raises(error, match=words):
            host.join(token)
        assert (host.folder.has_joined, host.identity) == (False, None)
    host.join(f"\N{BYTE ORDER MARK} {good[:40]}\r\n{good[40:]} \r\n")
    assert host.identity.role == "worker"


def test_the_secret_is_sent_only_to_a_scheduler_with_the_pinned_ca(cluster, tmp_path, traffic):
    with Cluster(tmp_path / "other") as other:
        token, host = cluster.token(), cluster.host("a")
        with pytest.raises(Unreachable, match="the token was not sent"):
            host.join(altered(token, schedulers=(other.first.url,)))
        assert parse_join_token(token).secret not in str(traffic)
        host.join(altered(token, schedulers=(other.first.url, cluster.first.url)))
        assert host.identity

        host.start().stop()
        before = host.folder.host_file.read_bytes()
        with pytest.raises(Blocked, match="run `serviced-sched leave` first"):
            host.join(other.token())
        assert host.folder.host_file.read_bytes() == before
        assert not other.get(records.IDENTITIES, "a")


@full
def test_naming_the_pinned_ca_does_not_make_a_host_a_scheduler(cluster):
    worker = cluster.add("a")  # It has the CA, and a certificate from it.
    with pytest.raises(Unreachable, match="failed the TLS handshake"):
        cluster.host("b").join(altered(cluster.token(), schedulers=(worker.url,)))


@full
def test_a_name_in_use_is_refused_unless_the_token_is_for_it(cluster):
    first, second = cluster.add("a"), cluster.host("a", machine="second")
    before, token = first.identity, cluster.token(host="a")
    for each, kind in (cluster.token(), Blocked), (token, NameHeld):
        with pytest.raises(Blocked, match="an agent named a is already running") as refusal:
            second.join(each)
        assert refusal.type is kind  # Waiting helps only with a token for that name.
    first.stop()
    with pytest.raises(Blocked, match="join-token --host a"):
        second.join(cluster.token())
    with pytest.raises(Blocked, match="s1 is a scheduler"):
        cluster.host("s1", machine="third").join(cluster.token(host="s1"))
    with pytest.raises(Forbidden, match="only for host a"):
        cluster.host("b").join(token)
    assert first.identity == before
    assert not second.folder.path.exists()  # It keeps no key that was refused.

    second.join(token)
    with pytest.raises(Forbidden, match="join-token --host a"):
        first.ask_to_renew()
    first.start(wait=False)
    assert "needs a new join token" in str(until(lambda: first.agent.refusal, 15))
    second.start()


@full
def test_a_token_may_be_limited_to_a_pool(cluster):
    host, token = cluster.host("a"), cluster.token(pool="edge")
    with pytest.raises(Forbidden, match="only for pool edge"):
        host.join(token, pool="default")
    assert host.join(token).pool == host.identity.pool == host.folder.enrolment().pool == "edge"


def test_a_join_can_be_repeated_from_wherever_it_was_interrupted(cluster, monkeypatch):
    host, token, real = cluster.host("a"), cluster.token(), schedulers.call

    def interrupt(*_):
        raise InterruptedError

    def lose_the_answer(*arguments):
        answer = real(*arguments)
        return interrupt() if isinstance(answer, JoinAnswer) else answer

    monkeypatch.setattr(schedulers, "call", lose_the_answer)
    with pytest.raises(InterruptedError):
        host.join(token)
    monkeypatch.undo()
    first_id = host.identity.id
    with pytest.raises(InterruptedError):
        host.join(token, before_finish=interrupt)
    assert not host.folder.has_joined
    host.join(token)
    host.start()
    [instance] = cluster.run_on(host)
    for again in token, cluster.token():
        host.join(again)
        assert b"".join(cluster.admin.logs(instance)) == b"hello from a\n"
    assert (host.identity.id, len(host.runtime.starts)) == (first_id, 1)


@full
def test_a_token_for_one_host_serves_only_the_first_machine_that_uses_it(cluster):
    first, second = cluster.host("a"), cluster.host("a", machine="second")
    token = cluster.token(host="a")
    first.join(token)
    first.join(token)
    with pytest.raises(Blocked, match="a new token from `serviced-sched join-token --host a`"):
        second.join(token)
    with pytest.raises(Blocked, match="join-token --role scheduler --host a"):
        second.join(cluster.token("scheduler"))
    first.join(cluster.token(host="a"))
    with pytest.raises(Denied, match="revoked"):
        second.join(token)


def test_of_two_hosts_that_race_for_a_name_only_one_gets_it(cluster):
    urls, token = (cluster.first.url, cluster.add("s2", "scheduler").url), cluster.token()
    start = threading.Barrier(2)

    def join(host, url):
        start.wait()
        host.join(altered(token, schedulers=(url,)))

    for name in "abcdefghij":
        hosts = [cluster.host(name, machine=f"{name}{number}") for number in range(2)]
        with ThreadPoolExecutor(2) as threads:
            attempts = [threads.submit(join, *each) for each in zip(hosts, urls, strict=True)]
        [error] = filter(None, (each.exception() for each in attempts))
        assert isinstance(error, Blocked)
        [winner] = (each for each in hosts if each.folder.has_joined)
        assert winner.folder.holder().identity == winner.identity.id


@full
def test_a_scheduler_that_joined_admits_hosts_while_the_first_is_away(cluster):
    second = cluster.add("s2", "scheduler")
    assert second.keys == cluster.first.keys
    assert second.client().whoami()["name"] != cluster.admin.whoami()["name"]
    token, host = cluster.token(), cluster.host("a")
    cluster.first.stop()
    host.join(token)
    host.start()


def test_the_commands_make_list_and_revoke_tokens(cluster, tmp_path):
    folder = cluster.first.folder
    with Machine(tmp_path) as machine:
        machine.env["SERVICED_SCHED_SERVER"] = cluster.first.url
        access = "--ca-file", folder.ca_file, "--token-file", folder.token_file
        plain = parse_join_token(machine.run("join-token", *access).out)
        assert (plain.role, plain.schedulers) == ("worker", (cluster.first.url,))
        assert plain.expires == pytest.approx(time.time() + 86400, abs=60)
        limits = "--role", "scheduler", "--expires", "2h", "--host", "b", "--pool", "edge"
        made = machine.json("join-token", *limits, *access)
        assert parse_join_token(made["token"]).id == made["id"]
        assert made["expires"] - made["created"] == pytest.approx(7200)

        listed = machine.run("join-token", *access, "list")
        assert [row[:4] for row in listed.rows[1:]] == [
            [plain.id, "worker", "(any)", "(any)"],
            [made["id"], "scheduler", "b", "edge"],
        ]
        assert plain.secret not in str(cluster.contents()) + str(cluster.admin.events())
        machine.run("join-token", "revoke", plain.id, *access)
        machine.run("join-token", "revoke", made["token"], *access)
        for bad in ("--expires", "soon"), ("--expires", "2y"), ("--host", "a/b"), ("--pool", ""):
            machine.run("join-token", *bad, *access, status=2)
        machine.run("join-token", "--role", "worker", "list", *access, status=2)
        assert machine.json("join-token", "list", *access) == []

        assert machine.run("ca", "certificate", *access).out == folder.cas()
        assert machine.run("ca", *access).rows[-1][:4] == ["s1", "scheduler", "live", "current"]
