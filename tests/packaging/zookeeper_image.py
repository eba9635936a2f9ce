"""A stand-in for the official ZooKeeper image, made of Debian's ZooKeeper and JRE."""

import re
import shutil
import zipfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.image import imported_image
from tests.support.programs import missing
from tests.support.zookeeper import JAR, LOGGING_JAR, SMALL_QUICK_JVM

# The official image's port and folders, and those of its variables that the trial sets.
_START = f"""\
#!/bin/sh -eu
cat > /tmp/zoo.cfg <<END
clientPort=2181
dataDir=/data
dataLogDir=/datalog
tickTime=$ZOO_TICK_TIME
autopurge.purgeInterval=$ZOO_AUTOPURGE_PURGEINTERVAL
admin.enableServer=$ZOO_ADMINSERVER_ENABLED
END
exec /java/bin/java {" ".join(SMALL_QUICK_JVM)} -cp {JAR}:{LOGGING_JAR} \\
    org.apache.zookeeper.server.quorum.QuorumPeerMain /tmp/zoo.cfg
"""


@contextmanager
def zookeeper_image(docker_client):
    if not (shutil.which("java") and JAR.exists()):
        missing("ZooKeeper", "apt-get install zookeeper")
    with imported_image(docker_client, _add_zookeeper, 'CMD ["/start"]') as name:
        yield name


def _add_zookeeper(root):
    java = Path(shutil.which("java")).resolve()
    home = java.parents[1]
    root.copy(java, "/java/bin/java")
    for folder in ("conf", "lib"):
        root.copy(home / folder, f"/java/{folder}", without=("*.jsa", "ct.sym", "src.zip"))
    root.copy_libraries_of(java, *home.glob("lib/server/*.so"), *home.glob("lib/libzip.so"))
    with zipfile.ZipFile(JAR) as archive:
        manifest = re.sub(r"\r?\n ", "", archive.read("META-INF/MANIFEST.MF").decode())
    for jar in (JAR, LOGGING_JAR, *re.findall(r"/\S+\.jar", manifest)):
        root.copy(jar, jar)
    root.write("/start", _START, 0o755)
