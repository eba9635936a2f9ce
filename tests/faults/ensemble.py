"""Three ZooKeeper servers, each in its own namespace."""

import shutil
import socket
import subprocess
from contextlib import suppress

from kazoo.client import KazooClient

from tests.support import programs
from tests.support.zookeeper import JAR, LOGGING_JAR, SMALL_QUICK_JVM

_CLIENT_PORT = 2181
_MAIN = "org.apache.zookeeper.server.quorum.QuorumPeerMain"
_SETTINGS = {
    "clientPort": _CLIENT_PORT,
    "tickTime": 500,
    "initLimit": 20,
    "syncLimit": 10,
    "maxSessionTimeout": 60000,
    "maxClientCnxns": 0,
    "admin.enableServer": "false",
    "4lw.commands.whitelist": "mntr",
    "preAllocSize": 1024,
    "forceSync": "no",  # what a killed process wrote is still in the kernel's cache
}


class Member:
    def __init__(self, folder, number, nodes):
        self.name, self.node, self.process = folder.name, nodes[number], None
        self._folder = folder
        servers = {f"server.{n}": f"{node.address}:2888:3888" for n, node in nodes.items()}
        settings = _SETTINGS | servers | {"dataDir": folder}
        folder.mkdir(parents=True)
        (folder / "myid").write_text(str(number))
        (folder / "zoo.cfg").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))

    def start(self):
        """Starts the server, and does not wait for it."""
        classes = f"{JAR}:{LOGGING_JAR}"
        java = ["java", *SMALL_QUICK_JVM, "-Dorg.slf4j.simpleLogger.showDateTime=true"]
        with self.node.entered(), (self._folder / "zookeeper.log").open("ab") as log:
            self.process = subprocess.Popen(
                [*java, "-cp", classes, _MAIN, self._folder / "zoo.cfg"], stdout=log, stderr=log
            )

    def send(self, number):
        self.process.send_signal(number)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def stats(self):
        """Returns its answer to `mntr`, which is empty unless it is serving."""
        address = self.node.address, _CLIENT_PORT
        with suppress(OSError), socket.create_connection(address, timeout=2) as connection:
            connection.sendall(b"mntr")
            with connection.makefile() as reply:
                return dict(line.rstrip().split("\t", 1) for line in reply if "\t" in line)
        return {}


class Ensemble:
    def __init__(self, folder, network):
        if not (shutil.which("java") and JAR.exists()):
            programs.missing("ZooKeeper", "apt-get install zookeeper")
        nodes = {number: network.add(f"zk{number}") for number in (1, 2, 3)}
        self.members = [Member(folder / f"zk{number}", number, nodes) for number in nodes]
        self.address = ",".join(f"{node.address}:{_CLIENT_PORT}" for node in nodes.values())

    def leader(self, followers=2):
        """Returns the member that leads exactly this many followers, or None."""
        for member in self.members:
            if member.stats().get("zk_synced_followers") == str(followers):
                return member
        return None

    def folder_sizes(self, root):
        """Returns how many znodes each folder under the root holds.

        The ensemble must be healthy.
        """
        kazoo = KazooClient(self.address, timeout=60)
        kazoo.start(60)
        try:
            folders = kazoo.get_children(root)
            return {folder: kazoo.exists(f"{root}/{folder}").numChildren for folder in folders}
        finally:
            kazoo.stop()
            kazoo.close()
