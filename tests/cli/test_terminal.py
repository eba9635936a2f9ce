import os
import pty
import re
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.waiting import until

# Clears the screen, sets the title, reverses what follows, and would be markup to Rich.
HOSTILE = "\x1b[2J\x1b]0;x\x07\u202e[/bold][red]:smile:"
SHOWN = r"\x1b[2J\x1b]0;x\x07\u202e[/bold][red]:smile:"


def on_a_terminal(machine, *arguments, status=0):
    ours, theirs = pty.openpty()
    process = machine.spawn(*arguments, stdout=theirs, stderr=theirs, TERM="xterm", COLUMNS=400)
    os.close(theirs)
    screen = b""
    with (
        os.fdopen(ours, "rb", buffering=0) as terminal,
        suppress(OSError),
    ):  # how Linux says "closed"
        while chunk := terminal.read(65536):
            screen += chunk
    assert process.wait(60) == status, screen
    return screen.decode()


def without_styles(screen):
    return re.sub(r"\x1b\[[0-9;]*m", "", screen)


def test_wait_redraws_in_place_and_ends_with_a_tick(live, app):
    screen = on_a_terminal(live, "apply", app.file(web={"instances": 2}), "--wait")
    assert f"✓ {app['web']}: 2/2 ready" in without_styles(screen).rpartition("\x1b[2K")[2]
    assert screen.rindex("\x1b[?25h") > screen.rindex("\x1b[?25l")  # the cursor is back


def test_a_reason_is_plain_text_in_progress_and_in_the_timeout(live, app):
    # The instance is pinned. Otherwise it would soon be tried on another host, and briefly have no
    # reason.
    web = {"volumes": ["/missing/[/bold][red]\x1b[2J:/data"], "host": "host-1"}
    live.run("apply", app.file(web=web))
    until(lambda: "[/bold][red]" in app.instances()[0]["reason"])
    screen = on_a_terminal(live, "start", app["web"], "--wait", "--timeout", 1, status=1)
    assert "not done after 1 s" in screen
    assert "[/bold][red]" in screen
    assert "\x1b[2J" not in screen


def test_a_log_cannot_control_the_terminal(live, app):
    command = 'printf "%s\\r\\n" "$TEXT"; exec sleep 600'
    app.run(web={"command": command, "environment": {"TEXT": HOSTILE}})
    until(lambda: live.run("logs", app["web"]).out)
    assert on_a_terminal(live, "logs", app["web"]) == f"{SHOWN}\r\n"


@pytest.fixture
def hostile_snapshot(machine):
    placement = {"service": "web", "host": "a", "status": {"phase": "failed", "message": HOSTILE}}
    return machine.write(
        "snapshot.json",
        {
            "services": [{"name": "web", "command": HOSTILE}],
            "hosts": [{"name": "a", "labels": {"note": HOSTILE}, "faults": {"docker": HOSTILE}}],
            "placements": [placement],
        },
    )


@pytest.mark.parametrize("command", ["ps", "hosts", "services"])
def test_users_text_stays_text_in_tables(machine, hostile_snapshot, command):
    out = machine.run(command, "--cluster", hostile_snapshot).out
    assert SHOWN in out
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize("form", ["table", "json"])
def test_users_text_is_escaped_in_documents(machine, hostile_snapshot, form):
    out = machine.run("convert", hostile_snapshot, "-o", form).out
    assert out.replace("\n", "").isprintable()
    assert machine.json("convert", "-", stdin=out)["services"][0]["command"] == HOSTILE


def test_users_text_stays_text_in_errors(machine):
    option = f"--{HOSTILE}"
    for arguments in (["plan", HOSTILE], [HOSTILE], ["ps", "-o", HOSTILE], ["ps", option]):
        screen = without_styles(on_a_terminal(machine, *arguments, status=2))
        assert "[/bold][red]" in screen
        assert not {"\x1b", "\x07", "\u202e"} & set(screen)


def test_a_terminal_that_lacks_a_character_gets_its_escape(machine):
    file = machine.write("a.yaml", "hosts: [{name: a, labels: {city: 東京}}]")
    result = machine.run_apart("hosts", "--cluster", file, PYTHONIOENCODING="latin-1")
    assert r"city=\u6771\u4eac" in result.out


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
def test_a_full_disk_is_an_error_not_a_crash(machine):
    file, errors = machine.write("a.yaml", "services: [{name: a}]"), machine.folder / "errors"
    with Path("/dev/full").open("wb") as full, errors.open("wb") as err:
        assert machine.spawn("convert", file, stdout=full, stderr=err).wait(60) == 2
    assert errors.read_text() == "error: [Errno 28] No space left on device\n"
