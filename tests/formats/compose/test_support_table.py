"""The table of keys in docs/compose.md says what the reader does.

Set COMPOSE_SPEC to a checkout of github.com/compose-spec/compose-spec to check its schema too.
"""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from serviced_sched.formats.compose.service import IGNORED_KEYS, REFUSED_KEYS, SUPPORTED_KEYS
from serviced_sched.model.errors import BadInput

SPECIFICATION = os.environ.get("COMPOSE_SPEC")
MANUAL = Path(__file__).parents[3] / "docs" / "compose.md"
ROWS = re.findall(
    r"^\| (`.*?`) \| (yes|partly|ignored|needless|refused) \|", MANUAL.read_text(), re.M
)
SUPPORT = {key: support for keys, support in ROWS for key in re.findall(r"`(.*?)`", keys)}

OTHER_PARTS = {
    "volumes": {"data": None},
    "configs": {"motd": {"content": "hello"}},
    "secrets": {"key": {"external": True}},
}
# These values have an effect. Any other key is tested with the value 100.
VALUES = yaml.safe_load("""
{
  entrypoint: sh, environment: [A=1], env_file: pairs, label_file: pairs, working_dir: /app,
  stop_signal: INT, extends: base, profiles: [other], labels: [a=1], deploy.labels: [a=1],
  mac_address: "02:42:ac:11:00:02", extra_hosts: [a=10.0.0.1], annotations: [a=1],
  storage_opt: {size: 1G}, init: true, tty: true, stdin_open: true, privileged: true,
  read_only: true, oom_kill_disable: true, cap_add: [ALL], cap_drop: [ALL],
  device_cgroup_rules: ["c 1:3 r"], tmpfs: /run, sysctls: [a=1], ulimits: {nproc: 9}, uts: host,
  userns_mode: host, cgroup: host, pid: host, ipc: host, security_opt: [no-new-privileges],
  memswap_limit: -1, blkio_config: {weight: 300}, mem_limit: 1g, gpus: all, devices: [/dev/fuse],
  deploy.resources.limits: {pids: 9}, deploy.resources.reservations: {cpus: 1},
  deploy.resources.reservations.devices: [{capabilities: [gpu]}], logging: {driver: none},
  deploy.resources.reservations.generic_resources: [{discrete_resource_spec: {kind: a, value: 1}}],
  post_start: [{command: id}], pre_stop: [{command: id}], configs: [motd], secrets: [key],
  volumes: ["data:/data"], healthcheck: {test: id}, depends_on: [base], links: [base],
  restart: "no", deploy.restart_policy: {delay: 9s}, deploy.mode: global,
  deploy.update_config: {delay: 9s}, deploy.rollback_config: {delay: 9s},
  deploy.placement: {max_replicas_per_node: 1}, pull_policy: never, pull_refresh_after: 1d,
  ports: [80], dns: 10.0.0.2, network_mode: none, networks: {default: {aliases: [www]}},
  deploy.endpoint_mode: dnsrr, volumes_from: [base], build: .,
}
""")
NEEDED_WITH = {"pull_refresh_after": {"pull_policy": "refresh"}}


def load_web(shop, keys):
    """Always includes `deploy`, because its presence alone changes the restart policy."""
    services = {"web": {"image": "web", "deploy": {}} | keys, "base": {"image": "a", "user": "b"}}
    shop.write({"compose.yaml": json.dumps({"services": services} | OTHER_PARTS), "pairs": "A=1"})
    return shop.load().get("web"), [b.recipe for b in shop.definitions.local.builds.values()]


def test_the_table_lists_the_keys_that_the_reader_knows():
    assert {key.partition(".")[0] for key in SUPPORT} == {
        *SUPPORTED_KEYS.split(),
        *IGNORED_KEYS.split(),
        *REFUSED_KEYS,
    }


@pytest.mark.parametrize("key", SUPPORT)
def test_a_key_does_what_its_row_says(shop, key):
    plain, keys = load_web(shop, {}), VALUES.get(key, 100)
    for step in reversed(key.split(".")):
        keys = {step: keys}
    keys |= NEEDED_WITH.get(key, {})
    if SUPPORT[key] == "refused":
        with pytest.raises(BadInput, match=rf"services\.web\.{key}: .*; "):
            load_web(shop, keys)
    elif SUPPORT[key] == "ignored":
        assert load_web(shop, keys) == plain
        assert f"{key} (web)" in shop.warning
    elif SUPPORT[key] == "needless":
        assert load_web(shop, keys) == plain
        assert shop.warning == ""
    else:
        assert load_web(shop, keys) != plain
        assert "no effect" not in shop.warning


def documents(schema, definitions):
    """Yields the path of each key at any depth, and a document that has only that key."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for choice in (*schema.get("oneOf", ()), *schema.get("anyOf", ())):
        yield from documents(choice, definitions)
    if "items" in schema:
        yield from ((path, [value]) for path, value in documents(schema["items"], definitions))
    for pattern, inner in schema.get("patternProperties", {}).items():
        if pattern != "^x-":
            yield from ((path, {"web": value}) for path, value in documents(inner, definitions))
    for key, inner in schema.get("properties", {}).items():
        yield (key,), {key: "1"}
        yield from (((key, *path), {key: value}) for path, value in documents(inner, definitions))


def test_no_key_of_the_specification_is_unknown(shop):
    if not SPECIFICATION:
        pytest.skip("COMPOSE_SPEC does not name a checkout of compose-spec/compose-spec")
    schema = json.loads(Path(SPECIFICATION, "schema", "compose-spec.json").read_text())
    definitions = schema.get("$defs") or schema["definitions"]
    for path, keys in documents(definitions["service"], definitions):
        dotted = ".".join(path)
        assert any(f"{dotted}.".startswith(f"{k}.") or k.startswith(f"{dotted}.") for k in SUPPORT)
        try:
            load_web(shop, keys)
        except BadInput as refusal:
            assert "unknown key" not in str(refusal), dotted  # noqa: PT017 (most are accepted)
