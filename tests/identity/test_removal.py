"""`remove-host` ends a joined host's access, and nothing but a new join token gives it back."""

import time

import httpx
import pytest

from serviced_sched.agent.membership import Refused
from serviced_sched.agent.stats import collector
from serviced_sched.model.ensemble import Ensemble, ZooKeeperMember
from serviced_sched.model.errors import Blocked, Denied, Forbidden, NotFound, Unreachable
from serviced_sched.model.identity import tls_name
from serviced_sched.security.certificates import new_authority
from serviced_sched.security.tls import named_context
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Put, StoreUnavailable
from tests.support.identities import Issuer
from tests.support.waiting import until

full = pytest.mark.full


def manage_zookeeper(cluster, *members):
    """Stores what the managed ZooKeeper's first member would."""
    authority = new_authority("zookeeper", cluster.first.agent.keyring, time.time())
    ensemble = Ensemble(members, last_id=len(members), voters=(1,))
    cluster.store.commit(
        [
            Put(records.AUTHORITIES.key("zookeeper"), layout.encode(authority), None),
            Put(records.ENSEMBLE.path, layout.encode(ensemble), None),
        ]
    )


def test_a_removed_worker_can_do_nothing_until_it_has_a_new_token(cluster):
    host, token = cluster.host("a"), cluster.token()
    host.join(token)
    host.start(has_tunnel=True)
    store = host.agent.store
    until(lambda: cluster.get(records.PEERS, "a"))
    host.ask_to_renew()

    [warning] = cluster.admin.remove_host("a")["warnings"]
    assert "is revoked too" in warning
    with pytest.raises(StoreUnavailable):
        store.read([layout.SETTINGS])
    with pytest.raises(Forbidden, match="no longer a member"):
        host.ask_to_renew()
    with pytest.raises(Denied, match="revoked"):
        host.join(token)
    until(lambda: not cluster.get(records.PEERS, "a") and not cluster.get(records.AGENTS, "a"))
    for _ in range(2):
        assert "needs a new join token" in str(until(lambda: host.agent.refusal))
        host.stop()
        host.start(wait=False)
    assert cluster.admin.hosts() == []

    host.stop()
    host.join(cluster.token())
    host.start()
    cluster.run_on(host)


@full
def test_a_running_host_with_instances_is_removed_only_by_force(cluster):
    hosts = {name: cluster.add(name) for name in "ab"}
    cluster.admin.apply({"services": [{"name": "web", "image": "web:1"}]})
    [home] = until(lambda: [each for each in hosts.values() if each.running()])
    [other], instance = set(hosts.values()) - {home}, f"{home.name}-{home.running()[0].serial}"
    with pytest.raises(Blocked, match=f"run `drain {home.name} --wait` first"):
        cluster.admin.remove_host(home.name)
    cluster.admin.remove_host(home.name, force=True, dry_run=True)
    assert home.identity
    warnings = cluster.admin.remove_host(home.name, force=True)["warnings"]
    assert f"{home.name} keeps its containers until `serviced-sched leave` runs there" in warnings
    until(other.running)
    until(lambda: [row["name"] for row in cluster.admin.hosts()] == [other.name])
    with pytest.raises(NotFound):
        list(cluster.admin.logs(instance))

    home.stop()
    home.join(cluster.token())
    home.start()
    until(lambda: not home.running())
    assert (len(other.running()), cluster.store.read([layout.RESTORED])) == (1, {})


@full
def test_a_host_is_taken_off_the_network_while_the_store_waits_for_release(cluster):
    cluster.add("a", has_tunnel=True)
    cluster.add("b", has_tunnel=True)
    until(lambda: cluster.get(records.PEERS, "a") and cluster.get(records.PEERS, "b"))
    cluster.store.commit([Put(layout.RESTORED, layout.EMPTY, None)])
    cluster.admin.remove_host("a")
    assert not cluster.get(records.PEERS, "a")
    cluster.admin.release_brake()
    until(lambda: cluster.get(records.INGRESS, "hosts").hosts == ("b",))
    assert not cluster.get(records.PEERS, "a")


@full
@pytest.mark.parametrize("is_running", [True, False])
def test_removing_a_scheduler_replaces_the_ca_and_revokes_its_token(cluster, is_running):
    roles = "scheduler", "worker"
    gone, worker = cluster.add("s2", "scheduler", roles=roles), cluster.add("a")
    [instance], old = cluster.run_on(worker), cluster.authority
    with_its_token = cluster.first.client(gone.folder.token_file.read_text().strip())
    with_its_token.status()
    if not is_running:
        gone.stop()
    cluster.admin.remove_host("s2")
    with pytest.raises(Denied):
        with_its_token.status()
    if not is_running:
        gone.start(wait=False, roles=roles)
    assert "s2 has been removed" in str(until(lambda: gone.agent.refusal))
    assert is_running or not gone.agent.is_ready
    gone.stop()
    with pytest.raises(Refused, match="with a new token"):
        gone.start(roles=roles)
    with pytest.raises(Refused, match="with a new token"):
        gone.enrol()

    cluster.finish_rotation()
    assert cluster.authority.signing not in old.ids
    until(lambda: worker.folder.enrolment().schedulers == (cluster.first.url,))
    assert (gone.identity, [row["name"] for row in cluster.admin.hosts()]) == (None, ["a"])
    with pytest.raises(Unreachable):
        gone.ask_to_renew()

    gone.join(cluster.token("scheduler"))
    assert b"".join(gone.start().client().logs(instance)) == b"hello from a\n"
    assert len(worker.runtime.starts) == 1


@full
def test_a_removed_scheduler_cannot_call_a_worker_with_the_secret_that_it_knows(cluster):
    manage_zookeeper(cluster, ZooKeeperMember(1, "s1", "127.0.0.1", 1, is_up=True))
    gone, worker = cluster.add("s2", "scheduler"), cluster.add("a")
    cluster.add("absent").stop()  # So the old CA stays trusted.
    [instance] = cluster.run_on(worker)
    url = f"{worker.url}/internal/logs/{worker.running()[0].serial}"

    def client_with(pair):
        context = named_context(tls_name("a"), worker.folder.cas(), pair)
        headers = {"Authorization": f"Bearer {worker.agent.member.secret}"}
        http = httpx.Client(verify=context, headers=headers, trust_env=False, timeout=30)
        return cluster.enter_context(http)

    http = client_with(gone.folder.key_pair)
    gone.stop()
    until(lambda: gone.folder.holder().identity in worker.folder.enrolment().callers)
    with (
        http.stream("GET", url, params={"follow": True}) as followed,
        http.stream("GET", worker.url + collector.ROUTE) as samples,
    ):
        assert (followed.status_code, samples.status_code) == (200, 200)
        cluster.admin.remove_host("s2")
        until(lambda: http.get(url).status_code == 401, 5)
        for each in client_with(None), client_with(worker.folder.key_pair):
            assert each.get(url).status_code == 401
        for stream in followed, samples:
            with pytest.raises(httpx.RemoteProtocolError):
                stream.read()
    assert b"".join(cluster.admin.logs(instance)) == b"hello from a\n"

    until(lambda: worker.folder.enrolment().callers == (cluster.first.identity.id,))
    cluster.first.stop()
    until(lambda: not worker.agent.is_ready)
    assert http.get(url).status_code == 401
    assert client_with(cluster.first.folder.key_pair).get(url).status_code == 200


def test_a_scheduler_that_the_cluster_cannot_do_without_is_not_removed(cluster):
    with pytest.raises(Blocked, match="s1 is the last scheduler"):
        cluster.admin.remove_host("s1", force=True)
    cluster.host("s2").join(cluster.token("scheduler"))
    manage_zookeeper(
        cluster,
        ZooKeeperMember(1, "s1", "127.0.0.1", 1, is_up=True),
        ZooKeeperMember(2, "s2", "127.0.0.1", 4),
    )
    with pytest.raises(Blocked, match="no other member of ZooKeeper is up"):
        cluster.admin.remove_host("s1")
    assert cluster.first.identity
    assert not cluster.authority.is_rotating


@full
@pytest.mark.parametrize("how", ["rollback", "restore", "rewind"])
@pytest.mark.parametrize("role", ["worker", "scheduler"])
def test_a_removed_host_does_not_return_with_an_earlier_store(cluster, how, role):
    options = {"has_tunnel": True, "roles": tuple({role, "worker"})}
    gone, kept = cluster.add("gone", role, **options), cluster.add("kept", has_tunnel=True)
    until(lambda: cluster.get(records.PEERS, "gone") and cluster.get(records.PEERS, "kept"))
    token, identity, go_back = cluster.token(), gone.identity, cluster.checkpoint(how)
    gone.stop()
    cluster.admin.revoke_join_token(token)
    cluster.admin.remove_host("gone")
    cluster.finish_rotation()
    until(lambda: not cluster.get(records.PEERS, "gone"))
    until(lambda: cluster.first.saved_authority() == cluster.authority)

    def is_locked_out():
        keys = [*records.keys_of_member("gone"), records.TOKENS.key(identity.token_name)]
        return not cluster.store.read(keys)

    cluster.first.stop()
    go_back()
    assert is_locked_out() == (how == "rollback")  # Otherwise only the scheduler remembers.
    admin = cluster.first.restart().client()
    until(is_locked_out)
    with pytest.raises((Denied, Unreachable), match=r"revoked|rotated"):
        gone.join(token)
    gone.start(wait=False, **options)
    if role == "scheduler":
        until(lambda: gone.agent.refusal)
    else:
        with pytest.raises(Forbidden):
            gone.ask_to_renew()
    gone.stop()
    admin.release_brake()
    until(lambda: kept.agent.is_ready and cluster.get(records.INGRESS, "hosts").hosts == ("kept",))
    assert is_locked_out()


@full
def test_a_host_that_an_older_backup_lacks_returns_with_a_newer_one(cluster):
    older, host = cluster.checkpoint("restore"), cluster.add("a")
    newer = cluster.checkpoint("rollback")
    older()
    until(lambda: not host.agent.is_ready)
    until(lambda: cluster.first.agent.is_leading)
    newer()
    until(lambda: host.agent.is_ready)
    assert host.identity


def test_the_latest_removals_are_kept_whichever_version_of_the_record_has_them():
    older = Issuer().authority.with_removed({f"{number:x}": number for number in range(1000)})
    newer = older.with_removed({"last": 1000})
    assert (len(newer.removed), "0" in newer.removed, "last" in newer.removed) == (
        1000,
        False,
        True,
    )
    # Otherwise two schedulers would keep overwriting each other's record.
    assert older.merged_with(newer) == newer.merged_with(older) == newer


@full
def test_a_scheduler_that_returns_after_a_released_restore_leaves_the_ca_alone(cluster):
    away, gone = cluster.add("s2", "scheduler"), cluster.add("gone")
    restored, go_back = cluster.authority, cluster.checkpoint("restore")
    gone.stop()
    cluster.admin.remove_host("gone")
    cluster.admin.rotate_ca()
    cluster.finish_rotation()
    until(lambda: away.saved_authority() == cluster.authority)
    for each in away, cluster.first:
        each.stop()
    (cluster.first.data_dir / "s1.state").unlink()
    go_back()
    cluster.first.restart().client().release_brake()
    assert gone.identity

    away.restart()
    until(lambda: not gone.identity)
    assert cluster.authority.ids == restored.ids
