"""A simulated host with a real Docker daemon.

It has its own network, host name, processes, mounts, /run and boot id. It shares the rest of the
file system with this machine, except for one private folder.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import docker
import psutil

from serviced_sched.runtime.processes import all_processes
from tests.support import programs
from tests.support.network import SUBNET, in_namespace
from tests.support.waiting import until

_CGROUPS = Path("/sys/fs/cgroup")
_TIMEOUT = 120

# This is the host's first process. When it ends, the kernel kills every other process of the host.
# It ends when its input closes, so that even a test run that is killed leaves nothing running.
# With its own /run the daemon starts its own containerd, and /etc/docker holds its identity.
_INIT = """
hostname "$1"
mount -t tmpfs tmpfs /run
[ ! -d /etc/docker ] || mount --bind "$2/etc-docker" /etc/docker
mount --bind "$2/resolv.conf" /etc/resolv.conf
mount --bind "$2/boot_id" /proc/sys/kernel/random/boot_id
mount --bind "$2/private" "$3"
echo ready
exec env --ignore-signal=CHLD cat
"""


class DockerHost:
    """A simulated host. `private` is the path of a folder that only this host sees.

    `engine` is a folder of programs to use instead of this machine's Docker, and `settings` are the
    daemon's daemon.json.
    """

    def __init__(self, name, node, gateway, private, engine=None, settings=None):
        self._path = os.pathsep.join(map(str, filter(None, [engine, os.environ["PATH"]])))
        if not shutil.which("dockerd", path=self._path):
            programs.missing("dockerd", "apt-get install docker.io, and run as root")
        node.route_through(gateway)
        self.name, self.node, self.address, self.private = name, node, node.address, private
        self._folder = Path(tempfile.mkdtemp(prefix="sched-host-"))  # a socket's path must be short
        self.socket = self._folder / "docker.sock"
        self.docker_url = f"unix://{self.socket}"
        self._init = self._daemon = self._client = None
        self._processes = []
        for folder in "private", "etc-docker":
            (self._folder / folder).mkdir()
        (self._folder / "daemon.json").write_text(json.dumps(settings or {}))
        (self._folder / "resolv.conf").write_text(f"nameserver {gateway.address}\n")

    @property
    def docker(self):
        """A client of this host's daemon."""
        self._client = self._client or docker.DockerClient(self.docker_url, timeout=_TIMEOUT)
        return self._client

    @property
    def runs_docker(self):
        return bool(self._daemon) and self._daemon.poll() is None

    def path(self, path):
        """Returns where a test finds the file that this host has at `path`. The host must be on."""
        return Path(f"/proc/{self._init_pid}/root{path}")

    def spawn(self, command, **options):
        """Runs `subprocess.Popen` on this host."""
        # --wd would keep this machine's mounts for relative paths, so env changes the folder.
        enter = ["nsenter", f"--target={self._init_pid}", "--net", "--uts", "--mount"]
        folder = options.pop("cwd", Path.cwd())
        # nsenter --pid would fork, and then signals would not reach the program.
        with in_namespace("pid", Path(f"/proc/{self._init_pid}/ns/pid")):
            process = subprocess.Popen([*enter, "env", f"--chdir={folder}", *command], **options)
        self._processes.append(process)
        return process

    def run(self, *command):
        """Runs a command, which must succeed, and returns its output."""
        process = self.spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        output, errors = process.communicate()
        assert process.returncode == 0, f"{command} failed on {self.name}: {output}{errors}"
        return output

    def process(self, pid):
        """Returns the process that has this id on this host."""
        namespace = Path(f"/proc/{self._init_pid}/ns/pid").readlink()
        for process in all_processes():
            with suppress(OSError):
                folder = Path(f"/proc/{process.pid}")
                ids = re.search(r"^NSpid:.*", (folder / "status").read_text(), re.MULTILINE)[0]
                if (folder / "ns/pid").readlink() == namespace and ids.split()[-1] == str(pid):
                    return process
        raise psutil.NoSuchProcess(pid)

    def load(self, archive):
        """Load images, given as the bytes or the open file of `docker save`."""
        self.docker.images.load(archive)

    def power_on(self):
        """Boots the host, without starting Docker."""
        (self._folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
        unshare = [*self._pid_namespace(), "--uts", "--mount-proc"]
        with self.node.entered():
            self._init = subprocess.Popen(
                [*unshare, "sh", "-ec", _INIT, "init", self.name, self._folder, self.private],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        assert self._init.stdout.readline() == b"ready\n", f"host {self.name} did not boot"
        [init] = psutil.Process(self._init.pid).children()
        self._init_pid = init.pid

    def power_off(self):
        """Kill every process at once, containers and agents included. Files stay."""
        if not self._init:
            return
        self._init.stdin.close()
        # Under cgroup v1, a paused container dies only when it is thawed.
        for state in _CGROUPS.glob(f"freezer/{self.node.namespace}/*/freezer.state"):
            with suppress(OSError):
                state.write_text("THAWED")
        for process in [*self._processes, self._init]:
            process.wait(_TIMEOUT)
        self._init.stdout.close()
        self._init, self._processes = None, []
        for pattern in self.node.namespace, f"*/{self.node.namespace}":
            for top in _CGROUPS.glob(pattern):
                for cgroup, _, _ in os.walk(top, topdown=False):
                    Path(cgroup).rmdir()

    def reboot(self):
        """Reboots as after a power cut. It starts Docker again, but not the agent."""
        self.power_off()
        self.power_on()
        # A connection that could not be closed keeps a dead container's network namespace alive,
        # and that would go on answering at the container's address.
        for device in json.loads(self.run("ip", "-json", "link", "show", "type", "veth")):
            if device.get("ifname", "").startswith("veth"):
                self.spawn(["ip", "link", "delete", device["ifname"]]).wait()
        self.start_docker()

    def stop_docker(self):
        """Acts like `systemctl stop docker`, which also stops the containers."""
        self._daemon.terminate()
        self._daemon.wait(_TIMEOUT)

    def start_docker(self):
        self.launch_docker()
        self.wait_for_docker()

    def restart_docker(self):
        self.stop_docker()
        self.start_docker()

    def wait_for_docker(self):
        until(self._daemon_listens, _TIMEOUT, f"Docker on {self.name}")
        self.docker.ping()
        # Docker sets this itself on a real host, but not where forwarding was already on.
        self.run("iptables", "-w", "-P", "FORWARD", "DROP")

    def close(self):
        if self._client:
            self._client.close()
        self.power_off()
        shutil.rmtree(self._folder)

    def launch_docker(self):
        """Start the daemon without waiting for it."""
        command = [
            "dockerd",
            f"--config-file={self._folder / 'daemon.json'}",
            f"--data-root={self._folder / 'data'}",
            f"--host={self.docker_url}",
            "--host=unix:///var/run/docker.sock",
            f"--cgroup-parent=/{self.node.namespace}",
            "--exec-opt=native.cgroupdriver=cgroupfs",
            f"--insecure-registry={SUBNET}",
        ]
        with (self._folder / "docker.log").open("ab") as log:
            self._daemon = self.spawn(command, env={"PATH": self._path}, stdout=log, stderr=log)

    def _pid_namespace(self):
        return ["unshare", "--pid", "--fork"]

    def _daemon_listens(self):
        if not self.runs_docker:
            log = (self._folder / "docker.log").read_text()
            raise RuntimeError(f"Docker on {self.name} has exited:\n{log[-2000:]}")
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0
