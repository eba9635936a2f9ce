"""The configuration of one agent."""

import platform
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from serviced_sched.model.cluster import Role
from serviced_sched.model.devices import Device
from serviced_sched.model.host import Host, docker_architecture
from serviced_sched.model.logs import DEFAULT_KEPT_BYTES
from serviced_sched.model.names import DEFAULT_POOL
from serviced_sched.model.network_view import NetworkSettings
from serviced_sched.model.pressure import Thresholds
from serviced_sched.model.task import RuntimeName
from serviced_sched.model.units import MILLICORES
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.tls import KeyPair

ANY_CLUSTER = "*"

# These are kept back from the measured totals, for the system, Docker and the agent.
_RESERVE_CPU = 100
_RESERVE_MEMORY_SHARE = 0.1
_MAX_RESERVE_MEMORY = 2 * 1024**3


@dataclass(frozen=True)
class AgentConfig:
    name: str
    data_dir: Path
    roles: tuple[Role, ...] = ("scheduler", "worker")
    token: str = field(default="", repr=False)
    metrics_token: str = field(default="", repr=False)
    secret_keys: tuple[str, ...] = field(default=(), repr=False)  # The first one encrypts.
    identity: IdentityFolder | None = None  # It has one after `bootstrap` or `join`.
    key_pair: KeyPair | None = None  # With one, the API speaks only TLS.
    ca_file: Path | None = None  # the CA that signed other agents' certificates
    stores_commands: bool = True  # false if it has only the workers' password to ZooKeeper
    leaves_cluster: str = ""  # the id of a cluster that it need not return to, or ANY_CLUSTER
    creation_delay: float = 0.0  # how long it watches an empty store before it creates a cluster
    session_timeout: float = 10.0
    url: str = ""  # where other agents reach its API
    address: str = ""  # where its published ports are reached
    publish_address: str = ""  # what those ports are bound to; empty for all addresses
    machine: str = ""  # Hosts with the same value share their apps' networks.
    network: NetworkSettings | None = None  # With None, its containers go on local bridges.
    runtimes: tuple[RuntimeName, ...] = ("docker",)
    pool: str = DEFAULT_POOL
    labels: dict[str, str] = field(default_factory=dict)
    devices: tuple[Device, ...] = ()
    resources: dict[str, int] = field(default_factory=dict)
    burst: bool = False
    cpu: int | None = None
    memory: int | None = None
    reserve_cpu: int | None = None
    reserve_memory: int | None = None
    min_free: Thresholds = field(default_factory=Thresholds)
    kept_logs: int = DEFAULT_KEPT_BYTES  # for the output of removed containers

    @property
    def fetched_images_file(self) -> Path:
        return self.data_dir / f"{self.machine or self.name}.images"

    def measure_host(self) -> Host:
        """Describes this host. A configured total is all for services, so it gets no reserve."""
        cpu, reserve_cpu = self.cpu, 0
        if cpu is None:
            cpu, reserve_cpu = (psutil.cpu_count() or 1) * MILLICORES, _RESERVE_CPU
        memory, reserve_memory = self.memory, 0
        if memory is None:
            memory = psutil.virtual_memory().total
            reserve_memory = min(int(memory * _RESERVE_MEMORY_SHARE), _MAX_RESERVE_MEMORY)
        return Host(
            self.name,
            cpu,
            memory,
            reserve_cpu if self.reserve_cpu is None else self.reserve_cpu,
            reserve_memory if self.reserve_memory is None else self.reserve_memory,
            pool=self.pool,
            labels=self.labels,
            runtimes=self.runtimes,
            address=self.address,
            devices=self.devices,
            resources=self.resources,
            burst=self.burst,
            architecture=docker_architecture(platform.machine()),
        )
