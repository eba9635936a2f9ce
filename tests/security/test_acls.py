"""Passwords and ACLs, on a real ZooKeeper."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from kazoo.exceptions import NoAuthError
from kazoo.security import OPEN_ACL_UNSAFE, make_digest_acl
from kazoo.security import Permissions as P

from serviced_sched.model.errors import BadInput
from serviced_sched.store import layout
from serviced_sched.store.election import Election
from serviced_sched.store.interface import MAX_COMMIT_BYTES, Check, Delete, Put, size_of
from serviced_sched.store.zookeeper.config import (
    MAX_PROTECTED_ROOT_LENGTH,
    NO_SECURITY,
    EnsembleAddress,
    Security,
)
from tests.security.credentials import S2, SCHEDULER, W2, WORKER, S, W, denial, rights
from tests.store.helpers import SHORT_SESSION, Follower, create, eventually, hold
from tests.support.relay import Relay
from tests.support.waiting import until

WORKER_FOLDERS = ("agents", "hosts", "status")
FOLDERS = {
    v for k, v in vars(layout).items() if k.isupper() and isinstance(v, str) and "/" not in v
}
SCHEDULER_FOLDERS = sorted({*FOLDERS, "leader", "yet-to-be-invented"} - {*WORKER_FOLDERS})


def assert_protected(client, top, root):
    found = rights(client, top)
    writes = {f"{root}/agents": P.CREATE | P.DELETE}
    writes |= {f"{root}/hosts": P.CREATE, f"{root}/status": P.CREATE}
    for path, granted in found.items():
        extra = P.WRITE if path.rpartition("/")[0] in writes else writes.get(path, 0)
        assert granted == {"scheduler": P.ALL, "worker": P.READ | extra}, path
    return set(found)


def test_every_znode_is_protected_from_the_first_write(connect, znodes, zookeeper_root):
    root = f"{zookeeper_root}/a/b"
    create(connect(SCHEDULER, root=root), *(f"{folder}/x" for folder in SCHEDULER_FOLDERS))
    worker = connect(WORKER, root=root)
    create(worker, "hosts/w", "status/w")
    create(worker, "agents/w", ephemeral=True)

    paths = assert_protected(znodes(f"scheduler:{S}"), zookeeper_root, root)
    assert len(paths) == 3 + 2 * (len(SCHEDULER_FOLDERS) + len(WORKER_FOLDERS))
    anyone = znodes()
    for path in paths:
        with pytest.raises(NoAuthError):
            anyone.get(path)


def test_a_worker_can_write_its_own_records(connect):
    create(scheduler := connect(SCHEDULER), "assignments/w")
    create(worker := connect(WORKER), "hosts/w", "status/w", "agents/w")
    worker.commit([Check("assignments/w", 0), Put("status/w", b"new", 0), Delete("agents/w", 0)])
    assert scheduler.read(["status/w", "agents/w"]) == {"status/w": (b"new", 1)}
    scheduler.commit([Delete("hosts/w", 0), Delete("status/w", 1)])


def test_the_workers_password_changes_nothing_else(connect, znodes, zookeeper_root):
    create(connect(SCHEDULER), "status/w", *(f"{folder}/x" for folder in SCHEDULER_FOLDERS))
    worker = znodes(f"worker:{W}")
    paths = [f"{zookeeper_root}/{folder}" for folder in SCHEDULER_FOLDERS]
    attempts = [(worker.set, zookeeper_root, b""), (worker.delete, f"{zookeeper_root}/status/w")]
    for path in (zookeeper_root, *paths):
        attempts += [(worker.create, f"{path}/new"), (worker.set_acls, path, OPEN_ACL_UNSAFE)]
    for record in (f"{path}/x" for path in paths):
        attempts += [(worker.set, record, b""), (worker.delete, record)]
        attempts += [(worker.set_acls, record, OPEN_ACL_UNSAFE)]
    for call, *arguments in attempts:
        with pytest.raises(NoAuthError):
            call(*arguments)
    assert "workers change leader/" in denial(Election(connect(WORKER), "w", "run").campaign)


def test_a_worker_cannot_create_a_cluster(connect, znodes, zookeeper_root):
    assert "start a scheduler" in denial(create, connect(WORKER), layout.CLUSTER)
    assert not znodes().exists(zookeeper_root)


@pytest.mark.parametrize(
    ("security", "message"),
    [
        (NO_SECURITY, "asks for a password"),
        (Security(worker_passwords=(W2,)), "does not accept the worker password"),
        (Security(None, None, (S2,), (W,)), "does not accept the scheduler password"),
    ],
)
def test_a_wrong_password_is_named_and_logged_once(connect, caplog, security, message):
    create(connect(SCHEDULER), "hosts/a")
    store = connect(security)
    assert message in denial(store.read, ["hosts/a"])
    assert message in denial(create, store, "hosts/b")
    assert message in denial(Follower(store, folders=["hosts"]).poll)
    assert caplog.text.count(message) == 1
    assert not [password for password in (S2, W, W2) if password in caplog.text + repr(security)]


def test_an_open_cluster_becomes_protected(connect, znodes, zookeeper_root):
    root = f"{zookeeper_root}/a/b"
    create(old := connect(NO_SECURITY, root=root), "services/s", "status/old")
    create(old, "leader/lock", ephemeral=True)
    create(worker := connect(WORKER, root=root), "hosts/early")
    create(scheduler := connect(SCHEDULER, root=root), "services/by-a-command")
    assert len(old.read(["hosts/early", "services/by-a-command"])) == 2

    assert scheduler.protect() > 0
    create(worker, "hosts/late")  # it last saw the cluster open
    worker.commit([Put("status/old", b"new", 0)])
    assert f"{root}/hosts/late" in assert_protected(znodes(f"scheduler:{S}"), zookeeper_root, root)
    assert scheduler.protect() == 0

    # The old agent's session, and with it the lock, would otherwise last a minute.
    assert "asks for a password" in denial(old.read, ["services/s"])
    assert not scheduler.read(["leader/lock"])


def test_an_idle_agent_that_is_locked_out_closes_its_session(connect, caplog):
    create(scheduler := connect(SCHEDULER), "services/s")
    hold(connect(WORKER, session=SHORT_SESSION), "agents/w")
    successor = connect(Security(None, None, (S,), (W2, W)))
    successor.protect()
    until(lambda: "does not accept the worker password" in caplog.text)
    until(lambda: not scheduler.read(["agents/w"]))


def test_a_parent_that_others_share_is_left_alone(connect, znodes, zookeeper_root):
    znodes().create(f"{zookeeper_root}/other", makepath=True)
    connect(SCHEDULER, root=f"{zookeeper_root}/ours").protect()
    assert znodes().get_acls(zookeeper_root)[0] == OPEN_ACL_UNSAFE


def test_schedulers_that_start_together_agree(connect, znodes, zookeeper_root):
    stores = [connect(SCHEDULER, root=f"{zookeeper_root}/a") for _ in range(4)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: eventually(create, stores[n], f"meta/{n}"), range(4)))
    assert (
        len(assert_protected(znodes(f"scheduler:{S}"), zookeeper_root, f"{zookeeper_root}/a")) == 10
    )


def test_both_passwords_are_changed_with_no_agent_locked_out(connect, znodes, zookeeper_root):
    root = f"{zookeeper_root}/a"
    create(connect(SCHEDULER, root=root), "services/s")
    create(stolen := connect(WORKER, root=root), "status/w")
    worker = connect(Security(worker_passwords=(W, W2)), root=root)
    standby = connect(Security(None, None, (S, S2), (W, W2)), root=root)
    create(worker, "hosts/before")
    create(standby, "services/before")

    connect(Security(None, None, (S2, S), (W2, W)), root=root).protect()
    create(worker, "hosts/after")
    create(standby, "services/after")

    assert len(assert_protected(znodes(f"scheduler:{S2}"), zookeeper_root, root)) == 12
    connect(Security(worker_passwords=(W2,)), root=root).commit([Put("status/w", b"", 0)])
    assert "does not accept" in denial(stolen.commit, [Put("status/w", b"", 1)])
    assert "does not accept" in denial(connect(SCHEDULER, root=root).read, ["services/s"])


def test_a_cluster_that_was_opened_by_hand_takes_new_passwords(connect, znodes, zookeeper_root):
    create(connect(SCHEDULER), "services/s")
    owner = znodes(f"scheduler:{S}")
    for path in rights(owner, zookeeper_root):
        owner.set_acls(path, OPEN_ACL_UNSAFE)
    connect(Security(None, None, (S2,), (W2,))).protect()
    assert_protected(znodes(f"scheduler:{S2}"), zookeeper_root, zookeeper_root)
    assert connect(Security(worker_passwords=(W2,))).read(["services/s"])


def test_a_scheduler_with_a_mistyped_worker_password_locks_no_worker_out(connect):
    create(connect(SCHEDULER), "services/s")
    careless = connect(Security(None, None, (S,), (W2,)))
    assert "stays in force" in denial(careless.protect)
    create(careless, "services/t")
    assert len(connect(WORKER).read(["services/s", "services/t"])) == 2


def test_a_record_that_a_worker_hides_is_corrupt_and_hides_no_other(
    connect, znodes, zookeeper_root
):
    create(scheduler := connect(SCHEDULER), "status/good", data=b"good")
    path, worker = f"{zookeeper_root}/agents/hidden", znodes(f"worker:{W}")
    worker.create(path, b"x", [make_digest_acl("worker", W, all=True)])
    follower = Follower(scheduler, folders=["agents", "status"])
    follower.await_data({"status/good": b"good", "agents/hidden": b""})
    assert scheduler.protect() == 0

    scheduler.commit([Delete("agents/hidden", 0)])
    create(scheduler, "agents/hidden", data=b"shown")
    follower.await_data({"status/good": b"good", "agents/hidden": b"shown"})


def test_the_largest_commit_of_creates_fits_in_one_request_with_its_acls(
    connect, secure_zookeeper, zookeeper_root
):
    root = zookeeper_root.ljust(MAX_PROTECTED_ROOT_LENGTH, "x")
    keys = [f"a/{n:04}" for n in range(MAX_COMMIT_BYTES // size_of(Put("a/0000", b"", None)))]
    with Relay(secure_zookeeper.address) as relay:
        create(store := connect(SCHEDULER, relay.address, root), "a/first")
        relay.sent.clear()
        create(store, *keys)
        assert 0.99 * MAX_COMMIT_BYTES < len(relay.sent) <= MAX_COMMIT_BYTES
        assert store.read(keys[-1:])


@pytest.mark.parametrize("root", ["/", "/" + "x" * MAX_PROTECTED_ROOT_LENGTH])
def test_a_root_that_cannot_be_protected_is_refused(root):
    EnsembleAddress.parse("zk", root)
    with pytest.raises(BadInput, match="passwords"):
        EnsembleAddress.parse("zk", root, WORKER)


@pytest.mark.full
def test_no_acls_are_set_on_a_server_with_another_digest_algorithm(connect, own_zookeeper):
    own_zookeeper.settings["DigestAuthenticationProvider.digestAlg"] = "SHA-256"
    own_zookeeper.start()
    create(plain := connect(NO_SECURITY, own_zookeeper.address), "services/s")
    assert "digestAlg" in denial(connect(SCHEDULER, own_zookeeper.address).protect)
    assert until(lambda: plain.read(["services/s"]))
