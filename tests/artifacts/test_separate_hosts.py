"""An image from a laptop runs on a secured cluster, after the laptop and a host have gone."""

import io
import re

import pytest

from serviced_sched.cli.project.send_images import send_images
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]


def test_an_image_outlives_its_laptop_and_a_host(secure_testbed, monkeypatch):
    cluster = secure_testbed
    cluster.bootstrap("a")
    workers = {agent.name: agent for agent in cluster.join_hosts("w1", "w2")}
    [laptop], client = cluster.add_hosts("laptop"), cluster.client
    monkeypatch.setenv("DOCKER_HOST", laptop.docker_url)

    def apply(build, **fields):
        service = {"name": "web", "image": "shop-web", "update_config": {"monitor": 0}} | fields
        document = {"app": "shop", "services": [service]}
        client.apply(document, builds={"shop.web": build})

    def send(version):
        dockerfile = io.BytesIO(f"FROM box:1\nRUN echo {version} > /own".encode())
        laptop.docker.images.build(fileobj=dockerfile, tag="shop-web", network_mode="none", rm=True)
        sent = send_images(client, "shop", ["shop-web"])
        return sent.builds["shop-web"], sent.rows[0]["sent_layers"]

    def wait_for(version, host):
        def is_running():
            [row] = client.services()
            containers = cluster.hosts[host].docker.containers.list()
            found = [each.exec_run("cat /own").output for each in containers]
            return row["settled"] and found == [f"{version}\n".encode()]

        until(is_running, 120, f"version {version} on {host}")

    def holders():
        return client.images()[0]["hosts"]

    first, layers = send("one")
    assert layers == 3
    apply(first)
    [keeper] = set(holders()) - {"a"}
    [other] = workers.keys() - {keeper}
    second, layers = send("two")
    assert layers == 1
    apply(second, requires=f'name == "{keeper}"')
    wait_for("two", keeper)

    laptop.power_off()
    workers[keeper].crash()
    until(lambda: all(row["hosts"] == ["a", other] for row in client.images()), 120)
    client.declare_dead(keeper)
    apply("", host="a", environment={"ON": "a"})
    wait_for("two", "a")

    cluster.join_hosts("b", token_role="scheduler")
    until(lambda: all(row["hosts"] == ["a", "b"] for row in client.images()), 120)
    [fresh] = cluster.join_hosts("w3")
    apply("", host="w3", environment={"ON": "w3"})
    wait_for("two", "w3")
    # It had the base image already, so only the last layer came.
    assert re.findall(r"fetched (\d+) of its layers", fresh.log()) == ["1"]
    assert "Traceback" not in "".join(each.log() for each in cluster.agents)
