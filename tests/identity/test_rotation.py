"""Replacing the CA, and the key that encrypts it."""

import pytest

from serviced_sched.client import Client
from serviced_sched.client.contexts import load_contexts
from serviced_sched.client.destination import Destination
from serviced_sched.model.errors import Blocked, Unreachable
from serviced_sched.security.keyring import Keyring, new_key
from serviced_sched.store import records
from serviced_sched.store.interface import Put
from tests.support.joining import requests_of_all_kinds, under_load
from tests.support.local import Machine
from tests.support.waiting import until

full = pytest.mark.full


@pytest.fixture
def machine(cluster, tmp_path):
    """A user's machine, which has logged in to the cluster."""
    folder = cluster.first.folder
    with Machine(tmp_path) as machine:
        del machine.env["SERVICED_SCHED_SERVER"]
        access = "--ca-file", folder.ca_file, "--token-file", folder.token_file
        machine.run("login", cluster.first.url, *access)
        yield machine


def test_a_rotation_restarts_nothing_and_ends_the_old_ca(cluster, machine, monkeypatch):
    host, old, token = cluster.add("a"), cluster.authority, cluster.token()
    [instance], old_files = cluster.run_on(host), host.folder.host_file.read_bytes()
    assert "revokes 2 join tokens" in machine.run("ca", "rotate", "--wait").err
    new = cluster.authority
    assert (len(new.cas), new.signing in old.ids) == (1, False)
    until(lambda: host.folder.cas() == cluster.first.folder.cas() == new.bundle)
    assert machine.run("logs", "a").out == "hello from a\n"
    assert b"".join(cluster.admin.logs(instance)) == b"hello from a\n"
    assert (len(host.runtime.starts), host.agent.membership.joins) == (1, 1)
    monkeypatch.setenv("XDG_CONFIG_HOME", machine.env["XDG_CONFIG_HOME"])
    assert [each.ca for each in load_contexts().contexts.values()] == [new.bundle]

    with pytest.raises(Unreachable, match="the CA has been rotated"):
        cluster.host("b").join(token)
    host.stop()
    host.folder.host_file.write_bytes(old_files)
    with pytest.raises(Unreachable):
        host.ask_to_renew()


@full
def test_rotations_under_load_fail_no_request(cluster):
    schedulers = [cluster.first, cluster.add("s2", "scheduler"), cluster.add("s3", "scheduler")]
    workers = [cluster.add("a"), cluster.add("b")]
    instances = cluster.run_on(*workers)
    with under_load(*requests_of_all_kinds(schedulers, workers, instances)) as counts:
        for _ in range(5):
            assert cluster.admin.rotate_ca()["started"]
            cluster.finish_rotation()
    print(f"{sum(counts)} requests")
    assert [each.agent.membership.joins for each in schedulers + workers] == [1] * 5
    assert [len(each.runtime.starts) for each in workers] == [1, 1]


@full
def test_a_context_may_miss_eight_rotations_and_is_then_told_to_log_in(cluster, machine):
    first_ca = Destination((cluster.first.url,), "shared-token", cluster.first.folder.cas())
    for _ in range(8):
        cluster.admin.rotate_ca()
        cluster.finish_rotation()
    with Client(first_ca) as client:
        client.status()
    cluster.admin.rotate_ca()
    cluster.finish_rotation()
    assert "run `serviced-sched login` again" in machine.run("status", status=3).err


@full
def test_a_rotation_waits_for_an_absent_host_and_admits_new_ones(cluster, machine):
    absent = cluster.add("a")
    absent.stop()
    assert (
        "Start or remove a" in machine.run("ca", "rotate", "--wait", "--timeout", 2, status=1).err
    )
    assert not cluster.admin.rotate_ca()["started"]
    [row] = cluster.admin.ca_status()["authorities"]
    assert (row["step"], row["waiting_for"], len(row["trusted"])) == ("trust", ["a"], 2)
    late = cluster.add("b")
    absent.start()
    cluster.finish_rotation()
    assert all(row["current"] for row in cluster.admin.ca_status()["hosts"])
    cluster.run_on(absent, late)


@full
def test_a_forced_rotation_leaves_absent_hosts_a_way_back(cluster, machine, caplog):
    worker, scheduler = cluster.add("a"), cluster.add("s2", "scheduler")
    [instance] = cluster.run_on(worker)
    worker.stop()
    scheduler.stop()
    assert "must join again: a" in machine.run("ca", "rotate", "--force", "--wait").err

    scheduler.start()
    until(lambda: scheduler.identity.trust.issuer == cluster.authority.signing)
    worker.start(wait=False)
    until(lambda: "the cluster's CA was rotated while this host was away" in caplog.text)
    assert not worker.agent.is_ready
    worker.join(cluster.token(host="a"))
    until(lambda: worker.agent.is_ready)
    assert b"".join(scheduler.client().logs(instance)) == b"hello from a\n"
    assert len(worker.runtime.starts) == 1


@full
def test_the_secrets_key_is_changed_on_schedulers_alone(cluster):
    first, second, worker = cluster.first, cluster.add("s2", "scheduler"), cluster.add("a")
    [old], new = first.keys, new_key()
    cluster.admin.set_secret("default", "pw", "hunter22")
    first.set_keys(new, old)
    admin = first.restart().client()
    for command in admin.rekey_secrets, admin.rotate_ca, lambda: admin.set_secret("x", "y", "z"):
        with pytest.raises(Blocked, match="missing on s2; add it to"):
            command()

    second.set_keys(new, old)
    second.restart()
    assert admin.rekey_secrets()["encrypted"] == 1
    assert {ca.key.key_id for ca in cluster.authority.cas} == Keyring([new], "").ids
    for host in first, second:
        host.set_keys(new)
        host.restart()

    cluster.admin = first.client()
    service = {"name": "db", "image": "web:1", "secrets": ["pw"]}
    cluster.admin.apply({"services": [service]})
    [ref] = until(worker.running)
    assert worker.runtime.secrets(ref) == [b"hunter22"]
    assert cluster.add("s3", "scheduler").keys == (new,)
    cluster.admin.rotate_ca()
    cluster.finish_rotation()


@full
@pytest.mark.parametrize("how", ["restore", "rewind"])
def test_a_store_that_goes_back_does_not_bring_back_the_old_ca(cluster, how):
    host = cluster.add("a")
    [instance], go_back = cluster.run_on(host), cluster.checkpoint(how)
    cluster.admin.rotate_ca()
    cluster.finish_rotation()
    new = cluster.authority
    until(lambda: cluster.first.saved_authority() == new and host.folder.cas() == new.bundle)
    certificates = [each.folder.holder() for each in (host, cluster.first)]
    go_back()
    until(lambda: cluster.authority == new and host.identity.trust.issuer == new.signing)
    until(lambda: cluster.get(records.AGENTS, "a") and host.agent.is_ready)
    assert [each.folder.holder() for each in (host, cluster.first)] == certificates
    assert b"".join(cluster.admin.logs(instance)) == b"hello from a\n"


@full
def test_a_scheduler_rewrites_the_records_of_the_ca_and_of_itself_if_they_are_damaged(cluster):
    first, authority = cluster.first, cluster.authority
    keys = records.AUTHORITIES.key("hosts"), records.IDENTITIES.key("s1"), records.DIRECTORY.path
    until(lambda: first.saved_authority() == authority)
    before = first.identity.id
    first.stop()
    stored = cluster.store.read(keys)
    cluster.store.commit([Put(key, b"{", stored[key].version) for key in keys])
    first.restart()
    until(lambda: all(each.data != b"{" for each in cluster.store.read(keys).values()))
    assert (cluster.authority, first.identity.id) == (authority, before)
    cluster.add("a")
