"""What `bootstrap`, `join` and `leave` refuse. Each refusal names its fix, and changes nothing."""

import socket
import tempfile
import time

import pytest

from serviced_sched.cli.launch.addresses import choose_address
from serviced_sched.cli.launch.config import SettingSources, parse_settings, read_agent_config
from serviced_sched.cli.launch.joined import find_host_settings, remember_settings, use_identity
from serviced_sched.cli.setup.settings_file import with_settings
from serviced_sched.cli.setup.units import AGENT, render
from serviced_sched.model.errors import BadInput
from serviced_sched.security import tokens
from serviced_sched.security.identity_folder import Enrolment
from serviced_sched.security.join_token import Invitation, format_join_token
from tests.support.identities import Issuer
from tests.support.local import Machine
from tests.support.programs import free_port, free_ports
from tests.support.zookeeper import require_zookeeper


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine


@pytest.fixture
def refusal(machine):
    def refusal(*arguments, status=2, **options):
        before = set(machine.folder.rglob("*"))
        usual = {
            "--name": "a",
            "--runtime": "process",
            "--advertise": f"127.0.0.1:{free_port()}",
        }
        flags = [f"{flag}={value}" for flag, value in usual.items() if flag not in arguments]
        error = machine.run(*arguments, *flags, "--foreground", status=status, **options).err
        assert set(machine.folder.rglob("*")) == before
        return error

    return refusal


def token_for(machine, role="worker", life=3600):
    urls = (f"https://{machine.deaf_address}",)
    token = Invitation("ab" * 4, "cd" * 16, role, time.time() + life, ("ef" * 16,), urls)
    return format_join_token(token)


def test_a_missing_program_is_named_with_the_command_that_installs_it(refusal, monkeypatch):
    monkeypatch.setattr("serviced_sched.runtime.network.tools._SYSTEM_FOLDERS", ())
    monkeypatch.setattr("serviced_sched.cli.setup.prerequisites.find_tool", lambda _: None)
    flags = "--runtime", "docker", "--network", "vxlan", "--network-port", free_ports(3)
    error = refusal("bootstrap", *flags, PATH="/nowhere")
    assert "start Docker, or check DOCKER_HOST" in error
    command, _, packages = error.splitlines()[-1].partition(" --no-install-recommends ")
    assert command.endswith("apt-get install -y")
    assert {"default-jre-headless", "nftables", "wireguard-tools", "rsync"} <= set(packages.split())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--role", "worker"), "would make the host a scheduler"),
        (("--advertise", "0.0.0.0"), "give this host's own name or address"),
        (("--advertise", "192.0.2.1"), "not an address of this host"),
        (("--public-address", "two words"), "public-address"),
        (("--root", "/mine"), "is for an external ensemble"),
        (("--zookeeper", "192.0.2.1"), "without TLS and passwords"),
        (("--zookeeper", "192.0.2.1", "--zookeeper-port", "1"), "for the managed ZooKeeper"),
        (("--zookeeper-port", "70000"), "out of range"),
        (("--zookeeper-home", "."), "does not hold ZooKeeper"),
        (("--memory", "lots"), "--memory"),
        (("--log-level", "loud"), "--log-level"),
        (("--dns-upstream", "far"), "--dns-upstream"),
        (("--dns-listen", "far"), "--dns-listen"),
        (("--token-file", "missing"), "cannot be read"),
        (("--secret-key-file", "missing"), "cannot be read"),
    ],
)
def test_bootstrap_refuses_a_bad_setting(refusal, flags, expected):
    require_zookeeper()
    assert expected in refusal("bootstrap", *flags)


def test_bootstrap_refuses_a_port_that_is_in_use(refusal):
    require_zookeeper()
    first = free_ports(3)
    with socket.create_server(("127.0.0.1", first + 2)):
        assert f"port {first + 2}" in refusal("bootstrap", "--zookeeper-port", first)
        assert "in use" in refusal("bootstrap", "--advertise", f"127.0.0.1:{first + 2}")


def test_bootstrap_does_not_take_a_host_from_its_cluster(refusal, machine):
    require_zookeeper()
    machine.write("old/a.state", {"cluster": "c0ffee"})
    flags = "--zookeeper-port", free_ports(3), "--data-dir"
    assert "belongs to cluster c0ffee" in refusal("bootstrap", *flags, "old", status=1)
    Issuer().enrol(machine.folder / "joined", "a", "worker")
    assert "is a worker of a cluster" in refusal("bootstrap", *flags, "joined", status=1)


def test_join_refuses_a_bad_token_without_showing_it(refusal, machine):
    token = token_for(machine)
    assert "give the token" in refusal("join")
    assert "not a join token" in refusal("join", "")
    assert "not a join token" in refusal("join", "-", stdin="hello")
    assert "cannot be read" in refusal("join", "--join-token-file", "missing")
    assert "once" in refusal("join", token, "--join-token-file", "missing")
    assert "cut short" in (error := refusal("join", token[:-5]))
    assert token[10:30] not in error
    assert "expired" in refusal("join", token_for(machine, life=-60), status=3)
    (machine.folder / "wide.txt").write_text(token, "utf-16")
    assert "UTF-8" in refusal("join", "--join-token-file", "wide.txt")


def test_join_refuses_flags_that_contradict_the_token(refusal, machine):
    worker, scheduler = token_for(machine), token_for(machine, "scheduler")
    assert "the token is a worker's" in refusal("join", worker, "--role", "scheduler")
    assert "for schedulers" in refusal("join", worker, "--zookeeper-port", "5000")
    assert "would make the host a scheduler" in refusal("join", scheduler, "--role", "worker")


def test_join_names_the_schedulers_that_did_not_answer(machine):
    flags = "--runtime", "process", "--name", "a", "--listen", "127.0.0.1:0", "--foreground"
    error = machine.run("join", token_for(machine), *flags, status=3).err
    assert f"https://{machine.deaf_address} does not answer" in error


def test_leave_does_nothing_on_a_host_that_is_in_no_cluster(machine):
    assert "nothing was changed" in machine.run("leave", "--data-dir", "none", "--name", "a").out
    assert not (machine.folder / "none").exists()


def test_a_damaged_host_can_leave(machine):
    folder, _ = Issuer().enrol(machine.folder / "data", "a", "worker")
    for file in [*folder.path.iterdir(), machine.folder / "data/a.state"]:
        file.write_bytes(b"\xff")
    machine.run("leave", "--data-dir", "data", "--force")
    assert [path.name for path in (machine.folder / "data").iterdir()] == ["a.lock"]


def test_a_scheduler_whose_images_are_on_another_disk_can_leave(machine):
    Issuer().enrol(data := machine.folder / "data", "a", "scheduler")[0].secret_key_file.touch()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        (data / "blobs").symlink_to(disk)
        (data / "blobs/a/shop").mkdir(parents=True)
        machine.run("leave", "--data-dir", "data", "--name", "a", "--force")
        assert len(list(data.glob("blobs/a.left-*/a/shop"))) == 1
    assert len(list(data.glob("a.left-*/a.identity"))) == 1


def test_a_token_for_commands_does_not_become_the_administrators(tmp_path, monkeypatch):
    Issuer().enrol(tmp_path, "a", "scheduler")
    sources = SettingSources({"name": "a", "data_dir": str(tmp_path)}, None)
    use_identity(sources)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for token, expected in (tokens.new_secret("viewer"), ""), ("shared", "shared"):
            monkeypatch.setenv("SERVICED_SCHED_TOKEN", token)
            assert read_agent_config(sources, listener).token == expected


def test_a_command_beside_the_agent_finds_the_flags_that_it_ran_with(tmp_path):
    Issuer().enrol(tmp_path, "a", "worker")
    flags = {"name": "a", "data_dir": str(tmp_path), "runtime": ["process"], "label": ["k=x,y"]}
    use_identity(sources := SettingSources(flags, None))
    remember_settings(sources)
    assert find_host_settings(None, data_dir=str(tmp_path)).as_texts() == sources.as_texts()


@pytest.mark.parametrize(
    ("role", "expected"), [("worker", "127.0.0.1"), ("scheduler", "192.0.2.1")]
)
def test_only_a_worker_follows_its_host_to_a_new_address(tmp_path, role, expected):
    folder, _ = Issuer().enrol(tmp_path, "a", role)
    folder.save_enrolment(Enrolment(role, ("https://127.0.0.1:1",), addresses=("192.0.2.1",)))
    use_identity(sources := SettingSources({"name": "a", "data_dir": str(tmp_path)}, None))
    assert sources.as_texts()["listen"] == [f"{expected}:4980"]


def test_an_address_is_chosen_only_if_there_is_one():
    usual = {"lo": ["127.0.0.1"], "docker0": ["172.17.0.1"], "eth0": ["10.0.0.5"]}
    assert choose_address(usual) == "10.0.0.5"
    with pytest.raises(BadInput, match=r"--advertise ADDR; it has 10.0.0.5 \(eth0\)"):
        choose_address(usual | {"eth1": ["203.0.113.5"]})


@pytest.mark.parametrize(
    "text",
    [
        "# mine\npool: big\nlabels:\n  zone: a\n\n# the name\nname: old\n",
        "# mine\nlabel: {zone: a,\n  disk: ssd}\nname:\npool: big",
        "# mine\n  pool: big\n  name: old\n",
        '# mine\n{"pool": "big", "name": "old"}',
        "# mine\n---\npool: big\n...\n",
    ],
)
def test_new_settings_keep_the_rest_of_the_file(text):
    new = {"name": ["no"], "label": ["zone=b,c"], "role": ["scheduler", "worker"]}
    edited = with_settings(text, new)
    assert parse_settings(edited, "file") == new | {"pool": ["big"]}
    assert edited.startswith("# mine\n")
    assert with_settings(edited, new) == edited


def test_a_units_command_survives_awkward_paths():
    unit = render(AGENT, ["/my venv/100%/python", "$HOME"], {"DOCKER_HOST": 'a "b"'})
    assert 'ExecStart="/my venv/100%%/python" $$HOME agent --config' in unit
    assert 'Environment="DOCKER_HOST=a \\"b\\""' in unit
