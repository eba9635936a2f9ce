"""Finds Java and ZooKeeper: the distribution's jars, or those of an unpacked Apache release."""

import os
import shutil
from pathlib import Path

from serviced_sched.model.errors import BadInput

_SYSTEM_JARS = Path("/usr/share/java")
# ZooKeeper's jar names most of what it needs. It leaves out the logger, and what TLS needs.
_PACKAGE_OF_JAR = {
    "zookeeper": "libzookeeper-java",
    "slf4j-jdk14": "libslf4j-java",
    "netty-codec": "libnetty-java",
    "netty-resolver": "libnetty-java",
    "netty-transport-native-unix-common": "libnetty-java",
}
_JAVA_PACKAGE = "default-jre-headless"


def chosen_home(home: str) -> str:
    """Returns the folder of the Apache release to use, or an empty string for the system's jars."""
    home = home or os.environ.get("ZOOKEEPER_HOME", "")
    return str(Path(home).absolute()) if home else ""


def missing_programs(home: str = "") -> list[str]:
    """Returns the Debian or Ubuntu packages to install. Raises BadInput if `home` is no release."""
    packages = [] if shutil.which("java") else [_JAVA_PACKAGE]
    if home := chosen_home(home):
        class_path(home)
        return packages
    lacking = (package for jar, package in _PACKAGE_OF_JAR.items() if not _jar(jar).exists())
    return [*packages, *dict.fromkeys(lacking)]


def class_path(home: str) -> list[Path]:
    if not home:
        return [_jar(name) for name in _PACKAGE_OF_JAR]
    jars = sorted(Path(home, "lib").glob("*.jar"))
    # Releases before 3.8 have another logger, and the source archive has no jars.
    if not all(any(j.name.startswith(n) for j in jars) for n in ("zookeeper", "logback-classic")):
        raise BadInput(
            f"zookeeper-home: {home} does not hold ZooKeeper 3.8 or later; "
            "give the folder that apache-zookeeper-VERSION-bin.tar.gz unpacks to"
        )
    return jars


def _jar(name: str) -> Path:
    return _SYSTEM_JARS / f"{name}.jar"
