import os
import pty
import select
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from serviced_sched.cli import completion
from tests.support.local import IDLE
from tests.support.programs import missing
from tests.support.waiting import until


@pytest.fixture(scope="module")
def shop(live):
    """Two apps of stopped services, which share one name."""
    apps = {"tab-a": ("tabweb", "tabdb"), "tab-b": ("tabdb",)}
    stopped = IDLE | {"state": "stopped"}
    services = [{"app": app, "name": name} | stopped for app in apps for name in apps[app]]
    live.client.apply({"services": services})
    yield live
    for app in apps:
        live.run("remove", "--app", app, "--wait")


@pytest.fixture
def long_timeout(monkeypatch):
    """On a busy machine an answer may take longer than a prompt would wait for it."""
    monkeypatch.setattr(completion, "_TIMEOUT", 30)


def completions(machine, line, **env):
    """Returns the words that bash gets. `line` has a space wherever bash would split it."""
    words = ["serviced-sched", *line.split(" ")]
    env |= {"COMP_WORDS": "\n".join(words), "COMP_CWORD": len(words) - 1}
    result = machine.run(_SERVICED_SCHED_COMPLETE="complete_bash", **env)
    assert not result.err
    return result.out.split()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("doc", ["doctor"]),
        ("--version doc", ["doctor"]),
        ("doctor --zoo", ["--zookeeper"]),
        ("hosts --output = j", ["json"]),
        ("scale tabw", ["tabweb"]),
        ("logs tab", ["tab-a.tabdb", "tab-b.tabdb", "tabweb"]),
        ("stop tabweb tab-a.", ["tab-a.tabdb", "tab-a.tabweb"]),
        ("ps --app tab-b tab", ["tabdb"]),
        ("restart --app tab", ["tab-a", "tab-b"]),
        ("drain host-", ["host-1", "host-2", "host-3"]),
        ("reschedule tabweb --to host-2", ["host-2"]),
        ("config set auto-r", ["auto-rebalance"]),
        ("ps --cluster some.yaml tab", []),
    ],
)
def test_commands_options_services_and_apps_are_offered(shop, long_timeout, line, words):
    assert completions(shop, line) == words


@pytest.mark.parametrize("line", ["ps --server {} tabw", "--server = {} ps tabw"])
def test_the_server_and_token_on_the_line_are_used(shop, long_timeout, machine, line):
    line = line.format(shop.server.replace(":", " : "))
    line = line.replace("tabw", f"--token-file {machine.write('token', shop.token)} tabw")
    assert completions(machine, line) == ["tabweb"]


def test_nothing_is_offered_or_said_when_the_cluster_cannot_be_asked(shop, long_timeout, machine):
    assert completions(machine, "ps ") == []
    assert completions(shop, "ps ", SERVICED_SCHED_TOKEN="wrong") == []
    assert completions(shop, "ps --token-file absent ") == []
    assert completions(shop, "ps ", SERVICED_SCHED_SERVER="not an address") == []


def test_completion_does_not_wait_long_for_a_silent_server(machine):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        began, address = time.monotonic(), f"127.0.0.1:{silent.getsockname()[1]}"
        assert completions(machine, "ps ", SERVICED_SCHED_SERVER=address) == []
        assert time.monotonic() - began < 5


def test_starting_the_command_loads_nothing_heavy():
    script = "import sys, serviced_sched.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"docker", "fastapi", "kazoo", "numpy", "pydantic"} & set(loaded)


@contextmanager
def terminal(command, **options):
    """Yields a function that types keys, and waits until the screen shows a text."""
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        assert text.encode() in screen, bytes(screen)
        return True

    def enter(keys, expected):
        screen.clear()
        os.write(ours, keys.encode())
        until(lambda: shows(expected), 30)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "--ctty", *command], **streams, **options) as shell:
        try:
            yield enter
        finally:
            shell.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize(
    "name", ["bash", *(pytest.param(name, marks=pytest.mark.full) for name in ("zsh", "fish"))]
)
def test_once_installed_tab_completes_in_a_real_shell(shop, machine, name):
    shell = shutil.which(name) or missing(name, f"apt-get install {name}")
    home = machine.folder
    env = {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        "TERM": "xterm",
    }
    env |= {"SERVICED_SCHED_SERVER": machine.deaf_address, "SERVICED_SCHED_TOKEN": shop.token}
    # The second command keeps the shell as the parent process, which is how Typer detects it.
    install = [shell, "-c", "serviced-sched --install-completion && true"]
    assert f"{name} completion installed" in subprocess.check_output(install, env=env, text=True)
    if name == "zsh":  # as the manual says
        with (home / ".zshrc").open("a") as zshrc:
            zshrc.write("source ~/.zfunc/_serviced-sched\n")
    # Stops fish from indexing the manual pages in the background.
    (home / ".local/share/fish/generated_completions").mkdir(parents=True, exist_ok=True)

    # This does what `long_timeout` does, for the processes that the shell starts.
    machine.write("site/sitecustomize.py", f"import {completion.__name__} as c; c._TIMEOUT = 30")
    env["PYTHONPATH"] = str(home / "site")

    with terminal([shell, "-i"], env=env, cwd=home) as enter:
        enter("printf '%s-%s\\n' shell ready\n", "shell-ready")
        enter("serviced-sched servi\t", "ces")
        enter(f" --server {shop.server} tabw\t", "eb")
        enter(" -o json\n", '"service": "tabweb"')
