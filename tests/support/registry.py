"""A real image registry, Debian's `docker-registry`, that speaks plain HTTP."""

import json
import socket
import subprocess

from tests.support import programs
from tests.support.waiting import until

_PORT = 5000


class Registry:
    """A registry that keeps its images between starts.

    `settings` are added to its configuration.
    """

    def __init__(self, folder, node, settings):
        self._program = programs.program("docker-registry")
        self._folder, self._node, self._process = folder, node, None
        self.address = f"{node.address}:{_PORT}"
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(folder / "images")}},
            "http": {"addr": self.address},
        }
        folder.mkdir(parents=True)
        (folder / "config.yml").write_text(json.dumps(config | settings))

    def start(self):
        command = [self._program, "serve", self._folder / "config.yml"]
        with self._node.entered(), (self._folder / "registry.log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        until(self._listens, what="the registry")

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def push(self, host, image, name, credentials=None):
        """Push a host's image under a name such as "web:1". Returns its full name.

        The host does not keep the new name, so it has to pull like every other host.
        """
        full_name = f"{self.address}/{name}"
        host.docker.api.tag(image, *full_name.rsplit(":", 1))
        lines = host.docker.api.push(full_name, auth_config=credentials, stream=True, decode=True)
        errors = [line["error"] for line in lines if "error" in line]
        assert not errors, errors
        host.docker.api.remove_image(full_name)
        return full_name

    def _listens(self):
        if self._process.poll() is not None:
            raise RuntimeError((self._folder / "registry.log").read_text())
        with socket.socket() as probe:
            return probe.connect_ex((self._node.address, _PORT)) == 0
