"""The keys of a service that say what runs."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable
from posixpath import normpath
from typing import Annotated, Literal, get_args

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
)

from serviced_sched.formats.native.devices import DeviceRequests
from serviced_sched.formats.native.entry import Entry, spend
from serviced_sched.formats.native.healthcheck import HealthEntry
from serviced_sched.formats.native.imports import Imports, OwnPorts
from serviced_sched.formats.native.mounts import ConfigEntry, VolumeEntry
from serviced_sched.formats.native.networks import Aliases, Memberships
from serviced_sched.formats.native.ports import PortEntry, check_ports, on_host_network, ports_of
from serviced_sched.formats.native.privileges import Capabilities, DeviceFile, SecurityOption
from serviced_sched.formats.native.restart import RestartEntry
from serviced_sched.formats.native.secrets import SecretEntry
from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.tuning import ExtraHosts, TmpfsMounts, Ulimits, ulimits_of
from serviced_sched.formats.native.values import (
    COMMAND_SCHEMA,
    Cpu,
    Duration,
    Environment,
    Flag,
    Labels,
    Options,
    Size,
    Text,
    Whole,
    as_command,
    one_of,
    scalar,
    typed,
)
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.limits import PORTS
from serviced_sched.model.service import NO_TASK
from serviced_sched.model.task import (
    ALWAYS_RESTART,
    Command,
    HostDevice,
    Limits,
    PullPolicy,
    Task,
    Tmpfs,
)
from serviced_sched.model.units import format_size

RESERVED_LABELS = "serviced-sched."
_DOCKER_MIN_MEMORY = 6 * 1024**2
_DOCKER_MIN_CPU = 10
_MAX_COMMAND = 128 * 1024  # Linux's limit for one argument

# As Linux numbers them, from 1. The machine that reads the file may number them otherwise.
_SIGNAL_NAMES = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP "
    "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)
_SIGNALS = {str(number): f"SIG{name}" for number, name in enumerate(_SIGNAL_NAMES.split(), 1)}
_REAL_TIME_SIGNAL = re.compile(r"SIGRTMIN(\+([1-9]|1[0-5]))?|SIGRTMAX(-([1-9]|1[0-4]))?")
_NetworkMode = Literal["bridge", "host", "none"]
_PullPolicy = Annotated[
    PullPolicy,
    one_of(PullPolicy, if_not_present="missing"),
    WithJsonSchema({"type": "string", "enum": [*get_args(PullPolicy), "if_not_present"]}),
]


def _signal(text: str) -> str:
    if not (word := text.strip().upper()):
        return ""
    name = _SIGNALS.get(word) or "SIG" + word.removeprefix("SIG")
    if name not in _SIGNALS.values() and not _REAL_TIME_SIGNAL.fullmatch(name):
        hint = did_you_mean(name, _SIGNALS.values()) if word.isalpha() else ""
        raise ValueError(f"{quoted(text)} is not a signal{hint or '; write it like SIGTERM'}")
    return name


def _image(text: str) -> str:
    if re.search(r"[\s$]", text):
        raise ValueError(
            f"{quoted(text)} is not an image; write it like nginx:1.27, with no spaces or variables"
        )
    return text


def _check_targets(targets: Iterable[str]) -> None:
    for target, uses in Counter(map(normpath, targets)).items():
        if uses > 1:
            raise ValueError(f"{quoted(target)} is a target twice; keep one")


def _file_targets(info: ValidationInfo) -> list[str]:
    secrets = (entry.use() for entry in info.data.get("secrets", ()))
    return [file.target for file in (*info.data.get("configs", ()), *secrets) if file.target]


class LimitsEntry(Entry):
    """What Docker enforces. Zero is unlimited."""

    cpu: Cpu = Field(0, description="Cores.")
    memory: Size = 0
    pids: Whole = Field(0, description="Processes and threads.")

    @field_validator("cpu")
    @classmethod
    def _enough_cpu(cls, cpu: int) -> int:
        if 0 < cpu < _DOCKER_MIN_CPU:
            raise ValueError("is below Docker's minimum; give at least 0.01")
        return cpu

    @field_validator("memory")
    @classmethod
    def _enough_memory(cls, memory: int) -> int:
        if 0 < memory < _DOCKER_MIN_MEMORY:
            raise ValueError(
                f"{format_size(memory)} is below Docker's minimum; "
                f"give at least {format_size(_DOCKER_MIN_MEMORY)}"
            )
        return memory

    def limits(self) -> Limits | None:
        limits = Limits(self.cpu, self.memory, self.pids)
        return None if limits == Limits() else limits


class TaskEntry(Entry):
    # A validator sees the keys that are declared above its own, so their order matters.
    image: Annotated[str, scalar(_image), typed("string")] = Field(
        "", description="The Docker image. Without one, the command runs as a plain process."
    )
    command: Annotated[Command, PlainValidator(as_command), COMMAND_SCHEMA] = Field(
        (), description="A command line, or a list of words."
    )
    entrypoint: Annotated[Command | None, PlainValidator(as_command), COMMAND_SCHEMA] = Field(
        None, description="Replaces the image's; an empty one clears it."
    )
    environment: Environment = Field(default_factory=dict, description="Environment variables.")
    user: Text = Field("", description="The user to run as: name, uid or uid:gid.")
    working_dir: Text = Field("", description="The directory to start in.")
    labels: Labels = Field(default_factory=dict, description="Container labels.")
    limits: LimitsEntry | None = None
    network_mode: Annotated[_NetworkMode, one_of(_NetworkMode)] = Field(
        "bridge", description="With `host` it shares its host's network; with `none` it has none."
    )
    ports: Annotated[tuple[PortEntry, ...], AfterValidator(check_ports)] = ()
    aliases: Aliases = Field((), description="Further names by which it is found.")
    networks: Memberships = Field(
        default_factory=dict, description="The networks that it is on; by default `default`."
    )
    volumes: tuple[VolumeEntry, ...] = ()
    configs: tuple[ConfigEntry, ...] = ()
    imports: Imports = Field((), description="Ports of other services, reached on localhost.")
    own_ports: OwnPorts = Field((), description="Ports that it listens on, which no import takes.")
    secrets: tuple[SecretEntry, ...] = ()
    devices: DeviceRequests = ()
    host_devices: tuple[DeviceFile, ...] = Field(
        (), description="Device files, as SOURCE[:TARGET[:PERMISSIONS]]."
    )
    privileged: Flag = Field(False, description="Give it every capability and device.")
    cap_add: Capabilities = Field((), description="Linux capabilities to add.")
    cap_drop: Capabilities = Field((), description="Linux capabilities to drop.")
    security_opt: tuple[SecurityOption, ...] = Field((), description="As for `docker run`.")
    read_only: Flag = Field(False, description="Its root file system cannot be written.")
    tmpfs: TmpfsMounts = Field((), description="Folders in memory, as PATH[:OPTIONS].")
    shm_size: Size = Field(0, description="The size of /dev/shm; by default the engine's.")
    sysctls: Options = Field(default_factory=dict, description="Kernel settings of its own.")
    ulimits: Ulimits = Field(default_factory=dict, description="Resource limits, by name.")
    extra_hosts: ExtraHosts = Field((), description="Lines for /etc/hosts, as NAME=ADDRESS.")
    healthcheck: HealthEntry | None = None
    restart_policy: RestartEntry | None = None
    one_shot: Flag = Field(False, description="It runs until it exits with 0, and is then ready.")
    stop_signal: Annotated[str, scalar(_signal), typed("string", "integer")] = Field(
        "", description="The signal that asks it to stop."
    )
    stop_grace_period: Duration = Field(
        NO_TASK.stop_grace_period, description="How long it may take to stop before it is killed."
    )
    stop_delay: Duration | None = Field(
        None, description="How long it serves on, out of discovery, before it is asked to stop."
    )
    pull_policy: _PullPolicy = Field(NO_TASK.pull_policy, description="When to pull the image.")
    init: Flag = Field(True, description="Run Docker's init as process 1.")
    templated: Flag = Field(False, description="Its texts hold placeholders, like @{index}.")

    @field_validator("command", "entrypoint")
    @classmethod
    def _splits(cls, command: Command, info: ValidationInfo) -> Command:
        if isinstance(command, str) and info.data.get("image"):
            if len(command) > _MAX_COMMAND:
                raise ValueError(
                    f"is over {format_size(_MAX_COMMAND)}; put the script in `configs`"
                )
            try:
                shlex.split(command)
            except ValueError as error:
                raise ValueError(
                    f"cannot be split into words: {str(error).lower()}; "
                    "mend the quoting, or write a list of words"
                ) from None
        return command

    @field_validator("working_dir")
    @classmethod
    def _absolute_in_a_container(cls, path: str, info: ValidationInfo) -> str:
        if path and info.data.get("image") and not path.startswith("/"):
            raise ValueError(f"{quoted(path)} must be an absolute path, like /app")
        return path

    @field_validator("labels")
    @classmethod
    def _not_reserved(cls, labels: dict[str, str]) -> dict[str, str]:
        if taken := [quoted(name) for name in labels if name.startswith(RESERVED_LABELS)]:
            raise ValueError(
                f"labels that start with {RESERVED_LABELS} are reserved; rename {', '.join(taken)}"
            )
        return labels

    @field_validator("ports")
    @classmethod
    def _suit_the_network(
        cls, entries: tuple[PortEntry, ...], info: ValidationInfo
    ) -> tuple[PortEntry, ...]:
        spend(info, PORTS, sum(len(entry.target) for entry in entries))
        return on_host_network(entries) if info.data.get("network_mode") == "host" else entries

    @field_validator("volumes", "configs")
    @classmethod
    def _distinct_targets(
        cls, entries: tuple[VolumeEntry | ConfigEntry, ...], info: ValidationInfo
    ) -> tuple[VolumeEntry | ConfigEntry, ...]:
        mounts = (*info.data.get("volumes", ()), *entries)
        _check_targets(mount.target for mount in mounts)
        return entries

    @field_validator("secrets")
    @classmethod
    def _displace_nothing(
        cls, entries: tuple[SecretEntry, ...], info: ValidationInfo
    ) -> tuple[SecretEntry, ...]:
        uses = [entry.use() for entry in entries]
        files = (*info.data.get("volumes", ()), *info.data.get("configs", ()), *uses)
        _check_targets(file.target for file in files if file.target)
        names = [*info.data.get("environment", ()), *(use.environment for use in uses)]
        for name, times in Counter(filter(None, names)).items():
            if times > 1:
                raise ValueError(f"variable {quoted(name)} is set twice; keep one")
        return entries

    @field_validator("tmpfs")
    @classmethod
    def _hide_nothing(cls, mounts: tuple[Tmpfs, ...], info: ValidationInfo) -> tuple[Tmpfs, ...]:
        folders = (mount.target for mount in (*info.data.get("volumes", ()), *mounts))
        _check_targets((*folders, *_file_targets(info)))
        return mounts

    @field_validator("one_shot")
    @classmethod
    def _is_not_probed(cls, one_shot: bool, info: ValidationInfo) -> bool:
        if one_shot and (health := info.data.get("healthcheck")) and health.check():
            raise ValueError("is ready when it has exited with 0; remove its healthcheck")
        return one_shot

    @field_validator("host_devices")
    @classmethod
    def _distinct_devices(cls, devices: tuple[HostDevice, ...]) -> tuple[HostDevice, ...]:
        _check_targets(device.target for device in devices)
        return devices

    @field_validator("volumes")
    @classmethod
    def _sized_once(cls, entries: tuple[VolumeEntry, ...]) -> tuple[VolumeEntry, ...]:
        uses = Counter(entry.source for entry in entries)
        for entry in entries:
            if entry.size and uses[entry.source] > 1:
                raise ValueError(f"{entry.source} has a size and is mounted twice; rename one")
        return entries

    def task(self) -> Task:
        return Task(
            image=self.image,
            command=self.command,
            entrypoint=self.entrypoint,
            environment=self.environment,
            user=self.user,
            working_dir=self.working_dir,
            labels=self.labels,
            limits=self.limits.limits() if self.limits else None,
            ports=ports_of(self.ports),
            volumes=tuple(entry.volume() for entry in self.volumes),
            configs=tuple(entry.config() for entry in self.configs),
            healthcheck=self.healthcheck.check() if self.healthcheck else None,
            stop_signal=self.stop_signal,
            stop_grace_period=self.stop_grace_period,
            stop_delay=self.stop_delay,
            pull_policy=self.pull_policy,
            devices=tuple(entry.request() for entry in self.devices),
            init=self.init,
            imports=tuple(dict.fromkeys(entry.imported() for entry in self.imports)),
            own_ports=self.own_ports,
            templated=self.templated,
            secrets=tuple(entry.use() for entry in self.secrets),
            privileged=self.privileged,
            network_mode=self.network_mode,
            cap_add=self.cap_add,
            cap_drop=self.cap_drop,
            host_devices=self.host_devices,
            restart_policy=self.restart_policy.policy() if self.restart_policy else ALWAYS_RESTART,
            one_shot=self.one_shot,
            read_only=self.read_only,
            tmpfs=self.tmpfs,
            shm_size=self.shm_size,
            sysctls=self.sysctls,
            ulimits=ulimits_of(self.ulimits),
            extra_hosts=self.extra_hosts,
            security_opt=self.security_opt,
            aliases=self.aliases,
        )
