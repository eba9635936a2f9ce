"""What to say of a command line that does not parse: what is wrong, and what to type instead."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from serviced_sched.cli.examples import examples_of
from serviced_sched.cli.output import printable
from serviced_sched.model.errors import BadInput

# Other tools' words, and ours for the same thing. The first that the command has is offered.
_SYNONYMS = {
    ("ls", "list", "get", "show"): ("list", "ps"),
    ("rm", "delete", "remove"): ("remove", "revoke", "cancel"),
    ("add", "create", "set"): ("add", "create", "set"),
    ("deploy", "stack", "compose", "run", "create", "update"): ("apply",),
    ("node", "nodes", "host"): ("hosts",),
    ("service",): ("services",),
    ("inspect", "describe"): ("show", "explain"),
    ("info",): ("status",),
    ("kill",): ("stop", "cancel"),
    ("unpause", "resume"): ("start",),
    ("join", "swarm"): ("agent",),
    ("diff",): ("plan",),
    ("validate",): ("convert",),
    ("-p", "--project-name", "--namespace"): ("--app",),
    ("--format", "--json"): ("--output",),
    ("-H", "--host", "--url"): ("--server",),
    ("--node",): ("--host",),
    ("--remove-orphans",): ("--prune",),
    ("--replicas",): ("--instances",),
    ("--token",): ("--token-file",),
    ("--cpus", "--cpu", "--cores"): ("--cpu", "--cores"),
    ("-v", "-V"): ("--version",),
}
_FILES = "name the files with no flag before them"
# Habits with no one word in their place, by the command in which they are typed.
_ADVICE = {
    ("", "help"): "add --help to any command",
    ("", "version"): "use --version",
    ("", "down"): "use `remove --app NAME`, or press Ctrl-C where `up` runs",
    ("", "exec"): "find the instance's host with `ps`, and use `docker exec` there",
    ("", "build"): "build and push images with Docker",
    ("apply", "--dry-run"): "`plan` shows what it would do",
    **{
        ("up", flag): "it stays in the foreground, and `agent` runs as a service"
        for flag in ("-d", "--detach")
    },
    **{
        ("ps", flag): "it lists every instance, and `services` also what is stopped"
        for flag in ("-a", "--all")
    },
    **{
        (command, flag): _FILES
        for command in ("up", "plan", "apply", "convert")
        for flag in ("-f", "--file", "-c", "--compose-file")
    },
}
_LIKENESS = 0.7  # any lower, and `down` passes for a slip of `cordon`


def unknown_command(context: Any, word: str) -> BadInput:
    path = context.command_path.split()[1:]
    fix = _fix(path, word, list(context.command.commands))
    fix = fix or f"`{context.command_path} --help` lists them"
    return BadInput(f"no command named '{printable(' '.join([*path, word]))}'; {fix}")


def misused(group: Any, error: Any) -> BadInput:
    """`group` is the context of the group that caught Typer's error, which may have none."""
    name = group.invoked_subcommand
    command = group.command.commands[name] if name else group.command
    words = [*group.command_path.split(), *filter(None, [name])]
    path = words[1:]
    if type(error).__name__ == "NoSuchOption":
        fix = _fix(path, error.option_name, _flags(command))
        if path and hasattr(command, "commands"):
            takers = [
                n for n, each in command.commands.items() if error.option_name in _flags(each)
            ]
            fix = f"it goes after `{' '.join([*path, takers[0]])}`" if takers else fix
        problem = f"{words[-1]} has no option {error.option_name}" + f"; {fix}" * bool(fix)
    else:
        problem = _plainly(error.format_message())
    examples = [] if hasattr(command, "commands") else examples_of(path, [])
    lines = [printable(problem), *(f"for example: {each.split('  #')[0]}" for each in examples[:1])]
    return BadInput("\n".join([*lines, f"`{' '.join(words)} --help` says more"]))


def _flags(command: Any) -> list[str]:
    names = (name for each in command.params for name in (*each.opts, *each.secondary_opts))
    return ["--help", *(name for name in names if name.startswith("-"))]


def _fix(path: list[str], word: str, known: Collection[str]) -> str:
    if advice := _ADVICE.get((" ".join(path), word)):
        return advice
    meant = [each for theirs, ours in _SYNONYMS.items() if word in theirs for each in ours]
    meant = [each for each in meant if each in known]
    bare = {each.lstrip("-"): each for each in known}  # dashes alone make any two look alike
    meant += map(bare.__getitem__, get_close_matches(word.lstrip("-").lower(), bare, 1, _LIKENESS))
    return f"did you mean {meant[0]}?" if meant else ""


def _plainly(message: str) -> str:
    """Typer passes on pydantic's wording, and puts each choice on a line."""
    message = re.sub(r"\n\t", " ", message).replace("Value error, ", "")
    message = re.sub(r"Input should be a valid integer.*", "it must be a whole number", message)
    message = message.replace("Input should be", "it must be").removesuffix(".")
    message = message.replace("Got unexpected extra argument(s)", "too many arguments")
    return message[:1].lower() + message[1:]
