import json
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.formats.native.write import definitions_document
from serviced_sched.formats.serviced.compiled_template import is_template
from serviced_sched.formats.serviced.read import read_template, read_tree
from serviced_sched.model.errors import BadInput
from serviced_sched.model.placeholders import for_instance
from tests.support.zenoss import ZENOSS_CORE, write_zenoss_tree

EVERY_FIELD = {
    "Name": "db (main)",
    "Command": "run {{.InstanceID}} {{.ID}} {{getContext . \"user\"}} '@{index}'",
    "ImageID": "shop/db:1.10",
    "RunAs": "db",
    "Context": {"user": "no"},
    "Instances": {"Min": 1, "Max": 3, "Default": 2},
    "RAMCommitment": "1G",
    "CPUCommitment": 7,
    "MemoryLimit": 2**31,
    "HostPolicy": "PREFER_SEPARATE",
    "Launch": "manual",
    "StartLevel": 1,
    "ChangeOptions": ["restartAllOnInstanceChanged"],
    "Environment": ["LEAD={{if eq .InstanceID 0}}yes{{end}}"],
    "ConfigFiles": {"/a": {"Filename": "/b", "Owner": "1:2", "Permissions": "4", "Content": "c"}},
    "Endpoints": [
        {"PortNumber": 22, "AddressConfig": {"Port": 22, "Protocol": "udp"}},
        {"Purpose": "export", "Application": "db", "PortTemplate": "{{plus 7000 .InstanceID}}"},
        {"Purpose": "import", "ApplicationTemplate": "d.*", "PortNumber": 80, "Protocol": "tcp"},
        {"Purpose": "import_all", "Application": "db", "VirtualAddress": "db{{.InstanceID}}:1"},
    ],
    "Volumes": [{"ResourcePath": "db/{{.InstanceID}}", "ContainerPath": "/c:d", "Type": "dfs"}],
    "HealthChecks": {"up": {"Script": "true", "Interval": 0.5, "Timeout": 2}},
    "Prereqs": [{"Name": "dns", "Script": "true"}],
}
TEMPLATE = {"ID": "", "Name": "Shop.core", "Services": [EVERY_FIELD]}
ODD_VALUES = [None, True, 0, -1, 1.5, 10**30, float("nan"), "", " ", "a b", "\ud800", [], [1], {}]


def assert_survives_conversion(definitions):
    converted = parse_definitions(json.loads(json.dumps(definitions_document(definitions))))
    assert replace(converted, origins=definitions.origins) == definitions


def paths_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths_in(value[key], (*path, key))


def test_every_field_survives_conversion_to_the_native_format():
    definitions, _ = read_template(TEMPLATE, Path("shop.json"))
    assert_survives_conversion(definitions)
    assert not is_template(definitions_document(definitions))


@pytest.mark.parametrize("odd", ODD_VALUES, ids=ascii)
def test_any_value_anywhere_is_either_converted_or_refused_with_its_place(odd):
    places = set()
    for *parents, key in filter(None, paths_in(TEMPLATE)):
        template = deepcopy(TEMPLATE)
        reduce(getitem, parents, template)[key] = odd
        try:
            definitions, _ = read_template(template, Path("shop.json"))
        except BadInput as refusal:
            places |= {problem.where for problem in refusal.problems}
        else:
            assert_survives_conversion(definitions)
    assert all(place.startswith("shop.json") for place in places)


@pytest.fixture(scope="module")
def zenoss_tree(tmp_path_factory):
    return write_zenoss_tree(tmp_path_factory.mktemp("tree"), "stand-in", "exec idle")


@pytest.mark.parametrize(
    ("total", "states"), [("runnable", ("running", "stopped")), ("auto_launch", ("running",))]
)
def test_zenoss_core_has_the_expected_totals(zenoss_tree, total, states):
    services = [s for s in read_tree(zenoss_tree)[0].services if s.state in states]
    assert ZENOSS_CORE["totals"][total] == {
        "services": len(services),
        "instances": sum(service.instances for service in services),
        "memory_bytes": sum(service.instances * service.memory for service in services),
        "cpu_commitment": sum(service.instances * service.cpu for service in services) / 10,
    }


def test_zenoss_core_keeps_its_levels_policies_and_addresses(zenoss_tree):
    definitions, _ = read_tree(zenoss_tree)
    for service, facts in zip(definitions.services, ZENOSS_CORE["services"], strict=True):
        assert definitions.origins[service.key].endswith(f"{facts['path']}/service.json")
        assert service.start_level == facts["start_level"]
        assert service.strategy == facts["host_policy"].lower().replace("_", "-")
        assert bool(service.task.ports) == facts["needs_address"]
    assert_survives_conversion(definitions)


def test_zenoss_core_is_read_with_its_own_names_and_a_short_warning(zenoss_tree):
    definitions, [warning] = read_tree(zenoss_tree)
    services = {service.key: service for service in definitions.services}
    assert {"Zenoss-core.Zenoss-core", "Zenoss-core.Metrics-MetricShipper"} < services.keys()
    assert not any(service.unexpanded for service in services.values())
    assert for_instance(services["Zenoss-core.Zope"].task, 0).command[-1] == (
        "echo 'Zope/0 of User Interface: 256 MB in production'; exec idle"
    )
    assert warning.splitlines()[1:] == [
        "  directories skipped as they have no service.json: Infrastructure/HDFS",
        "  no effect here: EmergencyShutdownLevel",
    ]
    files = len(list(zenoss_tree.rglob("service.json")))
    assert files == ZENOSS_CORE["totals"]["definitions"] + 3
