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
# TLS needs these, which Debian's ZooKeeper does not name itself.
NETTY_JARS = [
    JAR.with_name(f"netty-{name}.jar")
    for name in ("codec", "resolver", "transport-native-unix-common")
]
SMALL_QUICK_JVM = ["-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]


def require_zookeeper():
    if not (shutil.which("java") and JAR.exists()):
        missing("ZooKeeper", "apt-get install zookeeper")


class ZooKeeperServer:
    """A real server, by default on loopback, with sessions of 1 to 60 s.

    It keeps its address and its data from one start to the next. `settings` are added to
    its zoo.cfg at each start.
    """

    def __init__(self, folder, settings=None, host="127.0.0.1"):
        require_zookeeper()
        self._folder = Path(folder)
        self._host, self._port = host, free_port()
        self._process = None
        self.settings = dict(settings or {})
        self.address = f"{host}:{self._port}"

    def offer_tls(self, pair, ca_file, client_certificates="none", protocol="TLSv1.2"):
        """Makes the server also offer TLS at `secure_address`, from its next start."""
        if not all(jar.exists() for jar in NETTY_JARS):
            missing("Netty", "apt-get install libnetty-java")
        self._folder.mkdir(parents=True, exist_ok=True)
        both = self._folder / "member.pem"
        both.write_bytes(pair.key.read_bytes() + pair.certificate.read_bytes())
        port = self.settings.get("secureClientPort") or free_port()
        self.secure_address = f"localhost:{port}"
        self.settings |= {
            "secureClientPortAddress": "127.0.0.1",
            "secureClientPort": port,
            "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
            "ssl.keyStore.location": both,
            "ssl.trustStore.location": shutil.copy(ca_file, self._folder / "ca.pem"),
            "ssl.clientAuth": client_certificates,
            "ssl.protocol": protocol,
            "ssl.enabledProtocols": protocol,
        }
        if protocol == "TLSv1.3":  # ZooKeeper 3.8.0's own list has none for it
            self.settings["ssl.ciphersuites"] = "TLS_AES_128_GCM_SHA256"

    def start(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        settings = {
            "dataDir": self._folder / "data",
            "clientPortAddress": self._host,
            "clientPort": self._port,
            "tickTime": 500,
            "maxSessionTimeout": 60000,
            "maxClientCnxns": 0,
            "admin.enableServer": "false",
            "4lw.commands.whitelist": "srvr",
            "preAllocSize": 1024,
            "forceSync": "no",  # a busy disk must not look like a partition
        } | self.settings
        config = self._folder / "zoo.cfg"
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        main = "org.apache.zookeeper.server.ZooKeeperServerMain"
        jars = ":".join(map(str, [JAR, LOGGING_JAR, *NETTY_JARS]))
        command = ["java", *SMALL_QUICK_JVM, "-cp", jars, main, config]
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
        """Kills the server, as in a crash."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def wipe(self):
        """Lose all data. The server must be stopped."""
        shutil.rmtree(self._folder / "data")

    def _serves(self):
        try:
            with socket.create_connection((self._host, self._port), timeout=1) as connection:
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
