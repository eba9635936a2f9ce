"""A developer's machine beside a secured cluster, with a project folder that no host can see.

    def test_example(secure_testbed, laptop):
        secure_testbed.bootstrap("a")
        project = laptop.copy(SOURCE)                     # or laptop.write({"compose.yaml": ...})
        (project / "site" / "index.html").write_text("")  # the test reaches the files here
        laptop.run("apply", ".", "--wait")                # in that folder, as the administrator
        laptop.run("ps", token=viewer)
        laptop.host.docker                                # its own Docker, with `box_images`
        laptop.folder                                     # the project's path, as it sees it
        laptop.host.power_off()                           # it goes away

The project is in the testbed's private folder, where every host has a file system of its own.
"""

import shutil
from contextlib import closing
from textwrap import dedent

import pytest

from tests.support.box_images import box_images
from tests.support.cluster import environment_in
from tests.support.docker_host import DockerHost
from tests.support.secure_testbed import run_command


@pytest.fixture
def laptop(secure_testbed, tmp_path):
    with closing(Laptop(secure_testbed, tmp_path)) as machine:
        yield machine


class Laptop:
    """`engine` and `settings` choose its Docker, as for a `DockerHost`."""

    def __init__(self, testbed, folder, name="laptop", engine=None, settings=None):
        self._testbed, self._home = testbed, folder / name
        self._home.mkdir()
        node = testbed.add_node(name)
        self.host = DockerHost(name, node, testbed.hub, testbed.private, engine, settings)
        self.folder = testbed.private / "shop"
        try:
            self.host.power_on()
            self.host.start_docker()
            self.host.load(box_images())
        except BaseException:
            self.close()
            raise

    @property
    def project(self):
        """Where the test finds the project's folder."""
        return self.host.path(self.folder)

    def copy(self, source):
        return shutil.copytree(source, self.project, symlinks=True, dirs_exist_ok=True)

    def write(self, files):
        for name, text in files.items():
            (path := self.project / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else dedent(text).encode())
        return self.project

    def run(self, *arguments, status=0, token=None, via=None, environment=None, input=None):
        """Runs a command in the project's folder, against `via` or the first scheduler."""
        scheduler = self._testbed.entry
        variables = environment_in(self._home) | {
            "DOCKER_HOST": self.host.docker_url,
            "COLUMNS": "250",
            "SERVICED_SCHED_SERVER": (via or scheduler).url,
            "SERVICED_SCHED_TOKEN": token or scheduler.token,
            "SERVICED_SCHED_CA_FILE": str(scheduler.identity.ca_file),
        }
        variables |= environment or {}
        return run_command(self.host.spawn, arguments, variables, self.folder, status, input)

    def close(self):
        self.host.close()
