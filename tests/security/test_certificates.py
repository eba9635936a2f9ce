import ssl
import time

import pytest
from msgspec.structs import replace

from serviced_sched.model.errors import BadInput
from serviced_sched.model.identity import SCHEDULER_NAME, Trust, advance_rotation, tls_name
from serviced_sched.security import certificates
from serviced_sched.security.tls import client_context, server_context
from tests.support.identities import Issuer


def handshake(server, ca_file, name):
    """Connects in memory to a host with this identity folder, and expects this name."""
    context = client_context(ca_file)
    context.verify_flags |= ssl.VERIFY_X509_STRICT  # the default from Python 3.13 on
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = context.wrap_bio(down, up, server_hostname=name)
    other = server_context(server.key_pair).wrap_bio(up, down, server_side=True)
    for side in (client, other):
        with pytest.raises(ssl.SSLWantReadError):
            side.do_handshake()
    client.do_handshake()


def with_new_ca(issuer):
    old = issuer.authority
    new = certificates.new_ca("hosts", issuer.keyring, time.time(), old.signer)
    return replace(old, cas=(*old.cas, new))


def test_a_worker_passes_for_itself_but_not_for_a_scheduler_or_another_host(tmp_path):
    issuer = Issuer()
    worker, _ = issuer.enrol(tmp_path, "w")
    scheduler, _ = issuer.enrol(tmp_path, "s", "scheduler")
    handshake(worker, scheduler.ca_file, tls_name("w"))
    handshake(scheduler, worker.ca_file, SCHEDULER_NAME)
    for name in (SCHEDULER_NAME, tls_name("s"), tls_name("W")):
        with pytest.raises(ssl.SSLCertVerificationError):
            handshake(worker, scheduler.ca_file, name)


def test_a_certificate_names_its_host_its_identity_and_its_ca(tmp_path):
    issuer = Issuer()
    folder, identity = issuer.enrol(tmp_path, "w", now=2e9, life=60)
    assert folder.holder()[:5] == ("w", identity.id, issuer.authority.signing, 2e9, 2e9 + 60)
    assert folder.path.stat().st_mode & 0o777 == 0o700
    assert folder.host_file.stat().st_mode & 0o777 == 0o600


def test_a_client_that_knows_only_the_previous_ca_verifies_a_new_certificate(tmp_path):
    issuer = Issuer()
    client, _ = issuer.enrol(tmp_path, "w")
    issuer.authority = advance_rotation(advance_rotation(with_new_ca(issuer), []), [])
    server, _ = issuer.enrol(tmp_path, "s", "scheduler")
    assert client.ca_file.read_text() not in server.ca_file.read_text()
    handshake(server, client.ca_file, SCHEDULER_NAME)
    handshake(server, server.ca_file, SCHEDULER_NAME)
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(client, server.ca_file, tls_name("w"))


def test_a_rotation_waits_for_every_holder_at_each_step():
    started = with_new_ca(Issuer())
    old, new = both = started.ids
    assert advance_rotation(started, [Trust(old, both), Trust(old, (old,))]) == started
    signing = advance_rotation(started, [Trust(old, both)] * 2)
    assert (signing.signing, signing.ids) == (new, both)
    assert advance_rotation(signing, [Trust(new, both), Trust(old, both)]) == signing
    assert advance_rotation(signing, [Trust(new, both)] * 2).ids == (new,)


def test_a_damaged_signing_request_is_refused():
    issuer = Issuer()
    with pytest.raises(BadInput, match="not in PEM format"):
        certificates.issue_zookeeper_certificate(
            issuer.authority.signer, issuer.keyring, "junk", ["a"], 0, 60
        )
