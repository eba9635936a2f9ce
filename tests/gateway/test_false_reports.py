"""A worker may write its own records. Nothing that it says there gives it another host's work.

Host `a` is only a session with its credentials. Host `b` is an honest agent, which runs bank.db.
"""

import pytest
from msgspec.structs import replace

from serviced_sched.model.assignment import UNPROVEN_REVISION, HostAssignments
from serviced_sched.model.network import Group, Subnet
from serviced_sched.model.report import UP_AND_READY, Endpoint, HostReport
from serviced_sched.model.storage import FoundVolume, StorageReport, VolumeId, VolumeRecord
from serviced_sched.store import layout, records
from serviced_sched.store.remote.protocol import NotAllowed
from tests.support.builders import definitions, networked_host
from tests.support.gateways import write
from tests.support.waiting import until

pytestmark = pytest.mark.full

DATA = VolumeId("bank", "volume", "data")


def apply(cluster, *services, app="bank"):
    cluster.operator.apply(definitions(*services, app=app, pools=[{"name": "vault"}]))


def run_bank(cluster, pool="vault", **fields):
    cluster.enrol("b", pool=pool)
    cluster.start_worker("b", pool=pool, address="b.example")
    cluster.operator.set_secret(cluster.issuer.keyring, "bank", "pw", b"hunter22")
    apply(cluster, {"name": "db", "secrets": ["pw"], "pool": pool} | fields)
    return until(lambda: cluster.running("b"))[0]


def document(cluster, host):
    return cluster.get(records.ASSIGNMENTS, host) or HostAssignments()


def report(cluster, store, **fields):
    pulse = cluster.get(records.STATUS, "a").pulse + 1
    write(store, "status/a", HostReport(pulse=pulse, format=2, **fields))


def let_the_leader_plan(cluster):
    """Returns once the leader has planned with every earlier write."""
    name = f"marker{len(cluster.cache.fresh_snapshot().services)}"
    apply(cluster, {"name": name, "host": "absent"}, app="markers")
    until(lambda: cluster.store.read([records.WAITING.key(f"markers.{name}")]))


@pytest.mark.parametrize(("index", "forger_pool"), [(0, "vault"), (0, "default"), (1, "vault")])
def test_a_forged_offer_gives_no_definition_secret_traffic_or_slot(cluster, index, forger_pool):
    container = run_bank(cluster, ports=["80"], volumes=["data:/data"])
    until(lambda: cluster.get(records.BACKENDS, "bank.db"))
    [real] = document(cluster, "b").assignments
    cluster.enrol("a", pool=forger_pool)
    store = cluster.sign_in("a")
    # It even has the other host's receipts, and a later time than the real assignment.
    stolen = layout.fetch(cluster.open_store("b"), "assignments/b", HostAssignments, "").receipts
    offer = HostAssignments(
        generation=50,
        next_serial=2,
        assignments=(replace(real, host="a", index=index, serial=1, since=real.since + 9),),
        volumes=(VolumeRecord(DATA, (("bank.db", 0),), exists=True),),
        subnets=(Subnet("10.192.9.0/29", Group("bank", ("bank.default",)), (1,)),),
        receipts=stolen,
    )
    running = {1: replace(UP_AND_READY, on_network=True, endpoints=(Endpoint(80, 80),))}
    report(cluster, store, assignments=running, ahead=offer)

    def check_gained_nothing():
        own = document(cluster, "a")
        assert {each.revision for each in own.assignments} == {UNPROVEN_REVISION}
        assert not own.volumes
        assert not own.subnets
        for key in (f"revisions/{real.revision}", "endpoints/bank.db", "networks/bank.default"):
            with pytest.raises(NotAllowed):
                store.read([key])
        with pytest.raises(NotAllowed):
            store.secret("bank.pw")
        assert {each.host for each in cluster.get(records.BACKENDS, "bank.db")} == {"b"}

    until(lambda: document(cluster, "a").adopted == offer.fingerprint)
    check_gained_nothing()
    report(cluster, store, assignments=running)
    cluster.operator.release_brake()
    until(lambda: document(cluster, "a").assignments[0].goal == "stop")
    check_gained_nothing()
    assert [each.goal for each in document(cluster, "b").assignments] == ["run"]
    assert cluster.running("b")[0].ref == container.ref


def test_a_receipt_does_not_bring_back_an_assignment_that_has_ended(cluster):
    store = cluster.sign_in("a")
    cluster.operator.set_secret(cluster.issuer.keyring, "bank", "pw", b"hunter22")
    apply(cluster, {"name": "db", "secrets": ["pw"]})
    until(lambda: document(cluster, "a").assignments)
    given = layout.fetch(store, "assignments/a", HostAssignments, "")
    cluster.operator.scale("bank.db", 0)
    until(lambda: document(cluster, "a").assignments[0].goal == "stop")
    report(cluster, store, assignments={1: replace(UP_AND_READY, phase="stopped")})
    until(lambda: not document(cluster, "a").assignments)

    report(cluster, store, ahead=given)
    [adopted] = until(lambda: document(cluster, "a").assignments)
    assert adopted.revision == UNPROVEN_REVISION
    with pytest.raises(NotAllowed):
        store.secret("bank.pw")


def test_receipts_prove_what_a_store_that_went_back_has_lost(cluster, database):
    cluster.start_worker("a")
    apply(cluster, {"name": "old"})
    until(lambda: cluster.running("a"))
    backup = database.records["assignments/a"]
    apply(cluster, {"name": "old"}, {"name": "db", "volumes": ["data:/data"]})
    until(lambda: len(cluster.running("a")) == 2 and document(cluster, "a").volumes[0].exists)
    before = document(cluster, "a")
    until(lambda: cluster.workers["a"]._session.document.generation == before.generation)
    scheduler = cluster.schedulers["s1"]
    scheduler.stop()
    with database.lock:
        database.change({"assignments/a": backup})
    scheduler.start()
    until(lambda: document(cluster, "a").adopted)
    after = document(cluster, "a")
    assert (after.assignments, after.volumes) == (before.assignments, before.volumes)
    assert not cluster.runtimes["a"].removals


def test_only_the_volumes_of_its_own_instances_are_recorded(cluster):
    store = cluster.sign_in("a")
    apply(cluster, {"name": "web", "volumes": ["cache:/cache"]})
    until(lambda: document(cluster, "a").assignments)
    web, db = (("bank.web", 0),), (("bank.db", 0),)
    own = VolumeRecord(DATA._replace(name="cache"), web, exists=True)
    forged = (
        VolumeRecord(DATA, db, exists=True),
        VolumeRecord(DATA, web, exists=True),
        VolumeRecord(DATA, web, "/data", from_image=True, exists=True),
        VolumeRecord(DATA._replace(app="other"), exists=True),
        replace(own, users=web + db),
    )
    report(cluster, store, storage=StorageReport((*forged, own)))
    until(lambda: document(cluster, "a").volumes[0].exists)
    assert [(each.id, each.users) for each in document(cluster, "a").volumes] == [(own.id, web)]


def test_a_volume_that_it_claims_to_have_found_draws_nothing_out_of_another_pool(cluster):
    """A new service waits and names the host, as the data may be real. One that runs stays."""
    store = cluster.sign_in("a")
    report(cluster, store, storage=StorageReport(found=(FoundVolume("data", "bank"),)))
    cluster.enrol("b", pool="vault")
    cluster.sign_in("b")
    service = {"name": "db", "pool": "vault", "volumes": ["data:/data"]}
    apply(cluster, service)
    waiting = until(lambda: cluster.store.read(["waiting/bank.db"]))["waiting/bank.db"]
    assert b"on a" in waiting.data
    assert not document(cluster, "a").assignments

    report(cluster, store)
    placed = until(lambda: document(cluster, "b").assignments)
    report(cluster, store, storage=StorageReport(found=(FoundVolume("data", "bank"),)))
    let_the_leader_plan(cluster)
    assert (document(cluster, "a").assignments, document(cluster, "b").assignments) == ((), placed)


@pytest.mark.parametrize("build", ["evil.example/db@sha256:" + "e" * 64, "db:latest"])
def test_a_reported_build_must_be_of_its_own_instances_repository(cluster, build):
    store = cluster.sign_in("a")
    apply(cluster, {"name": "db", "instances": 2})
    until(lambda: len(document(cluster, "a").assignments) == 2)
    genuine = "db@sha256:" + "a" * 64
    report(cluster, store, builds={1: build, 3: genuine})  # It was never given serial 3.
    let_the_leader_plan(cluster)
    assert not cluster.get(records.SERVICES, "bank.db").build

    report(cluster, store, builds={1: build, 2: genuine})
    until(lambda: {each.build for each in document(cluster, "a").assignments} == {genuine})


@pytest.mark.parametrize("has_own_key_first", [True, False])
def test_another_hosts_wireguard_key_and_address_do_not_displace_it(cluster, has_own_key_first):
    cluster.sign_in("b")
    real, other = until(lambda: cluster.get(records.PEERS, "b")), networked_host("b")
    copied = {"network": other.network, "address": other.address}
    if has_own_key_first:
        store = cluster.sign_in("a")
        until(lambda: cluster.get(records.PEERS, "a"))
        write(store, "hosts/a", networked_host("a", **copied))
    else:
        cluster.sign_in("a", **copied)
    for _ in range(2):  # A new leader, which looks at `a` first, decides the same.
        let_the_leader_plan(cluster)
        forger = cluster.get(records.PEERS, "a")
        assert cluster.get(records.PEERS, "b") == real
        assert (forger and forger.network) == (
            networked_host("a").network if has_own_key_first else None
        )
        cluster.schedulers["s1"].stop()
        cluster.schedulers["s1"].start()
