"""Every command, on a terminal and through a pipe, with awkward text stored and typed."""

import json
import re
import shlex
import subprocess
import sys

import httpx
import pytest
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

from serviced_sched.cli.main import app as cli
from tests.support.awkward import (
    AWKWARD,
    FORGED,
    HARMLESS,
    MARKUP,
    NOT_UTF8,
    SHELL,
    SHOWN,
    assert_inert,
)
from tests.support.local import IDLE, Machine
from tests.support.terminal import shown, without_own_codes
from tests.support.waiting import until

DEVICES = pytest.mark.parametrize("device", ["terminal", "pipe"])
PRINT = 'printf "%s\\n" "$TEXT"'
QUOTABLE = AWKWARD.replace('"', "")  # an expression has no escapes
FOLDED = SHOWN.replace(r"\x85", " ").replace(r"\u2028\r\n", " ")  # as a worker reports it
SERVICES = [
    IDLE | {"name": "web", "labels": {AWKWARD: AWKWARD}},
    {"name": "talker", "command": f"{PRINT}; exec sleep 600", "environment": {"TEXT": AWKWARD}},
    IDLE
    | {
        "name": "sick",
        "environment": {"TEXT": AWKWARD},
        "healthcheck": {"test": f"{PRINT}; exit 1", "retries": 1, "interval": 0.5},
    },
    IDLE | {"name": "lost", "working_dir": AWKWARD},
    IDLE | {"name": "picky", "requires": f'note = "{QUOTABLE}"'},
]
# Only a snapshot may hold it.
ODD_IMAGE = {"name": "image", "image": "\x1b[2J\u202e" + MARKUP, "instances": 0}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("awkward")) as machine:
        up = machine.up("--hosts", 2)
        machine.run("apply", machine.write("a.json", {"services": SERVICES}))
        client = machine.client
        until(lambda: MARKUP in client.instances("sick")[0]["reason"])
        until(
            lambda: client.instances("talker")[0]["container"] and machine.run("logs", "talker").out
        )
        client.add_filter("pause", when=f'reason != "{QUOTABLE}"', reason=AWKWARD)
        (machine.job,) = client.command("restart", "web", job={"reason": AWKWARD})["jobs"]
        until(lambda: MARKUP in json.dumps(client.job(machine.job)["waits_for"]))
        machine.write("snapshot.json", _made_awkward(client.snapshot()))
        yield machine
        assert "Traceback" not in up.err
        assert_inert(up.out + up.err)


def _made_awkward(snapshot):
    for host in snapshot["hosts"]:
        host |= {"labels": {"note": AWKWARD}, "address": AWKWARD}
    snapshot["services"].append(ODD_IMAGE)
    return snapshot


# Each command maps to the text that it must show: the whole sample, the start of it, or none.
REPORTS = {
    "ps": FOLDED,
    "ps sick": FOLDED,
    "services": MARKUP,
    "explain picky": MARKUP,
    "events": SHOWN,
    "plan": MARKUP,
    "jobs": MARKUP,
    "jobs show JOB": SHOWN,
    "jobs watch JOB --timeout 0": MARKUP,
    "jobs filters": SHOWN,
    "start sick --wait --timeout 0": FOLDED,
    "hosts --cluster snapshot.json": SHOWN,
    "services --cluster snapshot.json": r"\x1b[2J\u202e" + MARKUP,
    "check --lose note --cluster snapshot.json": SHOWN,
    "explain picky --cluster snapshot.json": MARKUP,
    "capacity picky": "",
    "drain host-1 --dry-run": "",
    "rebalance --dry-run": "",
    "history web": "",
    "stats": "",
    "stats --by service": "",
    "stats --by host": "",
    "status": "",
    "score": "",
}


@DEVICES
@pytest.mark.parametrize(
    "command",
    [pytest.param(each, marks=[] if text else pytest.mark.full) for each, text in REPORTS.items()],
)
def test_reports_show_stored_text_with_control_characters_escaped(cluster, command, device):
    words = command.replace("JOB", cluster.job).split()
    status, screen = shown(cluster, device, *words)
    assert status in (0, 1), screen
    assert REPORTS[command] in screen
    assert_inert(without_own_codes(screen) if device == "terminal" else screen)


@pytest.mark.full
@DEVICES
@pytest.mark.parametrize("command", REPORTS)
def test_json_reports_hold_no_control_characters(cluster, command, device):
    words = command.replace("JOB", cluster.job).split()
    status, screen = shown(cluster, device, *words, "-o", "json")
    assert status in (0, 1), screen
    assert_inert(without_own_codes(screen))


@DEVICES
@pytest.mark.parametrize("form", ["table", "json"])
@pytest.mark.parametrize("command", ["snapshot", "convert a.json"])
def test_documents_escape_awkward_text_and_read_back_the_same(cluster, command, form, device):
    _, screen = shown(cluster, device, *command.split(), "-o", form)
    assert_inert(screen)
    document = json.loads(screen) if form == "json" else yaml.safe_load(screen)
    (web,) = (service for service in document["services"] if service["name"] == "web")
    assert web["labels"] == {AWKWARD: AWKWARD}


def test_logs_are_escaped_on_a_terminal_and_exact_in_a_pipe(cluster):
    assert shown(cluster, "terminal", "logs", "talker") == (0, SHOWN.replace(r"\r\n", "\n") + "\n")
    assert shown(cluster, "pipe", "logs", "talker") == (0, AWKWARD + "\n")
    for device in ("terminal", "pipe"):
        _, screen = shown(cluster, device, "logs", "talker", "-o", "json")
        assert_inert(screen)
        assert "\n".join(row["line"] for row in json.loads(screen)) == AWKWARD


def test_no_metric_label_holds_awkward_text(cluster):
    headers = {"Authorization": f"Bearer {cluster.token}"}
    text = httpx.get(f"{cluster.server}/metrics", headers=headers, trust_env=False).text
    series = [each for family in text_string_to_metric_families(text) for each in family.samples]
    assert [s.value for s in series if s.name == "serviced_sched_instances_unhealthy"] == [1]
    assert all(re.fullmatch(r"[\w.+-]+", label) for s in series for label in s.labels.values())


# These would start an agent or a daemon, or take the text for an address.
_SKIPPED_COMMANDS = ("agent", "up", "doctor", "init", "network serve")
# On a machine with systemd, these would install or remove its real agent.
_SKIPPED_COMMANDS += ("bootstrap", "join", "leave", "recover")
_SKIPPED_PARAMETERS = ("server", "zookeeper", "follow", "wait", "help")
_PROGRAM = "words"  # of `exec` and `run`, whose output is the program's own and is never escaped
_VALID = {
    _PROGRAM: "true",
    **dict.fromkeys(("service", "names", "services"), "web"),
    **dict.fromkeys(("host", "hosts"), "host-2"),
    **{"instance": "web/0", "instances": "1", "job": "1", "priority": "0", "role": "viewer"},
    **{"files": "b.json", "path": "b.json", "value": "1"},
}
_VALID_IN = {"jobs filters add": {"action": "accept"}, "schedule": {"action": "stop"}}
_EXTRA = {"schedule add": ["--cron=0 0 1 1 *"], "schedule create": ["--cron=0 0 1 1 *"]}


def _commands(command, words=()):
    if subcommands := getattr(command, "commands", None):
        for word, subcommand in subcommands.items():
            yield from _commands(subcommand, (*words, word))
    elif " ".join(words) not in _SKIPPED_COMMANDS:
        yield " ".join(words), command


COMMANDS = dict(_commands(typer.main.get_command(cli)))


def _command_lines(name, text):
    """Yields a command line for each parameter, with the text there and valid words elsewhere."""
    valid = _VALID | _VALID_IN.get(name, _VALID_IN.get(name.split()[0], {}))
    parameters = [p for p in COMMANDS[name].params if p.name not in _SKIPPED_PARAMETERS]
    for chosen in (
        p for p in parameters if not getattr(p, "is_flag", False) and p.name != _PROGRAM
    ):
        options, arguments = list(_EXTRA.get(name, ())), []
        for each in parameters:
            value = text if each is chosen else valid.get(each.name, "x")
            if not each.opts[0].startswith("-"):
                if each is chosen or each.required or each.name in valid:
                    arguments.append(value)
            elif each is chosen or each.required:
                options.append(f"{max(each.opts, key=len)}={value}")
        yield [*name.split(), *options, "--", *arguments]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """A cluster that the commands may change as they like."""
    with Machine(tmp_path_factory.mktemp("scratch")) as machine:
        up = machine.up("--hosts", 2)
        machine.write("b.json", {"services": [IDLE | {"name": "web"}]})
        yield machine
        assert "Traceback" not in up.err
        assert_inert(up.out + up.err)


@pytest.mark.full
@pytest.mark.parametrize("name", COMMANDS)
def test_any_parameter_may_be_given_awkward_text(scratch, name):
    scratch.run("apply", "b.json")
    for device, text in (("terminal", AWKWARD), ("pipe", f"-{AWKWARD}"), ("pipe", f"a{NOT_UTF8}")):
        for words in _command_lines(name, text):
            status, screen = shown(scratch, device, *words)
            assert status in (0, 1, 2), (words, screen)
            assert_inert(without_own_codes(screen))


@DEVICES
def test_the_error_for_a_bad_image_escapes_its_name(machine, device):
    status, screen = shown(
        machine, device, "convert", machine.write("a", {"services": [ODD_IMAGE]})
    )
    assert (status, "is not an image" in screen, MARKUP in screen) == (2, True, True), screen
    assert_inert(without_own_codes(screen))


@DEVICES
def test_a_file_name_cannot_forge_an_error(machine, device):
    name = machine.write(AWKWARD.replace("/", "") + NOT_UTF8, "services: [{name: a, cpu: x}]")
    status, screen = shown(machine, device, "convert", name)
    assert (status, HARMLESS in screen, FORGED in screen) == (2, True, True)
    assert_inert(without_own_codes(screen))


@DEVICES
@pytest.mark.parametrize(
    "words",
    ["--{}", "{}", "ps --{}", "ps -o {}", "status {}", "jobs {}", "jobs list --{}"],
)
def test_a_usage_error_escapes_awkward_text(machine, words, device):
    status, screen = shown(machine, device, *(word.format(AWKWARD) for word in words.split()))
    assert (status, MARKUP in screen, r"\u202e" in screen) == (2, True, True), screen
    assert_inert(without_own_codes(screen))


def test_a_hint_can_be_pasted_into_a_shell(machine):
    zone = f"{SHELL} {HARMLESS}".replace("`", "")  # A backquote would end the hint.
    snapshot = {
        "services": [{"name": "web"}],
        "hosts": [{"name": "a", "labels": {"zone": zone}}],
        "placements": [{"service": "web", "host": "a"}],
    }
    file = machine.write("a.json", snapshot)
    hint = machine.run("check", "--lose", "zone", "--cluster", file, status=1).out.split("`")[1]
    assert shlex.split(hint) == ["plan", "--without", f"zone={zone}"]
    assert "1 pending" in machine.run(*shlex.split(hint), "--cluster", file, status=1).out


def test_columns_line_up_after_wide_characters(machine):
    hosts = [
        {"name": name, "labels": {"city": city}, "burst": True}
        for name, city in (("a", "東京"), ("b", "Oslo"), ("c", "Zoe\u0308s"))
    ]
    out = machine.run("hosts", "--cluster", machine.write("a.json", {"hosts": hosts})).out
    assert all(f"city={host['labels']['city']}  burst host" in out for host in hosts)


_LOGGING = """
import json, logging, sys, threading, warnings
from serviced_sched.cli.launch.process import start_logging

def fail():
    raise ValueError(text)

text, log = json.loads(sys.argv[2]), logging.getLogger("serviced_sched.test")
start_logging("info", sys.argv[1])
log.info("%s", text)
log.error("failed", exc_info=ValueError(text))
warnings.warn(text)
threading.Thread(target=fail).start()
"""


@pytest.mark.parametrize("form", ["text", "json"])
def test_no_text_adds_an_entry_to_an_agents_log(form):
    command = [sys.executable, "-c", _LOGGING, form, json.dumps(AWKWARD + NOT_UTF8 + "\0")]
    log = subprocess.run(command, capture_output=True, check=True).stderr.decode()
    assert_inert(log)
    entries = [line for line in log.splitlines() if not line.startswith("  ")]
    assert len(entries) == 4
    if form == "json":
        assert [AWKWARD in "".join(json.loads(entry).values()) for entry in entries] == [True] * 4
    else:
        assert SHOWN in entries[0]
        assert log.count(HARMLESS) == 4
