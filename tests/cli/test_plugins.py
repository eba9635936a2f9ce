import shutil
import subprocess
import sys

import pytest

from tests.support.local import EXAMPLES, IDLE
from tests.support.waiting import until

FAULTY_PROJECT = """
[project]
name = "faulty"
version = "1"

[project.entry-points."serviced_sched.strategies"]
raises = "faulty:raises"
strays = "faulty:strays"
prints = "faulty:prints"
"""
FAULTY_MODULE = """
print("loading")

def raises(service, hosts):
    raise RuntimeError("out of ideas")

def strays(service, hosts):
    return "nowhere"

def prints(service, hosts):
    print("choosing")
    return hosts[-1]
"""
SERVICES = [
    {"name": name, "strategy": name, "memory": "1G"} | IDLE
    for name in ("raises", "strays", "prints", "most-free-memory", "pack")
]


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    """A folder into which pip has installed the example, and strategies that misbehave."""
    folder = tmp_path_factory.mktemp("plugins")
    example = shutil.copytree(EXAMPLES / "strategy-plugin", folder / "example")
    (faulty := folder / "faulty").mkdir()
    (faulty / "pyproject.toml").write_text(FAULTY_PROJECT)
    (faulty / "faulty.py").write_text(FAULTY_MODULE)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*install, *offline, "--target", folder / "site", example, faulty], check=True)
    return folder / "site"


def assert_only_services_with_faulty_strategies_wait(pending):
    reasons = {row["service"]: row["reason"] for row in pending}
    assert reasons.keys() == {"raises", "strays"}
    assert "out of ideas" in reasons["raises"]
    assert "'nowhere'" in reasons["strays"]


def test_the_example_is_selected_by_name_once_installed(machine, plugins):
    web = {"name": "web", "instances": 3, "memory": "2G", "strategy": "most-free-memory"}
    hosts = [{"name": "a", "memory": "5G"}, {"name": "b", "memory": "8G"}]
    command = ["plan", "--cluster", machine.write("c.json", {"services": [web], "hosts": hosts})]

    assert "no strategy named 'most-free-memory'" in machine.run(*command, status=2).err
    plan = machine.run_apart(*command, "-o", "json", PYTHONPATH=plugins).json
    assert [row["host"] for row in plan["placements"]] == ["b", "b", "a"]


def test_faulty_strategies_harm_neither_other_services_nor_the_json(machine, plugins):
    hosts = [{"name": name, "memory": "8G"} for name in "ab"]
    file = machine.write("c.json", {"services": SERVICES, "hosts": hosts})
    options = ("--cluster", file, "-o", "json")

    result = machine.run_apart("plan", *options, status=1, PYTHONPATH=plugins)
    assert_only_services_with_faulty_strategies_wait(result.json["pending"])
    assert len(result.json["placements"]) == 3
    assert "choosing" in result.err
    assert len(machine.run_apart("ps", *options, PYTHONPATH=plugins).json) == 5
    assert machine.run_apart("explain", "prints", *options, PYTHONPATH=plugins).json["host"] == "b"


def test_a_live_leader_uses_plugins_and_survives_faulty_ones(machine, plugins):
    machine.up("--hosts", 2, "--memory", "8G", PYTHONPATH=plugins)
    file = machine.write("services.json", {"services": SERVICES})
    assert_only_services_with_faulty_strategies_wait(
        machine.json("plan", file, status=1)["pending"]
    )
    machine.run("apply", file)

    until(lambda: sum(row["ready"] for row in machine.client.instances()) == 3)
    rows = machine.json("ps")
    assert_only_services_with_faulty_strategies_wait(
        row for row in rows if row["state"] == "pending"
    )
    hosts = {row["service"]: row["host"] for row in rows}
    assert (hosts["prints"], hosts["most-free-memory"]) == ("host-2", "host-1")
    machine.run("scale", "pack", 2, "--wait")
