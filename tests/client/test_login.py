"""`login`, `logout` and `context`, against real schedulers."""

import shlex
import stat
from unittest import mock

import pytest

from serviced_sched.cli.commands import login
from serviced_sched.client import Client
from serviced_sched.client.contexts import contexts_file, load_contexts, save_host_context
from serviced_sched.security import certificates
from tests.cli.test_loading import HEAVY, modules_loaded_by
from tests.client.schedulers import fingerprints, recording_server
from tests.support.certificates import CertificateAuthority
from tests.support.identities import Issuer
from tests.support.waiting import until


def stored():
    return load_contexts().get("prod")


def whoami(laptop, *arguments, **options):
    return laptop.json("token", "whoami", *arguments, **options)["name"]


def test_login_stores_every_scheduler_the_ca_and_the_token_privately(cluster, laptop, log_in):
    assert "as ann (operator)" in log_in(cluster).out
    assert (stored().urls, stored().token) == (cluster.urls, cluster.token)
    path = contexts_file()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    assert whoami(laptop) == "ann"
    with Client() as client:
        assert client.whoami()["name"] == "ann"
    listed = laptop.run("context", "list", "-o", "json")
    assert listed.json[0]["ca_fingerprints"] == [cluster.fingerprint]
    assert cluster.token not in listed.out + laptop.run("context", "list").out


@pytest.mark.full
def test_the_command_that_token_create_prints_logs_in(cluster, laptop):
    name = save_host_context(cluster.folder, "s1", cluster.first.own_url)
    created = laptop.run("token", "create", "bob", "--role", "viewer")
    laptop.run("logout", name)
    laptop.run(*shlex.split(created.err.splitlines()[-1])[1:], stdin=created.out)
    assert whoami(laptop) == "bob"


def test_a_schedulers_host_needs_no_flag_and_a_variable_overrides_its_token(cluster, laptop):
    save_host_context(cluster.folder, "s1", cluster.first.own_url)
    assert laptop.json("token", "whoami")["role"] == "admin"
    assert whoami(laptop, SERVICED_SCHED_TOKEN=cluster.token) == "ann"
    refused = laptop.run("ps", status=3, SERVICED_SCHED_TOKEN="wrong")
    assert "environment's token was sent" in refused.err
    assert cluster.first.token not in contexts_file().read_text()


@pytest.mark.full
def test_a_workers_host_knows_its_cluster_and_needs_only_a_token(cluster, laptop):
    folder, _ = Issuer().enrol(laptop.folder, "w1", schedulers=cluster.urls)
    folder.save_cas(cluster.first.folder.cas())
    save_host_context(laptop.folder, "w1")
    assert "worker, which has no token" in laptop.run("ps", status=3).err
    laptop.run("login", stdin=cluster.token)
    assert whoami(laptop) == "ann"


def test_a_refused_token_leaves_the_context_as_it_was(cluster, log_in):
    log_in(cluster)
    log_in(cluster, stdin="wrong", status=3)
    assert stored().token == cluster.token


@pytest.mark.full
def test_login_alone_replaces_a_revoked_token(cluster, laptop, log_in):
    log_in(cluster, stdin=cluster.call(lambda admin: admin.create_token("old", "viewer"))["token"])
    cluster.call(lambda admin: admin.revoke_token("old"))
    assert "run `serviced-sched login`" in laptop.run("ps", status=3).err
    laptop.run("login", stdin=cluster.token)
    assert whoami(laptop) == "ann"


@pytest.mark.full
def test_logout_removes_the_token_and_makes_no_other_context_current(cluster, laptop, log_in):
    log_in(cluster, "--context", "test")
    log_in(cluster)
    laptop.run("context", "use", "test")
    laptop.run("logout")
    assert (load_contexts().current, list(load_contexts().contexts)) == ("", ["prod"])
    assert "did you mean prod" in laptop.run("context", "use", "prd", status=2).err
    laptop.run("logout", "prod")
    assert cluster.token not in contexts_file().read_text()


def test_an_unknown_ca_is_not_trusted_without_a_terminal(cluster, laptop):
    refused = laptop.run("login", cluster.first.address, stdin=cluster.token, status=2)
    assert "--ca-fingerprint" in refused.err
    assert not contexts_file().exists()


@pytest.mark.parametrize("is_confirmed", [True, False])
def test_on_a_terminal_the_ca_is_confirmed_before_the_token_is_asked_for(
    cluster, laptop, is_confirmed
):
    with (
        mock.patch.object(login, "sys", **{"stdin.isatty.return_value": True}),
        mock.patch.object(login, "getpass", return_value=cluster.token) as getpass,
    ):
        answer, status = ("y\n", 0) if is_confirmed else ("n\n", 3)
        result = laptop.run("login", cluster.first.address, stdin=answer, status=status)
    assert cluster.fingerprint in result.err
    assert getpass.called == contexts_file().exists() == is_confirmed


@pytest.fixture(params=["another cluster's scheduler", "a worker of this cluster"])
def wrong_server(request, cluster, tmp_path):
    """It offers the cluster's real CA, which is public, but it is not one of its schedulers."""
    issuer, role = Issuer(), "scheduler"
    if "worker" in request.param:
        (issuer.authority, issuer.keyring), role = cluster.authority_and_keyring(), "worker"
    folder, _ = issuer.enrol(tmp_path, "other", role)
    answer = {"cas": cluster.first.folder.cas() + folder.cas(), "schedulers": []}
    with recording_server(folder.key_pair, answer) as server:
        yield server


def test_login_sends_no_token_to_a_server_that_is_not_verified(
    cluster, laptop, log_in, wrong_server
):
    address, requests = wrong_server
    log_in(cluster, address=address, status=3)
    ca_file = cluster.first.folder.ca_file
    laptop.run("login", address, "--ca-file", ca_file, stdin=cluster.token, status=3)
    assert requests
    assert cluster.token not in str(requests)
    assert not contexts_file().exists()


@pytest.mark.full
def test_a_context_passes_over_an_address_that_is_not_verified(
    cluster, laptop, log_in, wrong_server
):
    address, requests = wrong_server
    log_in(cluster, address=f"{address},{cluster.first.address}")
    assert whoami(laptop) == "ann"
    laptop.run("ps", "--server", address, status=3)
    assert cluster.token not in str(requests)


def test_plain_http_beyond_loopback_needs_insecure(laptop):
    with mock.patch("socket.create_connection", side_effect=AssertionError):
        refused = laptop.run("login", "http://a1.invalid", stdin="token", status=2)
    assert "--insecure" in refused.err


@pytest.mark.full
def test_login_works_with_a_ca_of_the_users_own_and_learns_nothing_from_it(cluster, laptop):
    ca = CertificateAuthority(laptop.folder)
    answer = {"name": "ann", "role": "viewer"}
    answer |= {"cas": cluster.first.folder.cas(), "schedulers": cluster.urls}
    with recording_server(ca.issue("a1", "127.0.0.1"), answer) as (address, requests):
        laptop.run("login", address, "--ca-file", ca.file, "--context", "prod", stdin="secret")
        assert whoami(laptop) == "ann"
    assert (stored().urls, stored().ca) == ((f"https://{address}",), ca.file.read_text())
    assert "Bearer secret" in requests[-1]


def as_on_windows(text):
    return "\ufeff" + text.rstrip().replace("\n", " \r\n") + " \r\n\r\n"


def test_files_may_have_a_byte_order_mark_and_windows_line_endings(cluster, laptop):
    ca_file = laptop.write("ca.pem", as_on_windows(cluster.first.folder.cas()))
    token_file = laptop.write("token", as_on_windows(cluster.token))
    server = cluster.first.address
    files = ("--ca-file", ca_file, "--token-file", token_file)
    assert whoami(laptop, "--server", server, *files) == "ann"
    laptop.run("login", server, *files)
    laptop.run("login", stdin=as_on_windows(cluster.token))
    contexts_file().write_text(as_on_windows(contexts_file().read_text()))
    assert whoami(laptop) == "ann"


@pytest.mark.full
def test_a_private_key_in_the_ca_file_is_not_stored(cluster, laptop):
    ca_file = laptop.write("ca.pem", certificates.new_private_key() + cluster.first.folder.cas())
    laptop.run("login", cluster.first.address, "--ca-file", ca_file, stdin=cluster.token)
    assert "PRIVATE" not in contexts_file().read_text()


@pytest.mark.full
def test_a_command_that_uses_a_context_does_not_load_cryptography(cluster, laptop, log_in):
    log_in(cluster)
    assert not HEAVY & modules_loaded_by(laptop, "ps")
    save_host_context(cluster.folder, "s1", cluster.first.own_url)
    assert not HEAVY & modules_loaded_by(laptop, "ps")


@pytest.mark.full
def test_a_context_learns_of_a_new_scheduler_and_forgets_a_removed_one(own_cluster, laptop, log_in):
    cluster = own_cluster(2)
    log_in(cluster, address=cluster.all[1].address)
    third = cluster.add()
    cluster.all.pop(1).close()
    until(lambda: "s2" not in [agent["name"] for agent in cluster.call(Client.status)["agents"]])
    cluster.call(lambda admin: admin.remove_host("s2", force=True))
    until(lambda: all(each.folder.enrolment().schedulers == cluster.urls for each in cluster.all))
    laptop.run("ps")
    assert stored().urls == cluster.urls
    cluster.first.relay.close()
    with Client() as client:
        assert (client.whoami()["name"], client.server) == ("ann", third.url)


@pytest.mark.full
def test_a_context_that_missed_a_rotation_learns_the_new_ca(own_cluster, laptop, log_in):
    cluster = own_cluster(2)
    log_in(cluster)
    for _ in range(2):
        old = stored().ca
        cluster.rotate_ca()
        assert whoami(laptop) == "ann"
        assert fingerprints(stored().ca) == [cluster.fingerprint] != fingerprints(old)


@pytest.mark.full
def test_a_context_that_missed_nine_rotations_says_how_to_log_in_again(own_cluster, laptop, log_in):
    cluster = own_cluster(1)
    log_in(cluster)
    for _ in range(9):
        cluster.rotate_ca()
    assert "login` again, with --ca-fingerprint" in laptop.run("ps", status=3).err
    laptop.run("login", "--ca-fingerprint", cluster.fingerprint, stdin=cluster.token)
    assert whoami(laptop) == "ann"


@pytest.mark.full
@pytest.mark.parametrize("kind", ["login", "host"])
def test_an_open_client_outlives_two_rotations(own_cluster, laptop, log_in, kind):
    cluster = own_cluster(1)
    log_in(cluster) if kind == "login" else save_host_context(cluster.folder, "s1", cluster.urls[0])
    with mock.patch("serviced_sched.client.connection._UPDATE_INTERVAL", 0), Client() as client:
        for _ in range(2):
            cluster.rotate_ca()
            client.status()
        assert fingerprints(client.destination.ca) == [cluster.fingerprint]
