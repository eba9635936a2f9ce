"""Runs the rendered ZooKeeper pods on the local Java and ZooKeeper, not the official image."""

import io
import secrets
import tarfile
from contextlib import contextmanager
from pathlib import Path

from docker.types import Mount

from tests.chart.helm import PREFIX
from tests.support import programs
from tests.support.zookeeper import JAR, LOGGING_JAR, NETTY_JARS

_SCRIPTS = Path("/usr/share/zookeeper/bin")
_LOG_TIMES = "org.slf4j.simpleLogger.showDateTime"


@contextmanager
def stand_in_image(engine):
    """An image with only links into /usr, which `start_member` mounts."""
    if not (_SCRIPTS / "zkServer.sh").exists():
        programs.missing("ZooKeeper", "apt-get install zookeeper")
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in ("bin", "lib", "lib64"):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, f"usr/{name}"
            archive.addfile(link)
    repository, tag = "serviced-sched-test", secrets.token_hex(6)
    jars = ":".join(map(str, [JAR, LOGGING_JAR, *NETTY_JARS]))
    flags = f"-XX:TieredStopAtLevel=1 -cp {jars} -D{_LOG_TIMES}=true"
    settings = [f'ENV PATH=/usr/bin:{_SCRIPTS} JVMFLAGS="{flags}"']
    engine.api.import_image_from_data(buffer.getvalue(), repository, tag, changes=settings)
    try:
        yield f"{repository}:{tag}"
    finally:
        engine.api.remove_image(f"{repository}:{tag}", force=True)


def start_member(node, rendered, image, ordinal):
    folders = ["/usr", "/etc/alternatives", "/etc/zookeeper", *Path("/etc").glob("java-*")]
    mounts = [Mount(str(folder), str(folder), "bind", read_only=True) for folder in folders]
    workload, name = rendered.part("StatefulSet", "zookeeper"), f"{PREFIX}-zookeeper-{ordinal}"
    return node.run(rendered, workload, name, image=image, mounts=mounts)
