"""Agent processes with TLS and passwords throughout, used from the command line."""

import json
import re
import socket
import ssl
from urllib.parse import urlsplit

import pytest
from kazoo.security import OPEN_ACL_UNSAFE

from serviced_sched.client import Client, Unreachable
from tests.cli.doctor.conftest import Report
from tests.security.credentials import S2, S, W, rights
from tests.support.local import IDLE, Machine
from tests.support.programs import free_port
from tests.support.waiting import until

TOKEN = "the-administrators-token"


class Site:
    def __init__(self, machine, zookeeper, ca, root):
        self.machine, self.ca, self.root = machine, ca, root
        self.urls, self.pairs, self._zookeeper = {}, {}, zookeeper
        machine.env["SERVICED_SCHED_TOKEN"] = TOKEN
        machine.write("worker-password", f"\ufeff{W}\r\n")
        machine.write("scheduler-password", f"{S}\n")

    def configure(self, name, role, **changes):
        port = free_port()
        self.urls[name] = f"https://localhost:{port}"
        pair = self.pairs[name] = self.ca.issue(f"{self.root[1:]}-{name}", "localhost")
        settings = {
            "name": name,
            "role": role,
            "runtime": "process",
            "root": self.root,
            "listen": f"127.0.0.1:{port}",
            "advertise": "localhost",
            "tls-cert-file": pair.certificate,
            "tls-key-file": pair.key,
            "ca-file": self.ca.file,
            "zookeeper": self._zookeeper.secure_address,
            "zookeeper-ca-file": self.ca.file,
            "zookeeper-worker-password-file": "worker-password",
            "zookeeper-scheduler-password-file": role == "scheduler" and "scheduler-password",
        } | {key.replace("_", "-"): value for key, value in changes.items()}
        return self.machine.write(f"{name}.yaml", {k: str(v) for k, v in settings.items() if v})

    def start(self, name, role, **changes):
        config = self.configure(name, role, **changes)
        token = TOKEN if role == "scheduler" else None
        return self.machine.start("agent", "--config", config, SERVICED_SCHED_TOKEN=token)

    def run(self, *arguments, via="s", **options):
        access = ("--server", self.urls[via], "--ca-file", self.ca.file)
        return self.machine.run(*arguments, *access, **options)

    def await_host(self, name):
        def states():
            return {row["name"]: row["state"] for row in self.run("hosts", "-o", "json").json}

        until(lambda: states().get(name) == "ready", what=f"host {name}")

    def doctor(self, config, status=0):
        arguments = ("doctor", "--config", config)
        return Report(self.machine.json(*arguments, status=status, SERVICED_SCHED_SERVER=None))


@pytest.fixture(scope="module")
def site(tmp_path_factory, secure_zookeeper, ca):
    """A cluster of the scheduler `s` and the worker `w`, which runs the service `talker`."""
    with Machine(tmp_path_factory.mktemp("site")) as machine:
        site = Site(machine, secure_zookeeper, ca, "/site")
        site.agents = {"w": site.start("w", "worker"), "s": site.start("s", "scheduler")}
        site.await_host("w")
        talker = IDLE | {"name": "talker", "command": "echo hello; exec sleep 600"}
        site.run("apply", machine.write("app.json", {"services": [talker]}), "--wait")
        yield site
        assert not [agent.err for agent in site.agents.values() if "Traceback" in agent.err]


def test_logs_come_from_a_worker_over_tls(site):
    agents = site.run("status", "-o", "json").json["agents"]
    assert {agent["name"]: agent["url"] for agent in agents} == site.urls
    until(lambda: "hello" in site.run("logs", "talker").out)


def test_no_znode_of_a_running_cluster_is_open(site, znodes):
    found = rights(znodes(f"scheduler:{S}"), site.root)
    assert {"/site/assignments/w", "/site/agents/w", "/site/leader/lock"} <= found.keys()
    assert {tuple(users) for users in found.values()} == {("scheduler", "worker")}


def test_a_worker_answers_questions_and_names_a_scheduler_for_commands(site):
    assert "talker" in site.run("ps", via="w").out
    refusal = site.run("scale", "talker", "2", via="w", status=3).err
    assert f"send this to a scheduler, such as s: --server {site.urls['s']}" in refusal
    assert len(site.run("ps", "-o", "json").json) == 1


def test_with_a_ca_file_an_address_without_a_scheme_is_https(site):
    bare, ca_file = site.urls["s"].removeprefix("https://"), site.ca.file
    site.machine.run("token", "list", SERVICED_SCHED_SERVER=bare, SERVICED_SCHED_CA_FILE=ca_file)
    site.run("token", "list")
    with Client(bare, TOKEN, ca_file=ca_file) as client:
        assert client.status()["leader"] == "s"
    with Client(site.urls["s"], TOKEN) as client, pytest.raises(Unreachable, match="unknown CA"):
        client.status()


@pytest.mark.parametrize("position", [0, 1, 2])
def test_the_ca_file_may_come_before_any_word_of_a_command(site, untrusted_ca, position):
    words = ["token", "list"]
    words[position:position] = ["--server", site.urls["s"], "--ca-file", site.ca.file]
    site.machine.run(*words, SERVICED_SCHED_CA_FILE=untrusted_ca.file)


def test_each_failure_to_connect_names_its_cause_and_its_fix(site, untrusted_ca):
    url, ours = site.urls["s"], site.ca.file

    def failure(server, ca_file):
        arguments = ("scale", "talker", "2", "--server", server)
        return site.machine.run(*arguments, status=3, SERVICED_SCHED_CA_FILE=ca_file).err

    by_address = url.replace("localhost", "127.0.0.1")
    assert "not for 127.0.0.1; use a name that the certificate lists" in failure(by_address, ours)
    for ca_file in (None, untrusted_ca.file):
        assert re.search("unknown CA.*--ca-file", failure(url, ca_file))
    assert f"speaks only TLS; use {url}" in failure(url.replace("https", "http"), None)


@pytest.mark.full
def test_https_to_a_plain_agent_says_so(machine, ca):
    machine.up()
    bare = machine.server.removeprefix("http://")
    message = machine.run("ps", "--server", bare, "--ca-file", ca.file, status=3).err
    assert re.search("does not speak TLS.*write http://", message)


def certificate_served_by(site, name):
    context = ssl.create_default_context(cafile=site.ca.file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with (
        socket.create_connection(("127.0.0.1", urlsplit(site.urls[name]).port)) as plain,
        context.wrap_socket(plain, server_hostname="localhost") as secured,
    ):
        return ssl.DER_cert_to_PEM_cert(secured.getpeercert(True))


def test_a_certificate_is_renewed_with_no_restart_and_no_gap(site):
    pair, new = site.pairs["w"], site.ca.issue("renewed", "localhost")
    old = pair.certificate.read_text()
    pair.certificate.write_text(new.certificate.read_text())
    assert certificate_served_by(site, "w") == old
    assert "still serving the old certificate" in site.agents["w"].err
    pair.key.write_text(new.key.read_text())
    assert certificate_served_by(site, "w") == new.certificate.read_text()


@pytest.mark.parametrize(
    ("hosts", "days", "message"),
    [
        (["elsewhere.test"], 9, "is not for localhost"),
        pytest.param(["localhost"], -1, "is out of date", marks=pytest.mark.full),
    ],
)
def test_agents_verify_one_another(site, hosts, days, message):
    name = site.pairs["w"].key.stem
    site.ca.issue(name, *hosts, days=days)
    try:
        assert f"agent w at {site.urls['w']} has a certificate that {message}" in (
            site.run("logs", "talker", status=3).err
        )
        report = site.doctor("w.yaml", status=1)
        assert message in report.says("agent", "failed")
        assert f"{name}.crt" in report.says("certificates", "warning" if days > 0 else "failed")
    finally:
        site.ca.issue(name, "localhost")


@pytest.mark.parametrize("name", ["s", "w"])
def test_doctor_passes_a_protected_cluster(site, name):
    report = site.doctor(f"{name}.yaml")
    assert report.having("ok") >= {"agent", "root", "acls", "https", "zookeeper-tls", "hosts"}
    [soon] = [each["message"] for each in report.checks if each["check"] == "certificates"]
    assert soon.startswith("the certificate of ZooKeeper at localhost")


@pytest.mark.full
def test_doctor_finds_an_open_znode(site, znodes):
    client, path = znodes(f"scheduler:{S}"), "/site/tokens/admin"
    original_acls, _ = client.get_acls(path)
    client.set_acls(path, OPEN_ACL_UNSAFE)
    try:
        for config in ("s.yaml", "w.yaml"):
            assert f"may use {path}\n" in site.doctor(config).says("acls", "warning")
    finally:
        client.set_acls(path, original_acls)


@pytest.mark.full
def test_doctor_names_wrong_passwords_and_cas(site, untrusted_ca, secure_zookeeper):
    def message(check, status="failed", role="scheduler", **changes):
        config = site.configure("other", role, **changes)
        del site.urls["other"]
        return site.doctor(config, int(status == "failed")).says(check, status)

    wrong = site.machine.write("wrong", S2)
    assert "not accept the scheduler" in message("root", zookeeper_scheduler_password_file=wrong)
    assert "worker password is not" in message("acls", zookeeper_worker_password_file=wrong)
    assert "none is set" in message("root", role="worker", zookeeper_worker_password_file=None)
    assert "unknown CA" in message("zookeeper", zookeeper_ca_file=untrusted_ca.file)
    assert "speaks only TLS" in message("zookeeper", zookeeper_ca_file=None)
    plain = {"tls_cert_file": None, "tls_key_file": None, "listen": "0.0.0.0:0"}
    assert "in clear text, at http://0.0.0.0" in message("https", "warning", **plain)


@pytest.mark.full
def test_an_agent_with_a_wrong_password_says_so_in_its_log_and_its_answers(site, secure_zookeeper):
    agent = site.start(
        "x",
        "worker",
        zookeeper=secure_zookeeper.address,
        zookeeper_ca_file=None,
        zookeeper_worker_password_file=site.machine.write("wrong", S2),
    )
    message = "does not accept the worker password"
    until(lambda: message in agent.err and message in site.run("ps", via="x", status=3).err)
    del site.urls["x"]
    assert agent.signal() == 0
    assert "travels in clear" in agent.err
    assert S2 not in agent.err


@pytest.mark.full
def test_a_running_open_cluster_is_protected_by_restarts_that_stop_nothing(
    machine, secure_zookeeper, ca, zookeeper_root, znodes
):
    site = Site(machine, secure_zookeeper, ca, zookeeper_root)
    none = dict.fromkeys(f"zookeeper_{user}_password_file" for user in ("worker", "scheduler"))
    old, worker = site.start("old", "scheduler", **none), site.start("w", "worker", **none)
    site.urls["s"] = site.urls["old"]
    site.await_host("w")
    site.run("apply", machine.write("app.json", {"services": [IDLE | {"name": "a"}]}), "--wait")
    assert zookeeper_root in site.doctor("w.yaml").says("acls", "warning")
    before = {process.pid for process in machine.await_sleepers(1)}

    worker.signal()
    site.start("w", "worker")
    site.await_host("w")
    scheduler = site.start("s", "scheduler")
    until(lambda: "checked the ACLs" in scheduler.err)
    # The old leader still runs, and must give way by itself.
    site.run("scale", "a", "2", "--wait", "--timeout", "60")
    assert "asks for a password" in old.err
    assert "anyone" not in json.dumps(rights(znodes(f"scheduler:{S}"), zookeeper_root))
    assert before
    assert before < {process.pid for process in machine.instance_processes()}
