"""What another host, a worker's files and a removed host reach in a cluster from `bootstrap`."""

from contextlib import closing

import pytest

from serviced_sched.agent.ensemble.managed import keep_trying
from serviced_sched.store.remote.protocol import NotAllowed
from serviced_sched.store.remote.store import RemoteStore
from tests.recovery.conftest import doctor
from tests.support.secure_testbed import open_secure_testbed
from tests.support.waiting import until

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The scheduler `a` runs the bank, and the worker `w` runs the shop. Each has a secret."""
    with open_secure_testbed(tmp_path_factory.mktemp("access")) as testbed:
        testbed.a = testbed.bootstrap("a")
        [testbed.w] = testbed.join_hosts("w")
        for app, host in ("bank", "a"), ("shop", "w"):
            testbed.run("secret", "set", f"{app}.pw", input=f"secret-of-{app}")
            service = {"name": "db", "image": "box:1", "host": host, "secrets": ["pw"]}
            testbed.deploy(service | {"environment": {"PW": f"variable-of-{app}"}}, app=app)
        yield testbed


def test_doctor_finds_nothing_wrong_on_a_host_with_docker_and_the_network(site):
    on_worker, on_scheduler = doctor(site.w), doctor(site.a)
    assert not on_worker.having("warning"), on_worker.checks
    assert on_worker.having("ok") >= {"docker", "network-host", "identity"}
    assert on_scheduler.having("warning") == {"quorum", "leader"}, on_scheduler.checks
    assert "network-path" in on_scheduler.having("ok")


@pytest.mark.parametrize("shows", ["nothing", "no certificate", "a worker's certificate"])
def test_a_backup_straight_from_zookeeper_is_refused_to_another_host(site, shows):
    member, own = site.a.zookeeper.folder, site.w.identity
    command = "backup", "-", "--zookeeper", member.load().own.server

    def files(ca, pair):
        given = {"CA": ca, "CERT": pair, "KEY": pair}
        return {f"SERVICED_SCHED_ZOOKEEPER_{k}_FILE": str(v) for k, v in given.items() if v}

    ca = member.credentials.ca_file
    environment = {
        "nothing": {},
        "no certificate": files(ca, None),
        "a worker's certificate": files(ca, own.host_file),
    }[shows]
    refused = site.w.run(*command, status=3, environment=environment)
    assert not refused.stdout
    # With a scheduler's certificate the same command works, so the network is not the cause.
    allowed = site.w.run(*command, environment=files(ca, member.credentials.pair_file))
    assert "services/bank.db" in allowed.stdout


def test_a_workers_files_open_only_what_that_host_runs(site):
    a, w = site.a, site.w
    files = [path for path in w.flags["data_dir"].rglob("*") if path.is_file()]
    content = b"".join(path.read_bytes() for path in files)
    assert w.identity.host_file in files
    for text in a.identity.secret_key_file.read_text().strip(), a.token, "-of-bank":
        assert text.encode() not in content
    assert not w.run("backup", "-", status=3).stdout

    with closing(site.open_store()) as store, closing(store.feed(bool, folders=["revisions"])) as f:
        revisions = keep_trying(lambda: f.poll(fresh=True))
    [bank], [shop] = (
        [key for key, record in revisions.items() if f"variable-of-{app}".encode() in record.data]
        for app in ("bank", "shop")
    )
    w.stop()  # A host has one session, and the test takes it.
    try:
        with closing(RemoteStore(w.identity, 10)) as store:
            assert shop in keep_trying(lambda: store.read([shop]), 30)
            assert store.secret("shop.pw") == b"secret-of-shop"
            for key in bank, "services/bank.db", "secrets/bank.pw", "authorities/hosts":
                with pytest.raises(NotAllowed):
                    store.read([key])
            with pytest.raises(NotAllowed):
                store.secret("bank.pw")
    finally:
        site.join(w.start())


def test_a_removed_hosts_agent_needs_a_new_join_token(site):
    [x] = site.join_hosts("x", token=(token := site.join_token()))
    x.stop()
    site.run("remove-host", "x", "--force")
    for command in (), ("join", token):
        assert x.start(*command).exit_status() == 2
        assert "join-token" in x.new_log()
        assert "x" not in [host["name"] for host in site.client.hosts()]

    site.join(x.start("join", site.join_token()))
    until(lambda: "x" in [host["name"] for host in site.client.hosts()])
