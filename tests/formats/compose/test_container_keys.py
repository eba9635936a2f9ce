"""The keys that go to Docker, and Swarm's templates."""

import json
import platform
import shutil
from pathlib import Path

import pytest

from serviced_sched.agent.worker.mounts import mounts_of
from serviced_sched.agent.worker.task import facts_of
from serviced_sched.cli.commands.definitions import DefinitionFiles
from serviced_sched.cli.offline import SnapshotFile
from serviced_sched.formats.load import convert
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model.access import privileges_of
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.container_options import Logging
from serviced_sched.model.devices import DeviceRequest
from serviced_sched.model.placeholders import for_instance
from serviced_sched.model.task import Tmpfs

FAULTS = Path(__file__).parents[2] / "data" / "faults"
PROFILE = {"defaultAction": "SCMP_ACT_ERRNO", "syscalls": []}


def task_for_instance(service, index=0, host="a", serial=1):
    assignment = Assignment(service.key, index, host=host, revision=service.revision, serial=serial)
    return for_instance(service.task, index, facts_of(assignment))


def test_each_hardening_key_is_kept(shop):
    shutil.copy(FAULTS / "compose-hardening.yaml", "compose.yaml")
    assert "security_opt[0]: cannot read" in shop.refusal()
    shop.write({"strict.json": json.dumps(PROFILE, indent=2)})
    task = shop.load()["db"].task
    assert (task.read_only, task.tmpfs, len(task.secrets)) == (True, (Tmpfs("/run"),), 1)
    assert (task.container.runtime, task.container.logging) == ("runsc", Logging("none"))
    assert [json.loads(each.removeprefix("seccomp=")) for each in task.security_opt] == [PROFILE]
    document, _ = convert(Path())
    Path("strict.json").unlink()
    assert parse_definitions(document).services[1].task == task


def test_a_seccomp_file_is_found_beside_the_file_that_names_it(shop):
    base = "services: {base: {security_opt: ['seccomp:p.json']}}"
    shop.write({"lib/base.yaml": base, "lib/p.json": "\ufeff" + json.dumps(PROFILE)})
    [option] = shop.web("extends: {file: lib/base.yaml, service: base}").task.security_opt
    assert "SCMP_ACT_ERRNO" in option
    shop.write({"lib/p.json": "{}"})
    assert 'has no "defaultAction"' in shop.refusal()


@pytest.mark.parametrize(("name", "aliases"), [("rabbit", ("rabbit",)), ("mq.example.com", ())])
def test_hostname_is_the_containers_host_name(shop, name, aliases):
    task = shop.web(f"hostname: {name}").task
    assert (task.container.hostname, task.aliases, shop.warning) == (name, aliases, "")


def test_an_override_joins_lists_and_drops_another_log_drivers_options(shop):
    shop.write_web("dns: 10.0.0.1\nlogging: {driver: syslog, options: {tag: a}}")
    over = "services: {web: {dns: [10.0.0.1, 10.0.0.2], logging: {driver: local}}}"
    shop.write({"compose.override.yaml": over})
    options = shop.load()["web"].task.container
    assert (options.dns, options.logging) == (("10.0.0.1", "10.0.0.2"), Logging("local"))


@pytest.mark.parametrize(
    "keys",
    [
        "gpus: all",
        "gpus: [{count: -1}]",
        "deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}",
        "x-serviced-sched: {devices: [{kind: gpu, count: all, share: 0.001}]}",
    ],
)
def test_all_gpus_means_a_share_of_each(shop, keys):
    assert shop.web(keys).task.devices == (DeviceRequest("gpu", share=1, every=True),)


def test_device_requests_keep_their_capabilities_and_cdi_names(shop):
    requests = (
        "[{driver: nvidia, count: 1, capabilities: [gpu, video]}, "
        "{driver: cdi, capabilities: [fpga], device_ids: [vendor.com/fpga=1]}]"
    )
    task = shop.web(
        "devices: [/dev/fuse, vendor.com/nic=0]\n"
        f"deploy: {{resources: {{reservations: {{devices: {requests}}}}}}}"
    ).task
    assert task.devices == (DeviceRequest("gpu", capabilities=("video",)),)
    assert task.container.cdi_devices == ("vendor.com/nic=0", "vendor.com/fpga=1")
    assert [device.source for device in task.host_devices] == ["/dev/fuse"]


@pytest.mark.parametrize(
    "keys",
    [
        *(f"{key}: host" for key in ("pid", "ipc", "uts", "userns_mode", "cgroup")),
        "cgroup_parent: system.slice",
        "runtime: runc",
        "annotations: [a=b]",
        "storage_opt: {size: 1T}",
        "logging: {driver: syslog}",
        "device_cgroup_rules: ['b 8:* rw']",
        "oom_kill_disable: true",
        "oom_score_adj: -1",
        "cpu_rt_runtime: 400ms",
        "cpu_rt_period: 1400us",
        "cpu_shares: 2048",
        "blkio_config: {weight_device: [{path: /dev/sda, weight: 900}]}",
        "post_start: [{command: id, privileged: true}]",
        "pre_stop: [{command: id, privileged: true}]",
        "security_opt: [systempaths=unconfined]",
        'security_opt: [\'seccomp={"defaultAction": "SCMP_ACT_ALLOW"}\']',
    ],
)
def test_access_to_the_host_needs_the_privileged_grant(shop, keys):
    assert privileges_of(shop.web(keys).task) == ["privileged"]


@pytest.mark.parametrize("key", ["dns", "dns_opt", "dns_search", "group_add"])
def test_a_blank_variable_in_a_list_is_dropped(shop, key):
    assert shop.web(f"{key}: ${{UNSET:-}}").task == shop.web("").task
    options = shop.web(f"{key}: ['${{UNSET:-}}', 10.0.0.1]").task.container
    assert getattr(options, key) == ("10.0.0.1",)


def test_a_mac_address_may_have_dashes_as_in_docker(shop):
    address = "02-42-ac-11-65-43"
    assert shop.web(f"mac_address: {address}").task.container.mac_address == address


def test_other_options_need_no_grant(shop):
    task = shop.web(
        "hostname: a\ndns: 10.0.0.1\nipc: private\ncgroup: private\nlogging: {driver: none}\n"
        "oom_score_adj: 9\ncpu_shares: 512\npost_start: [{command: id, user: root}]\n"
        "network_mode: none"
    ).task
    assert privileges_of(task) == []
    assert privileges_of(shop.web("devices: [vendor.com/nic=0]").task) == ["devices"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("pid: service:db", "pid: 'service:db' is not supported; give host"),
        ("ipc: container:db", "ipc: 'container:db' is not supported"),
        ("hostname: a b", "hostname: 'a b' is not a host name"),
        ("gpus: [{device_ids: ['1']}]", "give a `count` instead"),
        ("dns: one.one", "is not an IP address"),
        ("dns: [10.0.0.1, 10.0.0.2, 10.0.0.3]", "list at most 2"),
        ("dns_opt: ['ndots:5']", "not found by their short names"),
        ("uts: host\nhostname: a", "remove this or `hostname`"),
        ("cpus: 1\ncpu_quota: 5000", "is a second limit on CPU"),
        ("memswap_limit: 1g", "give a memory limit no larger"),
        ("network_mode: none\nports: [80]", "cannot be published with network_mode: none"),
        ("logging: {drivr: none}", "logging.drivr: unknown key; did you mean driver?"),
        ("post_start: [{user: root}]", "post_start[0].command: is missing"),
        ("post_start: [{command: a}]\nx-serviced-sched: {on_disconnect: stop}", "use `wait`"),
        ("hostname: '{{.Task.Slott}}'", "'{{.Task.Slott}}' is not supported; use .Service.ID"),
        ("environment: {A: '{{if .Task.Slot}}a{{end}}'}", "to keep the braces as text"),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused(shop, keys, message):
    shop.write_web(keys)
    assert message in shop.refusal()


def test_a_read_only_mount_is_refused_for_a_plain_process(shop):
    assert "volumes[0]: a plain process could still write" in shop.refusal(
        FAULTS / "process-ro.yaml"
    )


@pytest.mark.parametrize(
    "keys", ["hostname: a", "network_mode: none", "read_only: true", "tmpfs: [/a]"]
)
def test_container_keys_are_refused_for_a_plain_process(shop, keys):
    shop.write({"a.yaml": f"services: [{{name: a, command: run, {keys}}}]"})
    assert shop.refusal("a.yaml").endswith("remove it, or give an `image`")


def test_each_slot_has_its_number_its_host_and_its_own_volume(shop):
    node = shop.load(FAULTS / "swarm-templates.yaml")["node"]
    assert node.task.volumes[0].per_instance
    for index, host in enumerate("abca"):
        task = task_for_instance(node, index, host)
        assert task.environment == {"MEMBER": str(index + 1), "WHERE": host}
        assert task.volumes[0].name == f"state-{index + 1}"


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("{{ .Service.Name }}", "shop_web"),
        ('{{index .Service.Labels "com.docker.stack.namespace"}}_db', "shop_db"),
        ("{{.Service.Labels.tier}}", "front"),
        ("{{.Node.ID}} {{.Node.Platform.OS}}", "a linux"),
        ("{{.Node.Platform.Architecture}}", platform.machine()),
        ("a  {{- .Task.Slot -}}  b", "a1b"),
        ("{{.Name}} {{ user }} @{index}", "{{.Name}} {{ user }} @{index}"),
        ('{{"{{"}}.Node.Name}}', "{{.Node.Name}}"),
    ],
)
def test_a_template_in_a_variable(shop, template, value):
    web = shop.web(
        f"environment: {{A: '{template}'}}\nhostname: web-{{{{.Task.Slot}}}}\n"
        "command: echo @{index}\ndeploy: {labels: {tier: front}}"
    )
    task = task_for_instance(web)
    assert (task.environment["A"], task.container.hostname) == (value, "web-1")
    assert task.command == "echo @{index}"


def test_a_tasks_id_is_new_for_each_container_but_its_volume_is_not(shop):
    web = shop.web(
        "environment: {A: '{{.Task.Name}}'}\nvolumes: [data:/data]",
        "volumes: {data: {name: '{{.Task.Name}}'}}",
    )
    first, second = task_for_instance(web, serial=1), task_for_instance(web, serial=2)
    assert first.environment["A"].startswith("shop_web.1.")
    assert first.environment != second.environment
    assert first.volumes == second.volumes != task_for_instance(web, index=1).volumes


def test_a_path_that_differs_by_slot_belongs_to_one_instance(shop):
    shop.write_web("volumes: ['./data/{{.Task.Slot}}:/d/{{.Task.Slot}}']\ndeploy: {replicas: 3}")
    web = shop.load(makes_folders=True)["web"]
    assert not Path("data").exists()
    assignment = Assignment(web.key, 1, host="a", revision=web.revision, serial=1)
    [mount] = mounts_of(assignment, task_for_instance(web, 1), (), {}, has_run=False)
    assert (mount.source, mount.target) == (f"{Path.cwd()}/data/2", "/d/2")
    shop.write({"hosts.yaml": "hosts: [{name: a}, {name: b}, {name: c}]"})
    plan = SnapshotFile(Path("hosts.yaml")).plan(DefinitionFiles([Path()]).document)
    assert sorted(row["host"] for row in plan["placements"]) == ["a", "b", "c"]


def test_a_global_services_slot_is_its_host(shop):
    web = shop.web("hostname: '{{.Task.Slot}}'\ndeploy: {mode: global}")
    assert task_for_instance(web, 3, "b").container.hostname == "b"


def test_only_a_config_with_a_template_driver_is_expanded(shop):
    shop.write({"conf": "id={{.Task.Slot}} @{index}\n"})
    rest = "configs: {a: {file: conf, template_driver: golang}, b: {file: conf}}"
    contents = [
        config.content for config in task_for_instance(shop.web("configs: [a, b]", rest)).configs
    ]
    assert contents == ["id=1 @{index}\n", "id={{.Task.Slot}} @{index}\n"]
    shop.write({"conf": '{{ secret "pw" }}'})
    assert "is not supported" in shop.refusal()
