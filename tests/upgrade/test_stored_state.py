"""This version reads everything that version 0.1.0 has really stored."""

import json
import os
import subprocess
import sys

import pytest

from serviced_sched.cli import backups
from serviced_sched.model import format_1
from serviced_sched.store import layout
from tests.support.cluster import importing_from
from tests.support.local import Machine
from tests.support.waiting import until

NEEDS_FORMAT_2 = {
    "name": "new",
    "command": "true",
    "instances": 0,
    "volumes": [{"source": "/mnt/nfs", "target": "/media", "shared": True}],
}
# These classes have other names in the release. No class name is stored.
CURRENT_NAMES = {"Verdict": "HostRuling", "Verdicts": "HostRulings"}
# Prints the fields and the choices of every record that a command can store.
DESCRIBE_RECORDS = """
import json, msgspec
from serviced_sched.store.intents import Record
_, schemas = msgspec.json.schema_components(Record.__args__)
def words(schema):
    parts = [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]
    return [*schema.get("enum", ()), *(word for part in parts for word in words(part))]
print(json.dumps({
    name: {field: words(part) for field, part in schema.get("properties", {}).items()}
    for name, schema in schemas.items()
}))
"""


def test_the_table_of_format_1_matches_the_release(release):
    environment = os.environ | importing_from(release)
    printed = subprocess.check_output([sys.executable, "-c", DESCRIBE_RECORDS], env=environment)
    described = {CURRENT_NAMES.get(k, k): fields for k, fields in json.loads(printed).items()}
    del described["DiskPlace"]  # it is never stored
    assert described.keys() == format_1.FIELDS.keys()
    for kind, fields in described.items():
        if fields:  # the schema names no field of a record that is stored as an array
            assert fields.keys() == format_1.FIELDS[kind]
        for field, words in fields.items():
            assert set(words) == format_1.CHOICES.get(f"{kind}.{field}", set()), (kind, field)


def definitions(machine):
    def writer(name, volume):
        script = 'echo "$PW" >> data/rows; echo rows: $(cat data/rows); exec sleep 600'
        secrets = [{"source": "pw", "environment": "PW"}]
        checked = {"healthcheck": {"test": "test -s data/rows"}, "secrets": secrets}
        return {"name": name, "command": script, "volumes": [volume]} | checked

    services = [
        writer("named", "rows:/data"),
        writer("sized", {"source": "disk", "target": "/data", "size": "1M"}),
    ]
    datastores = [{"name": "local", "path": str(machine.folder / "datastore"), "size": "1G"}]
    return {"app": "shop", "datastores": datastores, "services": services}


def is_settled(machine):
    return all(row["settled"] for row in machine.client.services())


def listings(machine):
    client = machine.client
    places = {row["service"]: row["host"] for row in client.instances()}
    return places, machine.json("token", "list"), machine.json("grant", "list")[0]["quota"]


@pytest.mark.parametrize("way", ["folder", pytest.param("backup", marks=pytest.mark.full)])
def test_up_continues_from_the_releases_folder_or_backup(tmp_path, release, way):
    (tmp_path / "datastore").mkdir()
    with Machine(tmp_path) as machine:
        old = machine.up("--data-dir", "d", "--hosts", 2, **importing_from(release))
        assert machine.client.status()["version"] == "0.1.0"
        machine.client.set_secret("shop", "pw", "hunter")
        machine.client.set_grant("other", instances=3)
        machine.client.create_token("ci", "viewer")
        machine.client.apply(definitions(machine))
        until(lambda: is_settled(machine))
        before = listings(machine)
        (tmp_path / "backup").write_bytes(machine.client.backup())
        old.signal()

        records = backups.load_backup(str(tmp_path / "backup")).records
        machine.run("restore", "backup", "--data-dir", "restored")
        machine.run("backup", "again", "--data-dir", "restored")
        assert backups.load_backup(str(tmp_path / "again")).records == records | {
            layout.RESTORED: b"{}"
        }
        if way == "backup":
            for file in (tmp_path / "d").glob("store.sqlite*"):
                file.unlink()
            machine.run("restore", "backup", "--data-dir", "d")

        # Only format 2 can hold this, and `up` applies it before any agent runs.
        changed = definitions(machine)
        changed["services"].append(NEEDS_FORMAT_2)
        machine.up(machine.write("shop.json", changed), "--data-dir", "d")
        if way == "backup":
            machine.run("brake", "release")
        until(lambda: is_settled(machine))

        status = machine.client.status()
        assert (status["format"], status["corrupt"], listings(machine)) == (2, {}, before)
        for name in ("named", "sized"):
            assert machine.run("logs", name).out.split() == ["rows:", "***", "***"]
        assert [event["kind"] for event in machine.json("events")].count("upgrade") == 1
