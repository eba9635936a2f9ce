"""The package in a fresh virtual environment, run from a folder outside the checkout."""

import sys
from collections import Counter

import pytest

from serviced_sched import __version__
from tests.packaging import distributions
from tests.packaging.distributions import run
from tests.support.cluster import Cluster
from tests.support.containers import INDEX_PAGE
from tests.support.docker_view import page_at
from tests.support.image import copy_of_source
from tests.support.local import IDLE, Machine
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(400)]

USE_OF_THE_CLIENT = """\
from serviced_sched.client import Client

reveal_type(Client().server)
Client().reschedule("web", "three")
"""


@pytest.fixture(scope="module", params=["wheel", "git URL", "wheel of the sdist"])
def installed(request, tmp_path_factory):
    """The folder of the environment's programs."""
    folder = tmp_path_factory.mktemp("installed")
    if request.param == "wheel":
        requirement = request.getfixturevalue("wheel")
    elif request.param == "git URL":
        requirement = distributions.repository_of_tracked_files(folder / "repository")
    else:
        sdist = distributions.build_sdist(copy_of_source(folder / "source"), folder / "sdist")
        requirement = distributions.build_wheel(sdist, folder / "dist")
    return distributions.install(requirement, folder / "venv")


@pytest.fixture(autouse=True)
def _use_the_installed_command(installed, monkeypatch, tmp_path):
    for module in ("local", "cluster"):
        monkeypatch.setattr(f"tests.support.{module}.COMMAND", (installed / "serviced-sched",))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)


def test_the_package_is_imported_from_the_environment_and_knows_its_version(installed, tmp_path):
    for package in distributions.PACKAGES:
        script = f"import {package}; print({package}.__file__)"
        found = run(installed / "python", "-c", script, cwd=tmp_path)
        assert found.startswith(str(installed.parent))
    version = run(installed / "serviced-sched", "--version", cwd=tmp_path)
    assert version == f"serviced-sched {__version__}\n"


def test_up_places_processes_as_each_strategy_should(tmp_path):
    # Once the first has loaded one host, no two strategies would give the same answer.
    wanted = [
        ("pack", 3, "1G"),
        ("balance", 4, "1G"),
        ("prefer-separate", 4, "100M"),
        ("require-separate", 4, "100M"),
    ]
    services = [
        IDLE | {"name": name, "strategy": name, "instances": count, "memory": memory}
        for name, count, memory in wanted
    ]
    with Machine(tmp_path) as machine:
        up = machine.up("--hosts", 3, "--cores", 4, "--memory", "8G")
        machine.run_apart("apply", machine.write("all.json", {"services": services}))

        def rows_once_ready():
            rows = machine.client.instances()
            return sum(row["ready"] for row in rows) == 14 and rows

        rows = until(rows_once_ready, what="all that fits to be ready")
        running = Counter(
            (process.environ()["SERVICED_SCHED_SERVICE"], process.environ()["SERVICED_SCHED_HOST"])
            for process in machine.await_sleepers(14)
        )
        assert {name: [running[name, f"host-{n}"] for n in (1, 2, 3)] for name, *_ in wanted} == {
            "pack": [3, 0, 0],
            "balance": [0, 2, 2],
            "prefer-separate": [1, 2, 1],
            "require-separate": [1, 1, 1],
        }
        assert [row["service"] for row in rows if row["state"] == "pending"] == ["require-separate"]
        assert up.signal() == 0


def test_an_agent_on_zookeeper_runs_a_container(tmp_path, zookeeper, docker_client, busybox_image):
    web = {"name": "web", "image": busybox_image, "ports": [8080], "healthcheck": {"http": 8080}}
    with Cluster(tmp_path, zookeeper.address, docker_client) as cluster:
        cluster.start("a")
        app = cluster.deploy(web)

        [container] = cluster.docker.running(app)
        assert page_at(*container.ports[0]) == INDEX_PAGE
        assert [(row["host"], row["state"]) for row in cluster.report("ps")] == [("a", "running")]


def test_mypy_sees_the_types_of_the_client(installed, tmp_path):
    (tmp_path / "use.py").write_text(USE_OF_THE_CLIENT)
    mypy = (sys.executable, "-m", "mypy", "--strict", "--python-executable", installed / "python")

    revealed, mistake, _summary = run(*mypy, "use.py", cwd=tmp_path, status=1).splitlines()

    assert revealed.replace("builtins.", "") == 'use.py:3: note: Revealed type is "str"'
    assert mistake.startswith("use.py:4: error:")
    assert mistake.endswith('expected "int"  [arg-type]')
