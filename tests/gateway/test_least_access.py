"""What a worker's own credentials allow, against a real scheduler.

Host `a` runs shop.db. Host `b`, in another pool, runs bank.db. Each uses its app's secret.
"""

import zlib
from contextlib import suppress
from random import Random

import httpx
import pytest
from msgspec.structs import replace

from serviced_sched.agent.gateway import policy
from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.errors import SchedulerError
from serviced_sched.model.identity import SCHEDULER_NAME
from serviced_sched.model.report import NOT_REPORTED, SETTLED, HostReport, NetworkReport
from serviced_sched.security.keyring import Keyring
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Check, Delete, Put, StoreUnavailable
from serviced_sched.store.remote.protocol import HostRemoved, NotAllowed
from tests.simulation.memory_store import MemoryDatabase
from tests.store.helpers import Follower
from tests.support.builders import definitions, networked_host
from tests.support.gateways import JoinedCluster, member, write
from tests.support.waiting import until


def deploy(cluster, app, **fields):
    cluster.operator.set_secret(cluster.issuer.keyring, app, "pw", f"{app}'s password".encode())
    service = {"name": "db", "image": app, "secrets": ["pw"]} | fields
    cluster.operator.apply(definitions(service, app=app, pools=[{"name": "vault"}]))


def assignments(cluster, host):
    document = cluster.get(records.ASSIGNMENTS, host)
    return document.assignments if document else ()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    database = MemoryDatabase()
    with JoinedCluster(tmp_path_factory.mktemp("hosts"), database.connect) as cluster:
        cluster.enrol("b", pool="vault")
        cluster.a, cluster.b = cluster.sign_in("a"), cluster.sign_in("b")
        deploy(cluster, "shop")
        deploy(cluster, "bank", pool="vault")
        until(lambda: assignments(cluster, "a") and assignments(cluster, "b"))
        until(lambda: {"networks/shop.default", "networks/bank.default"} <= set(database.records))
        cluster.records = database.records
        yield cluster


def can_read(store, key):
    try:
        return bool(store.read([key]))
    except NotAllowed:
        return False


def test_of_all_the_stored_records_it_reads_only_these(shared):
    [own] = assignments(shared, "a")
    stored = set(shared.records)
    assert {"agents/b", "secrets/shop.pw", "peers/b", "authorities/hosts", "sessions/a"} <= stored
    assert {key for key in stored if can_read(shared.a, key)} - {"meta/directory"} == {
        *(f"{folder}/a" for folder in ("agents", "hosts", "status", "assignments", "identities")),
        f"revisions/{own.revision}",
        "meta/cluster",
        "networks/shop.default",
        "endpoints/shop.db",
        "peers/a",
        "ingress/ports",
    }


def test_a_feed_shows_no_more_than_a_read(shared):
    with pytest.raises(NotAllowed, match="cannot list"):
        Follower(shared.a, folders=["assignments"])
    for key in ("assignments/b", "agents/b", "backends/bank.db"):
        with pytest.raises(NotAllowed):
            Follower(shared.a, keys=["status/a", key]).poll()
    follower = Follower(shared.a, keys=["peers/a", "peers/b", "endpoints/bank.db"])
    assert follower.poll().keys() == {"peers/a"}


def test_it_gets_only_the_secrets_of_what_it_runs(shared):
    shared.operator.set_secret(shared.issuer.keyring, "shop", "unused", b"of the same app")
    assert shared.a.secret("shop.pw") == b"shop's password"
    assert shared.b.secret("bank.pw") == b"bank's password"
    for name in ("bank.pw", "shop.unused", "shop.absent", "../bank.pw"):
        with pytest.raises(NotAllowed):
            shared.a.secret(name)


def test_it_is_not_shown_the_key_of_its_receipts(shared):
    assert shared.get(records.IDENTITIES, "a").receipt_key
    assert b"key of" not in shared.a.read(["identities/a"])["identities/a"].data


def test_it_changes_no_record_but_its_own(shared):
    others = {k: r for k, r in shared.records.items() if k not in ("hosts/a", "status/a")}
    del others["agents/a"]
    own = Check("hosts/a", shared.records["hosts/a"].version)
    for key, (data, version) in others.items():
        for operation in (Put(key, data, version), Delete(key, version), Check(key, version)):
            with pytest.raises(NotAllowed):
                shared.a.commit([own, operation])
    for key in ("hosts/new", "hosts/A", "meta/restored", "tokens/a", "cordons/a", "unknown/a"):
        with pytest.raises(NotAllowed):
            shared.a.commit([Put(key, b"{}", None)])


def offer(**fields):
    return HostReport(ahead=HostAssignments(**{"generation": 9, "next_serial": 9} | fields))


REFUSED = {
    "another pool": ("hosts/a", networked_host("a", pool="vault"), "it joined pool default"),
    "another name": ("hosts/a", networked_host("b"), "does not match its name"),
    "a huge amount": ("hosts/a", networked_host("a", resources={"x": 2**50}), "out of range"),
    "a ruling": ("hosts/a", networked_host("a", ruling="dead"), "never stored"),
    "a large host": ("hosts/a", networked_host("a", labels={"x": "y" * 300_000}), "it is over"),
    "a scheduler's role": ("agents/a", member("a", roles=("scheduler",)), "joined as a worker"),
    "plain HTTP": ("agents/a", member("a", url="http://127.0.0.1:1"), "must speak TLS"),
    "no identity": ("agents/a", member("a", has_identity=False), "must speak TLS"),
    "no JSON": ("status/a", b"\xff\x00", "in this way"),
    "another type": ("status/a", b"[1]", "Expected `object`"),
    "broken zlib": ("status/a", b"x broken", "decompressing"),
    "a small record that expands": ("status/a", zlib.compress(b" " * 2**23 + b"{}"), "it is over"),
    "padding": ("status/a", b'{"other":"%s"}' % (b"x" * 100_000), "not a part of such a record"),
    "a huge number": ("status/a", HostReport(pulse=2**60), "out of range"),
    "many instances": (
        "status/a",
        HostReport(dict.fromkeys(range(30_000), NOT_REPORTED)),
        "more than 20,000",
    ),
    "an offer at the end of the serials": ("status/a", offer(next_serial=2**50), "out of range"),
    "an offer for another host": (
        "status/a",
        offer(assignments=(Assignment("bank.db", 0, "b", 1, "x"),)),
        "another host's instance",
    ),
    "an offer that fills a record": (
        "status/a",
        offer(receipts=(Random(0).randbytes(500_000).hex(),)),
        "its offer is too large",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_its_own_records_must_be_what_its_agent_could_write(shared, case):
    key, value, reason = REFUSED[case]
    before = shared.records[key]
    data, is_agent = value if isinstance(value, bytes) else layout.encode(value), "agents" in key
    with pytest.raises(NotAllowed, match=reason):
        shared.a.commit([Put(key, data, None if is_agent else before.version, is_agent)])
    assert shared.records[key] == before


def test_it_cannot_outlive_its_session_or_restart_its_status(shared):
    version = shared.records["status/a"].version
    for operation in (
        Put("agents/a", layout.encode(member("a")), 0),
        Put("status/a", b"{}", None, ephemeral=True),
        Delete("status/a", version),
    ):
        with pytest.raises(NotAllowed):
            shared.a.commit([operation])


def test_it_cannot_reserve_the_whole_address_range(shared):
    subnets = tuple(f"10.{192 + n // 8192}.{n // 32 % 256}.{n % 32 * 8}/29" for n in range(20_000))
    report = replace(shared.get(records.STATUS, "a"), network=NetworkReport((), (), subnets))
    write(shared.a, "status/a", report)
    assert shared.get(records.STATUS, "a").network.foreign_subnets == subnets[:2000]


def test_its_certificate_opens_no_route_of_the_api(shared):
    url, named = shared.schedulers["s1"].url, {"sni_hostname": SCHEDULER_NAME}
    with httpx.Client(verify=shared.folders["a"].scheduler_context(), trust_env=False) as http:
        assert http.get(f"{url}/readyz", extensions=named).status_code == 200
        for path in ("/v1/services", "/v1/secrets", "/v1/backup", "/metrics"):
            assert http.get(url + path, extensions=named).status_code == 401


@pytest.mark.full
def test_nothing_in_its_data_folder_opens_a_secret(cluster, tmp_path):
    agent = cluster.start_worker("a")
    deploy(cluster, "shop")
    until(lambda: cluster.running("a"))
    sealed = cluster.get(records.SECRETS, "shop.pw")

    def opens(host):
        files = (p for p in tmp_path.rglob("*") if p.is_file())
        own = [p for p in files if p.relative_to(tmp_path).parts[0].split(".")[0] == host]
        assert own
        for word in (word for p in own for word in p.read_text(errors="replace").split()):
            with suppress(SchedulerError):
                return Keyring([word], host).open("shop.pw", sealed)
        return any(cluster.issuer.secret_key.encode() in p.read_bytes() for p in own)

    assert opens("s1") == b"shop's password"
    assert not opens("a")
    with pytest.raises(SchedulerError):
        agent.keyring.open("shop.pw", sealed)


@pytest.mark.full
def test_access_begins_and_ends_with_the_assignment(cluster):
    store = cluster.sign_in("a")
    follower = Follower(store, keys=["endpoints/shop.db"])
    assert not follower.poll()
    deploy(cluster, "shop")
    [own] = until(lambda: assignments(cluster, "a"))
    until(follower.poll)
    keys = f"revisions/{own.revision}", "endpoints/shop.db", "networks/shop.default"
    until(lambda: all(can_read(store, key) for key in keys))

    cluster.operator.scale("shop.db", 0)
    until(lambda: assignments(cluster, "a")[0].goal == "stop")
    write(store, "status/a", HostReport({own.serial: SETTLED["stop"]}, pulse=2, format=2))
    until(lambda: not assignments(cluster, "a"))
    with pytest.raises(NotAllowed):
        store.secret("shop.pw")
    until(lambda: not any(can_read(store, key) for key in keys))


def test_after_its_removal_an_open_connection_does_nothing(cluster):
    store = cluster.sign_in("a")
    deploy(cluster, "shop")
    until(lambda: assignments(cluster, "a"))
    others = [cluster.open_store("a") for _ in range(2)]
    version = store.read(["hosts/a"])["hosts/a"].version
    # Neither loop sees the removal, so only the check in each request can refuse it.
    scheduler = cluster.schedulers["s1"].agent
    scheduler.gateway.loop.stop()
    scheduler.stop_leading()
    cluster.delete("identities/a")
    calls = (
        lambda: store.secret("shop.pw"),
        lambda: others[0].read(["assignments/a"]),
        lambda: others[1].commit([Put("hosts/a", layout.encode(networked_host("a")), version)]),
    )
    for call in calls:
        with pytest.raises(HostRemoved, match="needs a new join token"):
            call()
    assert cluster.store.read(["hosts/a"])["hosts/a"].version == version


@pytest.mark.full
def test_a_removal_between_the_check_and_the_commit_stops_the_write(cluster, monkeypatch):
    store = cluster.sign_in("a")
    monkeypatch.setattr(policy, "check_write", lambda *_: cluster.delete("identities/a"))
    with pytest.raises(HostRemoved):
        write(store, "status/a", HostReport(pulse=99))
    assert cluster.get(records.STATUS, "a").pulse == 1


@pytest.mark.full
def test_an_earlier_certificate_does_not_work_for_a_new_host_of_that_name(cluster):
    store = cluster.sign_in("a")
    cluster.put("identities/a", replace(cluster.identities["a"], id="of the new host"))
    with pytest.raises(StoreUnavailable, match="needs a new join token"):
        store.read(["assignments/a"])
