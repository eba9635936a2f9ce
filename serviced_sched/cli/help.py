"""How each command is typically written. Its help shows them all, and a usage error the first.

The page that --help prints. Typer's own shows Python's types, and has no place for examples.

What to say of a command line that does not parse: what is wrong, and what to type instead.
"""

import inspect
import re
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from enum import Enum
from typing import Any, get_args, get_type_hints

import typer

from serviced_sched.cli.output import escape_controls
from serviced_sched.model.errors import BadInput

PROGRAM = "serviced-sched"

# Each belongs to the command that its first words name. A group shows its subcommands' first.
_EXAMPLES = """
init --zookeeper zk1:2181 --max-running-jobs 10
up shop.yaml --hosts 3
up .  # this folder's Compose file
agent --config /etc/serviced-sched/agent.yaml
agent --zookeeper zk1:2181 --listen 10.0.0.5:4980 --role worker
doctor
doctor --server 10.0.0.5
doctor --host a1 --host b7  # test the network between these
network serve --config /etc/serviced-sched/agent.yaml
network remove --config /etc/serviced-sched/agent.yaml
backup cluster.backup
backup cluster.backup --zookeeper zk1:2181  # with no agent
restore cluster.backup --zookeeper zk1:2181 --dry-run
config list
config get auto-rebalance
config set auto-rebalance yes
plan shop.yaml
plan .  # this folder's Compose file
plan --without zone=a  # what losing that zone would do
apply shop.yaml --wait
apply compose.yaml prod.yaml --app shop --prune
convert compose.yaml > shop.yaml
schema > serviced-sched.schema.json
scale web 5 --wait
start web --wait
start --app shop
stop web --wait
stop --app shop
pause web
restart web --wait
hold web
release web
remove web --wait
remove --app shop
history web
rollback web --wait
rollback web --to 2 --dry-run
cordon host-1 host-2
uncordon host-1
drain host-1 --dry-run
drain host-1 --wait
remove-host host-1
reschedule web/0 --to host-2 --wait
declare-dead host-1 --dry-run
score
rebalance --dry-run
rebalance --max-moves 10 --wait
jobs list --state running
jobs show 12
jobs watch 12
jobs cancel 12
jobs priority 12 high
jobs filters list
jobs filters add pause --reason 'year-end freeze'
jobs filters add rate-limit --limit 2 --when 'kind = drain'
jobs filters remove 1
brake list
brake release --dry-run
ps
ps web  # also says why each is on its host
ps --state pending -o json
explain web/0
services --app shop
hosts
hosts --state unreachable
status
dashboard
snapshot > cluster.yaml
check
check --lose zone
capacity web
capacity --cpu 2 --memory 4G
logs web --follow
logs web/0 --tail 20
events --follow
events --tail 20
token create shop-ci --role operator --app shop --expires 30d
token list
token revoke shop-ci
token whoami
grant list
grant set shop --pool web --cpu 8 --memory 16G
grant set shop --unset memory
grant remove shop
secret list --app shop
secret set shop.db-password  # asks for the value
secret set shop.tls-key --file tls.key
secret create shop.db-password
secret remove shop.db-password
secret keygen > secret-key
secret rekey
volume list --app shop
volume adopt pgdata
volume adopt pgdata --host host-2
volume remove shop.pgdata
volume remove state --index 2 --yes
schedule list
schedule add night stop --app shop --cron '0 22 * * *'
schedule add sale scale web --instances 12 --at +2h
schedule create soon restart web --at +10m
schedule remove night
"""
_FIRST_STEPS = ("up", "ps", "apply", "logs")


def examples_of(path: list[str], subcommands: list[str]) -> list[str]:
    """`path` is the command's words, without the program's name."""
    if subcommands:
        words = subcommands if path else _FIRST_STEPS
        return [line for word in words for line in examples_of([*path, word], [])[:1]]
    lines = _EXAMPLES.strip().splitlines()
    return [f"{PROGRAM} {line}" for line in lines if line.split()[: len(path)] == path]


_CONNECTION = {
    "server",
    "token_file",
    "ca_file",
    "cluster",
    "zookeeper",
    "root",
    "config",
    "data_dir",
}
_WIDEST_TERM = 28  # a wider one has a line to itself
_NARROWEST, _WIDEST = 60, 100


def help_page(context: Any) -> str:
    command = context.command
    width = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST)
    examples = examples_of(context.command_path.split()[1:], list(_subcommands(command)))
    parts = [f"{_heading('Usage')} {_usage(context)}", *_paragraphs(command.help, width)]
    parts.append("\n  ".join([_heading("Examples"), *examples]))
    for title, rows in _sections(context).items():
        parts.append("\n".join([_heading(title), *_columns(rows, width)]))
    return "\n\n".join([*parts, *_paragraphs(command.epilog, width)])


def _usage(context: Any) -> str:
    words = [context.command_path]
    for argument in _parameters(context, "argument"):
        word = _value(context.command, argument) + "..." * (argument.nargs == -1)
        words.append(word if argument.required else f"[{word}]")
    if _subcommands(context.command):
        words.append("[COMMAND]" if context.command.invoke_without_command else "COMMAND")
    return " ".join([*words, "[OPTIONS]"])


def _sections(context: Any) -> dict[str, list[tuple[str, str]]]:
    command = context.command
    sections = defaultdict(list)
    for name, subcommand in _subcommands(command).items():
        summary = _one_line(subcommand.help.split("\n\n")[0])
        sections[_panel(subcommand) or "Commands"].append((name, summary))
    for argument in _parameters(context, "argument"):
        sections["Arguments"].append((_value(command, argument), argument.help))
    options = _parameters(context, "option")
    connects = any(option.name == "server" for option in options)
    for option in options:
        usual = "Which cluster" if connects and option.name in _CONNECTION else "Options"
        names = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
        term = names if option.is_flag else f"{names} {_value(command, option)}"
        sections[_panel(option) or usual].append((term, _about(option)))
    return sections


def _about(option: Any) -> str:
    default = option.default.value if isinstance(option.default, Enum) else option.default
    notes = [option.help, *["Required."] * option.required, *["Repeatable."] * option.multiple]
    return " ".join(notes + [f"Default: {default}."] * bool(default))


def _value(command: Any, parameter: Any) -> str:
    """Its placeholder, or else its choices."""
    if parameter.metavar:
        return str(parameter.metavar)
    kind = get_type_hints(command.callback)[parameter.name]
    while get_args(kind):  # an optional one, or a list
        kind = get_args(kind)[0]
    return "|".join(kind)


def _parameters(context: Any, kind: str) -> list[Any]:
    parameters = context.command.get_params(context)
    return [each for each in parameters if each.param_type_name == kind and not each.hidden]


def _subcommands(command: Any) -> dict[str, Any]:
    return {
        name: each for name, each in getattr(command, "commands", {}).items() if not each.hidden
    }


def _panel(item: Any) -> str | None:
    panel = getattr(item, "rich_help_panel", None)
    return panel if isinstance(panel, str) else None  # Typer has a placeholder for "not given"


def _columns(rows: list[tuple[str, str]], width: int) -> Iterator[str]:
    margin = 4 + max((len(term) for term, _ in rows if len(term) <= _WIDEST_TERM), default=2)
    for term, about in rows:
        lines = _wrapped(about, width - margin)
        beside = lines.pop(0) if len(term) <= _WIDEST_TERM else ""
        yield f"  {term:<{margin - 2}}{beside}".rstrip()
        yield from (" " * margin + line for line in lines)


def _paragraphs(text: str | None, width: int) -> list[str]:
    paragraphs = inspect.cleandoc(text).split("\n\n") if text else []
    return ["\n".join(_wrapped(each, width)) for each in paragraphs]


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(_one_line(text), width, break_on_hyphens=False, break_long_words=False)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _heading(title: str) -> str:
    return typer.style(f"{title}:", bold=True)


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
    return BadInput(f"no command named '{escape_controls(' '.join([*path, word]))}'; {fix}")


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
    lines = [
        escape_controls(problem),
        *(f"for example: {each.split('  #')[0]}" for each in examples[:1]),
    ]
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
