"""TLS to a real ZooKeeper."""

from dataclasses import replace

import pytest

from serviced_sched.store.interface import Put
from serviced_sched.store.zookeeper.config import NO_SECURITY, Security
from serviced_sched.store.zookeeper.diagnostics import probe_member
from tests.security.credentials import SCHEDULER, denial
from tests.store.helpers import SHORT_SESSION, Follower, create, eventually, hold
from tests.support.relay import Relay
from tests.support.waiting import until


def by_name(address):
    return address.replace("127.0.0.1", "localhost")


def by_address(address):
    return address.replace("localhost", "127.0.0.1")


def test_large_and_many_records_pass_and_nothing_is_in_clear(connect, secure_zookeeper, ca):
    with Relay(by_address(secure_zookeeper.secure_address)) as relay:
        store = connect(replace(SCHEDULER, ca_file=ca.file), by_name(relay.address))
        follower = Follower(store, atomic=["many"])
        keys = [f"many/{n}" for n in range(500)]
        create(store, *keys, data=b"plain words")
        follower.await_data(dict.fromkeys(keys, b"plain words"))
        create(store, "one/large", data=b"x" * 900_000)
        assert len(store.read(["one/large"])["one/large"].data) == 900_000
        assert len(relay.sent) > 900_000
        assert b"plain words" not in relay.sent
        assert SCHEDULER.scheduler_passwords[0].encode() not in relay.sent


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("wrong name", "has a certificate that is not for 127.0.0.1"),
        ("unknown CA", "give that CA's certificate in zookeeper-ca-file"),
        ("plain port", "secureClientPort"),
        ("no TLS", "speaks only TLS; set zookeeper-ca-file"),
    ],
)
def test_a_failed_handshake_is_named(
    connect, secure_zookeeper, ca, untrusted_ca, caplog, case, message
):
    trusting, secure = Security(ca.file), secure_zookeeper.secure_address
    security, server = {
        "wrong name": (trusting, by_address(secure)),
        "unknown CA": (Security(untrusted_ca.file), secure),
        "plain port": (trusting, by_name(secure_zookeeper.address)),
        "no TLS": (NO_SECURITY, secure),
    }[case]
    assert message in denial(connect(security, server, wait=False).read, [])
    assert until(lambda: caplog.text.count(message)) == 1  # another thread logs it
    assert message in str(probe_member(server, 10, 30, security).denial)


def test_the_systems_cas_are_not_trusted(connect, ca, untrusted_ca, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(ca.file))
    assert "unknown CA" in denial(connect(Security(untrusted_ca.file), wait=False).read, [])


def test_each_member_is_checked_under_its_own_name(connect, secure_zookeeper, ca, caplog):
    with Relay(by_address(secure_zookeeper.secure_address)) as good:
        misnamed = by_address(secure_zookeeper.secure_address)
        store = connect(Security(ca.file), f"{by_name(good.address)},{misnamed}")
        create(store, "a/b")
    assert f"ZooKeeper at {misnamed} has a certificate that is not" in denial(
        lambda: until(lambda: not store.read(["a/b"]))
    )


def test_a_fixed_ca_file_is_used_without_a_restart(connect, ca, untrusted_ca, tmp_path):
    (trusted := tmp_path / "ca.crt").write_bytes(untrusted_ca.file.read_bytes())
    store = connect(Security(trusted), wait=False)
    denial(store.read, [])
    trusted.write_bytes(untrusted_ca.file.read_bytes() + ca.file.read_bytes())
    eventually(create, store, "a/b")


@pytest.mark.full
@pytest.mark.parametrize("protocol", ["TLSv1.2", "TLSv1.3"])
def test_a_client_certificate_is_shown_or_asked_for(
    connect, own_zookeeper, ca, untrusted_ca, protocol
):
    own_zookeeper.offer_tls(ca.issue("member", "localhost"), ca.file, "need", protocol)
    own_zookeeper.start()
    server = own_zookeeper.secure_address
    good = Security(ca.file, ca.issue("agent", "localhost", "127.0.0.1"))
    create(connect(good, server), "a/b")
    for pair in (None, untrusted_ca.issue("agent", "localhost", "127.0.0.1")):
        security = Security(ca.file, pair)
        assert "zookeeper-cert-file" in denial(connect(security, server, wait=False).read, [])
        assert "zookeeper-cert-file" in str(probe_member(server, 10, 30, security).denial)


def test_tls_and_passwords_work_after_the_session_and_the_client_are_replaced(
    connect, secure_zookeeper, ca, caplog
):
    def version_of(key):
        return store.read([key])[key].version

    observer = connect(SCHEDULER)
    create(observer, "services/s")
    with Relay(by_address(secure_zookeeper.secure_address)) as relay:
        security = replace(SCHEDULER, ca_file=ca.file)
        store = connect(security, by_name(relay.address), session=SHORT_SESSION)
        hold(store, "agents/a")
        relay.cut()
        until(lambda: not observer.read(["agents/a"]), what="the session to expire")
        until(lambda: "still trying" in caplog.text, what="the client to be replaced")
        relay.heal()
        hold(store, "agents/a")
        # A commit whose reply came too late may have been stored.
        eventually(lambda: store.commit([Put("services/s", b"new", version_of("services/s"))]))
        # Check before the relay closes, since that would break a handshake.
        assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.full
def test_tls_and_passwords_work_after_a_server_restart_and_a_wipe(connect, own_zookeeper, ca):
    own_zookeeper.offer_tls(ca.issue("member", "localhost"), ca.file)
    own_zookeeper.start()
    security = replace(SCHEDULER, ca_file=ca.file)
    store = connect(security, own_zookeeper.secure_address, session=SHORT_SESSION)
    eventually(create, store, "services/s")
    own_zookeeper.stop()
    own_zookeeper.start()
    assert eventually(store.read, ["services/s"])
    own_zookeeper.stop()
    own_zookeeper.wipe()
    own_zookeeper.start()
    eventually(create, store, "services/s")
    assert "password" in denial(connect(NO_SECURITY, own_zookeeper.address).read, ["services/s"])
