"""Commands start quickly, because each imports only what it needs."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

HEAVY = {
    *("click", "cryptography", "docker", "fastapi", "highspy", "kazoo", "lark", "numpy"),
    *("psutil", "pydantic", "pygments", "rich", "uvicorn", "yaml"),
    *(f"serviced_sched.{part}" for part in ("agent", "api", "placement", "runtime", "store")),
    "serviced_sched.model.api",
    "serviced_sched.planning.planner",
}
OTHER_COMMANDS = {
    *(f"serviced_sched.cli.commands.{name}" for name in ("agent", "definitions", "up")),
    *(f"serviced_sched.cli.{name}" for name in ("doctor", "help", "usage_errors")),
}
RUN_AND_LIST_MODULES = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from serviced_sched.cli.main import main
main()
"""


def modules_loaded_by(machine, *words):
    command = [sys.executable, "-c", RUN_AND_LIST_MODULES, *words]
    done = subprocess.run(
        command, env=machine.env, cwd=machine.folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    loaded = set(done.stderr.split())
    assert "httpx" in loaded
    return loaded


def test_each_listed_module_of_ours_exists():
    """The other tests would pass for a module that has been renamed."""
    ours = (name for name in HEAVY | OTHER_COMMANDS if name.startswith("serviced_sched."))
    assert [name for name in ours if not find_spec(name)] == []


@pytest.mark.parametrize("words", ["ps", "ps {web} -o json", "status", "jobs list", "config list"])
def test_a_command_that_asks_an_agent_loads_nothing_heavy(live, app, words):
    live.run("apply", app.file(web={"instances": 0}))
    token = ["--token-file", live.write("token", live.token), "--server", live.server]
    loaded = modules_loaded_by(live, *words.format(web=app["web"]).split(), *token)
    assert not (HEAVY | OTHER_COMMANDS) & loaded


def test_the_main_help_page_imports_every_command_and_nothing_heavy(machine):
    loaded = modules_loaded_by(machine, "--help")
    assert "serviced_sched.cli.doctor.command" in loaded
    assert not HEAVY & loaded


def test_backup_does_not_load_the_scheduler(live):
    loaded = modules_loaded_by(live, "backup", "loading.backup")
    parts = ("agent.agent", "analysis", "api", "placement", "planning", "runtime")
    assert not {f"serviced_sched.{part}" for part in parts} & loaded


def test_help_and_suggestions_know_the_commands_that_are_not_loaded(machine):
    assert "did you mean rebalance?" in machine.run("rebalanse", status=2).err
    shown = machine.run("--help").out.split()
    assert {"up", "apply", "remove-host", "ps", "secret"} <= set(shown)
