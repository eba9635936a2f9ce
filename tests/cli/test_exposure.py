"""An agent is open to the network only if it was asked to be."""

import socket

import pytest

from serviced_sched.cli.launch.config import SettingSources
from serviced_sched.cli.launch.exposure import check_agent_exposure, stays_on_loopback
from serviced_sched.model.errors import BadInput
from tests.support.certificates import CertificateAuthority

NAMES = {"near": ["127.0.1.1", "::1"], "far": ["192.0.2.1"], "both": ["127.0.0.1", "192.0.2.1"]}


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Resolves only numbers and `NAMES`, so that no test asks a name server."""
    resolve = socket.getaddrinfo

    def look_up(host, port, **options):
        options["flags"] = socket.AI_NUMERICHOST
        return [
            found for each in NAMES.get(host, [host]) for found in resolve(each, port, **options)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


@pytest.fixture
def check(tmp_path):
    ca = CertificateAuthority(tmp_path / "ca")
    pair = ca.issue("agent", "localhost")
    (password := tmp_path / "password").write_text("p" * 24)
    protections = {
        "https": {"tls_cert_file": str(pair.certificate), "tls_key_file": str(pair.key)},
        "tls": {"zookeeper_ca_file": str(ca.file)},
        "passwords": {"zookeeper_worker_password_file": str(password)},
    }

    def check(*protected_by, config=None, **flags):
        for name in protected_by:
            flags |= protections[name]
        return check_agent_exposure(SettingSources({"zookeeper": "near"} | flags, config))

    return check


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.9.1", "::1", "::ffff:127.0.0.1", "near"])
def test_loopback_is_recognised(host):
    assert stays_on_loopback(host)


@pytest.mark.parametrize("host", ["", "0.0.0.0", "::", "192.0.2.1", "far", "both", "unknown"])
def test_everything_else_is_beyond_loopback(host):
    assert not stays_on_loopback(host)


@pytest.mark.parametrize(
    ("protected_by", "flags", "problem"),
    [
        ((), {"listen": "0.0.0.0:4980"}, "http://0.0.0.0:4980 is plain HTTP"),
        ((), {"listen": ":4980"}, "http://0.0.0.0:4980 is plain HTTP"),
        (("tls", "passwords"), {"listen": "far:4980"}, "http://far:4980 is plain HTTP"),
        (("https",), {"zookeeper": "near,far:2181/chroot"}, "without TLS and passwords"),
        (("tls",), {"zookeeper": "far"}, "without passwords"),
        (("passwords",), {"zookeeper": "unknown"}, "without TLS, so"),
    ],
)
def test_an_open_agent_is_refused_or_warned(check, protected_by, flags, problem):
    with pytest.raises(BadInput, match=f"{problem}.*bootstrap.*join.*--insecure"):
        check(*protected_by, **flags)
    assert problem in check(*protected_by, insecure=True, **flags)


def test_a_closed_agent_gets_no_warning(check):
    assert check() == check(insecure=True) == ""
    assert check("https", "tls", "passwords", listen="0.0.0.0:4980", zookeeper="far") == ""


def test_the_file_and_the_variable_opt_in_too_and_the_flag_overrides_them(
    check, tmp_path, monkeypatch
):
    (config := tmp_path / "agent.yaml").write_text("insecure: true\n")
    assert check(zookeeper="far", config=config)
    monkeypatch.setenv("SERVICED_SCHED_INSECURE", "true")
    assert check(zookeeper="far")
    with pytest.raises(BadInput, match="--insecure"):
        check(zookeeper="far", insecure=False)
    monkeypatch.setenv("SERVICED_SCHED_INSECURE", "perhaps")
    with pytest.raises(BadInput, match=r"SERVICED_SCHED_INSECURE: .* neither true nor false"):
        check()


@pytest.mark.parametrize("command", [("agent", "--zookeeper", "near", "--role", "worker"), ("up",)])
def test_the_commands_refuse_before_they_listen_or_write(machine, monkeypatch, tmp_path, command):
    for module in "launch.run", "commands.up":
        monkeypatch.setattr(f"serviced_sched.cli.{module}.watch_stop_signals", list)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listens"))
    folder = tmp_path / "state"
    error = machine.run(*command, "--listen", "0.0.0.0:0", "--data-dir", folder, status=2).err
    assert "plain HTTP" in error
    assert "--insecure" in error
    assert not folder.exists()
