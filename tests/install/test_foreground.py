"""`bootstrap`, `join` and `leave` in the foreground, on loopback with a real ZooKeeper."""

import signal
import subprocess
import textwrap
import time

import httpx
import psutil
import pytest
from cryptography import x509

from serviced_sched.security.join_token import parse_join_token
from tests.support.local import IDLE
from tests.support.secure_testbed import LoopbackCluster
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Tests share its scheduler, and each joins hosts of its own."""
    with LoopbackCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.bootstrap("a", public_address="sched.example.com:443")
        yield cluster


def leave(agent, *flags, status=0):
    return agent.run("leave", "--data-dir", agent.flags["data_dir"], *flags, status=status)


def test_hosts_start_again_with_either_command_and_keep_their_instances(loopback_cluster):
    cluster = loopback_cluster
    a = cluster.bootstrap("a")
    token = cluster.join_token()
    [w] = cluster.join_hosts("w", token=token)
    app = cluster.deploy({"name": "idle", "host": "w"} | IDLE)
    [before] = cluster.report("ps")
    zookeeper, ca = a.zookeeper.folder.process_id(), a.identity.cas()
    cluster.client.revoke_join_token(token)
    until(lambda: "serviced-sched join ssjoin1_" in a.log())

    for command_of_a, command_of_w in ((), ()), (("bootstrap",), ("join", token)):
        assert (a.stop(), w.stop()) == (0, 0)
        w.start(*command_of_w)
        until(lambda: w.log().count("serves the API") == 2 + bool(command_of_w))  # noqa: B023
        cluster.join(a.start(*command_of_a), w)
        cluster.settle(app)
        [after] = cluster.report("ps")
        assert (after["container"], after["restarts"]) == (before["container"], 0)

    assert (a.zookeeper.folder.process_id(), a.identity.cas()) == (zookeeper, ca)
    assert a.log().count("ssjoin1_") == 1


def test_the_successor_of_a_killed_agent_waits_for_its_name(cluster):
    [killed] = cluster.join_hosts("replaced")
    token = cluster.join_token(host="replaced")

    successor = cluster.new_agent("replaced", token_role="worker").start("join", token)
    until(lambda: "waiting for the earlier agent" in successor.log())
    killed.stop(signal.SIGKILL)
    successor.wait_until_ready()
    assert successor.identity.holder().identity != killed.identity.holder().identity


def test_an_interrupted_bootstrap_is_finished_by_the_next(loopback_cluster):
    a = loopback_cluster.new_agent("a").start("bootstrap")
    until(lambda: a.zookeeper.folder.process_id())
    a.stop(signal.SIGKILL)
    assert not a.identity.has_joined
    loopback_cluster.join(a.start("bootstrap"))
    assert loopback_cluster.host_states() == {"a": "ready"}


def test_only_a_schedulers_user_has_a_token_and_the_variable_overrides_it(cluster):
    a, [w] = cluster.entry, cluster.join_hosts("tokenless")
    assert "tokenless" in a.run("hosts").stdout
    viewer = {"SERVICED_SCHED_TOKEN": cluster.client.create_token("eve", "viewer")["token"]}
    assert "viewer" in a.run("join-token", environment=viewer, status=3).stderr
    assert "worker, which has no token" in w.run("hosts", status=3).stderr
    assert "tokenless" in w.run("hosts", environment=viewer).stdout


def test_a_public_address_is_in_tokens_and_in_the_certificate(cluster):
    urls = parse_join_token(cluster.join_token()).schedulers
    assert urls == (cluster.entry.url, "https://sched.example.com:443")
    assert x509.DNSName("sched.example.com") in cluster.entry.identity.holder().names


@pytest.mark.parametrize("source", ["file", "stdin", "variable"])
def test_a_token_may_be_saved_as_a_mail_program_left_it(cluster, source, tmp_path):
    text = "\r\n".join(textwrap.wrap(cluster.join_token(), 40, initial_indent="  ")) + " \r\n"
    (file := tmp_path / "token.txt").write_text(text, "utf-8-sig")
    variable = {"SERVICED_SCHED_JOIN_TOKEN": text} if source == "variable" else {}
    agent = cluster.new_agent(f"by-{source}", token_role="worker", environment=variable)
    arguments = {"file": ["--join-token-file", file], "stdin": ["-"], "variable": []}[source]
    with file.open() as stdin:
        cluster.join(agent.start("join", *arguments, stdin=stdin))
    agent.stop()


def test_a_refused_join_can_be_repeated_under_another_name(cluster):
    token = cluster.join_token()
    agent = cluster.new_agent("a", token_role="worker").start("join", token)
    assert agent.exit_status() == 1
    assert "another --name" in agent.log()
    assert not agent.identity.has_joined
    agent.flags["name"] = "renamed"
    agent.start("join", token).wait_until_ready().stop()


def test_a_join_waits_while_zookeeper_is_away(cluster):
    a, token = cluster.entry, cluster.join_token()
    member = psutil.Process(a.zookeeper.folder.process_id())
    member.suspend()
    try:
        until(lambda: a.get("/readyz").status_code == 503)
        w = cluster.new_agent("patient", token_role="worker").start("join", token)
        until(w.identity.pending_key_file.exists)
        with pytest.raises(subprocess.TimeoutExpired):
            w.process.wait(3)
    finally:
        member.resume()
    cluster.join(a, w)
    w.stop()


def test_a_running_agent_is_not_set_up_twice(cluster):
    a = cluster.entry
    flags = "--name", "a", "--data-dir", a.flags["data_dir"], "--runtime", "process"
    assert "already running" in a.run("bootstrap", "--foreground", *flags, status=2).stderr
    assert "stop it first" in leave(a, "--force", status=1).stderr


def test_a_removed_host_needs_a_new_token(cluster):
    token = cluster.join_token()
    [w] = cluster.join_hosts("removed", token=token)
    w.stop()
    until(lambda: cluster.run("remove-host", "removed", status=None).returncode == 0)
    assert w.start("join", token).exit_status() == 2
    assert "removed" not in cluster.host_states()
    cluster.join(w.start("join", cluster.join_token()))
    w.stop()


def test_a_worker_becomes_a_scheduler_with_its_instance_running(loopback_cluster):
    cluster = loopback_cluster
    cluster.bootstrap("a")
    b = cluster.new_agent("b")
    port, b.setup_flags = b.setup_flags, {}
    cluster.join(b.start("join", cluster.join_token()))
    app = cluster.deploy({"name": "idle", "host": "b"} | IDLE)
    [before] = cluster.report("ps")
    b.stop()
    b.setup_flags = port
    cluster.join(b.start("join", cluster.join_token("scheduler")))
    cluster.settle(app)
    [after] = cluster.report("ps", via=b)
    assert (after["container"], after["restarts"]) == (before["container"], 0)
    b.zookeeper.wait_until_serving()


def test_a_scheduler_moves_by_joining_again(loopback_cluster):
    cluster = loopback_cluster
    a = cluster.bootstrap("a")
    [b] = cluster.join_hosts("b", token_role="scheduler")
    cluster.wait_for_voters(1)
    token = cluster.join_token("scheduler")
    a.stop()
    a.flags["advertise"] = a.flags["advertise"].replace("127.0.0.1", "127.0.0.2")
    assert a.start().exit_status() == 2
    assert "To move it, run `join`" in a.log()

    cluster.join(a.start("join", token))

    cluster.wait_for_voters(1)
    until(lambda: set(b.identity.enrolment().schedulers) == {a.url, b.url})
    assert "127.0.0.2" in a.zookeeper.folder.load().own.address


def test_leave_ends_instances_only_by_force_and_keeps_their_data(cluster):
    [w] = cluster.join_hosts("leaver")
    script = "echo $$ > data/pid; exec sleep 600"
    service = IDLE | {"name": "db", "host": "leaver", "command": script, "volumes": ["rows:/data"]}
    app = cluster.deploy(service)
    [file] = until(lambda: [f for f in w.flags["data_dir"].rglob("pid") if f.parent.name == "rows"])
    process = psutil.Process(int(until(file.read_text)))
    w.stop()

    assert f"runs {app}.db/0; run `drain leaver` first" in leave(w, status=1).stderr
    assert process.is_running()
    assert w.identity.has_joined

    assert f"kept: {app}.rows" in leave(w, "--force").stderr
    until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    assert file.exists()
    assert not w.identity.path.exists()
    assert "host-leaver" not in w.run("context", "list").stdout


def test_a_worker_forwards_its_api_with_the_callers_rights_alone(cluster, tmp_path):
    (file := tmp_path / "metrics-token").write_text("for-metrics")
    [w] = cluster.join_hosts("forwarder", metrics_token_file=file)
    admin, viewer = cluster.entry.token, cluster.client.create_token("vi", "viewer")["token"]
    talker = IDLE | {"name": "talker", "host": "forwarder", "command": "echo hello; exec sleep 600"}
    app = cluster.deploy(talker)

    def call(method, path, token, **options):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.request(
            method, w.url + path, headers=headers, verify=False, trust_env=False, **options
        )

    assert w.get("/v1/hosts").status_code == w.get("/metrics", "wrong").status_code == 401
    assert w.get(f"/v1/instances?app={app}", viewer).json() == (
        cluster.entry.get(f"/v1/instances?app={app}", viewer).json()
    )
    assert call("POST", "/v1/join-tokens", viewer, json={}).status_code == 403
    assert call("POST", "/v1/join-tokens", admin, json={"host": "x"}).json()["host"] == "x"
    for token in viewer, "for-metrics":
        assert "serviced_sched_ready 1" in w.get("/metrics", token).text
        assert "serviced_sched_leader" not in w.get("/metrics", token).text
    w.stop()


def test_a_worker_forwards_to_whichever_scheduler_answers(loopback_cluster):
    cluster = loopback_cluster
    a = cluster.bootstrap("a")
    [b], [w] = cluster.join_hosts("b", token_role="scheduler"), cluster.join_hosts("w")
    assert w.get("/v1/hosts", b.token).is_success
    a.kill()  # Its ZooKeeper stays.
    assert w.get("/v1/hosts", b.token).is_success
    b.kill()
    began = time.monotonic()
    answer = w.get("/v1/hosts", b.token)
    assert (answer.status_code, time.monotonic() - began < 10) == (503, True)
    assert "no scheduler could answer" in answer.json()["error"]
    assert w.get("/healthz").is_success
