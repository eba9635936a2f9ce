"""Hosts with identities on a ZooKeeper of the user's own, in a new cluster or an existing one."""

import pytest

from serviced_sched.security.keyring import new_key
from tests.security.credentials import S, W
from tests.support.certificates import CertificateAuthority
from tests.support.local import IDLE
from tests.support.testbed import HubZooKeeper
from tests.support.waiting import until
from tests.support.zookeeper import ZooKeeperServer

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]


@pytest.fixture
def passwords(tmp_path):
    files = {}
    for role, password in ("scheduler", S), ("worker", W):
        (file := tmp_path / f"{role}-password").write_text(password)
        files[f"zookeeper_{role}_password_file"] = file
    return files


@pytest.fixture
def ensemble(tmp_path, passwords):
    """The flags that lead to a server with TLS and passwords."""
    ca, server = CertificateAuthority(tmp_path), ZooKeeperServer(tmp_path / "zookeeper")
    server.offer_tls(ca.issue("zookeeper", "localhost"), ca.file)
    server.start()
    yield passwords | {"zookeeper": server.secure_address, "zookeeper_ca_file": ca.file}
    server.stop()


def test_only_the_first_host_is_told_about_the_ensemble(ensemble, loopback_cluster):
    cluster = loopback_cluster
    a = cluster.bootstrap("a", root="/elsewhere", **ensemble)
    b = cluster.new_agent("b", token_role="worker")  # It needs no port for ZooKeeper.
    cluster.join(b.start("join", cluster.join_token("scheduler")))
    [w] = cluster.join_hosts("w")
    assert not [each.name for each in (a, b, w) if each.zookeeper.path.exists()]
    assert not [f for f in w.folder.rglob("*") if f.is_file() and W.encode() in f.read_bytes()]

    a.stop()
    b.stop()
    cluster.join(b.start())
    cluster.deploy({"name": "idle", "host": "w"} | IDLE)

    stranger = cluster.new_agent("c", root="/elsewhere", **ensemble).start("bootstrap")
    assert stranger.exit_status() == 1
    assert "already holds a cluster" in stranger.log()
    assert not stranger.identity.path.exists()


def test_a_password_cluster_moves_to_identities_and_restarts_no_container(
    secure_testbed, passwords, tmp_path, request
):
    testbed, zookeeper = secure_testbed, HubZooKeeper(tmp_path / "zookeeper", secure_testbed.hub)
    request.addfinalizer(zookeeper.stop)
    zookeeper.start()
    (key := tmp_path / "key").write_text(new_key())
    (token := tmp_path / "token").write_text("the-shared-token")
    of_worker = {
        "zookeeper": zookeeper.address,
        "zookeeper_worker_password_file": passwords["zookeeper_worker_password_file"],
        "secret_key_file": key,
        "environment": {"SERVICED_SCHED_INSECURE": "true"},
    }
    of_scheduler = of_worker | passwords | {"token_file": token}
    hosts = testbed.add_hosts("a", "b", "w")
    a, b, w = agents = [
        testbed.new_agent(host.name, listen=f"{host.address}:4980", **flags).start()
        for host, flags in zip(
            hosts, [of_scheduler, of_scheduler, of_worker | {"role": "worker"}], strict=True
        )
    ]
    access = {"SERVICED_SCHED_SERVER": b.host.address, "SERVICED_SCHED_TOKEN": "the-shared-token"}
    until(lambda: b.run("hosts", environment=access, status=None).stdout.count("ready") == 3)
    b.run("secret", "set", "app.word", input="hush", environment=access)
    (file := tmp_path / "app.yaml").write_text(
        "app: app\nservices:\n"
        "- {name: web, image: 'box:1', instances: 3, strategy: require-separate, secrets: [word],\n"
        "   command: [sh, -c, 'echo hello; exec sleep 999'], stop_grace_period: 0}\n"
    )
    b.run("apply", file, "--wait", environment=access)

    def containers():
        listed = [each for host in hosts for each in host.docker.containers.list(all=True)]
        return {(each.id, each.attrs["State"]["StartedAt"], each.status) for each in listed}

    before = containers()
    assert len(before) == 3

    a.stop()
    testbed.join(a.start("bootstrap"))
    assert {a.run("logs", f"app.web/{index}").stdout for index in range(3)} == {"hello\n"}
    for agent, role in (b, "scheduler"), (w, "worker"):
        agent.stop()
        testbed.join(agent.start("join", testbed.join_token(role, host=agent.name)))
    testbed.settle("app")

    assert containers() == before
    assert [row["name"] for row in testbed.client.ca_status()["hosts"]] == ["a", "b", "w"]
    assert b.get("/v1/hosts", "the-shared-token").is_success
    assert "no longer uses zookeeper" in w.log()

    # The worker gets its secret from a scheduler now.
    w.stop()
    w.flags = {name: w.flags[name] for name in ("name", "data_dir", "advertise")}
    testbed.join(w.start())
    a.run("restart", "app.web", "--wait")
    replaced = testbed.docker.running("app")
    assert [testbed.docker.execute(c, "cat /run/secrets/word") for c in replaced] == ["hush"] * 3
    assert len(agents) == len({c.host for c in replaced})
    assert containers().isdisjoint(before)
