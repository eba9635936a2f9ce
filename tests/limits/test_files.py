"""Past each limit, the real command exits with 2 and names it, without running out of memory."""

import json
import os
import subprocess
from contextlib import suppress

import pytest

from serviced_sched.model import limits
from tests.limits.memory_cap import ENDLESS, SAME_ON_ANY_MACHINE, memory_cap
from tests.support.local import Machine

GROUP = "default|u|preferred||\n\n"
NODE = "n{}|1024|0|1024|1|1|4|N|u\n"
LOOP = "{{range each 150000}}{{end}}"
SPECIAL_CASES = "{{if lt .InstanceID 63}}a{{end}}"


@pytest.fixture
def machine(tmp_path):
    with memory_cap(), Machine(tmp_path) as machine:
        machine.env |= SAME_ON_ANY_MACHINE
        yield machine


def many(number, **keys):
    return [{"name": f"n{n}", **keys} for n in range(number)]


def services(number=1, **keys):
    return {"services": many(number, **keys)}


def serviced(number=1, **keys):
    return {"Name": "a", "Services": [{"Name": f"n{n}", **keys} for n in range(number)]}


def alias_bomb():
    levels = (f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
    return "x-0: &a0 [a]\n" + "".join(levels)


def expressions():
    return {"services": [{"name": f"n{n}", "requires": f"{'a' * 4000} = {n}"} for n in range(260)]}


# Each case has the expected message, and a function that returns the file's content.
QUICK = {
    "lines": (limits.LINES, lambda: "\n" * 100_000_000),
    "values": (limits.VALUES, lambda: '{"x-a": [' + "10," * 30_000_000 + "1]}"),
    "containers": (limits.CONTAINERS, lambda: '{"x-a": [' + "[]," * 3_000_000 + "1]}"),
    "nesting": (limits.DEPTH, lambda: "[" * 900_000),
    "aliases": ("aliases make this file too large", alias_bomb),
    "expression": ("nest no more than 32", lambda: services(requires=f"{'!' * 4000}a = b")),
    "name": ("use up to 63", lambda: {"app": "a" * 900_000}),
    "product": (limits.INSTANCES, lambda: services(10_000, instances=100_000)),
}
SLOW = {
    "json nesting": (limits.DEPTH, lambda: '{"x-a": ' + "[" * 500 + "]" * 500 + "}"),
    "block lists": (limits.CONTAINERS, lambda: ("- " * 40 + "a\n") * 26_000),
    "block items": (limits.VALUES, lambda: ("- " * 40 + "a\n") * 1_000_000),
    "block keys": (limits.VALUES, lambda: "- a:\r\n" * 2_100_000),
    "block values": (limits.VALUES, lambda: "- a\n" * 4_100_000),
    "text": (limits.TEXT_LENGTH, lambda: services(user="a" * 100_000_000)),
    "faults": ("at least", lambda: {"placements": [{"a": 1, "b": 2}] * 500_000}),
    "repeated keys": ("at least", lambda: "a: 1\n" * 3_000_000),
    "entries": (limits.ENTRIES, lambda: {"data": [1] * 600_001}),
    "inner entries": (limits.ENTRIES, lambda: services(70, affinity=["a"] * 40_000)),
    "one entry": (limits.ENTRY_VALUES, lambda: services(tags=["!"] * 3_000_000)),
    "top keys": (limits.ENTRY_VALUES, lambda: dict.fromkeys(range(1_000_000), 1)),
    "ports": (limits.PORTS, lambda: services(20_000, ports=["1-200"])),
    "range": ("at most 200", lambda: services(ports=["1-65535"] * 10_000)),
    "devices": (
        limits.DEVICES,
        lambda: {"hosts": many(20_000, devices=[{"kind": "g", "count": 256}])},
    ),
    "expressions": (limits.EXPRESSION_TEXT, expressions),
    "per-host": (
        limits.INSTANCES,
        lambda: services(1000, instances="per-host") | {"hosts": many(10_000)},
    ),
    "services": (limits.SERVICES, lambda: services(200_001)),
    "hosts": (limits.HOSTS, lambda: {"hosts": many(20_001)}),
    "pools": (limits.POOLS, lambda: {"pools": many(10_001)}),
    "datastores": (limits.DATASTORES, lambda: {"datastores": many(2001)}),
    "revision": ("limit of 512K", lambda: services(environment={"A": "a" * 600_000})),
    "service record": (limits.RECORD_SIZE, lambda: services(strategy="a" * 200_000)),
    "pool record": (limits.RECORD_SIZE, lambda: {"pools": many(1, labels={"a": "a" * 200_000})}),
    "host record": (limits.RECORD_SIZE, lambda: {"hosts": many(1, address="a" * 200_000)}),
    "definitions": (limits.DEFINITIONS, lambda: serviced(30_000)),
    "serviced product": (
        limits.INSTANCES,
        lambda: serviced(100, Command="a", Instances={"Min": 100_000}),
    ),
    "serviced name": ("over 1,024", lambda: serviced(Name="a" * 2000)),
    "context": (limits.CONTEXT_KEYS, lambda: serviced(Context=dict.fromkeys(range(10_001)))),
    "template steps": (limits.TEMPLATE_STEPS, lambda: serviced(10_000, Command=LOOP)),
    "template text": (
        limits.TEMPLATE_TEXT,
        lambda: serviced(100, Command="a", Environment=[f"A={SPECIAL_CASES}{'a' * 400_000}"]),
    ),
    "open comments": ("512K", lambda: serviced(Command="{{/*}}" * 160_000)),
    "open quotes": ("512K", lambda: serviced(Command='{{"' + '\\"' * 400_000 + "}}")),
    "ganeti line": (limits.GANETI_LINE, lambda: GROUP + "a" * 50_000_000),
    "ganeti nodes": (limits.HOSTS, lambda: GROUP + "".join(map(NODE.format, range(20_001)))),
    "ganeti instances": (limits.SERVICES, lambda: GROUP + "\n" + "a\n" * 4_000_000),
    "ganeti tags": (limits.GANETI_PREFIXES, lambda: GROUP + "\n\n" + "htools:a:b\n" * 101),
}


def assert_refused(result, expected):
    assert getattr(expected, "refusal", expected) in result.err
    assert len(result.err) < 100_000


@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(case, marks=pytest.mark.full) for case in SLOW)]
)
def test_a_file_past_a_limit_is_refused(machine, case):
    expected, make = (QUICK | SLOW)[case]
    content = make()
    machine.write("input", content if isinstance(content, str) else json.dumps(content))
    assert_refused(machine.run_apart("plan", "--cluster", "input", status=2), expected)
    (machine.folder / "input").unlink()


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        (("convert", ENDLESS), limits.INPUT_SIZE),
        (("apply", "--plan", ENDLESS), limits.INPUT_SIZE),
        (("status", "--token-file", ENDLESS), limits.SMALL_FILE_SIZE),
        pytest.param(
            ("agent", "--config", ENDLESS), limits.SMALL_FILE_SIZE, marks=pytest.mark.full
        ),
    ],
)
def test_an_endless_file_is_refused(machine, arguments, limit):
    assert_refused(machine.run_apart(*arguments, status=2), limit)


def test_an_endless_pipe_is_refused(machine):
    pipe = machine.folder / "pipe"
    os.mkfifo(pipe)
    process = machine.spawn("convert", pipe, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    with suppress(BrokenPipeError), pipe.open("wb", buffering=0) as writer:
        while True:
            writer.write(b"# more\n" * 100_000)
    assert limits.INPUT_SIZE.refusal in process.communicate()[1].decode()
    assert process.returncode == 2


@pytest.mark.full
def test_files_count_together(machine):
    machine.write("config", "a" * 500_000)
    machine.write("a.json", services(20_000, configs=[{"target": "/a", "file": "config"}]))
    assert_refused(machine.run_apart("convert", "a.json", status=2), limits.INPUT_SIZE)

    machine.write("b.yaml", f"services: [] # {'a' * 50_000_000}")
    assert_refused(machine.run_apart("plan", *["b.yaml"] * 50, status=2), limits.INPUT_SIZE)

    machine.write("tree/service.json", {"Command": "a"})
    configs = machine.folder / "tree" / "-CONFIGS-"
    configs.mkdir()
    for number in range(100):
        (configs / str(number)).symlink_to(machine.folder / "b.yaml")
    assert_refused(machine.run_apart("convert", "tree", status=2), limits.INPUT_SIZE)


@pytest.mark.full
def test_a_tree_of_too_many_files_is_refused(machine):
    machine.write("tree/service.json", {"Command": "a"})
    for number in range(limits.TREE_FILES.most):
        (machine.folder / "tree" / str(number)).touch()
    assert_refused(machine.run_apart("convert", "tree", status=2), limits.TREE_FILES)


@pytest.mark.full
def test_the_largest_documented_clusters_are_read(machine):
    hosts = many(10_000, cores=64, memory="256G")
    machine.write("wanted.json", services(20_000, instances=50) | {"hosts": hosts})
    assert len(machine.run_apart("convert", "wanted.json", "-o", "json").json["hosts"]) == 10_000

    placed = [
        {"service": f"n{n // 10}", "index": n % 10, "host": f"n{n % 5000}"} for n in range(150_000)
    ]
    snapshot = services(15_000, instances=10) | {"hosts": hosts[:5000], "placements": placed}
    machine.write("placed.json", snapshot)
    converted = machine.run_apart("convert", "placed.json", "-o", "json").json
    assert len(converted["placements"]) == 150_000
