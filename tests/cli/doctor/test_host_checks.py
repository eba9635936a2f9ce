"""This host's own settings, files and Docker daemon, with no agent running."""

import os
import socket
import socketserver
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import pytest

from serviced_sched.agent.config import AgentConfig
from serviced_sched.cli.doctor.host_checks import check_listen
from serviced_sched.cli.doctor.probes import LocalHost
from serviced_sched.store.zookeeper.config import EnsembleAddress


@contextmanager
def fixed_answer_server(server_class, address, body):
    """A server that gives every request the same answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)

    with server_class(address, Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address
        server.shutdown()


def test_a_host_that_is_ready_for_its_first_agent_passes_with_warnings(doctor, docker_client):
    report = doctor(role=["scheduler", "worker"], env={"DOCKER_HOST": os.getenv("DOCKER_HOST")})
    assert report.having("warning") == {"quorum", "format", "agent"}
    assert docker_client.version()["Version"] in report.says("docker", "ok")
    assert "volumes can move" in report.says("rsync", "ok")
    assert "systemctl enable --now serviced-sched" in report.says("agent", "warning")
    assert "no cluster yet" in report.says("leader", "skipped")
    assert not (doctor.machine.folder / "agent-data").exists()


def test_the_table_gives_each_fix_under_its_failure(doctor, machine):
    config = doctor.config(role="worker")
    lines = machine.run("doctor", "--config", config, status=1, SERVICED_SCHED_SERVER=None).rows
    (docker,) = [number for number, line in enumerate(lines) if line[:2] == ["failed", "docker"]]
    assert lines[docker + 1][:3] == ["fix:", "install", "Docker"]
    assert "failed: 1," in " ".join(lines[-1])


@pytest.mark.parametrize(
    "settings", [{"role": "scheduler"}, {"role": "worker", "runtime": "process"}]
)
def test_docker_is_skipped_where_it_is_not_offered(doctor, settings):
    assert "not a worker that offers it" in doctor(**settings).says("docker", "skipped")


@pytest.mark.full
def test_a_missing_or_old_rsync_is_a_warning(doctor, tmp_path):
    def says():
        report = doctor(role="worker", runtime="process", env={"PATH": str(tmp_path)})
        return report.says("rsync", "warning")

    assert "rsync is not installed" in says()
    (tmp_path / "rsync").write_text("#!/bin/sh\necho rsync  version 3.1.3  protocol version 31\n")
    (tmp_path / "rsync").chmod(0o755)
    assert "rsync is too old" in says()
    (tmp_path / "rsync").write_text("#!/bin/sh\necho rsync  version 3.2.3 no ACLs, xattrs\n")
    assert "built without ACLs" in says()


def test_an_old_docker_is_a_warning(doctor, tmp_path):
    version = b'{"Version": "18.09.1", "ApiVersion": "1.39"}'
    with fixed_answer_server(
        socketserver.UnixStreamServer, str(tmp_path / "d.sock"), version
    ) as path:
        report = doctor(role="worker", env={"DOCKER_HOST": f"unix://{path}"})
    assert "Docker 18.09.1" in report.says("docker", "warning")


def test_each_permission_problem_fails_with_its_fix(doctor, tmp_path):
    (tmp_path / "agent-data").mkdir(0o500)
    doctor.token_file.chmod(0)
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(str(path := tmp_path / "d.sock"))
        daemon.listen()
        path.chmod(0)
        report = doctor.run_unprivileged({"DOCKER_HOST": f"unix://{path}"}, role="worker")
    assert "usermod -aG docker" in report.says("docker", "failed")
    assert "agent-data is not writable" in report.says("data-dir", "failed")
    assert "as the agent's user" in report.says("token-file", "failed")


def test_a_file_in_the_way_of_the_data_dir_fails(doctor):
    report = doctor(data_dir="token/below", status=1)
    assert "token is not a folder" in report.says("data-dir", "failed")


def test_a_token_file_that_all_can_read_is_a_warning(doctor):
    doctor.token_file.chmod(0o644)
    assert f"chmod 600 {doctor.token_file}" in doctor().says("token-file", "warning")
    doctor.token_file.chmod(0o640)
    assert "0640" in doctor().says("token-file", "ok")


@pytest.mark.parametrize("setting", ["token_file", "metrics_token_file"])
def test_a_missing_token_file_fails(doctor, setting):
    assert "openssl rand" in doctor(status=1, **{setting: "absent"}).says("token-file", "failed")


def test_only_a_scheduler_fails_for_want_of_a_token(doctor):
    assert "has no token" in doctor(token_file=None, status=1).says("token", "failed")
    assert doctor(token_file=None, role="worker", runtime="process").says("token", "skipped")


def test_an_address_that_is_not_this_hosts_fails(doctor):
    # With port 0 there is no agent to call, so the address is only bound.
    report = doctor(listen="192.0.2.1:0", status=1)
    assert "cannot listen on 192.0.2.1" in report.says("listen", "failed")


def test_advertising_more_than_is_listened_on_is_a_warning(doctor):
    assert "listens only on 127.0.0.1" in doctor(advertise="a1.example").says("listen", "warning")


def test_loopback_beside_a_remote_ensemble_is_a_warning(tmp_path):
    settings = AgentConfig("a", tmp_path, url="http://127.0.0.1:1")
    host = LocalHost(
        "", settings, EnsembleAddress.parse("zk1.example", "/x"), ("127.0.0.1", 1), None
    )
    assert check_listen(host, "").status == "warning"


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"leader": 1}'])
def test_another_program_on_the_agents_port_fails(doctor, body):
    with fixed_answer_server(socketserver.TCPServer, ("127.0.0.1", 0), body) as (_, port):
        report = doctor(listen=f"127.0.0.1:{port}", status=1)
    assert "is not an agent" in report.says("agent", "failed")


def test_doctor_ends_even_if_nothing_answers(doctor, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket(socket.AF_UNIX) as daemon:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        daemon.bind(str(tmp_path / "d.sock"))
        daemon.listen()
        env, began = {"DOCKER_HOST": f"unix://{tmp_path}/d.sock"}, time.monotonic()
        settings = {"role": "worker", "zookeeper": address, "listen": address}
        report = doctor("--timeout", 0.3, status=1, env=env, **settings)
        assert time.monotonic() - began < 10  # the default timeout
    # On a busy machine, the checks of the host itself may miss so short a timeout too.
    assert report.having("failed") - {"listen", "data-dir"} == {"zookeeper", "docker", "agent"}


def test_the_installed_config_is_the_default_unless_a_server_is_named(doctor, machine, monkeypatch):
    installed = machine.folder / doctor.config()
    monkeypatch.setattr("serviced_sched.cli.doctor.command.INSTALLED_CONFIG", installed)
    assert f"from {installed}" in machine.run("doctor", SERVICED_SCHED_SERVER=None).out
    remote = machine.run("doctor", "--server", machine.deaf_address, status=1)
    assert ["skipped", "settings"] in [row[:2] for row in remote.rows]


def test_flags_and_the_environment_override_the_file(doctor):
    report = doctor("--root", doctor.root + "-flag", env={"SERVICED_SCHED_NAME": "from-env"})
    assert "from-env" in report.says("settings", "ok")
    assert doctor.root + "-flag" in report.says("root", "ok")


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ((), {"memroy": "1G"}, "did you mean memory?"),
        ((), {"zookeeper": None}, "name the ensemble"),
        ((), {"listen": "127.0.0.1"}, "has no port"),
        ((), {"log_level": "loud"}, "log_level: 'loud' is not one of"),
        (("--zookeeper", "zk:port"), {}, "--zookeeper: "),
        (("--server", "a b"), {}, "is not an address"),
        (("--timeout", "0"), {}, "--timeout: "),
        (("--config", "absent.yaml"), {}, "absent.yaml: cannot be read"),
    ],
)
def test_bad_input_is_refused_before_any_check(doctor, machine, flags, settings, message):
    result = machine.run("doctor", "--config", doctor.config(**settings), *flags, status=2)
    assert message in result.err
    assert not result.out


def test_settings_that_an_agent_refuses_without_insecure_are_reported(doctor):
    everywhere = doctor.machine.deaf_address.replace("127.0.0.1", "0.0.0.0")
    assert "insecure: true" in doctor(listen=everywhere).says("insecure", "warning")
    assert "insecure" not in doctor(listen=everywhere, insecure="true").having("warning")
