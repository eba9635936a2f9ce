"""Compose's container settings, as they are seen on the real Docker engine."""

import json

import pytest

from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model.container_options import ContainerOptions, Hook, Logging
from serviced_sched.model.devices import Device, DeviceRequest
from serviced_sched.model.task import ConfigFile, SecretUse, Task, Tmpfs, Volume
from serviced_sched.runtime.docker.options import check_nothing_dropped, with_options
from serviced_sched.runtime.interface import RuntimeFailure
from tests.runtime.benches import OTHER, WEB

SECRET = {"secrets": (SecretUse("pw", "/run/secrets/pw"),), "revealed": {"pw": b"hunter2"}}


def parsed(**keys):
    (service,) = parse_definitions({"services": [{"name": "web", "image": "x"} | keys]}).services
    return service.task


def file_volumes(bench, docker_client):
    label = f"serviced-sched.files={bench.cluster}.{bench.host}"
    return docker_client.volumes.list(filters={"label": label})


def test_options_are_seen_inside_the_container(in_docker):
    task = parsed(
        hostname="rabbit",
        domainname="example.org",
        mac_address="02:42:ac:11:00:09",
        dns="192.0.2.53",
        dns_opt=["timeout:1"],
        dns_search="corp.example",
        group_add=[4242],
        tty=True,
        oom_score_adj=500,
    )
    script = (
        "hostname; cat /proc/sys/kernel/domainname /sys/class/net/eth0/address; id -G; "
        "test -t 1 && echo terminal; cat /proc/self/oom_score_adj /etc/resolv.conf"
    )
    shown = in_docker.output_of(script, container=task.container).split()
    assert shown[:3] == ["rabbit", "example.org", "02:42:ac:11:00:09"]
    assert {"4242", "terminal", "500", "corp.example", "timeout:1"} <= set(shown)


def test_a_seccomp_profile_filters_calls_and_no_network_leaves_only_loopback(in_docker):
    rule = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}
    profile = json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]})
    options = parsed(security_opt=[f"seccomp={profile}"]).security_opt
    script = "mkdir /tmp/a 2>/dev/null || echo filtered; ls /sys/class/net"
    shown = in_docker.output_of(script, security_opt=options, network_mode="none").split()
    assert shown[0] == "filtered"
    assert "lo" in shown
    assert "eth0" not in shown


def test_a_read_only_container_has_its_files_also_below_a_tmpfs(in_docker, docker_client):
    config = ConfigFile("/app.conf", "a=1", 0o640, 7, 8)
    in_docker.run(read_only=True, tmpfs=(Tmpfs("/run"),), configs=(config,), **SECRET)
    script = (
        "cat /run/secrets/pw; stat -c ' %a %u %g' /app.conf; touch /run/x; "
        "for f in /x /app.conf; do touch $f 2>/dev/null || echo read-only; done"
    )
    assert in_docker.shell(script).split() == ["hunter2", "640", "7", "8", *["read-only"] * 2]
    assert in_docker.new_runtime().secrets(WEB) == [b"hunter2"]
    docker_client.api.kill(in_docker.seen().id)
    in_docker.exited()
    in_docker.run(secrets=SECRET["secrets"])  # a later run is not given the values again
    assert in_docker.shell("cat /run/secrets/pw") == "hunter2"
    in_docker.runtime.remove(WEB)
    assert file_volumes(in_docker, docker_client) == []


def test_files_within_a_volume_leave_its_data_alone(in_docker, docker_client):
    volumes = (Volume("volume", "data", "/data"),)
    in_docker.output_of("echo mine > /data/conf", OTHER, volumes=volumes)
    shown = in_docker.output_of(
        "cat /data/conf /data/pw; sed -i s/a/b/ /etc/conf; cat /etc/conf",
        volumes=volumes,
        configs=(ConfigFile("/data/conf", "given "), ConfigFile("/etc/conf", "a")),
        secrets=(SecretUse("pw", "/data/pw"),),
        revealed={"pw": b"hunter2 "},
    )
    assert shown == "given hunter2 b"
    for ref in (WEB, OTHER):
        in_docker.runtime.remove(ref)
    assert in_docker.output_of("cat /data/*", volumes=volumes) == "mine\n"
    assert file_volumes(in_docker, docker_client) == []


@pytest.mark.full
def test_a_secret_is_not_left_in_a_bind_that_a_link_leads_to(in_docker, docker_client, tmp_path):
    in_docker.output_of("mkdir /data; ln -s /data /link", OTHER)
    image = docker_client.api.commit(in_docker.seen(OTHER).id)["Id"]
    try:
        shown = in_docker.output_of(
            "cat /data/pw",
            image=image,
            volumes=(Volume("bind", str(tmp_path), "/data"),),
            secrets=(SecretUse("pw", "/link/pw"),),
            revealed={"pw": b"hunter2"},
        )
        assert (shown, (tmp_path / "pw").read_text()) == ("hunter2", "")
    finally:
        in_docker.runtime.remove(WEB)
        docker_client.api.remove_image(image, force=True)


@pytest.mark.full
def test_the_next_agent_removes_the_files_of_a_container_that_is_gone(in_docker, docker_client):
    for ref in (WEB, OTHER):
        in_docker.run(ref=ref, read_only=True, **SECRET)
    docker_client.api.remove_container(in_docker.seen(WEB).id, force=True)
    in_docker.new_runtime().observe()
    assert len(file_volumes(in_docker, docker_client)) == 1
    assert in_docker.shell("cat /run/secrets/pw", OTHER) == "hunter2"


def test_a_start_that_fails_leaves_no_secret_behind(in_docker, docker_client):
    with pytest.raises(RuntimeFailure, match="no-such-runtime"):
        in_docker.run(
            read_only=True, container=ContainerOptions(runtime="no-such-runtime"), **SECRET
        )
    assert file_volumes(in_docker, docker_client) == []


def test_an_image_of_another_platform_is_not_run(in_docker):
    with pytest.raises(RuntimeFailure):
        in_docker.run(container=ContainerOptions(platform="linux/s390x"))
    assert in_docker.seen() is None
    assert in_docker.output_of("echo ran", container=ContainerOptions(platform="linux")) == "ran\n"


def test_logs_says_why_there_are_none(in_docker):
    in_docker.run("echo hello", container=ContainerOptions(logging=Logging("none")))
    with pytest.raises(RuntimeFailure, match="its log driver is none"):
        in_docker.log()


def test_hooks_run_after_the_start_and_before_the_stop(in_docker, tmp_path):
    tmp_path.chmod(0o777)
    line = ("sh", "-c", "echo $WHEN $(id -u) $PWD >> /out/$WHEN")
    options = ContainerOptions(
        post_start=(Hook(line, "7", working_dir="/www", environment={"WHEN": "start"}),),
        pre_stop=(Hook(line, environment={"WHEN": "stop"}),),
    )
    in_docker.run(container=options, volumes=(Volume("bind", str(tmp_path), "/out"),))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["start 7 /www\n"]
    in_docker.new_runtime().remove(WEB)
    assert (tmp_path / "stop").read_text() == "stop 0 /\n"


@pytest.mark.full
def test_a_failed_hook_fails_the_start_and_a_hung_hook_does_not_block_the_stop(in_docker):
    failing = ContainerOptions(post_start=(Hook(("sh", "-c", "echo no; exit 3")),))
    with pytest.raises(RuntimeFailure, match="post_start: sh exited with code 3: no"):
        in_docker.run(container=failing)
    assert in_docker.seen().state == "exited"
    hanging = ContainerOptions(pre_stop=(Hook(("sleep", "9999")),))
    in_docker.run(ref=OTHER, container=hanging, stop_grace_period=1)
    in_docker.runtime.remove(OTHER)
    assert in_docker.seen(OTHER) is None


@pytest.mark.full
def test_an_images_label_is_not_taken_for_a_hook(in_docker, docker_client, tmp_path):
    in_docker.output_of("true", OTHER)
    labels = {"serviced-sched.pre-stop": json.dumps([{"command": ["touch", "/out/ran"]}])}
    image = docker_client.api.commit(in_docker.seen(OTHER).id, conf={"Labels": labels})["Id"]
    try:
        in_docker.run(image=image, volumes=(Volume("bind", str(tmp_path), "/out"),))
    finally:
        in_docker.runtime.remove(WEB)
        docker_client.api.remove_image(image, force=True)
    assert list(tmp_path.iterdir()) == []


def test_docker_knows_the_name_of_each_option(in_docker, docker_client):
    """The container is only created, as what a kernel allows differs between machines."""
    task = parsed(
        runtime="runc",
        stdin_open=True,
        ipc="shareable",
        pid="host",
        uts="host",
        userns_mode="host",
        cgroup="host",
        cgroup_parent="parent.slice",
        cpuset=0,
        cpu_shares=512,
        cpu_period="50ms",
        cpu_quota=25000,
        device_cgroup_rules=["c 188:* rmw"],
        logging={"options": {"max-file": 9}},
        security_opt=["systempaths=unconfined"],
    )
    config = with_options({"Image": in_docker.task().image, "HostConfig": {}}, task)
    api = docker_client.api
    created = api.inspect_container(api.create_container_from_config(config)["Id"])
    api.remove_container(created["Id"])
    check_nothing_dropped(created, task.container)
    kept = created["HostConfig"]
    assert (kept["CpuPeriod"], kept["PidMode"], kept["MaskedPaths"]) == (50000, "host", [])
    assert kept["LogConfig"]["Config"] == {"max-file": "9", "max-size": str(10 << 20)}
    assert created["Config"]["OpenStdin"]


def test_a_setting_that_docker_discards_fails_the_start():
    options = parsed(mem_swappiness=0, annotations=["a=b"], blkio_config={"weight": 300}).container
    with pytest.raises(RuntimeFailure, match="support annotations, mem_swappiness, blkio_config;"):
        check_nothing_dropped({"HostConfig": {"MemorySwappiness": None, "BlkioWeight": 0}}, options)


def requests_for(request, device):
    task = Task(devices=(request,), granted=(device,))
    return with_options({"HostConfig": {}}, task)["HostConfig"]["DeviceRequests"]


def test_a_gpus_extra_capabilities_are_passed_on():
    request = DeviceRequest("gpu", capabilities=("video",))
    assert requests_for(request, Device("gpu1", "gpu")) == [
        {"DeviceIDs": ["1"], "Capabilities": [["gpu", "video"]]}
    ]


def test_a_device_of_another_kind_needs_a_path_or_a_cdi_name():
    request = DeviceRequest("fpga")
    assert requests_for(request, Device("fpga0", "fpga", cdi="vendor.com/fpga=0")) == [
        {"Driver": "cdi", "DeviceIDs": ["vendor.com/fpga=0"]}
    ]
    with pytest.raises(RuntimeFailure, match="give it a `path` or a `cdi` name"):
        requests_for(request, Device("fpga0", "fpga"))
