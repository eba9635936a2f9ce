import subprocess
import sys
from importlib.util import find_spec

import pytest
import typer

from serviced_sched.cli.main import app as cli

HEAVY = {
    *("click", "cryptography", "docker", "fastapi", "highspy", "kazoo", "lark", "numpy"),
    *("psutil", "pydantic", "pygments", "rich", "uvicorn", "yaml"),
    *(f"serviced_sched.{part}" for part in ("agent", "api", "placement", "runtime", "store")),
    *(f"serviced_sched.cli.commands.{c}" for c in ("agent", "definitions", "up")),
    *(f"serviced_sched.cli.{other}" for other in ("doctor", "help")),
    "serviced_sched.planning.planner",
}
REPORTING = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from serviced_sched.cli.main import main
main()
"""


def test_each_heavy_module_of_ours_exists():
    """One that has been renamed would never be seen to load."""
    ours = (name for name in HEAVY if name.startswith("serviced_sched."))
    assert [name for name in ours if not find_spec(name)] == []


@pytest.mark.parametrize("words", ["ps", "ps {web} -o json", "status", "jobs list"])
def test_a_command_that_asks_an_agent_loads_nothing_heavy(live, app, words):
    live.run("apply", app.file(web={"instances": 0}))
    token = ["--token-file", live.write("token", live.token), "--server", live.server]
    command = [sys.executable, "-c", REPORTING, *words.format(web=app["web"]).split(), *token]
    ended = subprocess.run(command, env=live.env, cwd=live.folder, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    loaded = set(ended.stderr.split())
    assert "httpx" in loaded
    assert not HEAVY & loaded


def test_help_and_suggestions_know_the_commands_that_are_not_loaded(machine):
    assert "did you mean rebalance?" in machine.run("rebalanse", status=2).err
    shown = machine.run("--help").out.split()
    assert {"up", "apply", "remove-host", "ps", "secret"} <= set(shown)


def _commands(command):
    for subcommand in getattr(command, "commands", {}).values():
        yield subcommand
        yield from _commands(subcommand)


def test_plain_values_come_out_as_typer_would_have_them():
    def outcome(process, *arguments):
        try:
            return repr(process(*arguments))
        except Exception as error:
            return type(error)

    for command in _commands(typer.main.get_command(cli)):
        context = typer.Context(command, resilient_parsing=True)
        command.parse_args(context, [])
        for parameter in command.params:
            texts = ("json", "JSON", "", "7", " x ", __file__, "x" * 300, "\udcff")
            is_list = parameter.multiple or parameter.nargs == -1
            for value in (None, *([(), texts[:5], texts] if is_list else texts)):
                assert "process_value" in vars(parameter)
                ours = outcome(parameter.process_value, context, value)
                theirs = outcome(type(parameter).process_value, parameter, context, value)
                assert ours == theirs, (command.name, parameter.name, value)
