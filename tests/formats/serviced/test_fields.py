import subprocess

import pytest

from serviced_sched.model.errors import BadInput
from serviced_sched.model.mounts import volume_id
from serviced_sched.model.placeholders import for_instance
from serviced_sched.model.task import ConfigFile, Limits, Port, Volume, revision_of


def test_a_command_runs_in_a_shell_in_place_of_the_images_entrypoint(read_web):
    service, warning = read_web(Command="serve --as {{.Name}}{{.InstanceID}}", RunAs="www")
    task = for_instance(service.task, 2)
    assert (task.command, task.entrypoint) == (("/bin/sh", "-c", "serve --as web2"), ())
    assert (task.user, task.environment) == ("www", {"CONTROLPLANE_INSTANCE_ID": "2"})
    assert service.revision == revision_of(service.task)
    assert warning == ""


def test_a_definition_without_an_image_is_a_process(read_web):
    service, warning = read_web(ImageID="", MemoryLimit=2**30)
    assert (service.task.runtime, service.task.entrypoint) == ("process", None)
    assert service.task.limits is None
    assert "MemoryLimit without an ImageID" in warning


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"oversubscribe": True, "strategy": "", "state": "running", "cpu": 0, "memory": 0}),
        ({"CPUCommitment": 2}, {"cpu": 20}),
        ({"RAMCommitment": "256m"}, {"memory": 256 * 2**20}),
        ({"RAMCommitment": "1.5G"}, {"memory": 3 * 2**29}),
        ({"RAMCommitment": 268435456}, {"memory": 268435456}),
        ({"RAMCommitment": "", "Launch": None}, {"memory": 0, "launch": "auto"}),
        ({"Instances": {"min": 2}}, {"instances": 2, "min_instances": 2, "max_instances": None}),
        ({"Instances": {"Min": 1, "MAX": "5", "Default": 3}}, {"instances": 3, "max_instances": 5}),
        ({"Launch": " MANUAL "}, {"launch": "manual", "state": "stopped"}),
        ({"startlevel": 2}, {"start_level": 2}),
        ({"HostPolicy": "LEAST_COMMITTED"}, {"strategy": "balance"}),
        ({"HostPolicy": "PreferSeparate"}, {"strategy": "prefer-separate"}),
        ({"HostPolicy": "my-own"}, {"strategy": "my-own"}),
        (
            {"ChangeOptions": ["RESTARTALLONINSTANCEZERODOWN"] * 2},
            {"change_options": ("restartAllOnInstanceZeroDown",)},
        ),
    ],
)
def test_scheduling_fields_mean_what_they_do_in_serviced(read_web, fields, expected):
    service, warning = read_web(**fields)
    assert {name: getattr(service, name) for name in expected} == expected
    assert warning == ""


def test_a_service_without_a_count_has_no_instances_and_the_warning_says_so(read_web):
    service, warning = read_web(Instances=None)
    assert service.instances == 0
    assert "no instances, as Instances.Min is not set: web" in warning


@pytest.mark.parametrize(("limit", "limits"), [(2.0**30, Limits(memory=2**30)), (-1, None)])
def test_a_memory_limit_is_enforced(read_web, limit, limits):
    assert read_web(MemoryLimit=limit)[0].task.limits == limits


def test_an_address_config_is_a_fixed_published_port(read_web):
    service, warning = read_web(
        Endpoints=[
            {"PortNumber": 1162, "AddressConfig": {"Port": 162, "Protocol": "UDP"}},
            {"Protocol": "udp", "AddressConfig": {"Port": 514}},
            {"PortNumber": 3306, "AddressConfig": {"Port": 0, "Protocol": ""}},
        ]
    )
    assert service.task.ports == (Port(1162, 162, "udp"), Port(514, 514, "udp"))
    assert "Endpoints without a Purpose" in warning


def test_a_condition_may_surround_a_whole_environment_entry(read_web):
    service, _ = read_web(
        RAMCommitment="1G",
        Environment=[
            "OPTS=-Xmx{{bytesToMB .RAMCommitment}}m -Da=b",
            "{{ if eq .InstanceID 0 }}CREATE=1{{else }}CREATE=0{{ end }}",
            "{{if eq .InstanceID 1}}SECOND=yes{{end}}",
        ],
    )
    assert [for_instance(service.task, index).environment for index in (0, 1)] == [
        {"OPTS": "-Xmx1024m -Da=b", "CREATE": "1", "SECOND": "", "CONTROLPLANE_INSTANCE_ID": "0"},
        {
            "OPTS": "-Xmx1024m -Da=b",
            "CREATE": "0",
            "SECOND": "yes",
            "CONTROLPLANE_INSTANCE_ID": "1",
        },
    ]


def test_config_files_keep_their_mode_and_numeric_owner(read_web):
    service, warning = read_web(
        ConfigFiles={
            "id": {"FileName": "/etc/{{.Name}}.id", "Content": "{{plus 1 .InstanceID}}"},
            "/etc/key": {"Content": "k", "Owner": "1000:33", "Permissions": "660"},
            "/etc/run": {"Owner": "www:www", "Permissions": 755},
        }
    )
    assert for_instance(service.task, 1).configs == (
        ConfigFile("/etc/key", "k", 0o660, 1000, 33),
        ConfigFile("/etc/run", "", 0o755),
        ConfigFile("/etc/web.id", "2"),
    )
    assert "ConfigFiles.Owner by name" in warning


def test_a_shared_volume_becomes_local_and_ties_its_instance_to_a_host(read_web):
    service, warning = read_web(Volumes=[{"ResourcePath": "data", "ContainerPath": "/var/data/"}])
    assert service.task.volumes == (Volume("volume", "data", "/var/data"),)
    assert service.declares_data
    assert "tie an instance to its host: web" in warning


def test_a_tmp_volume_does_not_tie_its_instance_to_a_host(read_web):
    service, warning = read_web(Volumes=[{"Type": "tmp", "ContainerPath": "/scratch"}])
    assert (service.declares_data, warning) == (False, "")


def test_distinct_resource_paths_stay_distinct_volumes(read_web):
    paths = ["a/b", "a.b", "a-b", ".ssh", ""]
    volumes = [{"ResourcePath": path, "ContainerPath": f"/{n}"} for n, path in enumerate(paths)]
    assert len({volume.source for volume in read_web(Volumes=volumes)[0].task.volumes}) == 5


def test_a_volume_named_after_the_instance_is_per_instance(read_web):
    web, _ = read_web(Volumes=[{"ResourcePath": "db-{{.InstanceID}}", "ContainerPath": "/db"}])
    (volume,) = web.task.volumes
    sources = [volume_id(web.key, index, volume).default_location for index in (0, 1)]
    assert sources == ["db-0.0", "db-0.1"]


def test_several_health_checks_must_all_pass(read_web):
    service, _ = read_web(
        HealthChecks={
            "a": {"Script": "exit 0 # it's up", "Interval": 15.0, "Timeout": 60},
            "b": {"Script": "test '{{.InstanceID}}' = 1", "Interval": 5.0},
        }
    )
    checks = [for_instance(service.task, index).healthcheck for index in (0, 1)]
    assert [subprocess.run(check.test).returncode for check in checks] == [1, 0]
    assert (checks[0].interval, checks[0].timeout) == (5, 60)


def test_the_command_waits_for_its_prereqs(read_web, tmp_path):
    passes_next_time = "test -e tried || { touch tried; exit 1; }; echo 'prereq {{.InstanceID}}'"
    service, _ = read_web(
        Command='echo "it\'s running" $#; exit 7',
        Prereqs=[{"Name": "db", "Script": passes_next_time}, {"Name": "dns", "Script": "true"}],
    )
    command = for_instance(service.task, 3).command
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (7, "prereq 3\nit's running 0\n")


def test_only_unexpanded_forms_in_the_command_or_prereqs_block_applying(read_web):
    service, warning = read_web(
        Command="serve {{.ID}}",
        Prereqs=[{"Script": "ping {{.PoolID}}"}],
        Environment=["D={{.DeploymentID}}"],
    )
    assert service.unexpanded == ("{{.ID}}", "{{.PoolID}}")
    assert "{{.ID}} in web, {{.PoolID}} in web, {{.DeploymentID}} in web" in warning


def test_all_remarks_are_in_one_warning(read_web):
    _, warning = read_web(
        RAMComitment="1G",
        Zzz=1,
        launch="auto",
        Launch="manual",
        Privileged=True,
        Hostname="web",
        Snapshot={"Pause": "", "Resume": ""},
        Description="says nothing about what runs",
        **{"#####": "a comment"},
    )
    assert warning.splitlines() == [
        "shop.json:",
        '  misspelt keys, ignored: "RAMComitment" (did you mean RAMCommitment?) in '
        "shop.json: Services[0]",
        '  unknown keys, ignored: "Zzz" in shop.json: Services[0]',
        '  keys given twice, of which the last counts: "Launch" in shop.json: Services[0]',
        "  no effect here: Hostname, Privileged",
    ]


SAME_PORT = [{"PortNumber": port, "AddressConfig": {"Port": 80}} for port in (1, 2)]


@pytest.mark.parametrize(
    ("fields", "key", "advice"),
    [
        ({"Instances": {"Min": 3, "Max": 2}}, "Instances.Min", "raise Max"),
        ({"Instances": {"Min": 3, "Default": 2}}, "Instances.Default", "below Min"),
        ({"Instances": {"Max": 1, "Default": 2}}, "Instances.Default", "above Max"),
        ({"Instances": {"Min": -1}}, "Instances.Min", "whole number from 0"),
        ({"Instances": {"Min": True}}, "Instances.Min", "not true"),
        ({"Instances": 3}, "Instances", '{"Min": 1'),
        ({"RAMCommitment": "lots"}, "RAMCommitment", "512M"),
        ({"CPUCommitment": 0.5}, "CPUCommitment", "percent of one core"),
        ({"Launch": "manaul"}, "Launch", "did you mean manual?"),
        ({"Launch": "später"}, "Launch", '"später" is not known'),
        ({"Command": "\ud800"}, "Command", r'"\ud800" is not a character'),
        ({"Command": ["serve"]}, "Command", "text in quotes"),
        ({"Command": 'echo {{"\\u0000"}}'}, "Command", "remove it"),
        ({"Name": None}, "Name", "needs a name"),
        ({"ChangeOptions": ["sometimes"]}, "ChangeOptions[0]", "use restartAllOnInstanceChanged"),
        (
            {"ChangeOptions": ["restartAllOnInstanceChanged"], "HostPolicy": "REQUIRE_SEPARATE"},
            "ChangeOptions",
            "PREFER_SEPARATE",
        ),
        ({"Environment": {"A": "b"}}, "Environment", "a list"),
        ({"Environment": ["A"]}, "Environment[0]", "NAME=value"),
        ({"Environment": ["A{{.InstanceID}}=b"]}, "Environment[0]", "no InstanceID"),
        ({"Endpoints": SAME_PORT}, "Endpoints[1].AddressConfig.Port", "80/tcp"),
        ({"ConfigFiles": {"/a": {"Permissions": "rw"}}}, 'ConfigFiles["/a"].Permissions', "0644"),
        ({"ConfigFiles": {"/a": {}, "a": {"Content": "b"}}}, 'ConfigFiles["a"].Filename', "/a"),
        ({"Volumes": [{"ResourcePath": "data"}]}, "Volumes[0].ContainerPath", "a path"),
    ],
)
def test_a_bad_field_is_refused_with_its_place_and_the_fix(read_web, fields, key, advice):
    with pytest.raises(BadInput) as refusal:
        read_web(**fields)
    [problem] = refusal.value.problems
    assert problem.where == f"shop.json: Services[0].{key}"
    assert advice in problem.message


def test_the_native_formats_limits_are_reported_against_the_definition(read_web):
    with pytest.raises(BadInput) as refusal:
        read_web(MemoryLimit=512)
    [problem] = refusal.value.problems
    assert problem.where == "shop.json: Services[0], converted to web.limits.memory"
    assert "at least 6M" in problem.message
