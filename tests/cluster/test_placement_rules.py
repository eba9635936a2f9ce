"""The placement rules on real agents. A local folder acts as a network share."""

import pytest

from tests.support.waiting import until


@pytest.fixture(scope="module")
def cluster(module_cluster):
    cluster = module_cluster
    devices = ["kind=fpga,model=Z1,path=/dev/zero", "kind=null,path=/dev/null"]
    cluster.join(
        cluster.launch("a", label="zone=a", device=devices, resource="licences=1"),
        cluster.launch(
            "b", label="zone=b", role="worker", session_timeout=4, resource="licences=2"
        ),
    )
    return cluster


def reason(cluster, app, name):
    rows = cluster.client.instances(app=app)
    return " ".join(row["reason"] or "" for row in rows if row["service"] == name)


def test_a_requirement_picks_the_host_by_its_agents_label(cluster, service):
    app = cluster.deploy(service("web", instances=2, requires="zone != a"))
    assert [each.host for each in cluster.docker.running(app)] == ["b", "b"]


def test_a_device_reaches_its_container_and_no_other(cluster, service):
    app = cluster.apply(service("solver", instances=2, devices=[{"kind": "fpga", "models": "Z1"}]))

    (holder,) = until(lambda: cluster.docker.running(app), what="the container with the device")

    assert cluster.docker.execute(holder, "echo $SERVICED_SCHED_DEVICES") == "fpga0\n"
    mounted = cluster.hosts["a"].docker.api.inspect_container(holder.id)["HostConfig"]["Devices"]
    assert [device["PathInContainer"] for device in mounted] == ["/dev/zero"]
    until(lambda: "fpga" in reason(cluster, app, "solver"), what="the other's reason")
    assert cluster.docker.running(app) == [holder]


def test_licences_limit_each_host_and_pass_to_the_service_that_waits(cluster, service):
    needs = {"resources": {"licences": 1}}
    first = cluster.deploy(service("first", instances=3, **needs))
    assert sorted(each.host for each in cluster.docker.running(first)) == ["a", "b", "b"]
    assert [row["resources"]["licences"] for row in cluster.client.hosts()] == [
        {"total": n, "reserved": n, "held_for_standbys": 0} for n in (1, 2)
    ]

    assert cluster.client.capacity(resources={"licences": 1})["limits"] == [
        {"rule": "resources", "hosts": 2}
    ]

    second = cluster.apply(service("second", resources={"licences": 2}))
    until(lambda: "0 of its 2 licences free" in reason(cluster, second, "second"), what="a reason")
    cluster.client.scale(f"{first}.first", 0)

    (holder,) = until(lambda: cluster.docker.running(second), what="the waiting container")
    assert holder.host == "b"
    assert "b" not in [each.host for each in cluster.docker.running(first)]


@pytest.mark.full
def test_a_datastore_that_is_not_mounted_is_a_visible_failure(cluster, service, tmp_path):
    volume = {"source": "data", "target": "/data", "size": "1M", "requires": "name = absent"}
    store = {"name": "absent", "path": str(tmp_path / "absent"), "size": "1G", "hosts": ["a"]}
    app = cluster.apply(service("db", volumes=[volume]), datastores=[store])

    until(lambda: "absent does not exist" in reason(cluster, app, "db"), what="the failure")

    assert not (tmp_path / "absent").exists()


def test_when_its_host_is_dead_shared_data_moves_and_local_data_waits(cluster, service, tmp_path):
    """This test must be the last of its module, since it leaves a host dead."""

    def on(store, **keys):
        volume = {"source": "data", "target": "/data", "size": "1M", "requires": f"name = {store}"}
        script = "echo $SERVICED_SCHED_HOST >> /data/hosts; exec sleep 600"
        return service(store, script, volumes=[volume], **keys)

    stores = [
        {"name": name, "path": str(tmp_path / name), "size": "1G", "shared": name == "nfs"}
        for name in ("nfs", "ssd")
    ]
    for store in stores:
        (tmp_path / store["name"]).mkdir()
    pools = [{"name": "default", "grace": 0.5}]
    app = cluster.deploy(on("nfs", host="b"), on("ssd", host="b"), datastores=stores, pools=pools)
    cluster.apply(on("nfs"), on("ssd"), app=app)

    cluster.agents[1].kill()

    # The shared disk's writer may still be running, so it moves only when an operator says so.
    until(lambda: "declare-dead" in reason(cluster, app, "nfs"), what="the writer to wait")
    (writer,) = cluster.docker.running(app, "nfs")
    cluster.docker.kill(writer)
    cluster.run("declare-dead", "b")
    (moved,) = until(lambda: cluster.docker.running(app, "nfs", "a"), what="the move")
    until(lambda: cluster.docker.execute(moved, "cat /data/hosts") == "b\na\n", what="its data")
    assert (tmp_path / "nfs" / app / "nfs.0.data" / "hosts").read_text() == "b\na\n"
    until(lambda: "its data is on b" in reason(cluster, app, "ssd"), what="the reason to wait")
    assert [each.host for each in cluster.docker.containers(app, "ssd")] == ["b"]
