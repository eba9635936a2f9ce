import os
import pty
import subprocess
from hashlib import sha256

import httpx
import pytest

from serviced_sched.cli.launch.config import SettingSources, open_listener, read_agent_config
from serviced_sched.model.secret import MAX_SECRET_BYTES
from serviced_sched.security.keyring import parse_keys
from tests.support.local import COMMAND, IDLE, Machine
from tests.support.waiting import until

DIGEST = 'sha256sum < "$SERVICED_SCHED_DIR/run/secrets/pw"; exec sleep 600'


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("secrets")) as machine:
        machine.up()
        yield machine


def deploy(machine, app):
    service = IDLE | {"name": "web", "command": DIGEST, "secrets": ["pw"]}
    machine.run("apply", machine.write("app.json", {"app": app, "services": [service]}), "--wait")


def has_read(machine, app, value):
    return until(lambda: sha256(value).hexdigest() in machine.run("logs", f"{app}.web").out)


def test_a_secret_is_stored_exactly_listed_changed_and_removed(live):
    value = b"\xef\xbb\xbf \x00\xff\r\n\n"
    (live.folder / "value").write_bytes(value)
    assert live.run("secret", "create", "shop.pw", "--file", "value").out.endswith("created.\n")
    deploy(live, "shop")
    assert has_read(live, "shop", value)
    [row] = live.json("secret", "list", "--app", "shop")
    assert (row["name"], row["services"]) == ("pw", ["shop.web"])
    snapshot = live.write("snapshot.yaml", live.run("snapshot").out)
    assert ["shop", "pw", "shop.web"] in live.run("secret", "--cluster", snapshot).rows

    changed = live.run("secret", "set", "pw", "--app", "shop", stdin="hunter2\n")
    assert "until `restart shop.web`" in changed.out
    assert "ends with a newline" in changed.err
    assert "is used by shop.web" in live.run("secret", "remove", "shop.pw", status=1).err
    live.run("remove", "shop.web", "--wait")
    live.run("secret", "remove", "shop.pw")
    assert "no secret named" in live.run("secret", "remove", "shop.pw", status=2).err


@pytest.mark.full
def test_a_value_typed_at_a_terminal_is_not_echoed(live):
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "r+b", 0) as terminal, os.fdopen(theirs, "r+b", 0) as device:
        options = {"stdin": device, "stdout": device, "stderr": device, "start_new_session": True}
        with subprocess.Popen([*COMMAND, "secret", "set", "tty.pw"], env=live.env, **options):
            shown = b""
            while b"Value of tty.pw: " not in shown:
                shown += terminal.read(1000)
            terminal.write(b"hunter2\n")
            while b"created" not in shown:
                shown += terminal.read(1000)
    assert b"hunter2" not in shown
    deploy(live, "tty")
    assert has_read(live, "tty", b"hunter2")


@pytest.mark.parametrize(
    ("arguments", "stdin", "fix"),
    [
        (["unset", "hunter2"], "x", "on standard input"),
        (["pw=hunter2"], "x", "on standard input"),
        (["hunter2!"], "x", "NAME or APP.NAME"),
        (["shop.pw", "--app", "blog"], "hunter2", "name the app once"),
        (["unset"], "", "is empty"),
        (["unset"], "hunter2" * MAX_SECRET_BYTES, "at most 64K"),
        (["unset", "--file", "absent"], "", "cannot be read"),
        (["unset", "--file", "hunter2"], "", "cannot be read"),
        (["unset", "-----BEGIN KEY-----\nhunter2"], "x", "on standard input"),
        (["unset", "-xhunter2"], "x", "on standard input"),
        (["unset"], "\n", "is empty"),
        (["unset"], "\r\n", "is empty"),
    ],
    ids=range(12),
)
def test_bad_input_is_refused_without_repeating_it(live, arguments, stdin, fix):
    error = live.run("secret", "set", *arguments, stdin=stdin, status=2).err
    assert fix in error
    assert "hunter2" not in error


def test_an_apps_operator_may_set_its_secrets_but_not_force_a_key(live):
    token = live.client.create_token("team", "operator", apps=["team"])["token"]
    as_team = {"stdin": "x", "SERVICED_SCHED_TOKEN": token}
    live.run("secret", "set", "team.pw", **as_team)
    assert "role admin" in live.run("secret", "set", "team.pw", "--force", status=3, **as_team).err
    assert len(live.json("secret", "list", "--app", "team", **as_team)) == 1
    assert "limited to team" in live.run("secret", "list", "--app", "b", status=3, **as_team).err


@pytest.mark.parametrize(
    ("encoding", "warning"), [("utf-8-sig", "byte order mark"), ("utf-16", "UTF-16")]
)
def test_a_byte_order_mark_in_a_value_causes_a_warning(live, encoding, warning):
    (live.folder / "saved").write_text("hunter2", encoding=encoding)
    assert warning in live.run("secret", "set", "saved.pw", "--file", "saved").err


def test_no_refusal_of_the_api_quotes_the_value(live):
    bodies = (
        '{"value": ["hunter2"]}',
        '{"value": "hunter2", "base64": "aGk="}',
        '{"value": "hunter2\\ud800"}',
        '{"value": "hunter2", "force": "hunter2"}',
        '{"base64": "hunter2!"}',
        '{"secret": "hunter2"}',
        '{"value": "' + "hunter2" * 10_000 + '"}',
        '{"value": ""}',
        "hunter2",
    )
    headers = {"Authorization": f"Bearer {live.token}"}
    with httpx.Client(base_url=live.server, headers=headers, trust_env=False) as http:
        for body in bodies:
            answer = http.post("/v1/secrets/bad/pw", content=body)
            assert (answer.status_code, "hunter2" in answer.text) == (400, False), body[:50]
    assert live.json("secret", "list", "--app", "bad") == []


@pytest.mark.full
def test_up_keeps_its_key_and_can_change_it(tmp_path):
    with Machine(tmp_path) as machine:
        key_file = tmp_path / "data" / "serviced-sched" / "up" / "secret-key"
        up = machine.up()
        machine.run("secret", "set", "shop.pw", stdin="hunter2")
        assert (up.signal(), key_file.stat().st_mode & 0o777) == (0, 0o600)
        new = machine.run("secret", "keygen").out
        key_file.write_text(new + key_file.read_text())
        up = machine.up()
        assert machine.json("secret", "rekey")["encrypted"] == 1
        up.signal()
        key_file.write_text(new)
        machine.up()
        deploy(machine, "shop")
        assert has_read(machine, "shop", b"hunter2")


def test_the_key_comes_from_the_flag_then_the_environment_then_the_config(tmp_path, monkeypatch):
    def keys(flag=None):
        flags = {"secret_key_file": flag, "role": ["worker"], "listen": "127.0.0.1:0"}
        with open_listener(sources := SettingSources(flags, tmp_path / "agent.yaml")) as listener:
            return read_agent_config(sources, listener).secret_keys

    for name in [name for name in os.environ if name.startswith("SERVICED_SCHED_")]:
        monkeypatch.delenv(name)
    (tmp_path / "agent.yaml").write_text("secret-key-file: key")
    (tmp_path / "key").write_text("f" * 32, encoding="utf-8-sig")
    assert keys() == ("f" * 32,)
    monkeypatch.setenv("SERVICED_SCHED_SECRET_KEY", both := f"{'a' * 32} {'b' * 32}")
    assert keys() == parse_keys(both, "") == ("a" * 32, "b" * 32)
    assert keys(str(tmp_path / "key")) == ("f" * 32,)
