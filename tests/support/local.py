"""Runs commands, and `up`, as a user would on a machine with nothing else on it."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil

from serviced_sched.cli.main import main
from serviced_sched.client import Client
from serviced_sched.runtime.processes import all_processes
from tests.support.waiting import until

EXAMPLES = Path(__file__).parents[2] / "examples"
COMMAND = (sys.executable, "-m", "serviced_sched")
# A service that is ready at once, since it has a check that passes.
IDLE = {
    "command": "exec sleep 600",
    "healthcheck": {"test": "true"},
    "update_config": {"monitor": 0},  # or each replacement would take five seconds longer
}

_NOT_INHERITED = ("SERVICED_SCHED_", "DOCKER_", "FORCE_COLOR", "NO_COLOR", "GITHUB_ACTIONS", "CI")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        """The words of each line of a table."""
        return [line.split() for line in self.out.splitlines()]


class Machine:
    """A machine with its own XDG folders and no Docker.

    Commands go to its latest `up`. Until then they go to an address that refuses connections.
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        self.address_file = self.folder / "state" / "serviced-sched" / "up.json"
        self._cleanup = ExitStack()
        self._cleanup.callback(self._kill_leftovers)
        deaf = self._cleanup.enter_context(socket.socket())
        deaf.bind(("127.0.0.1", 0))
        self.deaf_address = f"127.0.0.1:{deaf.getsockname()[1]}"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)} | {
            "XDG_CONFIG_HOME": str(self.folder / "config"),
            "XDG_STATE_HOME": str(self.folder / "state"),
            "XDG_DATA_HOME": str(self.folder / "data"),
            "DOCKER_HOST": f"unix://{self.folder}/no-docker.sock",
            "SERVICED_SCHED_SERVER": self.deaf_address,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def write(self, name, content):
        """Writes text as it is, and anything else as JSON. Returns the name."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        path.write_text(text, encoding="utf-8")
        return name

    def run(self, *arguments, status=0, stdin="", **env):
        """Runs a command in this process, which is quick. A variable set to None is unset."""
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
        ended = self.run_into(out, err, *arguments, stdin=stdin, **env)
        return _checked(status, ended, out.buffer.getvalue(), err.buffer.getvalue())

    def run_into(self, out, err, *arguments, stdin="", **env):
        """Runs a command in this process with these streams, and returns its exit status."""
        with (
            chdir(self.folder),
            mock.patch.dict(os.environ, self._env(env), clear=True),
            mock.patch("sys.argv", ["serviced-sched", *map(str, arguments)]),
            mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()))),
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            try:
                main()
            except SystemExit as exit:
                return exit.code
        return 0

    def json(self, *arguments, **options):
        return self.run(*arguments, "-o", "json", **options).json

    def run_apart(self, *arguments, status=0, **env):
        """Runs a command as a process of its own."""
        process = self.spawn(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **env)
        out, err = process.communicate(timeout=90)
        return _checked(status, process.returncode, out, err)

    def spawn(self, *arguments, stdout, stderr, **env):
        process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            cwd=self.folder,
            env=self._env(env),
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(_end, process)
        return process

    def start(self, *arguments, **env):
        return Background(self, arguments, env)

    def up(self, *arguments, **env):
        """Starts `up`, and returns once it has shown its table."""
        up = self.start("up", *arguments, **env)
        until(lambda: "Ctrl-C" in up.out or up.process.poll() is not None, what="`up`")
        assert up.process.poll() is None, up.err
        saved = json.loads(self.address_file.read_text())
        self.server, self.token = saved["server"], saved["token"]
        self.env["SERVICED_SCHED_SERVER"] = self.server
        self.client = self._cleanup.enter_context(Client(self.server, self.token))
        return up

    def instance_processes(self):
        """Returns the live processes of instances that run in this machine's folder."""
        found = []
        for process in all_processes():
            try:
                process.info = process.as_dict(["cwd", "cmdline"])
            except (psutil.NoSuchProcess, FileNotFoundError):  # psutil 6.0 may raise the second
                continue
            inside = f"{self.folder}{os.sep}"
            places = [process.info["cwd"] or "", *(process.info["cmdline"] or ())]
            if any(place.startswith(inside) and "copies" in place for place in places):
                found.append(process)
        return found

    def sleepers(self):
        return [p for p in self.instance_processes() if (p.info["cmdline"] or ())[:1] == ["sleep"]]

    def await_sleepers(self, at_least):
        """Waits for `sleep` processes.

        An IDLE instance may pass its check before it runs `sleep`.
        """
        until(lambda: len(self.sleepers()) >= at_least, what=f"{at_least} sleepers")
        return self.sleepers()

    def _kill_leftovers(self):
        for process in self.instance_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _env(self, changes):
        return {name: str(v) for name, v in (self.env | changes).items() if v is not None}


class Background:
    """A command that runs in the background, in its own process group."""

    def __init__(self, machine, arguments, env):
        self._folder = Path(tempfile.mkdtemp(dir=machine.folder))
        with (self._folder / "out").open("wb") as out, (self._folder / "err").open("wb") as err:
            self.process = machine.spawn(*arguments, stdout=out, stderr=err, **env)

    @property
    def out(self):
        return (self._folder / "out").read_text(errors="replace")

    @property
    def err(self):
        return (self._folder / "err").read_text(errors="replace")

    def signal(self, number=signal.SIGINT):
        """Signals the whole group, as a terminal does for Ctrl-C. Returns the exit status."""
        os.killpg(self.process.pid, number)
        return self.process.wait(60)


def _checked(expected, status, out, err):
    result = Result(status, out.decode(errors="surrogateescape"), err.decode())
    assert status == expected, f"exit status {status}, not {expected}:\n{result.out}{result.err}"
    assert "Traceback" not in result.err, result.err
    return result


def _end(process):
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()
