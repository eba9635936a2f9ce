"""Writes what ZooKeeper reads when it starts, and gives the command that starts it.

ZooKeeper's configuration lists only the voters. It lets any other server follow the leader without
a vote, and that is what our observers do. Its own kind of observer acknowledges no writes, so it
cannot be promoted when the new quorum needs it, as in going from one voter to three.
"""

import re
from pathlib import Path
from typing import NamedTuple

from serviced_sched.agent.ensemble.folder import LocalMember, MemberFolder
from serviced_sched.agent.ensemble.programs import class_path
from serviced_sched.model.ensemble import ZooKeeperMember
from serviced_sched.security.certificates import ZOOKEEPER_USER

_LOG_BYTES = 5_000_000  # in each of three files
_VOTER = re.compile(r"^server\.(\d+)=\S+:participant", re.MULTILINE)

_SETTINGS = {
    "tickTime": 500,
    "initLimit": 60,  # ticks in which a new member must have copied the data
    "syncLimit": 10,  # ticks after which a silent member counts as failed
    "maxSessionTimeout": 3_600_000,
    "maxClientCnxns": 0,
    "standaloneEnabled": "false",
    "reconfigEnabled": "true",
    "forceSync": "yes",
    "preAllocSize": 4096,
    "autopurge.snapRetainCount": 3,
    "autopurge.purgeInterval": 1,
    # A member whose data is gone has forgotten what it acknowledged, so it must not vote until it
    # has copied the leader's.
    "db.autocreate": "false",
    "admin.enableServer": "false",
    "4lw.commands.whitelist": "srvr,conf,mntr",
    "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
    "sslQuorum": "true",
    "X509AuthenticationProvider.superUser": f"CN={ZOOKEEPER_USER}",
    # With 1.3, a client sees the server's certificate even if its own is refused.
    "ssl.protocol": "TLSv1.3",
    "ssl.enabledProtocols": "TLSv1.3",
    "ssl.ciphersuites": "TLS_AES_128_GCM_SHA256",
}
_TLS_SETTINGS = {
    "keyStore.location": "loaded/member.pem",
    "trustStore.location": "loaded/ca.pem",
    "clientAuth": "need",
    # ZooKeeper would check a peer's source address, and then its reverse DNS. That fails behind NAT
    # and on a host with several addresses. It also adds nothing: only members have certificates.
    "hostnameVerification": "false",
}
_JVM_OPTIONS = (
    "-Xms16m",  # The heap grows as needed, up to Java's default of a quarter of the memory.
    "-Xss256k",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:-UsePerfData",
    "-XX:+DisableAttachMechanism",
    "-Dzookeeper.jmx.log4j.disable=true",
    "-Djava.util.logging.config.file=logging.properties",
    "-Dlogback.configurationFile=logback.xml",
)
# The distributions' jars use Java's own logger, and Apache's releases use Logback.
_LOGGING = {
    "logging.properties": f"""\
handlers=java.util.logging.FileHandler
.level=WARNING
java.util.logging.FileHandler.pattern=zookeeper.log
java.util.logging.FileHandler.limit={_LOG_BYTES}
java.util.logging.FileHandler.count=3
java.util.logging.FileHandler.append=true
java.util.logging.FileHandler.formatter=java.util.logging.SimpleFormatter
java.util.logging.SimpleFormatter.format=%1$tF %1$tT %4$s %5$s%6$s%n
""",
    "logback.xml": f"""\
<configuration>
  <appender name="file" class="ch.qos.logback.core.rolling.RollingFileAppender">
    <file>zookeeper.log.0</file>
    <rollingPolicy class="ch.qos.logback.core.rolling.FixedWindowRollingPolicy">
      <fileNamePattern>zookeeper.log.%i</fileNamePattern>
      <maxIndex>2</maxIndex>
    </rollingPolicy>
    <triggeringPolicy class="ch.qos.logback.core.rolling.SizeBasedTriggeringPolicy">
      <maxFileSize>{_LOG_BYTES}</maxFileSize>
    </triggeringPolicy>
    <encoder><pattern>%d{{yyyy-MM-dd HH:mm:ss}} %level %msg%n</pattern></encoder>
  </appender>
  <root level="WARN"><appender-ref ref="file"/></root>
</configuration>
""",
}


class Voters(NamedTuple):
    """One version of ZooKeeper's configuration."""

    version: int
    lines: dict[int, str]  # by id


def server_line(member: ZooKeeperMember, role: str = "participant") -> str:
    _, quorum_port, election_port = member.ports
    return f"server.{member.id}={member.at(quorum_port)}:{election_port}:{role}"


def parse_voters(text: str, version: int) -> Voters:
    return Voters(version, {int(found[1]): found[0] for found in _VOTER.finditer(text)})


def prepare(folder: MemberFolder, local: LocalMember) -> list[str]:
    """Writes the member's files, and returns Java's arguments. Java must run in the folder.

    All paths in the files are relative, so the folder's own name needs no escaping.
    """
    own, ensemble = local.own, local.ensemble
    files = folder.configuration(ensemble.generation)
    for each in files, folder.data:
        each.mkdir(exist_ok=True)
    (folder.data / "myid").write_text(f"{own.id}\n")
    is_first_start = ensemble.voters == (own.id,) and not (ensemble.version or ensemble.generation)
    if is_first_start:
        (folder.data / "initialize").touch()  # ZooKeeper then accepts having no data, once.
    settings = _SETTINGS | {
        "dataDir": folder.data.name,
        "dynamicConfigFile": _write_voters(files, local).relative_to(folder.path),
        "secureClientPort": own.port,
    }
    if address := local.listen_address:
        settings["secureClientPortAddress"] = address
    else:
        settings["quorumListenOnAllIPs"] = "true"
    for prefix in "ssl", "ssl.quorum":
        settings |= {f"{prefix}.{name}": value for name, value in _TLS_SETTINGS.items()}
    config = files / "zoo.cfg"
    config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    for name, text in _LOGGING.items():
        (folder.path / name).write_text(text)
    folder.credentials.copy_to(folder.loaded)
    jars = ":".join(map(str, class_path(local.home)))
    main = "org.apache.zookeeper.server.quorum.QuorumPeerMain"
    return [*_JVM_OPTIONS, "-cp", jars, main, str(config)]


def _write_voters(files: Path, local: LocalMember) -> Path:
    """Writes the newest voters that ZooKeeper or the agent has seen. The name gives the version."""
    ensemble = local.ensemble
    lines = {each.id: server_line(each) for each in ensemble.members if each.id in ensemble.voters}
    known = [Voters(ensemble.version, lines)] if len(lines) == len(ensemble.voters) else []
    for path in files.glob("zoo.cfg.dynamic.*"):
        if re.fullmatch(r"\.[0-9a-f]+", path.suffix):
            known.append(parse_voters(path.read_text(), int(path.suffix[1:], 16)))
    version, lines = max(known, key=lambda each: each.version, default=Voters(0, lines))
    if local.id not in lines:
        # A server does not start unless it is listed. The lower version makes it take the real
        # list from the first voter that it meets, and still outranks every earlier list.
        version, lines[local.id] = max(version - 1, 0), server_line(local.own, "observer")
    for earlier in files.glob("voters.*"):
        earlier.unlink()
    path = files / f"voters.{version:x}"
    path.write_text("".join(f"{line}\n" for line in lines.values()))
    return path
