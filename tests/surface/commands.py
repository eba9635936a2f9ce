"""The `help` and `cli` parts. Every command runs in this process."""

import io
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from typer.main import get_command

from serviced_sched.cli.main import app, main

RICH = "tests/data/fuzz/cluster.yaml"
EMPTY = "tests/data/faults/three-hosts.yaml"
SMALL = [
    *(
        f"tests/data/faults/{name}"
        for name in (
            "bind-data-moves.yaml",
            "check-brake.yaml",
            "check-limits-only.yaml",
            "data-snapshot.yaml",
            "per-host-label-removed.yaml",
            "per-host-starved.yaml",
            "same-port-two-addresses.yaml",
            "ganeti-full-secondary.data",
            "ganeti-plain.data",
        )
    ),
    "tests/data/ganeti/redundancy/hand-order-false-alarm.data",
    "tests/data/ganeti/redundancy/hand-tags-false-pass.data",
    "tests/data/ganeti/redundancy/tight-4-16-s0.data",
]
# The time limits are far longer than these small clusters need, so no result depends on them.
ON_EVERY_CLUSTER = [
    "plan",
    "ps",
    "hosts",
    "check --time-limit 2m",
    "capacity --cpu 1 --memory 1G",
    "score",
    "rebalance --dry-run",
]
ON_THE_RICH_CLUSTER = [
    *("status", "services", "snapshot", "history web", "ps --state pending", "ps web --limit 2"),
    *("explain web", "explain web/1", "explain db", "explain train/1", "explain probe"),
    *("plan --without a2", "plan --without zone=a", "plan examples/demo.yaml --prune"),
    *("check --lose zone --time-limit 2m", "capacity web", "capacity train"),
    *("rebalance --dry-run --consolidate", "rollback web --dry-run"),
    *("drain a1 --dry-run", "drain a2 --dry-run --ignore-soft", "reschedule web/2 --dry-run"),
    *("remove-host a3 --dry-run --force", "declare-dead a3 --dry-run"),
    *("jobs list", "jobs show 1", "jobs show a3", "jobs filters list", "brake list"),
    *("brake release --dry-run", "config list", "volume list", "schedule list"),
    *("secret list", "grant list"),
]
MISTAKES = ["explain wbe", "drain a9 --dry-run", "scale web 2", "pss", "ps --stat x", "capacity"]


def definition_files():
    faults = sorted(str(path) for path in Path("tests/data/faults").glob("*.yaml"))
    return [
        "examples/demo.yaml",
        "examples/compose/compose.yaml",
        "examples/shop/compose.yaml",
        "tests/data/compose/stack.yaml",
        "tests/data/faults/serviced-config-key",
        *(path for path in faults if path not in (EMPTY, *SMALL)),
    ]


def help_pages():
    yield "serviced-sched", _run("--help") + _run("--version")
    for name, command in get_command(app).commands.items():
        yield name, "".join(_run(f"{words} --help") for words in _with_subcommands(name, command))


def _with_subcommands(words, command):
    yield words
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _with_subcommands(f"{words} {name}", subcommand)


def offline_commands():
    for path in (RICH, *SMALL):
        lines = ON_EVERY_CLUSTER + (ON_THE_RICH_CLUSTER if path == RICH else [])
        yield _name(path), _in_both_formats(f"{line} --cluster {path}" for line in lines)
    for path in definition_files():
        yield _name(path), _in_both_formats([f"convert {path}", f"plan {path} --cluster {EMPTY}"])
    optimize = f"plan examples/demo.yaml --cluster {EMPTY} --optimize --time-limit 2m"
    yield "optimize", _in_both_formats([optimize, f"{optimize} --fewest-hosts"])
    yield "mistakes", "".join(_run(f"{line} --cluster {RICH}") for line in MISTAKES)
    yield "schema", _run("schema")


def _name(path):
    return path.removeprefix("tests/data/").replace("/", "-")


def _in_both_formats(lines):
    return "".join(_run(line) + _run(f"{line} -o json") for line in lines)


def _run(line):
    out, err, status = _stream(), _stream(), 0
    arguments = ["serviced-sched", *shlex.split(line)]
    with patch.object(sys, "argv", arguments), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as exit:
            status = exit.code
    errors = "".join(f"stderr: {each}\n" for each in _text(err).splitlines())
    text = f"$ serviced-sched {line}\n{_text(out)}{errors}exit status {status}\n\n"
    return text.replace(str(Path.cwd()), "CHECKOUT")


def _stream():
    """Some commands write bytes, which a StringIO would refuse."""
    return io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)


def _text(stream):
    return stream.buffer.getvalue().decode()
