import json
import os
import secrets
import shutil
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from docker.types import Mount

from tests.packaging.distributions import build_wheel
from tests.support.image import ROOT, build_image
from tests.support.programs import free_port
from tests.support.waiting import until

# Whichever runs first also builds the image, which takes a minute.
pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

STATE = "/var/lib/serviced-sched"

# With -v, Python names the file that each module's code came from.
LOAD_THE_AGENT = (
    "import serviced_sched.cli.main, serviced_sched.api.server, "
    "serviced_sched.store.zookeeper.store"
)
FILL_A_DISK = """
import subprocess, sys
from serviced_sched.model.task import Volume
from serviced_sched.runtime.docker.engine import Engine
from serviced_sched.runtime.docker.helper_image import ensure_image
from serviced_sched.runtime.docker.runtime import DockerRuntime

data, disk = DockerRuntime("c", "h", "").data, Volume("bind", sys.argv[1], "/", size=1)
assert (data.copy_problem(), data.exists("shop", disk)) == ("", False)
data.write_lock("shop", disk, 5)
assert data.read_lock("shop", disk) == 5
data.write_lock("shop", disk, 0)
data.create("shop", disk)
access = data.open("shop", disk, writable=True)
assert access.run(["rsync", "--version"]).wait().code == 0
tar = access.run(["tar", "-xf-"])
tar.write(subprocess.check_output(["tar", "-cf-", "-C", sys.prefix, "pyvenv.cfg"]))
tar.close_input()
assert tar.wait() == (0, "")
access.close()
assert data.measure("shop", disk).files == 1
with Engine().session("") as api:
    print(ensure_image(api).name)
"""


@pytest.fixture
def start(docker_client, product_image):
    """Starts a container with a read-only root, no capabilities and, by default, no network."""
    with ExitStack() as cleanup:

        def start(command=None, image=product_image, **options):
            options = {"network_mode": "none", "read_only": True, "cap_drop": ["ALL"]} | options
            container = docker_client.containers.create(image, command, **options)
            cleanup.callback(container.remove, v=True, force=True)
            container.start()
            return container

        yield start


def output_of(container, status=0):
    ended, output = container.wait(timeout=90)["StatusCode"], container.logs().decode()
    assert ended == status, output
    return output


def test_the_image_runs_an_agent_as_a_user_who_owns_only_the_state(
    docker_client, product_image, start
):
    config = docker_client.api.inspect_image(product_image)["Config"]
    script = f"id -un; stat -c %u:%g {STATE}; find /opt /usr /etc ! -user 0"

    assert (config["Entrypoint"], config["Cmd"]) == (["serviced-sched"], ["agent"])
    assert config["User"] == "10001:10001"
    output = output_of(start([script], entrypoint=["/bin/sh", "-c"]))
    assert output.split() == ["serviced-sched", "10001:10001"]


def test_the_agent_loads_without_compiling_anything(start):
    log = output_of(start(["-v", "-c", LOAD_THE_AGENT], entrypoint=["python3"]))

    loaded = [line for line in log.splitlines() if line.startswith("# code object from")]
    assert any("serviced_sched" in line for line in loaded)
    assert [line for line in loaded if ".pyc" not in line] == []


def test_the_agent_joins_with_a_read_only_root_and_obeys_sigterm(start, zookeeper, zookeeper_root):
    address = f"127.0.0.1:{free_port()}"
    settings = {
        "NAME": "a",
        "ROLE": "scheduler",
        "LISTEN": address,
        "ZOOKEEPER": zookeeper.address,
        "ROOT": zookeeper_root,
        "TOKEN": secrets.token_hex(16),
    }
    environment = {f"SERVICED_SCHED_{name}": value for name, value in settings.items()}
    agent = start(environment=environment, network_mode="host", init=False)

    def is_ready():
        assert "serves the API" in (log := agent.logs().decode()), log
        return httpx.get(f"http://{address}/readyz", timeout=60, trust_env=False).status_code == 200

    until(is_ready, what="the agent to be ready")
    assert "a.lock" in agent.exec_run(["ls", STATE]).output.decode().split()
    agent.kill("SIGTERM")
    assert "Traceback" not in output_of(agent)


def test_the_image_serves_no_plain_http_beyond_loopback_unless_asked(start):
    flags = ["--role=scheduler", "--zookeeper=127.0.0.1:2181", "--listen=0.0.0.0:4980"]
    agent = start(["agent", *flags], environment={"SERVICED_SCHED_TOKEN": secrets.token_hex(16)})
    assert "--insecure" in output_of(agent, status=2)


def test_the_images_user_can_fill_a_disk_that_only_docker_sees(docker_client, start, tmp_path):
    address = os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://")
    container = start(
        ["-c", FILL_A_DISK, f"{tmp_path}/shop/db.0.data"],
        entrypoint=["python3"],
        mounts=[Mount("/var/run/docker.sock", address, "bind")],
        group_add=[Path(address).stat().st_gid],
    )
    image = output_of(container).strip()
    docker_client.api.remove_image(image)
    assert (tmp_path / "shop/db.0.data/pyvenv.cfg").stat().st_uid == 0


def test_the_demo_runs_without_root(start):
    examples = Mount("/examples", str(ROOT / "examples"), "bind", read_only=True)
    demo = start(["up", "/examples/demo.yaml", "--hosts", "3"], mounts=[examples])

    def ready():
        listed = demo.exec_run(["serviced-sched", "ps", "-o", "json"])
        assert listed.exit_code == 0, demo.logs().decode()
        return [row["ready"] for row in json.loads(listed.output)]

    until(lambda: ready() == [True] * 7, 120, "the demo's instances")


def test_a_derived_image_adds_a_strategy_as_the_manual_says(
    docker_client, product_image, start, tmp_path
):
    manual = (ROOT / "docs" / "image.md").read_text()
    recipe = manual.partition("```dockerfile\n")[2].partition("```")[0]
    context = tmp_path / "context"
    build_wheel(shutil.copytree(ROOT / "examples" / "strategy-plugin", tmp_path / "p"), context)
    (context / "Dockerfile").write_text(recipe.replace("serviced-sched", product_image, 1))
    snapshot = {
        "hosts": [
            {"name": "a", "cores": 4, "memory": "8G"},
            {"name": "b", "cores": 4, "memory": "16G"},
        ],
        "services": [{"name": "web", "image": "web", "strategy": "most-free-memory"}],
    }
    script = 'echo "$0" > ~/cluster.json && serviced-sched plan --cluster ~/cluster.json -o json'
    shell = {"command": [script, json.dumps(snapshot)], "entrypoint": ["/bin/sh", "-c"]}

    assert "most-free-memory" in output_of(start(**shell), status=2)
    derived = start(image=build_image(docker_client, context), **shell)
    [placement] = json.loads(output_of(derived))["placements"]
    assert placement["host"] == "b"
    assert derived.attrs["Config"]["User"] == "10001:10001"
