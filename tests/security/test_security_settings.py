"""Files and combinations that an agent refuses before it connects."""

from pathlib import Path
from textwrap import indent

import pytest
import typer

from serviced_sched.cli.launch.config import (
    SettingSources,
    read_api_key_pair,
    read_ca_file,
    read_zookeeper_security,
)
from serviced_sched.cli.main import app
from serviced_sched.model.errors import BadInput
from serviced_sched.security.tls import server_context
from tests.security.credentials import S2, S, W
from tests.support.certificates import CertificateAuthority

SAMPLE = Path(__file__).parents[1] / "data" / "backup-format-1.jsonl"
TLS, PAIR = (
    "--tls-cert-file a.crt --tls-key-file",
    "--zookeeper-cert-file a.crt --zookeeper-key-file",
)
SCHEDULER, WORKER = "--zookeeper-scheduler-password-file", "--zookeeper-worker-password-file"


@pytest.fixture
def files(machine):
    ca = CertificateAuthority(machine.folder)
    for name, passphrase in (("a", None), ("b", None), ("locked", b"passphrase")):
        ca.issue(name, "localhost", passphrase=passphrase)
    for name, text in (("s", S), ("w", W), ("short", "hunter2"), ("empty", "\n")):
        machine.write(name, text)
    return machine.folder


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{TLS} absent.key", "absent.key: cannot be read: No such file"),
        (f"{TLS} b.key", "b.key: is not the key of"),
        (f"{TLS} locked.key", "locked.key: is encrypted; decrypt it with"),
        (f"{TLS} a.crt", "a.crt: holds no private key"),
        ("--tls-cert-file a.key --tls-key-file a.key", "a.key: holds no certificate"),
        ("--tls-cert-file absent --tls-key-file a.key", "absent: cannot be read"),
        ("--tls-cert-file a.crt", "tls-cert-file and tls-key-file go together"),
        ("--ca-file empty", "empty: holds no certificate"),
        ("--zookeeper-ca-file absent", "absent: cannot be read"),
        (f"--zookeeper-ca-file ca.crt {PAIR} b.key", "b.key: is not the key of"),
        (f"{PAIR} a.key", "set zookeeper-ca-file"),
        (f"{SCHEDULER} s", "also needs the workers' password"),
        (f"{WORKER} w", "or run with --role worker"),
        (f"{SCHEDULER} s {WORKER} s", "is also the schedulers'"),
        (f"{SCHEDULER} short {WORKER} w", "short: a password is a line of at least 24"),
        (f"{SCHEDULER} s {WORKER} empty", "empty: a password is a line"),
    ],
)
def test_a_bad_setting_is_refused_with_its_fix(machine, files, flags, message):
    arguments = ("doctor", "--zookeeper", machine.deaf_address)  # `doctor` reads them as agents do
    words = flags.split()
    variables = {
        f"SERVICED_SCHED_{flag[2:].replace('-', '_').upper()}": value
        for flag, value in zip(words[::2], words[1::2], strict=True)
    }
    error = machine.run(*arguments, status=2, **variables).err
    assert message in error
    assert not [password for password in (S, W, "hunter2") if password in error]


@pytest.mark.parametrize("part", ["certificate", "key"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace("\n", "\r").encode(), "text is damaged"),
        (lambda text: text.replace("\n", " ").encode(), "text is damaged"),
        (lambda text: indent(text, "  ").encode(), "text is damaged"),
        (lambda text: text[:100].encode(), "text is damaged"),
        (lambda text: (text.strip() + text).encode(), "text is damaged"),
        (lambda text: text.encode("utf-16"), "nor UTF-16"),
    ],
)
def test_a_damaged_pem_file_is_refused_with_the_cause(tmp_path, part, damage, message):
    pair = CertificateAuthority(tmp_path).issue("a", "localhost")
    path = getattr(pair, part)
    path.write_bytes(damage(path.read_text()))
    with pytest.raises(BadInput, match=f"{path.name}: holds .*{message}"):
        server_context(pair)


@pytest.mark.full
def test_an_agent_does_not_ask_for_a_keys_passphrase(machine, files):
    flags = f"agent --zookeeper {machine.deaf_address} --listen 127.0.0.1:0 {TLS} locked.key"
    assert "is encrypted" in machine.run_apart(*flags.split(), status=2).err


@pytest.mark.parametrize("command", ["ps", "token", "doctor", "init", "backup -"])
@pytest.mark.parametrize(("file", "message"), [("a.key", "a.key: holds no cert"), ("", "is empty")])
def test_a_command_refuses_a_bad_ca_file(machine, files, command, file, message):
    assert message in machine.run(*command.split(), "--ca-file", file, status=2).err
    assert message in machine.run("--ca-file", file, *command.split(), status=2).err


def test_every_command_that_takes_a_server_takes_a_ca_file():
    commands = [typer.main.get_command(app)]
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        names = {parameter.name for parameter in command.params}
        assert "ca_file" in names or "server" not in names, command.name


@pytest.mark.parametrize("command", ["init", "backup -"])
def test_the_agents_ca_file_is_not_accepted_for_zookeeper(machine, files, command):
    arguments = (*command.split(), "--zookeeper", machine.deaf_address, "--ca-file", "ca.crt")
    assert "set zookeeper-ca-file" in machine.run(*arguments, status=2).err


@pytest.mark.parametrize("command", [["init"], ["restore", SAMPLE, "--dry-run"]])
def test_a_command_that_writes_refuses_a_workers_settings(machine, files, command):
    config = machine.write("worker.yaml", {"zookeeper": machine.deaf_address, WORKER[2:]: "w"})
    error = machine.run(*command, "--config", config, status=3).err
    assert "use a scheduler's --config" in error


def test_files_saved_on_windows_load(files):
    for name in ("a.crt", "a.key", "ca.crt", "w"):
        (files / name).write_text((files / name).read_text() + "\n", "utf-8-sig", newline="\r\n")
    names = {"tls_cert": "a.crt", "tls_key": "a.key", "ca": "ca.crt"}
    names["zookeeper_worker_password"] = "w"
    sources = SettingSources(
        {f"{key}_file": str(files / name) for key, name in names.items()}, None
    )
    assert read_api_key_pair(sources) == (files / "a.crt", files / "a.key")
    assert read_ca_file(sources) == files / "ca.crt"
    assert read_zookeeper_security(sources).worker_passwords == (W,)


def test_a_password_in_the_environment_overrides_the_config_file(machine, files, monkeypatch):
    config = machine.write("agent.yaml", {SCHEDULER[2:]: "s", WORKER[2:]: "w"})
    monkeypatch.setenv("SERVICED_SCHED_ZOOKEEPER_SCHEDULER_PASSWORD", f"{S2} {S}")
    security = read_zookeeper_security(SettingSources({}, files / config))
    assert (security.scheduler_passwords, security.worker_passwords) == ((S2, S), (W,))
