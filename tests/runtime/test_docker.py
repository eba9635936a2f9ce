import secrets

import pytest
from docker import APIClient

from serviced_sched.model.report import Endpoint
from serviced_sched.model.task import ConfigFile, Limits, Port, Task, Volume
from serviced_sched.runtime.docker.container import (
    Owner,
    container_config,
    declared_volumes,
    parse_container,
)
from serviced_sched.runtime.interface import RuntimeFailure
from tests.runtime.benches import FOR_EVER, OTHER, WEB, page_at
from tests.support.containers import INDEX_PAGE, remove_cluster, remove_image
from tests.support.programs import free_port
from tests.support.waiting import until

MEGABYTE = 1024**2


@pytest.fixture
def api(docker_client):
    return docker_client.api


@pytest.fixture
def commit(api):
    """Commits a container as an image. Request it before the bench, so it is removed later."""
    images = []

    def make(container, *changes):
        tag = secrets.token_hex(6)
        api.commit(container, "serviced-sched-test", tag, changes=list(changes))
        images.append(f"serviced-sched-test:{tag}")
        return images[-1]

    yield make
    for image in images:
        remove_image(api, image)


def test_observing_does_not_inspect_a_container_that_is_being_started(in_docker, monkeypatch):
    start, meanwhile = APIClient.start, []

    def observe_and_start(api, container):
        with monkeypatch.context() as patch:
            patch.delattr("serviced_sched.runtime.docker.runtime._inspect")
            meanwhile.extend((seen.id, seen.state) for seen in in_docker.runtime.observe())
        start(api, container)

    monkeypatch.setattr(APIClient, "start", observe_and_start)
    in_docker.run()
    assert meanwhile == [(in_docker.seen().id, "created")]
    assert in_docker.seen().state == "running"


def test_the_container_carries_its_identity_and_settings(in_docker, api):
    in_docker.run(
        labels={"team": "shop", "serviced-sched.serial": "9"},
        limits=Limits(cpu=10**9, memory=64 * MEGABYTE, pids=50),
        stop_signal="SIGINT",
        stop_grace_period=2.5,
        user="nobody",
    )
    container = api.inspect_container(in_docker.seen().id)
    config, host = container["Config"], container["HostConfig"]
    assert container["Name"] == f"/shop.web.0.{in_docker.host}.{in_docker.cluster}.1"
    assert config["Labels"] == {
        "team": "shop",
        "serviced-sched.cluster": in_docker.cluster,
        "serviced-sched.host": in_docker.host,
        "serviced-sched.app": "shop",
        "serviced-sched.service": "web",
        "serviced-sched.index": "0",
        "serviced-sched.serial": "1",
        "serviced-sched.pre-stop": "[]",
        "serviced-sched.group": '[{"app":"shop","networks":["shop.default"]}]',
    }
    assert (config["StopSignal"], config["StopTimeout"]) == ("SIGINT", 3)
    assert host["NanoCpus"] == api.info()["NCPU"] * 10**9
    assert (host["Memory"], host["MemorySwap"]) == (64 * MEGABYTE, 64 * MEGABYTE)
    assert host["PidsLimit"] == 50
    assert host["LogConfig"]["Config"] == {"max-size": str(10 * MEGABYTE), "max-file": "3"}
    assert host["RestartPolicy"]["Name"] in ("", "no")
    assert in_docker.shell("id -un") == "nobody\n"


def test_the_smallest_cpu_limit_is_raised_to_what_the_kernel_accepts():
    config = container_config(Owner("c", "h"), WEB, Task(limits=Limits(cpu=1)), "", 2)
    assert config["HostConfig"]["NanoCpus"] == 10**7


def test_running_out_of_memory_is_reported(in_docker):
    # The shell stays a moment, as Docker can miss a kill that coincides with the exit.
    in_docker.run("tail /dev/zero; code=$?; sleep 1; exit $code", limits=Limits(memory=2**24))
    copy = in_docker.exited()
    assert (copy.exit_code, copy.oom_killed) == (137, True)


def test_the_images_entrypoint_is_kept_or_cleared_and_its_check_is_off(commit, in_docker, api):
    in_docker.output_of("true")
    image = commit(in_docker.seen().id, 'ENTRYPOINT ["echo", "entry"]', "HEALTHCHECK CMD false")
    in_docker.runtime.remove(WEB)
    assert in_docker.output_of(image=image, command="echo hi") == "entry echo hi\n"
    assert in_docker.output_of(ref=OTHER, image=image, command="echo hi", entrypoint=()) == "hi\n"
    assert "Health" not in api.inspect_container(in_docker.seen().id)["State"]


def test_an_unbalanced_quote_is_a_failure(in_docker):
    with pytest.raises(RuntimeFailure, match=r"cannot split .* No closing quotation"):
        in_docker.run(command="echo 'oops")


def test_two_ports_lead_to_one_target_and_the_address_is_the_containers_own(in_docker):
    fixed = free_port()
    in_docker.run(command=(), ports=(Port(8080, fixed), Port(8080)))
    endpoints = in_docker.seen().endpoints
    assert len(endpoints) == 2
    assert Endpoint(8080, fixed, "tcp", "127.0.0.1") in endpoints
    assert [page_at(e.host_ip, e.published) for e in endpoints] == [INDEX_PAGE] * 2

    host, port = in_docker.runtime.address(WEB, 8080)
    assert (host in in_docker.shell("ip addr show eth0"), port) == (True, 8080)
    assert page_at(host, port) == INDEX_PAGE

    with pytest.raises(RuntimeFailure, match=f"127.0.0.1:{fixed}") as refusal:
        in_docker.run(ref=OTHER, ports=(Port(8080, fixed),))
    assert len(str(refusal.value)) < 160
    assert in_docker.seen(OTHER).state == "created"


def test_a_port_on_all_addresses_is_one_endpoint():
    families = [{"HostIp": "0.0.0.0", "HostPort": "49153"}, {"HostIp": "::", "HostPort": "49154"}]
    container = {
        "Id": "c",
        "State": {"Running": True, "Paused": False, "StartedAt": "2025-01-01T00:00:00.123456789Z"},
        "HostConfig": {"PortBindings": {"80/tcp": [{"HostIp": "", "HostPort": ""}]}},
        "NetworkSettings": {"Ports": {"80/tcp": families, "443/tcp": None}},
    }
    assert parse_container(WEB, container).endpoints == (Endpoint(80, 49153),)


def test_an_images_volume_paths_are_normalised():
    image = {"Config": {"Volumes": {"/data/": {}, "logs": {}, "//a/./b": {}}}}
    assert declared_volumes(image) == ["/data", "/logs", "/a/b"]
    assert declared_volumes({"Config": None}) == []


def test_named_volumes_are_labelled_and_no_volume_is_removed_with_its_container(
    commit, in_docker, api
):
    in_docker.output_of("true")
    image = commit(in_docker.seen().id, "VOLUME /scratch")
    volumes = (Volume("volume", "data", "/data", read_only=True),)
    assert "Read-only" in in_docker.output_of("touch /data/x", OTHER, image=image, volumes=volumes)
    mounts = api.inspect_container(in_docker.seen(OTHER).id)["Mounts"]
    names = {mount["Destination"]: mount["Name"] for mount in mounts}

    assert in_docker.seen(OTHER).image_volumes == (("/scratch", names["/scratch"]),)
    in_docker.runtime.remove(OTHER)
    left = {volume["Name"]: volume["Labels"] for volume in api.volumes()["Volumes"]}
    api.remove_volume(names["/scratch"])  # which fails unless it was kept
    assert names["/data"] == f"serviced-sched.{in_docker.host}.shop.data"
    assert left[names["/data"]] == {
        "serviced-sched.app": "shop",
        "serviced-sched.host": in_docker.host,
        "serviced-sched.cluster": in_docker.cluster,
    }


def test_remove_cluster_takes_containers_and_volumes(in_docker, docker_client):
    in_docker.run(volumes=(Volume("volume", "data", "/data"),))
    remove_cluster(docker_client, in_docker.cluster)
    assert in_docker.runtime.observe() == []
    assert docker_client.volumes.list(filters={"name": in_docker.host}) == []


def test_config_files_have_their_owner_and_leave_existing_folders_alone(in_docker):
    configs = (
        ConfigFile("/tmp/a/b/secret", "s", 0o600, uid=65534, gid=7),
        ConfigFile("/data/in-volume", "v"),
    )
    output = in_docker.output_of(
        "stat -c '%a %u %g' /tmp /tmp/a/b/secret; cat /tmp/a/b/secret /data/in-volume",
        user="nobody",
        configs=configs,
        volumes=(Volume("volume", "data", "/data"),),
    )
    assert output == "1777 0 0\n600 65534 7\nsv"


def test_a_container_left_without_its_config_files_gets_them_before_it_starts(in_docker, api):
    task = in_docker.task("cat /app.conf", configs=(ConfigFile("/app.conf", "here"),))
    owner = Owner(in_docker.cluster, in_docker.host)
    config = container_config(owner, WEB, task, "127.0.0.1", 1)
    left = api.create_container_from_config(config, owner.container_name(WEB))
    assert in_docker.seen().state == "created"
    in_docker.start(task)
    assert in_docker.exited().id == left["Id"]
    assert in_docker.log() == "here"


def test_a_config_file_never_replaces_a_folder(in_docker, tmp_path):
    (tmp_path / "precious").mkdir()
    with pytest.raises(RuntimeFailure, match=r"/mnt/precious.*not a directory"):
        in_docker.run(
            volumes=(Volume("bind", str(tmp_path), "/mnt"),),
            configs=(ConfigFile("/mnt/precious", ""),),
        )
    assert (tmp_path / "precious").is_dir()
    assert in_docker.seen().state == "created"


def test_a_foreign_container_with_the_wanted_name_is_left_alone(in_docker, docker_client):
    name = Owner(in_docker.cluster, in_docker.host).container_name(WEB)
    foreign = docker_client.containers.create(in_docker.task().image, name=name)
    try:
        with pytest.raises(RuntimeFailure, match="did not make; rename or remove it"):
            in_docker.run()
        in_docker.runtime.remove(WEB)
        assert in_docker.runtime.observe() == []
        foreign.reload()
        assert foreign.status == "created"
    finally:
        foreign.remove(force=True)


def test_a_container_that_inherited_the_labels_is_left_alone(commit, in_docker, docker_client):
    in_docker.output_of("true")
    inheritor = docker_client.containers.create(commit(in_docker.seen().id))
    assert inheritor.labels["serviced-sched.cluster"] == in_docker.cluster
    in_docker.runtime.remove(WEB)
    assert in_docker.runtime.observe() == []
    inheritor.reload()
    assert inheritor.status == "created"


def test_a_restart_by_someone_else_is_noticed(in_docker, api):
    in_docker.run(ports=(Port(80),))
    before = in_docker.seen()
    api.restart(before.id)
    assert in_docker.seen().started_at > before.started_at


def test_hung_commands_do_not_pile_up_where_they_cannot_be_killed(in_docker):
    in_docker.run(f"rm /bin/sh; echo ready; {FOR_EVER}")
    in_docker.printed("ready")
    hang = ("ash", "-c", "[ -e /well ] || exec sleep 599")
    results = [in_docker.runtime.execute(WEB, hang, 0.2) for _ in range(3)]
    assert [code for code, _ in results] == [124] * 3
    assert "still hangs" in results[-1][1]

    def hung():
        lines = in_docker.runtime.execute(WEB, ("ps", "-o", "pid,args"), 60)[1].splitlines()
        return [line.split()[0] for line in lines if line.split()[1:] == ["sleep", "599"]]

    (pid,) = until(hung)
    in_docker.runtime.execute(WEB, ("ash", "-c", f"touch /well; kill {pid}"), 60)
    assert in_docker.runtime.execute(WEB, hang, 60) == (0, "")
