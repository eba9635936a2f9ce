from pathlib import Path

import pytest

from serviced_sched.formats.serviced.read import read_template
from serviced_sched.model.errors import BadInput
from serviced_sched.model.imports import Import
from serviced_sched.model.task import Task
from tests.formats.serviced.test_round_trip import assert_survives_conversion


def definition(name, *endpoints, **fields):
    own = {"Name": name, "Command": "run", "ImageID": "shop:1", "Instances": {"Min": 1}}
    return own | {"Endpoints": list(endpoints)} | fields


def export(application, port, **fields):
    return {"Purpose": "export", "Application": application, "PortNumber": port} | fields


def import_of(application, purpose="import", **fields):
    return {"Purpose": purpose, "Application": application} | fields


def read(*nodes) -> tuple[Task, str]:
    """Returns the last service's task, and the warning."""
    definitions, warnings = read_template({"Name": "shop", "Services": list(nodes)}, Path("s.json"))
    assert_survives_conversion(definitions)
    return definitions.services[-1].task, "".join(warnings)


DB = definition("db", export("sql", 3306))
ZK = definition("zk", export("zk", 2181, PortTemplate="{{ plus .InstanceID 2181}}"))


@pytest.mark.parametrize(
    ("purpose", "fields", "port"),
    [
        ("import", {}, 3306),
        ("import", {"PortNumber": 13306}, 13306),
        ("import", {"PortNumber": 1, "PortTemplate": "{{plus .InstanceID 4000}}"}, 4000),
        ("import_all", {}, 3306),
        ("import_all", {"PortNumber": 13306}, "@{index+13306}"),
        ("import_all", {"PortNumber": 1, "PortTemplate": "{{plus .InstanceID 9}}"}, "@{index+9}"),
    ],
)
def test_the_local_port_is_the_template_or_the_number_or_the_exports(purpose, fields, port):
    task, warning = read(DB, definition("web", import_of("sql", purpose, **fields)))
    assert task.imports == (Import("db", port, 3306, each=purpose == "import_all"),)
    assert not warning


def test_an_export_may_have_a_port_for_each_instance():
    task, _ = read(ZK, definition("web", import_of("zk"), import_of("zk", "import_all")))
    assert task.imports == (
        Import("zk", 2181, "@{index+2181}"),
        Import("zk", "@{index+2181}", "@{index+2181}", each=True),
    )


@pytest.mark.parametrize(("purpose", "name"), [("import", "db1"), ("import_all", "db@{index+1}")])
def test_a_virtual_address_counts_the_exporters_instances(purpose, name):
    endpoint = import_of("sql", purpose, VirtualAddress="db{{ plus 1 .InstanceID }}:3306")
    task, _ = read(DB, definition("web", endpoint))
    assert task.imports[0].address == f"{name}:3306"


def test_a_pattern_imports_each_application_whose_whole_name_it_matches():
    exports = export("zodb_a", 1), export("zodb_b", 2, Protocol="UDP"), export("old_zodb_c", 3)
    task, _ = read(
        definition("db", *exports), definition("web", import_of("zodb_.*"), import_of("zodb"))
    )
    assert task.imports == (Import("db", 1, 1), Import("db", 2, 2, "udp"))


def test_application_names_are_templates_and_the_template_field_wins():
    redis = definition("redis", export("{{(parent .).Name}}_redis", 6379))
    importer = definition(
        "web", import_of("other", ApplicationTemplate="{{(parent .).Name}}_redis")
    )
    east = {"Name": "east", "Services": [redis]}
    task, _ = read(east, {"Name": "west", "Services": [redis, importer]})
    assert task.imports == (Import("west-redis", 6379, 6379),)


def test_the_exporters_of_one_application_share_a_port():
    task, warning = read(
        DB, definition("db2", export("sql", 3307)), definition("web", import_of("sql"))
    )
    assert task.imports == (Import("db", 3306, 3306), Import("db2", 3306, 3307))
    assert not warning


def test_two_applications_do_not_share_a_port():
    task, warning = read(
        DB, definition("db2", export("sql2", 3306)), definition("web", import_of("sql.*"))
    )
    assert task.imports == (Import("db", 3306, 3306),)
    assert "an earlier one has their port: sql2 in web" in warning


def test_an_application_may_depend_on_the_instance_at_either_end():
    count = {"Instances": {"Min": 1, "Max": 2}}
    shards = definition("db", export("shard{{.InstanceID}}", 3306), **count)
    task, _ = read(shards, definition("web", import_of("shard{{.InstanceID}}"), **count))
    assert task.imports == tuple(
        Import("db", 3306, 3306, instance=n, for_instance=n) for n in (0, 1)
    )


def test_only_an_importer_records_the_ports_that_it_exports():
    peers = ZK | {"Endpoints": [*ZK["Endpoints"], import_of("zk", "import_all")]}
    assert read(peers)[0].own_ports == ("@{index+2181}",)
    assert (
        read(ZK)[0] == read(definition("zk"))[0]
    )  # so its revision is what it was without imports


@pytest.mark.parametrize(
    ("endpoint", "note"),
    [
        (
            import_of("controlplane"),
            "imports that nothing in the tree exports: controlplane in web",
        ),
        (
            import_of("sql("),
            "not supported, ignored: Application in s.json: Services[1].Endpoints[0]",
        ),
        (import_of("(s*)*x"), "not supported, ignored: Application"),
        (import_of("[[:alpha:]]+"), "not supported, ignored: Application"),
        (import_of("{{.ID}}"), "left as typed: {{.ID}} in web"),
        (import_of(""), "Endpoints without an Application"),
    ],
)
def test_an_unmatched_import_is_named_in_the_warning(endpoint, note):
    task, warning = read(DB, definition("web", endpoint))
    assert not task.imports
    assert note in warning


@pytest.mark.parametrize(
    "field", [{"VirtualAddress": "db"}, {"VirtualAddress": "10.0.0.1:1"}, {"PortTemplate": "x"}]
)
def test_a_malformed_field_is_ignored_as_in_serviced(field):
    task, warning = read(DB, definition("web", import_of("sql", **field)))
    assert task.imports == (Import("db", 3306, 3306),)
    assert f"ignored: {next(iter(field))} in" in warning


def test_a_plain_process_imports_nothing():
    task, warning = read(DB, definition("web", import_of("sql"), ImageID=""))
    assert not task.imports
    assert "Endpoints without an ImageID" in warning


def test_a_misspelt_purpose_is_refused():
    with pytest.raises(BadInput, match="did you mean import_all"):
        read(DB, definition("web", import_of("sql", "import-all")))


def test_a_pattern_that_could_take_minutes_is_refused_before_it_runs():
    with pytest.raises(BadInput, match="steps to match all imports"):
        read(definition("db", export("a" * 200, 1)), definition("web", import_of(".*" * 8 + "b")))
