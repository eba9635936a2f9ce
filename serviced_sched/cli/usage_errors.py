"""Words the error for a command line that does not parse: what is wrong, and what to type."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from serviced_sched.cli.help import find_examples
from serviced_sched.cli.output import escape_controls
from serviced_sched.model.errors import BadInput

# Maps other tools' words to ours. The first of ours that the command has is suggested.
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
_NAME_FILES = "name the files with no flag before them"
# Advice for other tools' words that have no equivalent here, by (command, word).
_ADVICE = {
    ("", "help"): "add --help to any command",
    ("", "version"): "use --version",
    ("", "down"): "use `remove --app NAME`, or press Ctrl-C where `up` runs",
    ("", "exec"): "find the instance's host with `ps`, and use `docker exec` there",
    ("", "build"): "`apply` and `up` build the services that have `build`",
    **{(name, "--build"): "it builds unless you pass --no-build" for name in ("up", "apply")},
    **{
        ("up", flag): "it stays in the foreground, and `agent` runs as a service"
        for flag in ("-d", "--detach")
    },
    **{
        ("ps", flag): "it lists every instance, and `services` also what is stopped"
        for flag in ("-a", "--all")
    },
    **{
        (command, flag): _NAME_FILES
        for command in ("up", "plan", "apply", "convert")
        for flag in ("-f", "--file", "-c", "--compose-file")
    },
}
_MIN_SIMILARITY = 0.7  # With a lower value, `down` would count as a typo of `cordon`.


def unknown_command_error(context: Any, word: str) -> BadInput:
    path = context.command_path.split()[1:]
    fix = _suggest(path, word, list(context.command.commands))
    fix = fix or f"`{context.command_path} --help` lists them"
    return BadInput(f"no command named '{escape_controls(' '.join([*path, word]))}'; {fix}")


def unknown_option_error(group_context: Any, option: str) -> BadInput:
    command, words = _find_failed_command(group_context)
    path = words[1:]
    fix = _suggest(path, option, _list_flags(command))
    if path and hasattr(command, "commands"):
        accepting = [name for name, each in command.commands.items() if option in _list_flags(each)]
        if accepting:
            fix = f"it goes after `{' '.join([*path, accepting[0]])}`"
    problem = f"{words[-1]} has no option {option}"
    return usage_error(group_context, f"{problem}; {fix}" if fix else problem)


def usage_error(group_context: Any, problem: str) -> BadInput:
    """Adds an example and a pointer to --help to the problem."""
    command, words = _find_failed_command(group_context)
    lines = [escape_controls(problem)]
    if not hasattr(command, "commands"):
        example = find_examples(command, words[1:])[0]
        lines.append(f"for example: {example.partition('  #')[0]}")
    return BadInput("\n".join([*lines, f"`{' '.join(words)} --help` says more"]))


def _find_failed_command(group_context: Any) -> tuple[Any, list[str]]:
    """Returns the command that did not parse, and its words.

    It starts from the group that caught the error, because Typer's error may have no context.
    """
    words = group_context.command_path.split()
    if name := group_context.invoked_subcommand:
        return group_context.command.commands[name], [*words, name]
    return group_context.command, words


def _list_flags(command: Any) -> list[str]:
    names = (name for each in command.params for name in (*each.opts, *each.secondary_opts))
    return ["--help", *(name for name in names if name.startswith("-"))]


def _suggest(path: list[str], word: str, known: Collection[str]) -> str:
    """Returns advice, a synonym or a similar spelling for an unknown word, or an empty string."""
    if advice := _ADVICE.get((" ".join(path), word)):
        return advice
    synonyms = [each for theirs, ours in _SYNONYMS.items() if word in theirs for each in ours]
    candidates = [each for each in synonyms if each in known]
    # The dashes are dropped, because they make any two options look alike.
    by_bare_name = {each.lstrip("-"): each for each in known}
    similar = get_close_matches(word.lstrip("-").lower(), by_bare_name, 1, _MIN_SIMILARITY)
    candidates += [by_bare_name[each] for each in similar]
    return f"did you mean {candidates[0]}?" if candidates else ""
