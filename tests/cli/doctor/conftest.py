import json
import secrets
import shutil
import subprocess
from contextlib import closing

import pytest
from kazoo.client import KazooClient

from tests.support.local import COMMAND
from tests.support.programs import missing


class Report:
    def __init__(self, document):
        self.checks = document["checks"]
        assert document["ok"] == (not self.having("failed"))
        for each in self.checks:
            assert bool(each["fix"]) == (each["status"] in ("warning", "failed")), each

    def having(self, status):
        return {each["check"] for each in self.checks if each["status"] == status}

    def says(self, check, status):
        """Returns the messages and fixes of a check, which must have a finding with this status."""
        found = [c for c in self.checks if (c["check"], c["status"]) == (check, status)]
        assert found, json.dumps(self.checks, indent=1)
        return "\n".join(f"{each['message']}\n{each['fix']}" for each in found)


class Doctor:
    """Runs `doctor` on a scheduler's host with no agent. Settings are valid unless overridden."""

    def __init__(self, machine, zookeeper_address, root):
        self.machine, self.root = machine, root
        self.token_file = machine.folder / machine.write("token", secrets.token_hex(16))
        self.token_file.chmod(0o600)
        self.settings = {
            "name": "here",
            "role": "scheduler",
            "zookeeper": zookeeper_address,
            "root": root,
            "listen": machine.deaf_address,
            "token_file": "token",
            "data_dir": "agent-data",
        }

    def config(self, **settings):
        return self.machine.write("agent.yaml", self.settings | settings)

    def __call__(self, *flags, status=0, env=None, **settings):
        arguments = ("doctor", "--config", self.config(**settings), *flags)
        env = {"SERVICED_SCHED_SERVER": None} | (env or {})
        return Report(self.machine.json(*arguments, status=status, **env))

    def remote(self, server, token, *flags, status=0):
        arguments = ("doctor", "--server", server, *flags)
        return Report(self.machine.json(*arguments, status=status, SERVICED_SCHED_TOKEN=token))

    def run_unprivileged(self, env, **settings):
        """Runs `doctor` so that file permissions apply to it, even if the tests run as root."""
        command = [*COMMAND, "doctor", "--config", self.config(**settings), "-o", "json"]
        if self.token_file.stat().st_uid == 0:
            setpriv = shutil.which("setpriv") or missing("setpriv", "apt-get install util-linux")
            command = [setpriv, "--bounding-set=-all", "--inh-caps=-all", *command]
        env = self.machine.env | {"SERVICED_SCHED_SERVER": ""} | env
        done = subprocess.run(command, cwd=self.machine.folder, env=env, capture_output=True)
        assert (done.returncode, done.stderr) == (1, b"")
        return Report(json.loads(done.stdout))


@pytest.fixture
def doctor(machine, zookeeper, zookeeper_root):
    return Doctor(machine, zookeeper.address, zookeeper_root)


@pytest.fixture
def znodes(zookeeper):
    with closing(KazooClient(zookeeper.address)) as client:
        client.start(60)
        yield client
        client.stop()
