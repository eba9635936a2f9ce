"""A host whose first process is a real systemd, in a container of `systemd-nspawn`.

It has its own /etc, /var and /run, and this machine's /usr, read-only. It knows only the few units
below, so it starts nothing that the machine has enabled.
"""

import os
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import programs
from tests.support.docker_host import DockerHost
from tests.support.waiting import until

_SYSTEMD = Path("/usr/lib/systemd")
_REPOSITORY = Path(__file__).parents[2]
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
_TIMEOUT = 120

_NO_DEFAULTS = "[Unit]\nDefaultDependencies=no\n"
_JOURNAL = "systemd-journald.socket systemd-journald.service"
_UNITS = {
    "sysinit.target": f"{_NO_DEFAULTS}Wants={_JOURNAL}\nAfter={_JOURNAL}\n",
    "basic.target": f"{_NO_DEFAULTS}Requires=sysinit.target\nAfter=sysinit.target\n",
    "multi-user.target": f"{_NO_DEFAULTS}Requires=basic.target\nAfter=basic.target\n",
    "systemd-journald.socket": f"{_NO_DEFAULTS}[Socket]\nPassCredentials=yes\n"
    "ListenStream=/run/systemd/journal/stdout\nListenDatagram=/run/systemd/journal/socket\n",
    "systemd-journald.service": f"{_NO_DEFAULTS}After=systemd-journald.socket\n[Service]\n"
    f"Type=notify\nExecStart={_SYSTEMD}/systemd-journald\nStandardOutput=null\n",
}
_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nada:x:1000:1000::/home/ada:/bin/sh\n",
    "etc/group": "root:x:0:\nada:x:1000:\n",
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "etc/os-release": "ID=test\n",
    "etc/resolv.conf": "",
}


class _DockerBeside(DockerHost):
    """A daemon outside the container, but in its namespaces for processes and the network."""

    init = None

    def _pid_namespace(self):
        return ["nsenter", f"--target={self.init.pid}", "--pid", "unshare"]


class SystemdHost:
    """With a gateway, it gets Docker, which `DOCKER_HOST` names for its commands."""

    def __init__(self, name, node, folder, gateway=None):
        self._nspawn = programs.TOOLS / "systemd-nspawn"
        if not (self._nspawn.exists() and (_SYSTEMD / "systemd").exists()):
            programs.missing("systemd-nspawn", "run `scripts/install-test-programs --full`")
        self.name, self.node, self.address = name, node, node.address
        self.root, self._folder = folder / "root", folder
        self._process = self._init = None
        units = {f"../units/{unit}": text for unit, text in _UNITS.items()}
        for path, text in (_FILES | units | {"etc/machine-id": uuid.uuid4().hex}).items():
            (file := Path(os.path.normpath(self.root / path))).parent.mkdir(
                parents=True, exist_ok=True
            )
            file.write_text(text)
        for path in "usr", "root", "home/ada", "var/lib", "etc/systemd/system":
            (self.root / path).mkdir(parents=True, exist_ok=True)
        os.chown(self.root / "home/ada", 1000, 1000)
        for path in "bin", "sbin", "lib", "lib64":
            (self.root / path).symlink_to(f"usr/{path}")
        (self.root / "var/run").symlink_to("../run")
        (folder / "private").mkdir()
        self.engine = gateway and _DockerBeside(name, node, gateway, folder / "private")

    def path(self, path):
        """Returns where a test finds a file of the host's own, which is not under /run or /tmp."""
        return self.root / str(path).lstrip("/")

    def power_on(self):
        shared = {"/usr", sys.prefix, sys.base_prefix, _REPOSITORY, "/etc/alternatives"}
        shared |= set(Path("/etc").glob("java*"))
        shared |= {self.engine.socket.parent} if self.engine else set()
        command = [
            self._nspawn,
            f"--directory={self.root}",
            f"--machine={self.node.namespace}",
            f"--hostname={self.name}",
            *("--register=no", "--keep-unit", "--console=pipe", "--link-journal=no"),
            *("--resolv-conf=off", "--timezone=off"),
            *(f"--bind-ro={path}" for path in shared),
            f"--bind-ro={self._folder / 'units'}:{_SYSTEMD}/system",
            f"--tmpfs={_SYSTEMD}/system-generators",
            *("--network-namespace-path=/proc/self/ns/net", "--capability=CAP_NET_ADMIN"),
            *(_SYSTEMD / "systemd", "--unit=multi-user.target"),
        ]
        # systemd takes over the cgroup that it starts in, so it gets an empty one.
        for cgroup in self._cgroups():
            cgroup.mkdir()
        enter = "".join(f"echo $$ >{cgroup}/cgroup.procs; " for cgroup in self._cgroups())
        enter += "mount -t tmpfs tmpfs /run; "  # nspawn keeps its own state there.
        with self.node.entered(), (self._folder / "nspawn.log").open("ab") as log:
            self._process = subprocess.Popen(
                ["unshare", "--mount", "sh", "-ec", f'{enter}exec "$@"', "boot", *command],
                # Only the settings of its own network namespace become writable.
                env=os.environ | {"SYSTEMD_NSPAWN_API_VFS_WRITABLE": "network"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._init = until(self._find_init, _TIMEOUT, f"systemd on {self.name}")
        until(lambda: self.state("multi-user.target") == "active", _TIMEOUT, f"{self.name} to boot")
        if self.engine:
            self.engine.init = self._init
            self.engine.power_on()
            self.engine.start_docker()

    def power_off(self):
        """Kills every process at once. Files stay."""
        if self._process:
            (self._init or self._process).kill()
            if self.engine:
                self.engine.power_off()
            self._process.wait(_TIMEOUT)
            self._process = self._init = None
        for top in self._cgroups():
            for cgroup, _, _ in os.walk(top, topdown=False):
                Path(cgroup).rmdir()

    def close(self):
        self.power_off()
        if self.engine:
            self.engine.close()

    def spawn(self, *command, environment=None):
        variables = {"PATH": _PATH, "HOME": "/root", "PYTHONPATH": _REPOSITORY, "COLUMNS": 250}
        variables |= {"DOCKER_HOST": self.engine.docker_url} if self.engine else {}
        enter = ["nsenter", f"--target={self._init.pid}", "--all", "--root", "--wd"]
        assignments = [f"{k}={v}" for k, v in (variables | (environment or {})).items()]
        return subprocess.Popen(
            [*enter, "env", "-i", *assignments, *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *command, status=0, environment=None, input=""):
        """Runs a command on the host, as root. `status=None` accepts any exit status."""
        process = self.spawn(*command, environment=environment)
        output, errors = process.communicate(input)
        assert status in (None, process.returncode), f"exit {process.returncode}: {output}{errors}"
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def sched(self, *arguments, **options):
        return self.run(sys.executable, "-m", "serviced_sched", *arguments, **options)

    def state(self, unit, name="ActiveState"):
        command = "systemctl", "show", "--value", f"--property={name}", unit
        return self.run(*command, status=None).stdout.strip()

    def journal(self):
        return self.run("journalctl", "--output=cat", status=None).stdout if self._init else ""

    def _find_init(self):
        log = self._folder / "nspawn.log"
        if self._process.poll() is not None:
            raise RuntimeError(f"{self.name} did not boot:\n{log.read_text()}")
        children = psutil.Process(self._process.pid).children()
        with suppress(psutil.NoSuchProcess):
            return next((child for child in children if child.name() == "systemd"), None)
        return None

    def _cgroups(self):
        top = Path("/sys/fs/cgroup")
        hierarchies = [each for each in (top / "systemd", top / "unified") if each.is_dir()]
        return [each / f"{self.node.namespace}-systemd" for each in hierarchies or [top]]
