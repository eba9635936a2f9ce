"""One file and one passphrase bring back the secrets and the CA."""

import os
import pty
import stat
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest

from serviced_sched.cli import backups
from serviced_sched.model.identity import Authority
from serviced_sched.model.secret import SealedSecret
from serviced_sched.security.certificates import new_authority, open_key
from serviced_sched.security.keyring import Keyring, new_key
from serviced_sched.store import backup, layout
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.local import COMMAND

PHRASE = "correct horse battery"
WITH_PHRASE = {"SERVICED_SCHED_PASSPHRASE": PHRASE}
KEY = "k" * 64
# Every later release must read this file. Never regenerate it.
SAMPLE = Path(__file__).parents[1] / "data" / "backup-format-2.jsonl"
PLAIN_SAMPLE = SAMPLE.with_name("backup-format-1.jsonl")


def stored(folder, key, kind):
    with closing(SqliteDatabase(folder / "store.sqlite")) as database:
        return layout.decode(database.connect().read([key])[key].data, kind)


def secret_in(folder, name="shop.db"):
    """Decrypts a secret with the key that `up` would find in the folder."""
    keyring = Keyring((folder / "secret-key").read_text().split(), "a")
    return keyring.open(name, stored(folder, f"secrets/{name}", SealedSecret))


def with_ca(machine):
    """Makes the folder `d` hold a cluster that has a CA."""
    sample, keyring = backups.load_backup(str(PLAIN_SAMPLE)), Keyring([KEY], "a")
    ca = {"authorities/hosts": layout.encode(new_authority("hosts", keyring, 0))}
    (machine.folder / "f").write_bytes(backup.encode(sample._replace(records=sample.records | ca)))
    machine.run("restore", "f", "--data-dir", "d")
    machine.write("d/secret-key", KEY)


def at_a_terminal(machine, *arguments, answers):
    """Runs a command on a terminal of its own, answers its prompts, and returns the screen."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = ["setsid", "--wait", "--ctty", *COMMAND, *arguments]
    screen, answers = b"", list(answers)
    with subprocess.Popen(command, cwd=machine.folder, env=machine.env, **streams) as process:
        os.close(theirs)
        with suppress(OSError), os.fdopen(ours, "r+b", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                screen += chunk
                if screen.endswith((b"backup: ", b"again: ", b"passphrase: ")):
                    terminal.write(answers.pop(0).encode() + b"\n")
    assert (process.returncode, answers) == (0, []), screen
    return screen.decode()


def test_the_encrypted_format_restores_the_records_and_the_key(machine):
    machine.write("phrase", f"\ufeff{PHRASE}\r\n")
    result = machine.json("restore", SAMPLE, "--data-dir", "d", "--passphrase-file", "phrase")
    key_file = machine.folder / "d" / "secret-key"
    assert (result["key_file"], result["warnings"]) == (str(key_file), [])
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert secret_in(machine.folder / "d") == b"hunter2"


def test_an_agent_puts_its_key_in_an_encrypted_backup(live, app, machine):
    live.client.set_secret(app.name, "db", "hunter2")
    result = live.json("backup", machine.folder / "copy", **WITH_PHRASE)
    live.client.remove_secret(app.name, "db")
    assert (result["encrypted"], result["complete"], result["warnings"]) == (True, True, [])
    machine.run("restore", "copy", "--data-dir", "d", **WITH_PHRASE)
    assert secret_in(machine.folder / "d", app["db"]) == b"hunter2"


def test_a_backup_straight_from_the_store_recovers_the_ca(machine):
    with_ca(machine)
    assert "alone cannot recover" in machine.run("backup", "plain", "--data-dir", "d").err
    assert not machine.run("backup", "copy", "--data-dir", "d", **WITH_PHRASE).err
    machine.run("restore", "copy", "--data-dir", "e", **WITH_PHRASE)
    keyring = Keyring((machine.folder / "e" / "secret-key").read_text().split(), "a")
    authority = stored(machine.folder / "e", "authorities/hosts", Authority)
    assert "PRIVATE KEY" in open_key(authority.signer, keyring)


@pytest.mark.parametrize(
    ("flags", "phrase", "status", "message"),
    [
        ((), None, 2, "needs a passphrase; pass --passphrase-file"),
        ((), "", 2, "is empty"),
        ((), "not the right one", 2, "the passphrase is wrong"),
        (("--dry-run",), PHRASE, 0, "would be written"),
    ],
)
def test_a_refusal_or_a_dry_run_creates_nothing(machine, flags, phrase, status, message):
    words = ("restore", SAMPLE, "--data-dir", "d", *flags)
    result = machine.run(*words, status=status, SERVICED_SCHED_PASSPHRASE=phrase)
    assert message in result.out + result.err
    assert not list(machine.folder.iterdir())


def test_another_key_is_never_overwritten(machine):
    machine.write("d/secret-key", other := new_key())
    words = ("restore", SAMPLE, "--data-dir", "d", "--replace")
    assert "holds another key" in machine.run(*words, status=1, **WITH_PHRASE).err
    assert (machine.folder / "d" / "secret-key").read_text() == other
    assert "holds no cluster" in machine.run("backup", "-", "--data-dir", "d", status=1).err


def test_a_rollback_past_a_change_of_key_keeps_the_new_key_and_opens_the_old_secrets(machine):
    machine.run("restore", PLAIN_SAMPLE, "--data-dir", "d")
    machine.write("d/secret-key", later := new_key())
    machine.run("restore", SAMPLE, "--data-dir", "d", "--replace", **WITH_PHRASE)
    assert (machine.folder / "d" / "secret-key").read_text() == later
    assert secret_in(machine.folder / "d") == b"hunter2"


def test_an_encrypted_backup_is_replaced_only_by_one_that_has_the_key(machine):
    with_ca(machine)
    (nightly := machine.folder / "nightly").write_bytes(SAMPLE.read_bytes())
    words = ("backup", nightly, "--data-dir", "d")
    assert "would lack the key" in machine.run(*words, status=1).err
    machine.write("d/secret-key", new_key())
    assert "would lack the key" in machine.run(*words, status=1, **WITH_PHRASE).err
    assert nightly.read_bytes() == SAMPLE.read_bytes()


def test_another_clusters_encrypted_backup_is_never_replaced(live, tmp_path):
    (nightly := tmp_path / "nightly").write_bytes(SAMPLE.read_bytes())
    error = live.run("backup", nightly, status=1, **WITH_PHRASE).err
    assert "backup of cluster 74ec5280e45c" in error


def test_the_key_goes_to_the_file_that_the_agents_settings_name(machine, zookeeper, zookeeper_root):
    place = {"zookeeper": zookeeper.address, "root": zookeeper_root}
    flags = [f"--{name}={value}" for name, value in place.items()]
    assert "saved nowhere" in machine.run("restore", SAMPLE, *flags, "--dry-run", **WITH_PHRASE).err
    config = machine.write("etc/agent.yaml", place | {"secret-key-file": "key"})
    machine.run("restore", SAMPLE, "--config", config, **WITH_PHRASE)
    assert (machine.folder / "etc" / "key").read_text() == f"{KEY}\n"
    assert machine.json("backup", "copy", "--config", config, **WITH_PHRASE)["complete"]


@pytest.mark.full
def test_a_terminal_is_asked_only_for_a_cluster_with_a_ca_and_does_not_show_the_phrase(machine):
    machine.run("restore", PLAIN_SAMPLE, "--data-dir", "old")
    at_a_terminal(machine, "backup", "plain", "--data-dir", "old", answers=[])
    with_ca(machine)
    screen = at_a_terminal(machine, "backup", "copy", "--data-dir", "d", answers=[PHRASE] * 2)
    screen += at_a_terminal(machine, "restore", "copy", "--data-dir", "e", answers=[PHRASE])
    assert PHRASE not in screen
    assert (machine.folder / "e" / "secret-key").read_text() == f"{KEY}\n"
