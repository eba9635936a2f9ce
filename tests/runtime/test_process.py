import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from serviced_sched.model.task import ConfigFile, Port, Task, Volume
from serviced_sched.runtime.interface import RuntimeDown, RuntimeFailure
from serviced_sched.runtime.process import ports
from serviced_sched.runtime.process.launch import launch_for
from tests.runtime.benches import FOR_EVER, OTHER, WEB, page_at
from tests.support.programs import free_port
from tests.support.waiting import until

WITH_A_CHILD = "sleep 600 & echo $PPID $$ $!; wait"
AGENT = """
import signal, sys
from pathlib import Path
from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import CopyRef
from serviced_sched.runtime.process.runtime import ProcessRuntime

cluster, host, folder, script = sys.argv[1:]
runtime = ProcessRuntime(cluster, host, "127.0.0.1", Path(folder))
runtime.start(CopyRef("shop.web", 0, 1), Task(command=script))
signal.pause()
"""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
root_only = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")


def printed_processes(bench):
    line = until(bench.log).splitlines()[0]
    return [psutil.Process(int(pid)) for pid in line.split()]


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def folder_of(bench, tmp_path):
    return tmp_path / "copies" / bench.cluster / bench.host / "shop.web.0.1"


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_process_outlives_its_agent_and_its_exit_is_recorded(as_process, tmp_path, ending):
    script = "echo up; until [ -e ../go ]; do sleep 0.05; done; echo later; exit 5"
    command = [sys.executable, "-c", AGENT, as_process.cluster, as_process.host, tmp_path, script]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as agent:
        try:
            until(lambda: (copy := as_process.seen()) and copy.state == "running")
        finally:
            os.killpg(agent.pid, ending)
            agent.terminate()  # in case the test run was started with SIGINT ignored
    assert as_process.seen().state == "running"
    (folder_of(as_process, tmp_path) / "go").touch()
    assert as_process.exited().exit_code == 5
    assert as_process.log() == "up\nlater\n"


def test_pause_resume_and_remove_reach_the_whole_group(as_process, tmp_path):
    as_process.run(WITH_A_CHILD)
    supervisor, *group = printed_processes(as_process)
    as_process.runtime.pause(WEB)
    until(lambda: all(p.status() == psutil.STATUS_STOPPED for p in group))
    as_process.runtime.resume(WEB)
    until(lambda: all(p.status() != psutil.STATUS_STOPPED for p in group))
    as_process.runtime.remove(WEB)
    until(lambda: not any(psutil.pid_exists(p.pid) for p in [supervisor, *group]))
    assert not folder_of(as_process, tmp_path).exists()


@linux_only
def test_nothing_survives_the_main_process_even_outside_its_group(as_process):
    output = as_process.output_of(
        "sleep 600 & echo $!; setsid sh -c 'echo $$; touch left; exec sleep 600' & "
        "until [ -e left ]; do sleep 0.05; done"
    )
    assert [psutil.pid_exists(int(pid)) for pid in output.split()] == [False, False]


def test_a_server_behind_a_shell_gets_its_grace(as_process, tmp_path):
    server = "trap 'sleep 0.3; touch $DONE; exit' TERM; echo ready; while :; do sleep 0.1; done"
    environment = {"SERVER": server, "DONE": str(tmp_path / "done")}
    as_process.run(command='sh -c "$SERVER"; true', environment=environment, stop_grace_period=60)
    as_process.printed("ready")
    as_process.runtime.remove(WEB)
    assert (tmp_path / "done").exists()


def test_a_process_whose_supervisor_was_killed_does_not_run_beside_its_successor(as_process):
    as_process.run(WITH_A_CHILD)
    supervisor, *group = printed_processes(as_process)
    supervisor.kill()
    lost = as_process.exited()
    assert lost.exit_code is None
    until(lambda: all(map(is_dead, group)))
    as_process.run(WITH_A_CHILD)
    assert as_process.seen().state == "running"
    assert as_process.seen().started_at > lost.started_at


def test_a_supervisor_that_is_told_to_end_stops_its_process(as_process):
    as_process.run(WITH_A_CHILD)
    printed_processes(as_process)[0].terminate()
    assert as_process.exited().exit_code == 128 + signal.SIGTERM


@pytest.mark.parametrize("since_boot", [-3600, 3], ids=["rebooted", "reused"])
def test_an_unrelated_process_with_a_recorded_process_id_is_left_alone(
    as_process, tmp_path, since_boot
):
    as_process.output_of("true")
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as unrelated:
        try:
            run = {"state": "running", "session": unrelated.pid, "group": unrelated.pid}
            run["started_at"] = psutil.boot_time() + since_boot
            (folder_of(as_process, tmp_path) / "run.json").write_text(json.dumps(run))
            as_process.exited()
            as_process.runtime.remove(WEB)
        finally:
            unrelated.terminate()
    assert unrelated.returncode == -signal.SIGTERM


def test_a_record_cut_short_by_a_power_failure_counts_as_an_exit(as_process, tmp_path):
    as_process.output_of("true")
    for name in "run.json", "launch.json":
        (folder_of(as_process, tmp_path) / name).write_bytes(b"")
    assert as_process.seen().state == "exited"
    as_process.run()
    assert as_process.seen().state == "running"


def test_the_environment_is_a_small_base_and_the_tasks_own(as_process, monkeypatch, tmp_path):
    monkeypatch.setenv("SERVICED_SCHED_TOKEN", "hush")
    monkeypatch.setenv("TZ", "Europe/Oslo")
    output = as_process.output_of(command=("env",), environment={"A": "b", "LANG": "C"})
    environment = dict(line.split("=", 1) for line in output.splitlines())
    assert environment == {
        name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ
    } | {
        "A": "b",
        "LANG": "C",
        "TZ": "Europe/Oslo",
        "SERVICED_SCHED_BIND": "127.0.0.1",
        "SERVICED_SCHED_DIR": str(folder_of(as_process, tmp_path) / "root"),
    }
    as_process.run(WITH_A_CHILD, OTHER)
    supervisor = psutil.Process(int(until(lambda: as_process.log(OTHER)).split()[0]))
    assert "SERVICED_SCHED_TOKEN" not in supervisor.environ()


def test_a_server_is_reached_on_the_port_that_it_was_given(as_process):
    as_process.run(
        command='exec "$PYTHON" -m http.server --bind $SERVICED_SCHED_BIND $PORT',
        environment={"PYTHON": sys.executable, "PORT": "1"},
        ports=(Port(80), Port(53), Port(53, protocol="udp")),
        configs=(ConfigFile("/index.html", "hello"),),
    )
    web, tcp, udp = as_process.seen().endpoints
    assert as_process.runtime.address(WEB, 80) == ("127.0.0.1", web.published)
    assert page_at("127.0.0.1", web.published) == "hello"
    assert tcp.published == udp.published == int(as_process.shell("echo $SERVICED_SCHED_PORT_53"))
    assert as_process.runtime.address(WEB, 9000) == ("127.0.0.1", 9000)


def test_a_dynamic_port_is_kept_over_restarts_while_it_is_free(as_process, monkeypatch):
    # The kernel might give a port of its own choosing to another test between two runs.
    bind = ports._try_binding
    monkeypatch.setattr(ports, "_try_binding", lambda port, n: bind(port, n or free_port()))

    def next_port():
        return int(as_process.output_of("echo $PORT", ports=(Port(80),)).split()[-1])

    first = next_port()
    assert next_port() == first
    with socket.create_server(("127.0.0.1", first)):
        assert next_port() != first


def test_a_dynamic_port_is_never_given_to_two_copies(as_process, monkeypatch):
    offers = iter([40001, 40001, 40002])
    monkeypatch.setattr(ports, "_try_binding", lambda _, number: number or next(offers))
    assert as_process.output_of("echo $PORT", ports=(Port(80),)) == "40001\n"
    as_process.runtime = as_process.new_runtime(host="neighbour")
    assert as_process.output_of("echo $PORT", ports=(Port(80),)) == "40002\n"


def test_a_fixed_port_that_is_in_use_is_a_failure(as_process):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(RuntimeFailure, match=f"port {port} is already in use"):
            as_process.run(ports=(Port(80, port),))


def test_logs_rotate_and_are_read_across_files(as_process, tmp_path):
    program = "for n in range(35_000): print(f'{n:999}')"
    lines = as_process.output_of(command=(sys.executable, "-c", program)).splitlines()
    sizes = [path.stat().st_size for path in folder_of(as_process, tmp_path).glob("*.log")]
    assert len(sizes) == 3
    assert max(sizes) < 10.1 * 1024**2
    assert [int(line) for line in lines[-20_000:]] == list(range(15_000, 35_000))
    assert as_process.log(tail=15_000).splitlines() == lines[-15_000:]


def test_a_last_line_without_a_newline_counts_in_the_tail(as_process):
    as_process.output_of(r"printf 'a\n\nb'")
    assert [as_process.log(tail=n) for n in (1, 2, 3, 4)] == ["b", "\nb", "a\n\nb", "a\n\nb"]


def test_targets_stay_beneath_the_root_and_removal_follows_no_link(as_process, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "file").write_text("bound ")
    output = as_process.output_of(
        "cat mnt/file up.conf; mkdir -p locked/in; chmod 0 locked",
        volumes=(Volume("bind", str(shared), "/mnt"),),
        configs=(ConfigFile("/../../up.conf", "inside"),),
    )
    assert output == "bound inside"
    as_process.runtime.remove(WEB)
    assert list(tmp_path.rglob("up.conf")) == []
    assert (shared / "file").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"volumes": (Volume("volume", "d", "/d"),), "configs": (ConfigFile("/d/f", ""),)},
            "target /d/f lies within /d",
        ),
        ({"volumes": (Volume("volume", "d", "/"),)}, "the root itself"),
        ({"working_dir": "/no/such"}, "working_dir /no/such is not a folder"),
        ({"stop_signal": "SIGNOPE"}, "SIGNOPE is not a signal"),
        ({"ports": (Port(80, 8001), Port(80, 8002))}, "published twice"),
        ({"command": ()}, "nothing to run"),
        ({"command": ("echo", "a\0b")}, "null byte"),
        ({"user": "0:no-such-group"}, "group no-such-group does not exist"),
    ],
)
def test_what_a_process_cannot_do_is_a_clear_failure(as_process, fields, message):
    with pytest.raises(RuntimeFailure, match=message):
        as_process.run(**fields)
    assert all(copy.state == "created" for copy in as_process.runtime.observe())


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="needs real-time signals")
def test_a_real_time_stop_signal_may_have_an_offset(tmp_path):
    def number(name):
        task = Task(command="true", stop_signal=name)
        return launch_for(task, None, tmp_path, (), "").stop_signal

    assert number("SIGRTMIN+3") == signal.SIGRTMIN + 3
    assert number("SIGRTMAX-1") == signal.SIGRTMAX - 1


@root_only
def test_root_runs_a_copy_and_its_commands_as_another_user(as_process):
    as_process.run(
        f"echo $(id -u) $(id -G) $(cat etc/key); {FOR_EVER}",
        user="4321:1234",
        configs=(ConfigFile("/etc/key", "mine", 0o600, uid=4321),),
    )
    assert until(as_process.log) == "4321 1234 mine\n"
    assert as_process.shell("id -u") == "4321\n"


def test_only_root_may_name_another_user(as_process, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    with pytest.raises(RuntimeFailure, match="only an agent that runs as root"):
        as_process.run(user="1234")
    assert as_process.output_of("echo fine", user="4321") == "fine\n"


def test_an_unreadable_folder_means_that_the_runtime_is_down(as_process, tmp_path):
    (tmp_path / "copies").touch()
    with pytest.raises(RuntimeDown, match="Not a directory"):
        as_process.runtime.observe()
    (tmp_path / "copies").unlink()
    assert as_process.runtime.observe() == []
