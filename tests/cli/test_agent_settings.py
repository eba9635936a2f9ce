import os
import socket

import pytest

from serviced_sched.cli.launch.config import SettingSources, read_agent_config, read_ensemble
from serviced_sched.model.devices import Device
from serviced_sched.model.errors import BadInput


@pytest.fixture
def read(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SERVICED_SCHED_")]:
        monkeypatch.delenv(name)

    def read(file="", env=None, **flags):
        for name, value in (env or {"TOKEN": "secret"}).items():
            monkeypatch.setenv(f"SERVICED_SCHED_{name}", value)
        (tmp_path / "agent.yaml").write_text(file)
        return read_agent_config(SettingSources(flags, tmp_path / "agent.yaml"), listener)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield read


def test_the_defaults_are_both_roles_on_docker(read):
    settings = read(name="a")
    assert (settings.roles, settings.runtimes) == (("scheduler", "worker"), ("docker",))
    assert (settings.session_timeout, settings.pool, settings.cpu) == (10, "default", None)
    assert settings.url.startswith("http://127.0.0.1:")


def test_flags_override_the_environment_which_overrides_the_file(read):
    file = "name: file\npool: file\ncores: 3\nrole: worker\nlabels: {from: file}"
    env = {"NAME": "env", "POOL": "env", "LABEL": "a=1,b=2"}
    settings = read(file, env, name="flag")
    assert (settings.name, settings.pool, settings.cpu) == ("flag", "env", 3000)
    assert settings.labels == {"a": "1", "b": "2"}


def test_the_token_follows_the_same_order(read, tmp_path):
    (tmp_path / "filed").write_text("from-file\n")
    (tmp_path / "flagged").write_text("from-flag")
    file = "name: a\ntoken-file: filed"
    assert read(file, {"POOL": "p"}).token == "from-file"
    assert read(file, {"TOKEN": "from-env"}).token == "from-env"
    named = {"TOKEN_FILE": str(tmp_path / "flagged")}
    assert read(file, named | {"TOKEN": ""}).token == "from-flag"
    assert read(file, named | {"TOKEN": "from-env"}).token == "from-env"
    assert read(file, token_file=str(tmp_path / "flagged")).token == "from-flag"


def test_the_file_takes_lists_and_maps_and_keeps_values_as_typed(read, tmp_path):
    settings = read(
        "name: a\nruntimes: [process, Docker]\nsession-timeout: 1m\ndata_dir: state\n"
        "advertise: '[::1]:81'\nlabels: {country: no, version: 1.10, options: 'a=1,b=2'}"
    )
    assert (settings.runtimes, settings.session_timeout) == (("docker", "process"), 60)
    assert (settings.url, settings.data_dir) == ("http://[::1]:81", tmp_path / "state")
    assert settings.labels == {"country": "no", "version": "1.10", "options": "a=1,b=2"}


def test_named_resources_come_from_flags_the_environment_or_the_file(read):
    found = [
        read(name="a", resource=["licences=4", "bandwidth=0"]),
        read("name: a\nresources: {licences: 4, bandwidth: 0}"),
        read(env={"RESOURCE": "licences=4, bandwidth=0"}, name="a"),
    ]
    assert [each.measure_host().resources for each in found] == [
        {"licences": 4, "bandwidth": 0}
    ] * 3


def test_only_a_scheduler_needs_the_token(read):
    assert read(env={"ROLE": "worker"}, name="a").token == ""
    with pytest.raises(BadInput, match="a scheduler needs"):
        read(env={"ROLE": "scheduler"}, name="a")


def test_the_ensemble_may_be_a_list(read, tmp_path):
    (file := tmp_path / "zk.yaml").write_text("zookeeper: [zk1:2181, zk2:2181]\nroot: /mine")
    assert read_ensemble(SettingSources({}, file)) == ("zk1:2181,zk2:2181", "/mine")


@pytest.fixture
def refusal(machine, monkeypatch):
    """Returns the error of an agent whose settings are valid, except for the given ones."""
    monkeypatch.setattr("serviced_sched.cli.launch.run.watch_stop_signals", lambda: None)
    monkeypatch.setattr(
        "serviced_sched.cli.launch.run.start_logging", lambda _: pytest.fail("it ran")
    )
    good = {"zookeeper": machine.deaf_address, "listen": "127.0.0.1:0", "name": "a"}

    def refusal(*flags, file=None, **env):
        machine.write("agent.yaml", good | (file or {}))
        by_file = "token-file" in (file or {}) or "SERVICED_SCHED_TOKEN_FILE" in env
        env["SERVICED_SCHED_TOKEN"] = None if by_file else "secret"
        return machine.run("agent", "--config", "agent.yaml", *flags, status=2, **env).err

    return refusal


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("zookeeper", "zk1:port"),
        ("root", "no-slash"),
        ("name", "two words"),
        ("name", " "),
        ("role", "boss"),
        ("runtime", "docker,podman"),
        ("listen", "4980"),
        ("listen", "127.0.0.1"),
        ("listen", "127.0.0.1:70000"),
        ("advertise", "http://a:1"),
        ("advertise", "0.0.0.0"),
        ("advertise", "a b"),
        ("publish", "everywhere"),
        ("token-file", "missing"),
        ("data-dir", " "),
        ("session-timeout", "0"),
        ("pool", "a/b"),
        ("label", "zone"),
        ("label", "zone=a,zone=b"),
        ("resource", "licences"),
        ("resource", "licences=0.5"),
        ("resource", "licences=1,licences=2"),
        ("resource", "memory=1"),
        ("cores", "-1"),
        ("memory", "1.5"),
        ("reserve-cpu", "half"),
        ("reserve-memory", "some"),
        ("min-free-memory", "10%"),
        ("min-free-disk", "-1G"),
    ],
)
def test_the_error_for_a_bad_setting_names_its_flag_variable_or_line(refusal, setting, value):
    variable = f"SERVICED_SCHED_{setting.upper().replace('-', '_')}"
    assert refusal(f"--{setting}={value}").startswith(f"error: --{setting}: ")
    assert refusal(**{variable: value}).startswith(f"error: {variable}: ")
    in_file = refusal(file={setting: value})
    assert in_file.startswith("error: agent.yaml:")
    assert f": {setting}: " in in_file


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ({"memroy": "1G"}, "agent.yaml:5: memroy: no such setting; did you mean memory?"),
        ({"pool": ["a", "b"]}, "agent.yaml:5: pool: give it one plain value"),
        ({"labels": {"a": {"b": "c"}}}, "agent.yaml:5: labels: give it plain values"),
        ({"role": "worker", "roles": "worker"}, "agent.yaml:6: roles: this setting is given twice"),
        ({"zookeeper": None}, "name the ensemble with --zookeeper"),
    ],
)
def test_a_bad_settings_file_is_refused(refusal, file, message):
    assert message in refusal(file=file)


def test_labels_that_would_not_fit_the_store_are_refused(read):
    with pytest.raises(BadInput, match="this host's record: is over the limit of 128K"):
        read(name="a", label=[f"k{n}={'v' * 60}" for n in range(3000)])


def test_an_address_in_use_is_refused(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        error = refusal("--listen", address)
        assert f"--listen: cannot listen on {address}: Address already in use; stop what" in error


def test_devices_are_the_same_from_flags_the_environment_and_the_file(read):
    flags = ["kind=gpu,model=T4, 16G,count=2", "kind=fpga, path=/dev/fpga0"]
    file = "devices: [{kind: gpu, model: 'T4, 16G', count: 2}, {kind: fpga, path: /dev/fpga0}]"
    expected = (
        Device("gpu0", "gpu", "T4, 16G"),
        Device("gpu1", "gpu", "T4, 16G"),
        Device("fpga0", "fpga", path="/dev/fpga0"),
    )
    assert read(name="a", device=flags).measure_host().devices == expected
    assert read(file, name="a").devices == expected
    assert read(env={"DEVICE": ";".join(flags)}, name="a").devices == expected


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("gpu", "write it like kind=gpu"),
        ("model=T4", "kind: is missing"),
        ("kind=gpu,modle=T4", "did you mean model"),
        ("kind=gpu,kind=fpga", "given two values"),
        ("kind=gpu,id=a;kind=gpu,id=a", "two devices have the id a"),
    ],
)
def test_a_bad_device_is_refused(read, device, expected):
    with pytest.raises(BadInput, match=f"^--device: .*{expected}"):
        read(name="a", device=[device])


def test_the_burst_flag_overrides_the_file_either_way(read):
    assert not read(name="a").burst
    assert read("burst: yes", name="a").measure_host().burst
    assert read("burst: no", name="a", burst=True).burst
    assert not read("burst: yes", name="a", burst=False).burst
