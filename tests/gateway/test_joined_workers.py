"""Joined workers' agents, against real schedulers, while either side fails."""

import os
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from serviced_sched.model.report import HostReport
from serviced_sched.store import records
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.remote.protocol import CertificateExpired
from tests.store.helpers import eventually
from tests.support.builders import definitions
from tests.support.gateways import write
from tests.support.relay import Relay
from tests.support.waiting import until

TIMEOUT = 4.0
SLACK = 1.5  # for the gateway's tick, and a busy machine
full = pytest.mark.full


def run_db(cluster, **fields):
    """Starts host `a` with one instance, and returns its container."""
    cluster.start_worker("a")
    cluster.operator.set_secret(cluster.issuer.keyring, "default", "pw", b"hunter22")
    cluster.operator.apply(definitions({"name": "db", "secrets": ["pw"]} | fields))
    [container] = until(lambda: cluster.running("a"))
    return container


def check_restarts_by_itself(cluster, container):
    runtime = cluster.runtimes["a"]
    runtime.crash(container.ref)
    [again] = until(lambda: cluster.running("a"))
    assert (again.ref, len(runtime.starts), runtime.removals) == (container.ref, 2, [])
    assert list(runtime.secrets(container.ref)) == [b"hunter22"]
    assert not cluster.workers["a"].refusal


def session_ends(database, host):
    """Returns a list that collects the time of each end of the host's session."""
    times, key = [], records.AGENTS.key(host)

    def observe(changes, _sender):
        if key in changes and not changes[key]:
            times.append(time.monotonic())

    database.observers.append(observe)
    return times


def outlast_a_session(cluster):
    """Waits until a session that fell silent now has ended, which no earlier one may outlive."""
    cluster.sign_in("witness")._channel.close()
    until(lambda: not cluster.get(records.AGENTS, "witness"))


def test_it_restarts_a_crashed_container_without_a_scheduler(cluster):
    container = run_db(cluster)
    cluster.schedulers["s1"].stop()
    until(lambda: not cluster.workers["a"].is_ready)
    check_restarts_by_itself(cluster, container)


@full
def test_an_agent_that_stops_is_gone_at_once(cluster):
    cluster.start_worker("a")
    assert cluster.get(records.AGENTS, "a")
    cluster.stop_worker("a")
    assert not cluster.get(records.AGENTS, "a")


@full
@pytest.mark.parametrize("death", ["hangs up", "falls silent"])
def test_a_dead_hosts_session_ends_after_its_timeout(start_cluster, database, death):
    cluster = start_cluster(session_timeout=TIMEOUT)
    relay = cluster.enter_context(Relay(cluster.schedulers["s1"].address))
    cluster.enrol("a", urls=(f"https://{relay.address}",))
    cluster.sign_in("a")
    ends, died = session_ends(database, "a"), time.monotonic()
    relay.close() if death == "hangs up" else relay.cut()
    [ended] = until(lambda: ends)
    assert TIMEOUT / 2 < ended - died < TIMEOUT + SLACK


@full
def test_the_leader_ends_the_session_of_a_host_that_died_with_its_gateway(start_cluster, database):
    cluster = start_cluster(schedulers=("s1", "s2"), session_timeout=TIMEOUT)
    cluster.enrol("a", urls=(cluster.schedulers["s2"].url,))
    cluster.sign_in("a")
    ends = session_ends(database, "a")
    cluster.schedulers["s2"].die()
    died = time.monotonic()
    [ended] = until(lambda: ends)
    assert TIMEOUT / 2 < ended - died < TIMEOUT + SLACK


@full
@pytest.mark.parametrize("fate", ["stop", "die"])
def test_it_moves_to_another_scheduler_and_keeps_its_session(start_cluster, database, fate):
    cluster = start_cluster(schedulers=("s1", "s2", "s3"), session_timeout=TIMEOUT)
    container = run_db(cluster)
    ends, [first] = session_ends(database, "a"), cluster.connections("a")
    getattr(first, fate)()
    until(lambda: cluster.get(records.SESSIONS, "a").gateway != first.name)
    outlast_a_session(cluster)
    cluster.operator.scale("default.db", 2)
    cluster.operator.declare_dead("witness")
    until(lambda: len(cluster.running("a")) == 2)
    assert (ends, cluster.running("a")[0].ref) == ([], container.ref)


@full
def test_it_keeps_its_session_while_the_only_scheduler_restarts(start_cluster, database):
    cluster = start_cluster(session_timeout=TIMEOUT)
    run_db(cluster)
    ends, scheduler = session_ends(database, "a"), cluster.schedulers["s1"]
    scheduler.stop()
    until(lambda: not cluster.workers["a"].is_ready)
    scheduler.start()
    until(lambda: cluster.get(records.SESSIONS, "a").gateway_run == scheduler.agent.member.run)
    outlast_a_session(cluster)
    assert (ends, len(cluster.runtimes["a"].starts)) == ([], 1)


@full
def test_it_leaves_a_scheduler_that_is_cut_off_from_zookeeper(
    zookeeper, connect_zookeeper, start_cluster
):
    with Relay(zookeeper.address) as relay:
        addresses = iter([zookeeper.address, zookeeper.address, relay.address])
        cluster = start_cluster(
            connect=lambda: connect_zookeeper(next(addresses), TIMEOUT),
            schedulers=("s1", "s2"),
            session_timeout=2 * TIMEOUT,
        )
        folder = cluster.enrol("a", urls=(cluster.schedulers["s2"].url,))
        cluster.sign_in("a")
        folder.save_enrolment(replace(folder.enrolment(), schedulers=cluster.urls))
        relay.cut()
        until(lambda: cluster.get(records.SESSIONS, "a").gateway == "s1")
        assert cluster.get(records.AGENTS, "a")  # This session would not have written it again.


@full
def test_a_lease_stops_its_container_when_no_scheduler_answers(start_cluster):
    cluster = start_cluster(session_timeout=2.0)
    cluster.operator.apply(definitions(pools=[{"name": "default", "grace": "8s"}]))
    container = run_db(cluster, on_disconnect="stop", stop_grace_period="1s")
    status = lambda: cluster.get(records.STATUS, "a").assignments.get(container.ref.serial)  # noqa: E731
    promise = until(lambda: status() and status().lease)
    cluster.schedulers["s1"].relay.cut()
    cut = time.monotonic()
    until(lambda: not cluster.running("a"))
    assert time.monotonic() - cut < promise


@full
def test_no_request_fails_while_its_certificate_is_renewed(start_cluster, database):
    cluster = start_cluster(session_timeout=TIMEOUT)
    cluster.operator.configure({"certificate-life": "6s"})
    agent = cluster.start_worker("a")
    ends, folder, issued = session_ends(database, "a"), cluster.folders["a"], set()
    # A second session has the same certificate, and shows every failure.
    store = cluster.open_store("a")

    def has_outlived_two_certificates():
        issued.add(folder.holder().expires)
        assert store.read(["status/a"])
        return sum(expires < time.time() for expires in issued) >= 2

    until(has_outlived_two_certificates)
    assert (ends, agent.is_ready) == ([], True)


@full
def test_with_an_expired_certificate_it_keeps_and_restarts_its_containers(start_cluster):
    cluster = start_cluster(session_timeout=TIMEOUT)
    container, agent = run_db(cluster), cluster.workers["a"]
    agent._renewal.stop()
    cluster.reissue("a", life=3)

    def is_expired():
        try:
            agent.store.read([])
        except StoreUnavailable as error:
            return isinstance(error, CertificateExpired) and "join-token --host a" in str(error)

    until(is_expired)
    until(lambda: not cluster.get(records.AGENTS, "a"))
    check_restarts_by_itself(cluster, container)

    cluster.reissue("a", life=3600)
    until(lambda: agent.is_ready)


@full
def test_a_removed_hosts_agent_is_refused_and_so_is_its_next(cluster):
    container = run_db(cluster)
    cluster.operator.remove_host("a", force=True)
    assert "needs a new join token" in str(until(lambda: cluster.workers["a"].refusal))
    until(lambda: not cluster.get(records.AGENTS, "a"))
    cluster.stop_worker("a")
    agent = cluster.start_worker("a", wait=False)
    assert "was removed" in str(until(lambda: agent.refusal))
    assert [each.ref for each in cluster.running("a")] == [container.ref]
    assert not cluster.get(records.HOSTS, "a")


@full
def test_a_host_that_was_removed_before_it_ever_connected_is_told_so(cluster):
    cluster.enrol("a")
    cluster.operator.remove_host("a")
    agent = cluster.start_worker("a", wait=False)
    assert "was removed" in str(until(lambda: agent.refusal))


@full
def test_a_removed_hosts_agent_exits_with_2(cluster, tmp_path):
    cluster.enrol("a")
    flags = ["--name", "a", "--data-dir", tmp_path, "--listen", "127.0.0.1:0", "--no-dns"]
    command = [sys.executable, "-m", "serviced_sched", "agent", "--runtime", "process", *flags]
    environment = os.environ | {"XDG_CONFIG_HOME": str(tmp_path), "HOME": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as agent:
        try:
            until(lambda: cluster.get(records.HOSTS, "a") or agent.poll())
            cluster.operator.remove_host("a")
            assert "a was removed from the cluster" in agent.communicate(timeout=60)[1]
        finally:
            agent.kill()
    assert agent.returncode == 2


@full
def test_a_wiped_store_is_not_taken_for_a_removal(cluster, database):
    container, agent = run_db(cluster), cluster.workers["a"]
    with database.lock:
        saved = {k: r for k, r in database.records.items() if k not in database.owners}
        database.change(dict.fromkeys(database.records))
    until(lambda: agent.membership.is_orphaned)
    check_restarts_by_itself(cluster, container)
    with pytest.raises(StoreUnavailable, match="waits for `restore`"):
        write(agent.store, "status/a", HostReport())

    with database.lock:
        database.change(saved)
    until(lambda: agent.is_ready)
    assert (agent.refusal, cluster.runtimes["a"].removals) == (None, [])


@full
def test_a_store_from_before_it_joined_is_not_taken_for_a_removal(cluster, database):
    container, agent = run_db(cluster), cluster.workers["a"]
    with database.lock:
        database.change({key: None for key in database.records if key.endswith("/a")})
    until(lambda: not agent.is_ready)
    check_restarts_by_itself(cluster, container)

    cluster.put("identities/a", cluster.identities["a"])
    eventually(agent.store.read, [])
    assert not agent.refusal
