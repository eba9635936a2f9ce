"""The contract of every runtime. The fake runs no programs, so only `TestLifecycle` covers it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from serviced_sched.model.report import Endpoint
from serviced_sched.model.task import ConfigFile, Port, Volume
from serviced_sched.runtime.interface import CopyRef, RuntimeFailure
from tests.runtime.benches import FOR_EVER, OTHER, WEB
from tests.support.programs import free_port
from tests.support.waiting import until

# Mount targets are below this: the root in a container, and the copy's folder for a process.
ROOT = "$SERVICED_SCHED_DIR"


class TestLifecycle:
    def test_a_copy_runs_once_from_start_to_removal(self, bench):
        assert bench.runtime.observe() == []
        before = time.time()
        bench.run()
        (copy,) = bench.runtime.observe()
        assert (copy.ref, copy.state, copy.exit_code) == (WEB, "running", None)
        assert before - 1 <= copy.started_at <= time.time() + 1

        bench.run()
        assert bench.runtime.observe() == [copy]
        assert bench.new_runtime().observe() == [copy]

        bench.new_runtime().remove(WEB)
        assert bench.runtime.observe() == []

    def test_an_exited_copy_starts_again_with_its_id_and_log(self, bench):
        task = bench.exiting(3, "goodbye")
        bench.start(task)
        first = bench.exited()
        assert (first.exit_code, first.oom_killed) == (3, False)
        assert first.finished_at is not None

        bench.start(task)
        assert b"goodbye" in b"".join(bench.runtime.logs(WEB, None, follow=True))
        second = bench.exited()
        assert second.id == first.id
        assert second.started_at > first.started_at
        assert bench.log() == "goodbye\n" * 2
        assert [bench.log(tail=n).count("\n") for n in (0, 1, 5)] == [0, 1, 2]

        bench.runtime.pause(WEB)
        assert bench.seen() == second
        with pytest.raises(RuntimeFailure, match="not running"):
            bench.runtime.execute(WEB, ("true",), 5)
        with pytest.raises(RuntimeFailure, match="not running"):
            bench.runtime.address(WEB, 80)

    def test_pausing_and_resuming_can_be_repeated(self, bench):
        bench.run()
        running = bench.seen()
        bench.runtime.pause(WEB)
        bench.runtime.pause(WEB)
        bench.run()
        assert bench.seen() == running._replace(state="paused")
        with pytest.raises(RuntimeFailure, match="not running"):
            bench.runtime.execute(WEB, ("true",), 5)

        bench.runtime.resume(WEB)
        bench.runtime.resume(WEB)
        assert bench.seen() == running
        assert bench.runtime.execute(WEB, ("true",), 60) == (0, "")

    def test_only_removal_succeeds_on_a_copy_that_does_not_exist(self, bench):
        runtime = bench.runtime
        runtime.remove(WEB)
        for call in (
            lambda: runtime.pause(WEB),
            lambda: runtime.resume(WEB),
            lambda: runtime.execute(WEB, ("true",), 5),
            lambda: runtime.address(WEB, 80),
            lambda: list(runtime.logs(WEB, None, follow=False)),
        ):
            with pytest.raises(RuntimeFailure, match=r"shop\.web/0 does not exist"):
                call()

    def test_two_copies_can_share_a_slot(self, bench):
        successor = WEB._replace(serial=2)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda ref: bench.run(ref=ref), [WEB, successor]))
        assert bench.seen(WEB).id != bench.seen(successor).id
        bench.runtime.remove(WEB)
        assert [(c.ref, c.state) for c in bench.runtime.observe()] == [(successor, "running")]

    def test_each_port_has_one_endpoint(self, bench):
        fixed = free_port()
        bench.run(ports=(Port(53, None, "udp", "127.0.0.1"), Port(80, fixed, "tcp", "127.0.0.1")))
        udp, tcp = bench.seen().endpoints
        assert tcp == Endpoint(80, fixed, "tcp", "127.0.0.1")
        assert (udp.target, udp.protocol, udp.published > 1023) == (53, "udp", True)

    def test_following_a_silent_log_yields_heartbeats_until_the_run_ends(self, bench):
        bench.run()
        chunks = bench.runtime.logs(WEB, None, follow=True)
        assert [next(chunks), next(chunks)] == [b"", b""]
        bench.runtime.remove(WEB)
        assert b"".join(chunks) == b""


class TestPrograms:
    def test_other_hosts_and_clusters_neither_see_nor_touch_a_copy(self, real):
        real.run()
        strangers = real.new_runtime(host="other"), real.new_runtime(cluster=real.cluster[::-1])
        for stranger in strangers:
            assert stranger.observe() == []
            stranger.remove(WEB)
        assert real.seen().state == "running"

    def test_environment_and_folder_reach_the_program_and_its_commands(self, real):
        script = 'echo "$GREETING"; echo "$PWD" >&2'
        real.run(f"{script}; {FOR_EVER}", environment={"GREETING": "é $x 'q'"}, working_dir="/etc")
        expected = ["/etc", "é $x 'q'"]
        until(lambda: sorted(real.log().splitlines()) == expected)
        assert sorted(real.shell(script).splitlines()) == expected

    def test_the_entrypoint_comes_before_the_command(self, real):
        assert real.output_of(entrypoint=("echo", "a  b"), command="'c  d' e") == "a  b c  d e\n"

    def test_death_by_signal_is_128_plus_its_number(self, real):
        real.run("kill -9 $$")
        assert real.exited().exit_code == 137

    def test_a_missing_program_exits_127_and_says_so(self, real):
        assert "no-such-program" in real.output_of(command=("no-such-program",))
        assert real.seen().exit_code == 127

    def test_a_plain_command_stops_without_using_its_grace(self, real):
        real.run(f"echo ready; {FOR_EVER}", stop_grace_period=100)
        real.printed("ready")  # a signal is lost on a container's init that has yet to start
        began = time.monotonic()
        real.runtime.remove(WEB)
        assert time.monotonic() - began < 50

    def test_a_paused_copy_gets_its_own_stop_signal_from_a_new_runtime(self, real, tmp_path):
        (outbox := tmp_path / "outbox").mkdir()
        real.run(
            f"trap 'echo USR1 > {ROOT}/out/got; exit' USR1; echo ready; "
            "while :; do sleep 0.1; done",
            stop_signal="SIGUSR1",
            stop_grace_period=60,
            volumes=(Volume("bind", str(outbox), "/out"),),
        )
        real.printed("ready")
        real.runtime.pause(WEB)
        real.new_runtime().remove(WEB)
        assert (outbox / "got").read_text() == "USR1\n"

    def test_a_copy_that_ignores_the_signal_is_killed_after_its_grace(self, real):
        real.run(f"trap '' TERM; echo ready; {FOR_EVER}", stop_grace_period=1)
        real.printed("ready")
        began = time.monotonic()
        real.runtime.remove(WEB)
        assert time.monotonic() - began >= 1
        assert real.runtime.observe() == []

    def test_config_files_are_written_once_with_their_mode(self, real):
        config = ConfigFile("/new/folder/app.conf", "naïve\r\n$x\n", mode=0o640)
        path = ROOT + config.target
        script = f"ls -l {path} | cut -c1-10; cat {path}; echo edited > {path}"
        for _ in range(2):
            real.run(script, configs=(config,))
            real.exited()
        assert real.log() == f"-rw-r-----\n{config.content}-rw-r-----\nedited\n"

    def test_a_named_volume_outlives_its_copy_and_stays_in_its_app(self, real):
        volumes = (Volume("volume", "data", "/var/data"),)
        script = f"echo run >> {ROOT}/var/data/runs; cat {ROOT}/var/data/runs"
        assert real.output_of(script, volumes=volumes) == "run\n"
        real.runtime.remove(WEB)
        assert real.output_of(script, OTHER, volumes=volumes) == "run\nrun\n"
        assert real.output_of(script, CopyRef("blog.web", 0, 3), volumes=volumes) == "run\n"

    def test_a_missing_bind_source_is_named_and_not_created(self, real, tmp_path):
        source = tmp_path / "absent"
        with pytest.raises(RuntimeFailure, match=f"{source}"):
            real.run(volumes=(Volume("bind", str(source), "/in"),))
        assert not source.exists()

    def test_an_unknown_user_is_named(self, real):
        with pytest.raises(RuntimeFailure, match="user no-such-user"):
            real.run(user="no-such-user")

    def test_a_command_gives_its_exit_code_and_the_end_of_its_output(self, real):
        real.run()
        code, output = real.runtime.execute(WEB, ("sh", "-c", "seq 20000; exit 7"), 60)
        assert code == 7
        assert output.endswith("19999\n20000\n")
        assert len(output) <= 4096

        code, output = real.runtime.execute(WEB, ("no-such-program",), 60)
        assert code in (126, 127)
        assert "no-such-program" in output

    def test_a_command_that_times_out_is_killed_with_its_children(self, real):
        real.run()
        script = f"sleep 600 & echo $! > {ROOT}/child; while :; do echo busy; sleep 0.1; done"

        def overran_with_a_child():
            code, output = real.runtime.execute(WEB, ("sh", "-c", script), 0.5)
            assert code == 124
            return "busy" in output and output.endswith("timed out after 0.5s")

        until(overran_with_a_child)
        until(lambda: real.shell(f"! grep -qs sleep /proc/$(cat {ROOT}/child)/cmdline") == "")

    def test_a_followed_log_shows_new_output_and_can_be_closed(self, real):
        real.run(f"echo old; until [ -e {ROOT}/go ]; do sleep 0.1; done; echo new; {FOR_EVER}")
        real.printed("old")
        chunks = real.runtime.logs(WEB, 1, follow=True)
        assert next(filter(None, chunks)) == b"old\n"
        real.shell(f"touch {ROOT}/go")
        assert next(filter(None, chunks)) == b"new\n"
        chunks.close()
        until(lambda: all(thread.name != "docker-stream" for thread in threading.enumerate()))
