"""The keys for requirements, devices, storage, affinity and pool policy."""

import pytest
import yaml
from jsonschema import Draft202012Validator

from serviced_sched.formats.load import load_definitions, load_snapshot
from serviced_sched.formats.native.schema import json_schema
from serviced_sched.model.devices import Device, DeviceRequest
from serviced_sched.model.errors import BadInput
from serviced_sched.model.service import Affinity, Spread
from serviced_sched.placement.facts import HOST_FACTS, is_usage
from serviced_sched.placement.ledger import Ledger

CLUSTER = """
services:
  - name: web
    requires: zone != c and disk = ssd
    ports: ["80:80"]
    devices: [{kind: gpu, count: 1, share: 0.5, models: [T4, V100]}]
    volumes: [{source: data, target: /data, size: 1G, rank: packing}]
    tags: front
    affinity: {tag: front, per: zone, soft: true}
    anti_affinity: [db, {service: other.db}]
    spread: zone
datastores: [{name: nfs, path: /mnt/nfs, size: 1T, shared: true, hosts: [a1, "1.10"]}]
hosts: [{name: a1, devices: [{kind: gpu, count: 2, model: T4}], load: 0.5}]
"""
DISK = "disks: [{service: web, volume: data, datastore: nfs, host: a1}]\n"


def cluster_with_placement(keys):
    return f"{CLUSTER}placements: [{{service: web, host: a1, {keys}}}]\n"


def test_a_single_item_stands_for_a_list(read):
    [web] = read(CLUSTER).services
    assert web.tags == ("front",)
    assert web.affinity == (Affinity(tag="front", per="zone", soft=True),)
    assert web.anti_affinity == (Affinity("db"), Affinity("other.db"))
    assert web.spread == (Spread("zone"),)
    assert web.task.devices == (DeviceRequest("gpu", 1, 500, ("T4", "V100")),)


def test_the_json_schema_takes_the_short_forms():
    document = yaml.safe_load(cluster_with_placement("devices: [gpu0], why: room") + DISK)
    assert [e.message for e in Draft202012Validator(json_schema()).iter_errors(document)] == []


def test_a_share_is_rounded_down_so_that_thirds_fit_one_device(service):
    assert service("devices: [{kind: gpu, share: 0.3336}]").task.devices[0].share == 333


def test_a_bad_requirement_is_shown_with_its_line_and_a_caret(problems):
    [problem] = problems("services:\n  - name: web\n    requires: a = 1 b = 2")
    first, text, caret = problem.splitlines()
    assert first.startswith("shop.yaml:3: services[0].requires: ")
    assert text[caret.index("^")] == "b"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("devices: [{kind: gpu}, {kind: gpu}]", "gpu is asked for twice"),
        ("devices: [{kind: gpu, share: 0.0001}]", "not a share from 0.001 to 1"),
        ("devices: [{kind: gpu, share: 2}]", "not a share"),
        ("devices: [{kind: gpu, model: T4}]", "did you mean models?"),
        ("affinity: {service: a, tag: b}", "exactly one of"),
        ("anti_affinity: a.b.c", "is not a service"),
        ("spread: [zone, {label: zone}]", "'zone' is given twice"),
        ("spread: {label: zone, max_skew: 0}", "not a whole number from 1"),
        ("max_per_host: 0", "not a whole number from 1"),
        ("volumes: [{source: /a, target: /a, size: 1G}]", "only to a named volume"),
        ("volumes: [{source: a, target: /a, size: 0, rank: free}]", "above zero"),
        ("volumes: [{source: a, target: /a, rank: free}]", "with a size"),
        ("volumes: [{source: a, target: /a, size: 1G, rank: free +}]", "^"),
        ("volumes: [{source: a, target: /a, size: 1G}, 'a:/b']", "mounted twice"),
        ("volumes: [{source: a, target: /a, must_exist: true}]", "unknown key"),
        ("granted: []", "unknown key"),
    ],
)
def test_a_bad_service_key_is_refused(problems, keys, expected):
    [problem] = problems(f"services: [{{name: web, {keys}}}]")
    assert expected in problem


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pools: [{name: a, size: {min: {cpu: 2}, max: {cpu: 1}}}]", "min.cpu is above max.cpu"),
        ("pools: [{name: a, size: {default: {memory: 2}, max: {memory: 1}}}]", "default.memory"),
        ("pools: [{name: a, max_instances_per_host: 2001}]", "from 1 to 2000"),
        ("datastores: [{name: a, path: mnt, size: 1}]", "must be an absolute path"),
        ("datastores: [{name: a, path: /a, size: 1, hosts: []}]", "is empty"),
        ("datastores: [&a {name: a, path: /a, size: 1}, *a]", "a is already defined"),
        ("hosts: [{name: a, load: 2}]", "from 0 to 1"),
        ("hosts: [{name: a, devices: [{kind: a, count: 256}, {kind: b}]}]", "at most 256"),
        ("hosts: [{name: a, devices: [{kind: a, count: 2, path: /dev/a}]}]", "names one device"),
        ("hosts: [{name: a, devices: [{kind: a, id: x}, {kind: b, id: x}]}]", "have the id x"),
        (cluster_with_placement("devices: [gpu2]") + DISK, "a1 has no device gpu2"),
        (cluster_with_placement("devices: [gpu0]"), "volume data needs its datastore"),
        (cluster_with_placement("devices: [gpu0], claims: []"), "not the devices in `claims`"),
        (CLUSTER + DISK.replace("a1", "b"), "disks[0].host: there is no host b"),
    ],
)
def test_a_bad_inventory_is_refused(problems, text, expected):
    [problem] = problems(text)
    assert expected in problem


@pytest.mark.parametrize("fact", [*HOST_FACTS, "RUNNING_VMS", "labels.load"])
def test_a_datastores_hosts_may_not_depend_on_usage(read, problems, fact):
    text = f"datastores: [{{name: a, path: /a, size: 1, hosts: {fact} = 1}}]"
    if is_usage(fact):
        assert "changes as instances come and go" in problems(text)[0]
    else:
        assert read(text).datastores[0].hosts == f"{fact} = 1"


def test_a_list_of_hosts_selects_exactly_those(write):
    snapshot, _, _ = load_snapshot(
        write(
            "datastores: [{name: a, path: /a, size: 1, hosts: [in, b.example]}]\n"
            "hosts: [{name: b.example}, {name: c}, {name: in}]"
        )
    )
    chosen = Ledger(snapshot).disks.hosts_with(snapshot.datastores["a"])
    assert chosen.tolist() == [True, False, True]


def test_files_may_repeat_a_datastore_but_not_disagree_on_it(write):
    one, same, other = (
        write(f"datastores: [{{name: a, path: /a, size: {size}}}]", f"{n}.yaml")
        for n, size in enumerate((1, 1, 2))
    )
    merged, _ = load_definitions([one, same])
    assert (len(merged.datastores), merged.origins) == (1, {"datastore a": "0.yaml:1"})
    with pytest.raises(BadInput, match=r"2\.yaml:1: datastore a has other settings at 0\.yaml:1"):
        load_definitions([one, other])


def test_default_device_ids_skip_ids_that_are_in_use(write):
    text = "hosts: [{name: a, devices: [{kind: gpu, count: 2}, {kind: gpu, id: gpu1, model: T4}]}]"
    devices = load_snapshot(write(text))[0].hosts["a"].devices
    assert devices == (Device("gpu0", "gpu"), Device("gpu2", "gpu"), Device("gpu1", "gpu", "T4"))


def test_a_placement_that_lists_its_devices_gets_all_its_other_claims_too(write):
    listed, derived = (
        Ledger(load_snapshot(write(cluster_with_placement(keys) + DISK))[0]).assignments_on("a1")
        for keys in ("devices: [gpu0]", "index: 0")
    )
    [claims] = [set(assignment.claims) for assignment in listed]
    assert claims == {"port:80/tcp", "device:gpu0=500", "disk:data=nfs:/mnt/nfs"}
    assert [set(assignment.claims) for assignment in derived] == [claims]
