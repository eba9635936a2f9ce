"""Settings that only a container has. They keep Compose's names, and go to Docker as they are."""

from typing import Literal

import msgspec

from serviced_sched.model.value import Value

IpcMode = Literal["", "private", "shareable", "none", "host"]
CgroupMode = Literal["", "private", "host"]
HostMode = Literal["", "host"]

DEFAULT_LOG_DRIVER = "json-file"
# Any other driver makes the daemon write to an address or a file that the service chooses.
_LOCAL_LOG_DRIVERS = (DEFAULT_LOG_DRIVER, "local", "none")
_DEFAULT_CPU_SHARES = 1024
_DEFAULT_BLKIO_WEIGHT = 500


class Logging(Value, frozen=True):
    driver: str = DEFAULT_LOG_DRIVER
    options: dict[str, str] = msgspec.field(default_factory=dict)


class Hook(Value, frozen=True):
    """A command that is run in the container, after its start or before its stop."""

    command: tuple[str, ...]
    user: str = ""
    privileged: bool = False
    working_dir: str = ""
    environment: dict[str, str] = msgspec.field(default_factory=dict)


class DeviceRate(Value, frozen=True):
    path: str
    rate: int


class DeviceWeight(Value, frozen=True):
    path: str
    weight: int


class BlockIo(Value, frozen=True):
    weight: int = 0
    weight_device: tuple[DeviceWeight, ...] = ()
    device_read_bps: tuple[DeviceRate, ...] = ()
    device_write_bps: tuple[DeviceRate, ...] = ()
    device_read_iops: tuple[DeviceRate, ...] = ()
    device_write_iops: tuple[DeviceRate, ...] = ()


class ContainerOptions(Value, frozen=True):
    """A container's settings. Docker decides the value of any field that has its default."""

    hostname: str = ""
    domainname: str = ""
    mac_address: str = ""
    dns: tuple[str, ...] = ()
    dns_opt: tuple[str, ...] = ()
    dns_search: tuple[str, ...] = ()
    logging: Logging = Logging()
    runtime: str = ""  # an OCI runtime, such as runsc
    platform: str = ""  # OS[/ARCH[/VARIANT]]
    annotations: dict[str, str] = msgspec.field(default_factory=dict)
    storage_opt: dict[str, str] = msgspec.field(default_factory=dict)
    group_add: tuple[str, ...] = ()
    tty: bool = False
    stdin_open: bool = False
    ipc: IpcMode = ""
    pid: HostMode = ""
    uts: HostMode = ""
    userns_mode: HostMode = ""
    cgroup: CgroupMode = ""
    cgroup_parent: str = ""
    cpuset: str = ""
    cpu_shares: int = 0
    cpu_period: int = 0  # in microseconds, like the next three
    cpu_quota: int = 0
    cpu_rt_period: int = 0
    cpu_rt_runtime: int = 0
    memswap_limit: int = 0  # memory and swap together; -1 is unlimited
    mem_swappiness: int | None = None
    oom_kill_disable: bool = False
    oom_score_adj: int = 0
    blkio_config: BlockIo = BlockIo()
    device_cgroup_rules: tuple[str, ...] = ()
    cdi_devices: tuple[str, ...] = ()  # like vendor.com/class=name
    post_start: tuple[Hook, ...] = ()
    pre_stop: tuple[Hook, ...] = ()

    @property
    def has_power_over_host(self) -> bool:
        """Whether the options weaken the container's isolation, or can starve other work."""
        disk = self.blkio_config
        disk_weights = (disk.weight, *(device.weight for device in disk.weight_device))
        return bool(
            "host" in (self.ipc, self.pid, self.uts, self.userns_mode, self.cgroup)
            or self.cgroup_parent
            or self.runtime
            or self.annotations  # runtimes read settings from them
            or self.storage_opt
            or self.device_cgroup_rules
            or self.logging.driver not in _LOCAL_LOG_DRIVERS
            or self.oom_kill_disable
            or self.oom_score_adj < 0
            or self.cpu_rt_period
            or self.cpu_rt_runtime
            or self.cpu_shares > _DEFAULT_CPU_SHARES
            or max(disk_weights) > _DEFAULT_BLKIO_WEIGHT
            or any(hook.privileged for hook in (*self.post_start, *self.pre_stop))
        )


NO_CONTAINER_OPTIONS = ContainerOptions()
