"""`exec`, through a joined worker and a scheduler, on both runtimes."""

import asyncio
import io
import os
import random
import secrets
import signal
import subprocess
import time

import pytest

from serviced_sched.client import BadInput, Blocked, NotFound
from serviced_sched.runtime.docker import console
from tests.support.waiting import until

MIB = 1024**2


def shell(script):
    return "exec", "web", "--", "sh", "-c", script


def unique_sleep():
    """Returns a command whose command line no other process has."""
    return f"sleep 600.{secrets.randbelow(10**9)}"


def test_it_passes_bytes_unchanged_keeps_the_streams_apart_and_exits_as_the_command_does(site):
    data = random.Random(1).randbytes(3 * MIB) + b"\r\n\x04\x03"
    assert site.run(*shell("cat; echo problem >&2; exit 7"), input=data) == (7, data, b"problem\n")


def test_it_has_the_instances_variables_and_secrets(site):
    script = ["sh", "-c", "echo $SERVICED_SCHED_INDEX $COLOUR $KEY"]
    assert site.admin.exec("web", script) == (0, b"0 red open-sesame\n", b"")
    changed = site.admin.exec("shop.web", script, index=1, environment={"COLOUR": "blue"})
    assert changed.stdout == b"1 blue open-sesame\n"


def test_the_client_takes_files_and_works_within_an_event_loop(site):
    async def call():
        return site.admin.exec("web", ["tr", "a", "b"], stdin=io.BytesIO(b"aha"), stdout=file)

    file = io.BytesIO()
    assert asyncio.run(call()) == (0, b"", b"")
    assert file.getvalue() == b"bhb"


def test_a_command_that_cannot_start_says_so_on_stderr_only(site):
    result = site.admin.exec("web", ["no-such-program"])
    assert result.exit_code in (126, 127)
    assert (result.stdout, b"no-such-program" in result.stderr) == (b"", True)


def test_a_command_that_a_signal_ends_gives_the_shells_status(site):
    assert site.admin.exec("web", ["sh", "-c", "kill -9 $$"]).exit_code == 137


def test_mistakes_are_named(processes):
    client = processes.admin
    processes.define("idle", instances=0)
    for kind, message, service, command, index in (
        (NotFound, "did you mean web", "wbe", ["true"], None),
        (NotFound, "no instance shop.web/2", "web", ["true"], 2),
        (Blocked, "shop.idle is not running", "idle", ["true"], None),
        (BadInput, "no command", "web", [], None),
        (BadInput, "list of words", "web", "ls -l", None),
        (BadInput, "not valid", "web", ["echo", "\0"], None),
        (BadInput, "not UTF-8", "web", ["echo", "\udcff"], None),
        (BadInput, "too long", "web", ["echo", "x" * MIB], None),
    ):
        with pytest.raises(kind, match=message):
            client.exec(service, command, index=index)


@pytest.mark.full
class TestStreams:
    def test_options_set_the_user_the_folder_and_variables(self, site):
        options = "-u", "65534", "-w", "/tmp", "-e", "A=b=c", "-e", "MINE", "-n"
        script = "echo $(id -u) $PWD $A $MINE $(cat)"
        ran = site.run("exec", *options, *shell(script)[1:], env={"MINE": "é"}, input=b"unread")
        assert ran == (0, "65534 /tmp b=c é\n".encode(), b"")

    def test_an_option_that_could_be_the_commands_is_refused(self, processes):
        for arguments in ("exec web sed -n 1p", "exec web git log -- a", "run web rm a --dry-run"):
            status, out, err = processes.run(*arguments.split())
            assert (status, out, b"then --, then the command" in err) == (2, b"", True), err
        assert processes.run("exec", "web", "-n", "echo", "a") == (0, b"a\n", b"")
        assert processes.run("exec", "web", "--", "echo", "-n", "--") == (0, b"--", b"")

    def test_a_dry_run_starts_and_records_nothing(self, site):
        before, file = site.events("exec"), f"/tmp/{secrets.token_hex(8)}"
        ran = site.run("exec", "web/1", "--dry-run", "--", "touch", file)
        assert ran == (0, b"Would run it in shop.web/1 on w1.\n", b"")
        assert site.events("exec") == before
        assert site.admin.exec("web", ["test", "-e", file], index=1).exit_code == 1

    def test_a_command_may_leave_endless_input_unread(self, site):
        with (
            subprocess.Popen(["yes"], stdout=subprocess.PIPE) as source,
            site.spawn(*shell("head -n 1; seq 100000"), stdin=source.stdout) as process,
        ):
            source.stdout.close()
            out, err = process.communicate(timeout=60)
        assert (process.returncode, err) == (0, b"")
        assert out.split() == [b"y", *(b"%d" % n for n in range(1, 100001))]

    def test_it_ends_with_the_command_although_a_child_lives_on(self, site):
        assert site.run(*shell("sleep 20 & echo left"))[:2] == (0, b"left\n")

    def test_a_reader_that_stalls_holds_the_command_up(self, site):
        done = f"/tmp/{secrets.token_hex(8)}"
        script = f"head -c {64 * MIB} /dev/zero; touch {done}"
        with site.spawn(*shell(script)) as process:
            first = process.stdout.read(1)
            time.sleep(2)  # Nothing must happen in this time.
            assert site.admin.exec("web", ["test", "-e", done]).exit_code == 1
            assert first + process.stdout.read() == bytes(64 * MIB)
            assert process.wait(60) == 0
        assert site.admin.exec("web", ["rm", done]).exit_code == 0

    def test_a_command_that_does_not_read_holds_the_writer_up_but_gets_ctrl_c(self, site):
        with site.spawn(*shell("trap 'exit 9' INT; echo up; while :; do sleep 1; done")) as process:
            assert process.stdout.readline() == b"up\n"
            os.set_blocking(process.stdin.fileno(), False)
            written, deadline = 0, time.monotonic() + 2
            while time.monotonic() < deadline:
                written += process.stdin.raw.write(bytes(65536)) or 0
            assert MIB < written < 8 * MIB
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 9

    def test_a_closed_pipe_ends_it_quietly(self, site):
        with site.spawn(*shell("yes")) as process:
            assert process.stdout.readline() == b"y\n"
            process.stdout.close()
            assert (process.wait(60), process.stderr.read()) == (141, b"")

    def test_a_full_disk_is_no_success(self, site):
        with open("/dev/full", "wb") as full, site.spawn(*shell("echo x"), stdout=full) as process:  # noqa: PTH123
            assert process.wait(60) == 2
            assert b"No space left" in process.stderr.read()

    def test_a_command_whose_client_vanishes_ends_before_its_input_does(self, site):
        done, sleep = f"/tmp/{secrets.token_hex(8)}", unique_sleep()
        with site.spawn(*shell(f"trap '' HUP; {sleep} & cat; touch {done}")) as process:
            process.stdin.write(b"half\n")
            process.stdin.flush()
            assert process.stdout.readline() == b"half\n"
            assert sleep in site.processes()
            process.kill()
        until(lambda: sleep not in site.processes())
        assert site.admin.exec("web", ["test", "-e", done]).exit_code == 1

    def test_a_second_ctrl_c_ends_a_command_that_ignores_the_first(self, site):
        sleep = unique_sleep()
        script = f"trap 'echo no' INT; echo up; while :; do {sleep}; done"
        with site.spawn(*shell(script)) as process:
            assert process.stdout.readline() == b"up\n"
            until(lambda: site.processes().count(sleep) == 2 + (not site.image))
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == b"no\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        until(lambda: sleep not in site.processes())


@pytest.mark.full
class TestTerminal:
    def test_a_shell_follows_the_window_takes_ctrl_c_and_leaves_the_terminal_as_it_was(self, site):
        with site.window("exec", "web", "--", "sh", rows=31, columns=97) as window:
            until(lambda: window.mode != window.usual_mode)
            window.type("echo $TERM $(stty size)\r")
            window.expect("vt220 31 97")
            window.resize(40, 120)
            until(lambda: window.type("stty size\r") or "40 120" in window.screen)
            window.type(f"{(sleep := unique_sleep())}\r")
            until(lambda: sleep in site.processes())
            window.type("\x03")
            until(lambda: sleep not in site.processes())
            window.type("exit 5\r")
            assert (window.wait(), window.mode) == (5, window.usual_mode)

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
    def test_a_signal_restores_the_terminal(self, processes, number):
        with processes.window("exec", "web", "--", "cat") as window:
            until(lambda: window.mode != window.usual_mode)
            window.process.send_signal(number)
            assert (window.wait(), window.mode) == (128 + number, window.usual_mode)

    def test_a_redirection_or_a_flag_turns_it_off(self, processes):
        script = "test -t 0 || test -t 1 || echo pipes"
        with processes.window(*shell(script), stdout=subprocess.PIPE) as window:
            assert window.process.communicate(timeout=60)[0] == b"pipes\n"
        with processes.window("exec", "-T", *shell(script)[1:]) as window:
            assert (window.wait(), window.screen) == (0, "pipes\r\n")

    def test_a_forced_terminal_still_gets_the_end_of_its_input(self, site):
        ran = site.run("exec", "-it", *shell("test -t 1 && wc -c")[1:], input=b"12345")
        assert (ran[0], ran[1].split()[-1][-1:]) == (0, b"5")


@pytest.mark.full
class TestDocker:
    def test_frames_may_be_cut_anywhere(self):
        sent = b"\1\0\0\0\0\0\0\3out" + b"\2\0\0\0\0\0\0\2no"
        for cut in range(len(sent)):
            frames = console._take_frames(pending := bytearray(sent[:cut]))
            pending += sent[cut:]
            assert frames + console._take_frames(pending) == [(b"out", False), (b"no", True)]
            assert not pending

    def test_a_reader_that_stalls_as_the_command_ends_gets_all_the_output(self, containers):
        """Docker drops what nobody has read within two seconds of the command's end."""

        def content(name):
            return containers.admin.exec("web", ["cat", f"/tmp/{name}"]).stdout

        script = (
            "while printf %04096d 0; do echo >> /tmp/blocks; done & "
            "until [ -e /tmp/stop ]; do sleep 0.1; done; kill -9 $!; echo yes > /tmp/ended"
        )
        with containers.spawn(*shell(script)) as process:
            until(lambda: len(before := content("blocks")) > 300 and before == content("blocks"))
            containers.admin.exec("web", ["touch", "/tmp/stop"])
            until(lambda: content("ended"))
            time.sleep(3)
            assert len(process.stdout.read()) == 4096 * len(content("blocks"))
            assert process.wait(60) == 0

    def test_an_agent_that_is_not_root_signals_from_inside(self, containers, monkeypatch):
        def refuse(*_):
            raise PermissionError

        monkeypatch.setattr(console.os, "killpg", refuse)
        with containers.spawn(*shell(f"echo up; {(sleep := unique_sleep())}; exit 1")) as process:
            assert process.stdout.readline() == b"up\n"
            until(lambda: containers.processes().count(sleep) == 2)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
            assert sleep not in containers.processes()

    def test_a_container_that_is_removed_is_no_success(self, containers):
        containers.deploy("brief")
        with containers.spawn("exec", "brief", "--", "sh", "-c", "echo up; sleep 600") as process:
            assert process.stdout.readline() == b"up\n"
            containers.admin.command("remove", "brief")
            assert process.wait(60) in (1, 137)
