"""An upgrade from the released chart, whose pods run the released program on the same claims."""

import pytest
from docker.types import Mount
from kazoo.exceptions import NoAuthError

from tests.chart.helm import CHART, PREFIX, RELEASE, delete_as_advised, released_chart
from tests.chart.release import SMALL
from tests.support.testbed import source_tree
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

SHOP = """
app: shop
services:
  - {{name: web, image: "{image}", cpu: 0.1, secrets: [{secrets}]}}
"""
PATIENT_POOL = "pools: [{name: default, grace: 2h}]"


@pytest.mark.parametrize("was_open", [False, True], ids=["defaults", "only a token of one's own"])
def test_the_data_the_key_the_token_and_an_outside_hosts_container_stay(
    release, docker_client, busybox_image, tmp_path, was_open
):
    namespace, values = release.namespace, dict(SMALL)
    if was_open:  # That release then had no passwords and no key.
        namespace.create("Secret", {"metadata": {"name": "a"}, "stringData": {"token": "t" * 32}})
        values["auth.existingSecret.name"] = "a"
    shop = SHOP.format(image=busybox_image, secrets="" if was_open else "word")
    values["definitions.files"] = {"shop": shop, "pools": PATIENT_POOL}
    source = Mount("/released", str(source_tree("5c49b3b", tmp_path)), "bind", read_only=True)
    old_program = {"PYTHONPATH": "/released"}

    release.deploy(values, released_chart(tmp_path))
    [old] = release.start("Deployment", mounts=[source], environment=old_program)
    assert old.output("serviced-sched --version").split()[-1] == "0.1.0"
    credentials = {}
    if not was_open:
        old.output(
            "printf kept | serviced-sched secret set shop.word --token-file $(ls /etc/*/*/token)"
        )
        credentials = {
            "SERVICED_SCHED_SECRET_KEY": namespace.secret(f"{PREFIX}-secret-key")["secret-key"],
            "SERVICED_SCHED_ZOOKEEPER_WORKER_PASSWORD": namespace.secret(f"{PREFIX}-passwords")[
                "worker-password"
            ],
        }
    job = release.run("Job", "definitions", mounts=[source], environment=old_program)
    assert job.exit_status() == 0
    agent = "agent", "--role=worker", f"--zookeeper={release.members[0].address}:2181"
    host = release.run_outside(*agent, mounts=[source], **old_program, **credentials)
    until(lambda: release.containers(docker_client), what="the old worker to run the service")
    cluster, token, container = (
        release.cluster,
        release.token(),
        release.the_container(docker_client),
    )

    advice = release.helm.run("upgrade", RELEASE, CHART, values=release.values, succeeds=False)
    delete_as_advised(namespace, advice)
    for pod in old, *release.members:
        pod.terminate()
        release.node.delete(pod.name)
    release.deploy()
    [scheduler] = release.start()
    release.open_node_port(scheduler)
    assert (release.cluster, release.token()) == (cluster, token)

    assert release.run("Job", "definitions").exit_status() == 0
    host.stop()
    join_token = release.client.create_join_token(host="outside")["token"]
    release.run_outside("join", join_token, "--foreground")

    def has_joined():
        """The old agent's session lingers, so the host may seem ready before this one runs."""
        urls = {row["name"]: row["url"] for row in release.client.status()["agents"]}
        return urls.get("outside", "").startswith("https:")

    until(has_joined, what="the new agent to start")
    until(lambda: release.client.hosts()[0]["state"] == "ready", what="the host to return")
    until(lambda: release.client.instances()[0]["ready"], what="the instance to be adopted")
    assert release.the_container(docker_client).id == container.id
    assert release.run("Pod", "test").exit_status() == 0

    with pytest.raises(NoAuthError):
        release.connect(release.members[0]).get_children("/serviced-sched")
    if not was_open:
        release.client.scale("shop.web", 2)
        until(lambda: len(release.containers(docker_client)) == 2, what="a new instance")
        for each in release.containers(docker_client):
            assert each.exec_run("cat /run/secrets/word").output == b"kept"
