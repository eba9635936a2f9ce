"""A task is what a service runs. Any change to it replaces the service's containers."""

import re
from hashlib import sha256
from typing import Annotated, Literal

import msgspec

from serviced_sched.model.builds import built_tag, is_built
from serviced_sched.model.container_options import NO_CONTAINER_OPTIONS, ContainerOptions
from serviced_sched.model.devices import Device, DeviceRequest
from serviced_sched.model.imports import Import, IndexedPort
from serviced_sched.model.network import ONLY_DEFAULT, Attachment, Group, NetworkUse
from serviced_sched.model.value import Value, defaults_of

RuntimeName = Literal["docker", "process"]
Protocol = Literal["tcp", "udp"]
PullPolicy = Literal["missing", "always", "never"]
MountOption = Literal[
    "nocopy", "z", "Z", "shared", "rshared", "slave", "rslave", "private", "rprivate"
]
RestartCondition = Literal["any", "on-failure", "none"]


# Docker splits a string into words, as Compose does; the process runtime gives it to /bin/sh.
Command = str | tuple[str, ...]


class Port(Value, frozen=True):
    target: int
    published: int | None = None  # None lets the host pick a free port
    protocol: Protocol = "tcp"
    host_ip: str = ""  # empty means the agent's publishing address
    ingress: bool = False  # it answers on every host that has the cluster network


class Volume(Value, frozen=True):
    type: Literal["volume", "bind"]
    source: str  # a volume's name within the app, or an absolute path on the host
    target: str
    read_only: bool = False
    per_instance: bool = False  # each index has a volume of its own
    # With a size, each index has its own disk on a datastore. The two expressions choose which.
    size: int = 0
    requires: str = ""
    rank: str = ""  # empty means the datastore with the most room
    create: bool = False  # create a bind mount's source if it is missing and has never existed
    shared: bool = False  # every host has the same files there
    name: str = ""  # its own name in Docker; if empty, the cluster names it
    external: bool = False  # it must exist already, under `name`
    driver: str = ""
    driver_opts: dict[str, str] = msgspec.field(default_factory=dict)
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    options: tuple[MountOption, ...] = ()
    project_path: str = ""  # for a created bind mount, the relative path that it stands for
    # Only a worker sets the remaining fields, from the volume's record.
    must_exist: bool = False
    mount_point: str = ""
    adopted: bool = False
    generation: int = 0


class ProjectFiles(Value, frozen=True):
    """A file or a folder of the project, which is mounted read-only from the cluster's copy."""

    target: str
    digest: str  # of its archive; see `runtime/project_archive.py`


class ConfigFile(Value, frozen=True):
    target: str
    content: str
    mode: int = 0o644
    uid: int = 0
    gid: int = 0


class SecretUse(Value, frozen=True):
    """How a task receives a secret. Exactly one of `target` and `environment` is set."""

    source: str  # a secret's name within the app
    target: str = ""  # a file's path
    environment: str = ""  # a variable's name
    mode: int = 0o444
    uid: int = 0
    gid: int = 0


class HostDevice(Value, frozen=True):
    """A device file that is named by its path. The scheduler does not track its use."""

    source: str
    target: str
    permissions: str = "rwm"


class HttpCheck(Value, frozen=True):
    port: int
    path: str = "/"


class HealthCheck(Value, frozen=True):
    """A health check. Exactly one of `test`, `http` and `tcp` is set.

    Its ports are the container's own, not the published ones.
    """

    test: tuple[str, ...] = ()  # a program and its arguments
    http: HttpCheck | None = None
    tcp: int | None = None
    interval: float = 10.0
    timeout: float = 5.0
    retries: int = 3
    start_period: float = 0.0
    start_interval: float = 0.0  # between checks until it is first healthy; 0 means twice a second


class Limits(Value, frozen=True):
    """The most that a container may use. Zero means no limit."""

    cpu: int = 0
    memory: int = 0
    pids: int = 0


class Tmpfs(Value, frozen=True):
    target: str
    options: str = ""  # as for mount(8): "size=64m,mode=1777"


class Ulimit(Value, frozen=True):
    name: str
    soft: int
    hard: int


class Terminal(Value, frozen=True):
    rows: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    columns: Annotated[int, msgspec.Meta(ge=1, le=65535)]


class RestartPolicy(Value, frozen=True):
    condition: RestartCondition = "any"
    delay: float = 0.0  # the shortest wait; the back-off may be longer
    max_attempts: int = 0  # in a row; 0 means no limit
    window: float = 60.0  # a run this long resets the count of failures


ALWAYS_RESTART = RestartPolicy()


class Task(Value, frozen=True):
    image: str = ""
    image_build: str = ""  # set by the cluster to the build that `image` referred to when applied
    command: Command = ()
    entrypoint: Command | None = None  # None keeps the image's; empty clears it
    environment: dict[str, str] = msgspec.field(default_factory=dict)
    user: str = ""
    working_dir: str = ""
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    limits: Limits | None = None
    ports: tuple[Port, ...] = ()
    volumes: tuple[Volume, ...] = ()
    configs: tuple[ConfigFile, ...] = ()
    healthcheck: HealthCheck | None = None
    stop_signal: str = ""  # like "SIGINT"; empty means the image's, or SIGTERM
    stop_grace_period: float = 10.0
    pull_policy: PullPolicy = "missing"
    devices: tuple[DeviceRequest, ...] = ()  # at most one for each kind
    granted: tuple[Device, ...] = ()  # set only by a worker, to the devices that the instance has
    init: bool = True  # lets a plain command obey SIGTERM; off where it must be process 1
    templated: bool = False  # its texts hold placeholders, such as the instance's index
    secrets: tuple[SecretUse, ...] = ()
    # The secrets' values, by name. Only a worker sets them, for an instance's first start.
    revealed: dict[str, bytes] = msgspec.field(default_factory=dict)
    privileged: bool = False
    network_mode: Literal["bridge", "host", "none"] = "bridge"
    cap_add: tuple[str, ...] = ()
    cap_drop: tuple[str, ...] = ()
    host_devices: tuple[HostDevice, ...] = ()
    # The wait between leaving discovery and the stop signal; see `stop_delay_of`.
    stop_delay: float | None = None
    restart_policy: RestartPolicy = ALWAYS_RESTART
    one_shot: bool = False  # it is ready once it has exited with 0, and is not restarted
    read_only: bool = False  # whether its root file system is read-only
    tmpfs: tuple[Tmpfs, ...] = ()
    shm_size: int = 0  # 0 means Docker's default
    sysctls: dict[str, str] = msgspec.field(default_factory=dict)
    ulimits: tuple[Ulimit, ...] = ()
    extra_hosts: tuple[str, ...] = ()  # NAME:ADDRESS
    security_opt: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()  # more names within the app
    container: ContainerOptions = NO_CONTAINER_OPTIONS
    networks: tuple[NetworkUse, ...] = ()  # empty means its app's default network
    imports: tuple[Import, ...] = ()
    own_ports: tuple[IndexedPort, ...] = ()  # it listens on these itself, so no import takes them
    attachment: Attachment | None = None  # set only by a worker on the cluster network
    # Only `run` sets these two. The container's streams go to its session, and to no log.
    attached: bool = False
    terminal: Terminal | None = None
    project_files: tuple[ProjectFiles, ...] = ()

    @property
    def needs_address(self) -> bool:
        """Whether it is a container that needs an address on a bridge."""
        return bool(self.image) and self.network_mode == "bridge"

    @property
    def network_uses(self) -> tuple[NetworkUse, ...]:
        """The networks on which its names resolve, even if it needs no address there."""
        return () if self.network_mode == "none" else self.networks or ONLY_DEFAULT

    def group(self, app: str, service: str) -> Group:
        uses = self.network_uses
        return Group(
            app,
            tuple(sorted({use.id(app) for use in uses})),
            all(use.internal for use in uses),
            service if self.container.hostname else "",
        )

    @property
    def exact_image(self) -> str:
        """The reference that its container is created from."""
        build = self.image_build
        return built_tag(build) if is_built(build) else build or self.image

    @property
    def runtime(self) -> RuntimeName | None:
        """The runtime that it needs, or None if it can be planned but not run."""
        if self.image:
            return "docker"
        return "process" if self.command or self.entrypoint else None


def revision_of(task: Task) -> str:
    """Returns the task's revision, a hash that is the same for equal tasks in every release."""
    # The round trip makes 10 and 10.0 one value.
    canonical = msgspec.convert(msgspec.to_builtins(task), Task)
    encoded = msgspec.json.encode(_without_defaults(canonical), order="sorted")
    return sha256(encoded).hexdigest()[:16]


def _without_defaults(value: object) -> object:
    """Returns the value as plain data, without the fields that equal their defaults.

    msgspec omits a default only when it is the very same object, which is not enough here.
    """
    if isinstance(value, tuple):
        return [_without_defaults(item) for item in value]
    if not isinstance(value, Value):
        return value
    return {
        name: _without_defaults(item)
        for name, default in defaults_of(type(value))
        if (item := getattr(value, name)) != default
    }


_MAX_IMAGE_NAME = 255
_MAX_REFERENCE = 1024  # including its registry, tag and digest

_LABEL = r"[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_REGISTRY = rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9A-Fa-f:]+\])(?::[0-9]+)?"
_PATH_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_TAG = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_DIGEST = r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}"
_REFERENCE = re.compile(
    rf"(?:{_REGISTRY}/)?(?P<name>{_PATH_PART}(?:/{_PATH_PART})*)(?::{_TAG})?(?:@(?:{_DIGEST}))?"
)


def find_image_problem(image: str) -> str:
    """Returns what is wrong with an image name and how to fix it, as words to follow the name.

    The result is empty if the name is valid or empty.
    """
    if not image or _is_reference(image):
        return ""
    if _is_reference(image.lower()):
        fix = "write it in lower case, except for its tag"
    elif "://" in image:
        fix = "leave out the scheme, as in registry.example.com/shop/web:3"
    elif "@" in image and _is_reference(image.partition("@")[0]):
        fix = "write its digest as @sha256: and all 64 digits"
    else:
        fix = "write it like nginx:1.27 or registry.example.com:5000/shop/web:3"
    return f"is not an image; {fix}"


def _is_reference(text: str) -> bool:
    match = _REFERENCE.fullmatch(text) if len(text) <= _MAX_REFERENCE else None
    return match is not None and len(match["name"]) <= _MAX_IMAGE_NAME
