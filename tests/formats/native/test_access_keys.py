"""The keys for secrets, privileges, grants, job filters and schedules."""

import pytest
from msgspec.structs import replace

from serviced_sched.formats.load import load_definitions, load_snapshot
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.formats.native.write import definitions_document, snapshot_document, to_yaml
from serviced_sched.model.access import Grant, Quota
from serviced_sched.model.job import Dependency, Job, JobStatus
from serviced_sched.model.task import HostDevice, Port, SecretUse

EVERYTHING = """
services:
  - name: web
    image: nginx
    privileged: yes
    network_mode: host
    ports: [80, "53:53/udp"]
    cap_add: [cap_net_admin, NET_ADMIN]
    cap_drop: [all]
    host_devices: [/dev/fuse, "/dev/sda:/dev/xvda:wr", "/dev/kvm:r"]
    secrets:
      - key
      - {source: key, target: tls/key.pem, mode: 0400, uid: "101", gid: 5}
      - {source: key, target: /etc/key}
      - {source: password, environment: PASSWORD}
"""
SNAPSHOT = """
services: [{name: web, image: nginx, held: true}]
grants:
  - {app: "*", pools: [], quota: {instances: 0}}
  - {app: shop, hosts: web-*, privileges: [process], quota: {cpu: 1.5, memory: 1G}}
filters: [{id: 2, action: pause, when: kind = drain, priority: -1, watermark: [4, 2]}]
schedules: [{name: nightly, action: stop, app: default, cron: 0 2 * * *, handled: 1767225600}]
"""


def test_secrets_and_privileges_are_read_and_written(read):
    definitions = read(EVERYTHING)
    task = definitions.services[0].task
    assert task.secrets == (
        SecretUse("key", "/run/secrets/key"),
        SecretUse("key", "/run/secrets/tls/key.pem", mode=0o400, uid=101, gid=5),
        SecretUse("key", "/etc/key"),
        SecretUse("password", environment="PASSWORD"),
    )
    assert (task.privileged, task.cap_add, task.cap_drop) == (True, ("NET_ADMIN",), ("ALL",))
    assert task.ports == (Port(80, 80), Port(53, 53, "udp"))
    assert task.host_devices == (
        HostDevice("/dev/fuse", "/dev/fuse"),
        HostDevice("/dev/sda", "/dev/xvda", "rw"),
        HostDevice("/dev/kvm", "/dev/kvm", "r"),
    )
    assert parse_definitions(definitions_document(definitions)).services == definitions.services


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("network_mode: host, ports: ['8080:80']", "write it as 80"),
        ("network_mode: host, ports: ['127.0.0.1:80:80']", "write it as 80"),
        ("network_mode: host, ports: [80, 80]", "published twice"),
        ("network_mode: overlay", "not one of bridge, host, none"),
        ("devices: [/dev/fuse]", "under `host_devices`"),
        ("host_devices: ['/dev/a:/dev/b:x']", "SOURCE[:TARGET[:PERMISSIONS]]"),
        ("host_devices: ['/dev/a:/dev/b', /dev/b]", "a target twice"),
        ("cap_add: [NET_ADMN]", "NET_ADMIN"),
        ("secrets: [{source: a, environment: A, mode: 0400}]", "`mode` is for a file"),
        ("secrets: [{source: a, target: ../x}]", "with no .."),
        ("secrets: [a, {source: b, target: a}]", "a target twice"),
        ("environment: {A: b}, secrets: [{source: a, environment: A}]", "set twice"),
    ],
)
def test_a_mistake_names_its_fix(problems, keys, message):
    (problem,) = problems(f"services: [{{name: web, image: nginx, {keys}}}]")
    assert message in problem


def test_without_an_image_a_restriction_is_refused_and_wider_access_warns(problems, write):
    process = EVERYTHING.replace("image: nginx", "command: serve")
    [problem] = problems(process)
    assert "cap_drop: cannot take effect in a plain process" in problem
    _, warnings = load_definitions([write(process.replace("    cap_drop: [all]\n", ""))])
    assert len(warnings) == 3
    assert all(warning.endswith("as web has no image") for warning in warnings)


def write_and_read(write, snapshot):
    return load_snapshot(write(to_yaml(snapshot_document(snapshot, 0.0))))[0]


def test_a_snapshot_keeps_grants_filters_and_schedules_but_apply_ignores_them(write):
    snapshot, _, _ = load_snapshot(write(SNAPSHOT))
    assert snapshot.grants == {
        "*": Grant("*", pools=(), quota=Quota(instances=0)),
        "shop": Grant("shop", hosts=("web-*",), privileges=("process",), quota=Quota(1500, 2**30)),
    }
    assert snapshot.services["default.web"].held
    assert snapshot.filters["2"].watermark == (4, 2)
    assert snapshot.schedules["nightly"].cron == "0 2 * * *"
    assert write_and_read(write, snapshot) == snapshot

    definitions, (warning,) = load_definitions([write(SNAPSHOT)])
    assert "grants, filters, schedules" in warning
    assert not definitions.services[0].held


def test_ended_jobs_are_written_only_if_they_still_affect_a_decision(write):
    snapshot, _, _ = load_snapshot(write(SNAPSHOT))
    update = Job(
        "rollout", service="default.web", revision=snapshot.services["default.web"].revision
    )
    jobs = [
        (Job("drain", host="gone"), "done"),
        (replace(update, service="default.gone"), "failed"),
        (update, "cancelled"),
        (replace(update, revision="older"), "cancelled"),
        (Job("rebalance", after=(Dependency("1"), Dependency("2", ("failed",)))), "running"),
    ]
    for number, (job, state) in enumerate(jobs, 1):
        snapshot.jobs[str(number)] = replace(job, id=str(number))
        snapshot.progress[str(number)] = JobStatus(state)
    again = write_and_read(write, snapshot)
    del snapshot.jobs["4"], snapshot.progress["4"]
    assert again == snapshot
