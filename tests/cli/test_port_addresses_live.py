import os

import httpx
import pytest

from tests.support.containers import remove_cluster
from tests.support.programs import free_port

ADDRESSES = {"inner": "127.0.0.2", "outer": "127.0.0.3"}


@pytest.mark.full
@pytest.mark.parametrize("runtime", ["docker", "process"])
def test_two_services_answer_on_one_port_of_two_addresses(
    machine, docker_client, busybox_image, request, runtime
):
    docker = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    machine.up("--hosts", 1, **{"DOCKER_HOST": None} | docker)
    cluster = machine.client.status()["cluster"]
    request.addfinalizer(lambda: remove_cluster(docker_client, cluster))
    server = {"command": "exec python3 -m http.server --bind $SERVICED_SCHED_BIND $PORT"}
    keys, port = {"image": busybox_image} if runtime == "docker" else server, free_port()
    services = [
        keys | {"name": name, "ports": [f"{address}:{port}:8080"], "healthcheck": {"http": 8080}}
        for name, address in ADDRESSES.items()
    ]
    machine.run("apply", machine.write("ports.json", {"services": services}), "--wait")
    for address in ADDRESSES.values():
        assert httpx.get(f"http://{address}:{port}/", trust_env=False).status_code == 200
    machine.run("remove", "--app", "default", "--wait")
