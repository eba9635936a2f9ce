"""`TaskEntry`: the keys of a service that say what runs, with which limits and privileges."""

import json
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

from serviced_sched.formats.input import read_file
from serviced_sched.formats.native.build import BuildEntry
from serviced_sched.formats.native.devices import DeviceRequests
from serviced_sched.formats.native.entry import Entry, get_context, one_or_more, spend
from serviced_sched.formats.native.healthcheck import HealthEntry
from serviced_sched.formats.native.imports import Imports, OwnPorts
from serviced_sched.formats.native.mounts import ConfigEntry, ProjectFilesEntry, VolumeEntry
from serviced_sched.formats.native.networks import Aliases, Memberships
from serviced_sched.formats.native.ports import (
    PortEntry,
    check_ports,
    expand_ports,
    publish_on_host_network,
)
from serviced_sched.formats.native.secrets import SecretEntry
from serviced_sched.formats.native.source import quote
from serviced_sched.formats.native.tuning import ExtraHosts, Ulimits, to_ulimits
from serviced_sched.formats.native.values import (
    COMMAND_SCHEMA,
    Cpu,
    Duration,
    Environment,
    Flag,
    Labels,
    Options,
    Period,
    Size,
    Text,
    Whole,
    as_command,
    as_text,
    json_type,
    one_of,
    parse_absolute_path,
    scalar,
)
from serviced_sched.model.access import NO_NEW_PRIVILEGES
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.limits import PORTS
from serviced_sched.model.service import NO_TASK
from serviced_sched.model.task import (
    ALWAYS_RESTART,
    Command,
    HostDevice,
    Limits,
    PullPolicy,
    RestartCondition,
    RestartPolicy,
    Task,
    Tmpfs,
)
from serviced_sched.model.units import format_size

_CAPABILITY_NAMES = (
    "ALL AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND BPF CHECKPOINT_RESTORE CHOWN "
    "DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL LEASE LINUX_IMMUTABLE "
    "MAC_ADMIN MAC_OVERRIDE MKNOD NET_ADMIN NET_BIND_SERVICE NET_BROADCAST NET_RAW PERFMON SETFCAP "
    "SETGID SETPCAP SETUID SYSLOG SYS_ADMIN SYS_BOOT SYS_CHROOT SYS_MODULE SYS_NICE SYS_PACCT "
    "SYS_PTRACE SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG WAKE_ALARM"
)
_CAPABILITIES = _CAPABILITY_NAMES.split()
_SECURITY_OPTION = re.compile(
    rf"(?P<confining>{NO_NEW_PRIVILEGES}([:=]true)?)|{NO_NEW_PRIVILEGES}[:=]false"
    r"|seccomp[:=](unconfined|builtin)|(apparmor|label)[:=]\S+|systempaths[:=]unconfined"
    r"|writable-cgroups[:=](true|false)"
)
SECCOMP_FILE = re.compile(r"seccomp[:=](?!unconfined$|builtin$|\{)(.+)")
_SECCOMP_TEXT = re.compile(r"seccomp[:=](\{.*)", re.DOTALL)
_PERMISSIONS = re.compile("[rwm]{1,3}")

# This stands for the name of a built image until the service's app is known. No file can give it.
UNNAMED_IMAGE = "(built)"
RESERVED_LABELS = "serviced-sched."
_DOCKER_MIN_MEMORY = 6 * 1024**2
_DOCKER_MIN_CPU = 10
_MAX_COMMAND = 128 * 1024  # Linux's limit for one argument

# These are in the order of Linux's numbers, from 1. The machine that reads the file may number them
# differently.
_SIGNAL_NAMES = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP "
    "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)
_SIGNALS = {str(number): f"SIG{name}" for number, name in enumerate(_SIGNAL_NAMES.split(), 1)}
_REAL_TIME_SIGNAL = re.compile(r"SIGRTMIN(\+([1-9]|1[0-5]))?|SIGRTMAX(-([1-9]|1[0-4]))?")
_Mount = VolumeEntry | ProjectFilesEntry | ConfigEntry
_NetworkMode = Literal["bridge", "host", "none"]
_PullPolicy = Annotated[
    PullPolicy,
    one_of(PullPolicy, if_not_present="missing"),
    WithJsonSchema({"type": "string", "enum": [*get_args(PullPolicy), "if_not_present"]}),
]


def _parse_tmpfs(text: str) -> Tmpfs:
    target, _, options = text.partition(":")
    return Tmpfs(parse_absolute_path(target), options)


_TmpfsText = Annotated[Tmpfs, scalar(_parse_tmpfs), json_type("string")]
_TmpfsMounts = Annotated[tuple[_TmpfsText, ...], one_or_more(_TmpfsText)]


def _parse_capability(text: str) -> str:
    name = text.strip().upper().removeprefix("CAP_")
    if name not in _CAPABILITIES:
        hint = did_you_mean(name, _CAPABILITIES) or "; write it like NET_ADMIN"
        raise ValueError(f"{quote(text)} is not a Linux capability{hint}")
    return name


def _parse_security_option(value: object, info: ValidationInfo) -> str:
    text = as_text(value).strip()
    if found := SECCOMP_FILE.fullmatch(text):
        return _format_seccomp_option(_read_seccomp_profile(found[1], info))
    if found := _SECCOMP_TEXT.fullmatch(text):
        return _format_seccomp_option(found[1])
    if not (found := _SECURITY_OPTION.fullmatch(text)):
        raise ValueError(
            f"{quote(text)} is not supported; give {NO_NEW_PRIVILEGES}, seccomp=FILE, "
            "seccomp=unconfined, apparmor=PROFILE, label=VALUE or systempaths=unconfined"
        )
    return NO_NEW_PRIVILEGES if found["confining"] else re.sub("[:=]", "=", found[0], count=1)


def _read_seccomp_profile(name: str, info: ValidationInfo) -> bytes:
    context = get_context(info)
    if context.folder is None:
        raise ValueError("cannot name a file here; give the profile itself, as seccomp={...}")
    path = context.folder / name
    try:
        return bytes(read_file(path, context.allowance))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}; check the path") from None


def _format_seccomp_option(content: str | bytes) -> str:
    """Returns the option with the profile inline.

    Docker's API takes that, so no host needs the file.
    """
    try:
        profile = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the seccomp profile is not valid JSON ({error}); fix it") from None
    # Docker runs a container with no filter at all if the profile is empty.
    if not (isinstance(profile, dict) and profile.get("defaultAction")):
        raise ValueError('the seccomp profile has no "defaultAction"; add one')
    return as_text(f"seccomp={json.dumps(profile, separators=(',', ':'), sort_keys=True)}")


def _parse_host_device(text: str) -> HostDevice:
    source, *rest = text.split(":")
    permissions = rest.pop() if rest and _PERMISSIONS.fullmatch(rest[-1]) else "rwm"
    if rest[1:] or not all(path.startswith("/") for path in (source, *rest)):
        raise ValueError(
            f"{quote(text)} is not a device; write SOURCE[:TARGET[:PERMISSIONS]], "
            "like /dev/ttyUSB0 or /dev/sda:/dev/xvda:r"
        )
    target = rest[0] if rest else source
    ordered = "".join(letter for letter in "rwm" if letter in permissions)
    return HostDevice(parse_absolute_path(source), parse_absolute_path(target), ordered)


_Capabilities = Annotated[
    tuple[Annotated[str, scalar(_parse_capability), json_type("string")], ...],
    AfterValidator(lambda names: tuple(dict.fromkeys(names))),
]
_DeviceFile = Annotated[HostDevice, scalar(_parse_host_device), json_type("string")]
_SecurityOption = Annotated[str, PlainValidator(_parse_security_option), json_type("string")]


class RestartEntry(Entry):
    """Whether an instance that exits is started again, and when."""

    condition: Annotated[RestartCondition, one_of(RestartCondition)] = Field(
        ALWAYS_RESTART.condition, description="Which exits are followed by a restart."
    )
    delay: Duration = Field(ALWAYS_RESTART.delay, description="The minimum wait before a restart.")
    max_attempts: Whole = Field(
        ALWAYS_RESTART.max_attempts, description="The most restarts in a row; 0 is no limit."
    )
    window: Period = Field(
        ALWAYS_RESTART.window, description="A run of this length resets the count."
    )

    def to_policy(self) -> RestartPolicy:
        return RestartPolicy(**dict(self))


def _parse_signal(text: str) -> str:
    if not (word := text.strip().upper()):
        return ""
    name = _SIGNALS.get(word) or "SIG" + word.removeprefix("SIG")
    if name not in _SIGNALS.values() and not _REAL_TIME_SIGNAL.fullmatch(name):
        hint = did_you_mean(name, _SIGNALS.values()) if word.isalpha() else ""
        raise ValueError(f"{quote(text)} is not a signal{hint or '; write it like SIGTERM'}")
    return name


def _parse_image(text: str) -> str:
    if re.search(r"[\s$]", text) or text == UNNAMED_IMAGE:
        raise ValueError(
            f"{quote(text)} is not an image; write it like nginx:1.27, with no spaces or variables"
        )
    return text


def _check_unique_targets(targets: Iterable[str]) -> None:
    for target, uses in Counter(map(normpath, targets)).items():
        if uses > 1:
            raise ValueError(f"{quote(target)} is a target twice; keep one")


def _list_mounts(info: ValidationInfo) -> tuple[_Mount, ...]:
    return *info.data.get("volumes", ()), *info.data.get("project_files", ())


def _list_file_targets(info: ValidationInfo) -> list[str]:
    secrets = (entry.to_use() for entry in info.data.get("secrets", ()))
    return [file.target for file in (*info.data.get("configs", ()), *secrets) if file.target]


class LimitsEntry(Entry):
    """The resource limits that Docker enforces. Zero means unlimited."""

    cpu: Cpu = Field(0, description="Cores.")
    memory: Size = 0
    pids: Whole = Field(0, description="Processes and threads.")

    @field_validator("cpu")
    @classmethod
    def _check_minimum_cpu(cls, cpu: int) -> int:
        if 0 < cpu < _DOCKER_MIN_CPU:
            raise ValueError("is below Docker's minimum; give at least 0.01")
        return cpu

    @field_validator("memory")
    @classmethod
    def _check_minimum_memory(cls, memory: int) -> int:
        if 0 < memory < _DOCKER_MIN_MEMORY:
            raise ValueError(
                f"{format_size(memory)} is below Docker's minimum; "
                f"give at least {format_size(_DOCKER_MIN_MEMORY)}"
            )
        return memory

    def to_limits(self) -> Limits | None:
        limits = Limits(self.cpu, self.memory, self.pids)
        return None if limits == Limits() else limits


class TaskEntry(Entry):
    # A validator sees the keys that are declared above its own, so their order matters.
    build: BuildEntry | None = None
    image: Annotated[str, scalar(_parse_image), json_type("string")] = Field(
        "",
        validate_default=True,
        description="The Docker image. With neither it nor `build`, it is a plain process.",
    )
    command: Annotated[Command, PlainValidator(as_command), COMMAND_SCHEMA] = Field(
        (), description="A command line, or a list of words."
    )
    entrypoint: Annotated[Command | None, PlainValidator(as_command), COMMAND_SCHEMA] = Field(
        None, description="Replaces the image's entrypoint; an empty one clears it."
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
    aliases: Aliases = Field((), description="Additional DNS names for the service.")
    networks: Memberships = Field(
        default_factory=dict, description="The networks that it is on; by default `default`."
    )
    volumes: tuple[VolumeEntry, ...] = ()
    project_files: tuple[ProjectFilesEntry, ...] = ()
    configs: tuple[ConfigEntry, ...] = ()
    imports: Imports = Field((), description="Ports of other services, reached on localhost.")
    own_ports: OwnPorts = Field((), description="Ports that it listens on, which no import takes.")
    secrets: tuple[SecretEntry, ...] = ()
    devices: DeviceRequests = ()
    host_devices: tuple[_DeviceFile, ...] = Field(
        (), description="Device files, as SOURCE[:TARGET[:PERMISSIONS]]."
    )
    privileged: Flag = Field(False, description="Give the container every capability and device.")
    cap_add: _Capabilities = Field((), description="Linux capabilities to add.")
    cap_drop: _Capabilities = Field((), description="Linux capabilities to drop.")
    security_opt: tuple[_SecurityOption, ...] = Field((), description="As for `docker run`.")
    read_only: Flag = Field(False, description="Make the root file system read-only.")
    tmpfs: _TmpfsMounts = Field((), description="Folders in memory, as PATH[:OPTIONS].")
    shm_size: Size = Field(0, description="The size of /dev/shm; by default the engine's.")
    sysctls: Options = Field(default_factory=dict, description="Kernel settings for the container.")
    ulimits: Ulimits = Field(default_factory=dict, description="Resource limits, by name.")
    extra_hosts: ExtraHosts = Field((), description="Lines for /etc/hosts, as NAME=ADDRESS.")
    healthcheck: HealthEntry | None = None
    restart_policy: RestartEntry | None = None
    one_shot: Flag = Field(False, description="It runs until it exits with 0, and is then ready.")
    stop_signal: Annotated[str, scalar(_parse_signal), json_type("string", "integer")] = Field(
        "", description="The signal that asks it to stop."
    )
    stop_grace_period: Duration = Field(
        NO_TASK.stop_grace_period, description="How long it may take to stop before it is killed."
    )
    stop_delay: Duration | None = Field(
        None, description="How long it keeps running after it leaves discovery, before the signal."
    )
    pull_policy: _PullPolicy = Field(NO_TASK.pull_policy, description="When to pull the image.")
    init: Flag = Field(True, description="Run Docker's init as process 1.")
    templated: Flag = Field(False, description="Values may hold placeholders, like @{index}.")

    @field_validator("image")
    @classmethod
    def _default_to_built_image(cls, image: str, info: ValidationInfo) -> str:
        # `build` is absent from the data if it has a mistake, which is then reported alone.
        return image or (UNNAMED_IMAGE if info.data.get("build", True) else "")

    @field_validator("command", "entrypoint")
    @classmethod
    def _check_command_splits(cls, command: Command, info: ValidationInfo) -> Command:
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
                    "fix the quoting, or write a list of words"
                ) from None
        return command

    @field_validator("working_dir")
    @classmethod
    def _check_working_dir(cls, path: str, info: ValidationInfo) -> str:
        if path and info.data.get("image") and not path.startswith("/"):
            raise ValueError(f"{quote(path)} must be an absolute path, like /app")
        return path

    @field_validator("labels")
    @classmethod
    def _refuse_reserved_labels(cls, labels: dict[str, str]) -> dict[str, str]:
        if taken := [quote(name) for name in labels if name.startswith(RESERVED_LABELS)]:
            raise ValueError(
                f"labels that start with {RESERVED_LABELS} are reserved; rename {', '.join(taken)}"
            )
        return labels

    @field_validator("ports")
    @classmethod
    def _adapt_ports_to_network(
        cls, entries: tuple[PortEntry, ...], info: ValidationInfo
    ) -> tuple[PortEntry, ...]:
        spend(info, PORTS, sum(len(entry.target) for entry in entries))
        return (
            publish_on_host_network(entries) if info.data.get("network_mode") == "host" else entries
        )

    @field_validator("volumes", "project_files", "configs")
    @classmethod
    def _check_mount_targets(
        cls, entries: tuple[_Mount, ...], info: ValidationInfo
    ) -> tuple[_Mount, ...]:
        mounts = (*_list_mounts(info), *entries)
        _check_unique_targets(mount.target for mount in mounts)
        return entries

    @field_validator("secrets")
    @classmethod
    def _check_secret_targets(
        cls, entries: tuple[SecretEntry, ...], info: ValidationInfo
    ) -> tuple[SecretEntry, ...]:
        uses = [entry.to_use() for entry in entries]
        files = (*_list_mounts(info), *info.data.get("configs", ()), *uses)
        _check_unique_targets(file.target for file in files if file.target)
        names = [*info.data.get("environment", ()), *(use.environment for use in uses)]
        for name, times in Counter(filter(None, names)).items():
            if times > 1:
                raise ValueError(f"variable {quote(name)} is set twice; keep one")
        return entries

    @field_validator("tmpfs")
    @classmethod
    def _check_tmpfs_targets(
        cls, mounts: tuple[Tmpfs, ...], info: ValidationInfo
    ) -> tuple[Tmpfs, ...]:
        folders = (mount.target for mount in (*_list_mounts(info), *mounts))
        _check_unique_targets((*folders, *_list_file_targets(info)))
        return mounts

    @field_validator("one_shot")
    @classmethod
    def _refuse_one_shot_healthcheck(cls, one_shot: bool, info: ValidationInfo) -> bool:
        if one_shot and (health := info.data.get("healthcheck")) and health.to_health_check():
            raise ValueError("is ready when it has exited with 0; remove its healthcheck")
        return one_shot

    @field_validator("host_devices")
    @classmethod
    def _check_device_targets(cls, devices: tuple[HostDevice, ...]) -> tuple[HostDevice, ...]:
        _check_unique_targets(device.target for device in devices)
        return devices

    @field_validator("volumes")
    @classmethod
    def _check_sized_volumes(cls, entries: tuple[VolumeEntry, ...]) -> tuple[VolumeEntry, ...]:
        uses = Counter(entry.source for entry in entries)
        for entry in entries:
            if entry.size and uses[entry.source] > 1:
                raise ValueError(f"{entry.source} has a size and is mounted twice; rename one")
        return entries

    def to_task(self) -> Task:
        return Task(
            image=self.image,
            command=self.command,
            entrypoint=self.entrypoint,
            environment=self.environment,
            user=self.user,
            working_dir=self.working_dir,
            labels=self.labels,
            limits=self.limits.to_limits() if self.limits else None,
            ports=expand_ports(self.ports),
            volumes=tuple(entry.to_volume() for entry in self.volumes),
            project_files=tuple(entry.to_files() for entry in self.project_files),
            configs=tuple(entry.to_config() for entry in self.configs),
            healthcheck=self.healthcheck.to_health_check() if self.healthcheck else None,
            stop_signal=self.stop_signal,
            stop_grace_period=self.stop_grace_period,
            stop_delay=self.stop_delay,
            pull_policy=self.pull_policy,
            devices=tuple(entry.to_request() for entry in self.devices),
            init=self.init,
            imports=tuple(dict.fromkeys(entry.to_import() for entry in self.imports)),
            own_ports=self.own_ports,
            templated=self.templated,
            secrets=tuple(entry.to_use() for entry in self.secrets),
            privileged=self.privileged,
            network_mode=self.network_mode,
            cap_add=self.cap_add,
            cap_drop=self.cap_drop,
            host_devices=self.host_devices,
            restart_policy=self.restart_policy.to_policy()
            if self.restart_policy
            else ALWAYS_RESTART,
            one_shot=self.one_shot,
            read_only=self.read_only,
            tmpfs=self.tmpfs,
            shm_size=self.shm_size,
            sysctls=self.sysctls,
            ulimits=to_ulimits(self.ulimits),
            extra_hosts=self.extra_hosts,
            security_opt=self.security_opt,
            aliases=self.aliases,
        )
