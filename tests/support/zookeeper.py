import shutil
import socket
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.support.programs import free_port, missing
from tests.support.waiting import until

JAR = Path("/usr/share/java/zookeeper.jar")
LOGGING_JAR = JAR.with_name("slf4j-simple.jar")
SMALL_QUICK_JVM = ["-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]


class ZooKeeperServer:
    """A real server on loopback, with sessions of 1 to 60 s.

    It keeps its address and its data from one start to the next.
    """

    def __init__(self, folder):
        if not (shutil.which("java") and JAR.exists()):
            missing("ZooKeeper", "apt-get install zookeeper")
        self._folder = Path(folder)
        self._port = free_port()
        self._process = None
        self.address = f"127.0.0.1:{self._port}"

    def start(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        settings = {
            "dataDir": self._folder / "data",
            "clientPortAddress": "127.0.0.1",
            "clientPort": self._port,
            "tickTime": 500,
            "maxSessionTimeout": 60000,
            "maxClientCnxns": 0,
            "admin.enableServer": "false",
            "4lw.commands.whitelist": "srvr",
            "preAllocSize": 1024,
            "forceSync": "no",  # a busy disk must not look like a partition
        }
        config = self._folder / "zoo.cfg"
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        main = "org.apache.zookeeper.server.ZooKeeperServerMain"
        command = ["java", *SMALL_QUICK_JVM, "-cp", f"{JAR}:{LOGGING_JAR}", main, config]
        log = self._folder / "zookeeper.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            until(lambda: self._process.poll() is not None or self._serves(), what="ZooKeeper")
            assert self._process.poll() is None, f"ZooKeeper exited:\n{log.read_text()[-2000:]}"
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """As in a crash."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def wipe(self):
        """Lose all data. The server must be stopped."""
        shutil.rmtree(self._folder / "data")

    def _serves(self):
        try:
            with socket.create_connection(("127.0.0.1", self._port), timeout=1) as connection:
                connection.sendall(b"srvr")
                with connection.makefile("rb") as reply:
                    return b"Mode:" in reply.read()
        except OSError:
            return False


@pytest.fixture(scope="session")
def zookeeper(tmp_path_factory):
    server = ZooKeeperServer(tmp_path_factory.mktemp("zookeeper"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def zookeeper_root():
    return f"/test-{uuid.uuid4().hex}"
