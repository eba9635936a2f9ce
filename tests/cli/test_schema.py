import re

import pytest
import yaml
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for

from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model.errors import BadInput
from tests.support.local import EXAMPLES, Machine
from tests.support.zenoss import write_zenoss_tree

PROJECT = EXAMPLES.parent
_BLOCK = re.compile(r"^```yaml\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Other blocks are a chart's values or an agent's settings.
_DEFINITIONS = re.compile(r"^services:\n +- ", re.MULTILINE)
PAGES = ("README.md", "docs/definitions.md", "docs/runtimes.md", "docs/hosts.md")


@pytest.fixture(scope="module")
def schema(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("schema")) as machine:
        return machine.run("schema").json


@pytest.fixture
def schema_errors(schema):
    validator = Draft202012Validator(schema)
    return lambda document: [f"{e.json_path}: {e.message}" for e in validator.iter_errors(document)]


def with_service(keys):
    return yaml.safe_load(f"services: [{{name: web, {keys}}}]")


def test_the_schema_is_valid_and_names_its_dialect(schema):
    assert validator_for(schema, default=None) is Draft202012Validator
    Draft202012Validator.check_schema(schema)


def test_no_definition_is_named_after_a_module(schema):
    """Pydantic does that when two entry classes have the same name."""
    assert [name for name in schema["$defs"] if "__" in name] == []


def test_every_default_in_the_schema_is_valid(schema):
    root = Draft202012Validator(schema)
    offered = [
        described
        for entry in (schema, *schema["$defs"].values())
        for described in entry["properties"].values()
        if "default" in described
    ]
    assert offered
    assert [
        each for each in offered if not root.evolve(schema=each).is_valid(each["default"])
    ] == []


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_the_schema_accepts_the_examples(schema_errors, path):
    assert schema_errors(yaml.safe_load(path.read_text())) == []


@pytest.mark.parametrize("page", PAGES)
def test_the_schema_accepts_the_manuals_examples(schema_errors, page):
    blocks = filter(_DEFINITIONS.search, _BLOCK.findall((PROJECT / page).read_text()))
    found = [schema_errors(yaml.safe_load(block)) for block in blocks]
    assert found
    assert not any(found), found


@pytest.mark.parametrize(
    "keys",
    [
        "ports: [80, '8080:80', '127.0.0.1::53/udp', {target: 80-82, published: 0, mode: host}]",
        "volumes: ['db:/data:ro', {source: db, target: /more, per_instance: true}]",
        "healthcheck: {http: 80, interval: 5s}",
        "healthcheck: {http: {port: 80, path: /up}, timeout: 1.5}",
        "healthcheck: {test: true}",
        "healthcheck: {test: [CMD, sleep, 1]}",
        "command: sleep 1, entrypoint: []",
        "environment: [A=1], labels: {a: 1, b: true}",
        "depends_on: [db]",
        "depends_on: {db: {condition: service_started}, cache: }",
        "instances: per-host, cpu: 500m, memory: 1.5G",
        "instances: 3, cpu: 0.5, memory: 1024, pool: 1",
        "oversubscribe: 'yes', init: false, pull_policy: if_not_present, stop_signal: 2",
        "configs: [{target: /a, content: text, mode: '0600'}]",
        "image: , instances: , ports: , launch: , depends_on: , init: , limits: {pids: }",
        "update_config: {parallelism: 0, order: start-first, delay: 5s}, min_available: 50%",
        "standby: true, movable: 'no', min_available: 2",
        "x-note: [any], limits: {x-why: {}}, ports: [{target: 80, x-for: web}]",
    ],
)
def test_the_schema_accepts_each_form_that_the_reader_does(schema_errors, keys):
    document = with_service(keys) | {"x-shared": {"cpu": 1}}
    parse_definitions(document)
    assert schema_errors(document) == []


@pytest.mark.parametrize(
    "document",
    [
        {"servises": []},
        {"services": {"web": {}}},
        {"services": [{"image": "nameless"}]},
        {"hosts": [{"name": "a", "reserve": {"cpus": 1}}]},
        with_service("memroy: 1G"),
        with_service("memory: "),
        with_service("ports: [{target: 80, publish: 80}]"),
        with_service("healthcheck: {http: {port: 80, pth: /}}"),
        with_service("depends_on: {db: {conditon: service_started}}"),
        with_service("launch: later"),
        with_service("init: maybe"),
        with_service("instances: -1"),
        with_service("min_available: 150%"),
        with_service("update_config: {order: first}"),
        {"settings": {"auto-rebalanse": True}},
        {"jobs": [{"kind": "repair"}]},
    ],
    ids=str,
)
def test_the_schema_rejects_what_the_reader_does(schema_errors, document):
    with pytest.raises(BadInput):
        parse_definitions(document)
    assert schema_errors(document)


def test_the_schema_accepts_a_snapshots_records(schema_errors):
    document = yaml.safe_load("""
        services: [{name: web, version: 2}]
        pools: [{name: p, redundancy: true, failure_domains: zone}]
        hosts: [{name: a1, state: cordoned}]
        settings: {auto-rebalance: true, rebalance_settle: 5m}
        history: [{name: web, version: 1}]
        jobs:
          - {kind: drain, host: a1}
          - id: 3
            kind: rebalance
            moves: [{service: web, index: 0, source: a1, serial: 1}]
            status: {state: running, skipped: {'0': gone}}
    """)
    parse_definitions(document)
    assert schema_errors(document) == []


def test_the_schema_accepts_a_live_snapshot(schema_errors, live, app):
    app.run(web={"instances": 2, "ports": [80], "volumes": ["data:/data"], "memory": "1M"})
    for snapshot in live.json("snapshot"), yaml.safe_load(live.run("snapshot").out):
        assert snapshot["placements"]
        assert schema_errors(snapshot) == []


def test_the_schema_accepts_a_converted_serviced_tree(schema_errors, machine):
    converted = machine.json("convert", write_zenoss_tree(machine.folder, "core:1", "sleep 1"))
    assert converted["services"]
    assert schema_errors(converted) == []
