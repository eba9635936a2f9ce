"""Every command's help and examples, and the consistency of options across commands."""

import re
import shlex
from collections import defaultdict

import pytest
import typer

from serviced_sched.cli.decorators import examples_of
from serviced_sched.cli.main import app

ROOT = typer.main.get_command(app)


def _commands(command, words=()):
    yield words, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, (*words, word))


COMMANDS = dict(_commands(ROOT))
LEAVES = [command for command in COMMANDS.values() if not hasattr(command, "commands")]
RUNNABLE = [*LEAVES, COMMANDS["join-token",]]  # This group also does something itself.
OPTIONS = [
    (words, parameter)
    for words, command in COMMANDS.items()
    for parameter in command.params
    if parameter.param_type_name == "option"
]


def parse(line):
    """Parses an example, and returns the words of the command that it would run."""
    program, *rest = shlex.split(line.partition(" > ")[0], comments=True)
    assert program == "serviced-sched"
    words = ()
    while rest and rest[0] in getattr(COMMANDS[words], "commands", ()):
        words += (rest.pop(0),)
    assert COMMANDS[words] in RUNNABLE, line
    COMMANDS[words].make_context(words[-1], rest)
    return words


def test_every_command_shows_examples_that_parse(machine):
    shown = set()
    for words in COMMANDS:
        page = machine.run(*words, "--help", COLUMNS=80).out
        assert page.startswith(" ".join(["Usage: serviced-sched", *words, ""]))
        assert max(map(len, page.splitlines())) <= 80, page
        assert not re.search(r"<(bool|str|int|list)|\x1b", page), page
        lines = page.partition("Examples:\n")[2].partition("\n\n")[0].splitlines()
        assert lines, f"{words} needs an example in its @command"
        assert {parse(line)[: len(words)] for line in lines} == {words}
        shown |= {line.strip().removeprefix("serviced-sched ") for line in lines}
    # An example whose first words name another command would not be shown anywhere.
    assert shown == {line for each in RUNNABLE for line in examples_of(each.callback)}


def test_an_option_has_the_same_form_in_every_command():
    forms, meanings = defaultdict(set), defaultdict(set)
    for words, option in OPTIONS:
        name = max(option.opts, key=len)
        assert option.help.endswith("."), (words, name)
        assert not option.help.startswith("Default"), (words, name)
        forms[name].add((*option.opts, option.is_flag, option.metavar))
        for flag in option.opts:
            meanings[flag].add(name)
    assert all(len(names) == 1 for names in meanings.values())
    # These have two meanings: --network for an agent and a grant, --priority for a job and a
    # filter, --role for an agent and a token, and --to for a host and a version.
    differing = {name for name in forms if len(forms[name]) > 1}
    assert differing == {"--network", "--priority", "--role", "--to"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("aply a.yaml", "no command named 'aply'; did you mean apply?"),
        ("ls", "did you mean ps?"),
        ("rm web", "did you mean remove?"),
        ("down", "use `remove --app NAME`"),
        ("zzz", "`serviced-sched --help` lists them"),
        ("token rm a", "no command named 'token rm'; did you mean revoke?"),
        ("jobs filters create", "did you mean add?"),
        ("--sever a ps", "did you mean --server?"),
        ("ps --ap a", "ps has no option --ap; did you mean --app?"),
        ("ps --format json", "did you mean --output?"),
        ("jobs --app a", "it goes after `jobs list`"),
        ("apply -f a.yaml", "name the files with no flag"),
        ("up a.yaml --build", "it builds unless you pass --no-build"),
        ("scale web=3", "missing argument 'N'\n  for example: serviced-sched scale web 5"),
        ("scale 3 web", "it must be a whole number"),
        ("ps --limit x", "'--limit': it must be a whole number"),
        ("ps --limit 0", "'--limit': it must be greater than or equal to 1"),
        ("jobs list --app", "requires an argument\n  for example: serviced-sched jobs list"),
        ("token create a", "Choose from: viewer, operator, admin"),
    ],
)
def test_a_mistake_is_answered_with_its_fix(machine, line, message):
    result = machine.run(*line.split(), status=2)
    assert result.err.startswith("error: ")
    assert message in result.err
    assert not result.out


def test_a_mistaken_option_does_not_repeat_its_value(machine):
    assert "hunter2" not in machine.run("ps", "--token=hunter2", status=2).err
