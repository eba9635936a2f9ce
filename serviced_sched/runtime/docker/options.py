"""Translates a task's container options and devices to the fields of Docker's API."""

from typing import Any

from serviced_sched.model.container_options import (
    DEFAULT_LOG_DRIVER,
    NO_CONTAINER_OPTIONS,
    BlockIo,
    ContainerOptions,
    Logging,
)
from serviced_sched.model.devices import Device, DeviceRequest
from serviced_sched.model.task import HostDevice, Task
from serviced_sched.model.value import differing_fields
from serviced_sched.runtime.common import LOG_FILE_BYTES, LOG_FILES, driver_id
from serviced_sched.runtime.interface import RuntimeFailure

_Document = dict[str, Any]

_IN_CONFIG = {
    "hostname": "Hostname",
    "domainname": "Domainname",
    "mac_address": "MacAddress",
    "tty": "Tty",
    "stdin_open": "OpenStdin",
}
_IN_HOST_CONFIG = {
    "dns": "Dns",
    "dns_opt": "DnsOptions",
    "dns_search": "DnsSearch",
    "runtime": "Runtime",
    "annotations": "Annotations",
    "storage_opt": "StorageOpt",
    "group_add": "GroupAdd",
    "ipc": "IpcMode",
    "pid": "PidMode",
    "uts": "UTSMode",
    "userns_mode": "UsernsMode",
    "cgroup": "CgroupnsMode",
    "cgroup_parent": "CgroupParent",
    "cpuset": "CpusetCpus",
    "cpu_shares": "CpuShares",
    "cpu_period": "CpuPeriod",
    "cpu_quota": "CpuQuota",
    "cpu_rt_period": "CpuRealtimePeriod",
    "cpu_rt_runtime": "CpuRealtimeRuntime",
    "memswap_limit": "MemorySwap",
    "mem_swappiness": "MemorySwappiness",
    "oom_kill_disable": "OomKillDisable",
    "oom_score_adj": "OomScoreAdj",
    "device_cgroup_rules": "DeviceCgroupRules",
}
# Docker's command line implements this option itself; the daemon does not know it.
_UNMASKED_PATHS = "systempaths=unconfined"


def with_options(config: _Document, task: Task) -> _Document:
    """Returns the create request with the task's options and devices added."""
    options = task.container
    host_config = (
        config["HostConfig"]
        | _with_docker_names(options, _IN_HOST_CONFIG)
        | _block_io(options.blkio_config)
        | _security(task.security_opt)
        | _devices(task)
        | {"LogConfig": _log_config(options.logging)}
    )
    return config | _with_docker_names(options, _IN_CONFIG) | {"HostConfig": host_config}


def check_nothing_dropped(container: _Document, options: ContainerOptions) -> None:
    """Refuses a container from which Docker silently dropped a setting that the host lacks."""
    kept = container["HostConfig"]
    dropped = [
        key
        for key in differing_fields(options, NO_CONTAINER_OPTIONS)
        if key in _IN_HOST_CONFIG
        and not _is_kept(getattr(options, key), kept.get(_IN_HOST_CONFIG[key]))
    ]
    if not all(kept.get(name) for name in _block_io(options.blkio_config)):
        dropped.append("blkio_config")
    if dropped:
        raise RuntimeFailure(
            f"this host's Docker or kernel does not support {', '.join(dropped)}; "
            "remove that from the service, or run it on another host"
        )


def _is_kept(requested: object, kept: object) -> bool:
    return kept == requested if isinstance(requested, int) else bool(kept)


def _with_docker_names(options: ContainerOptions, names: dict[str, str]) -> _Document:
    changed = differing_fields(options, NO_CONTAINER_OPTIONS)
    return {names[key]: getattr(options, key) for key in changed if key in names}


def _log_config(logging: Logging) -> _Document:
    # Of Docker's drivers that write files, only the default one never rotates them by itself.
    rotation = {"max-size": str(LOG_FILE_BYTES), "max-file": str(LOG_FILES)}
    defaults = rotation if logging.driver == DEFAULT_LOG_DRIVER else {}
    return {"Type": logging.driver, "Config": defaults | logging.options}


def _block_io(disk: BlockIo) -> _Document:
    rates = {
        "BlkioDeviceReadBps": disk.device_read_bps,
        "BlkioDeviceWriteBps": disk.device_write_bps,
        "BlkioDeviceReadIOps": disk.device_read_iops,
        "BlkioDeviceWriteIOps": disk.device_write_iops,
    }
    settings = {
        "BlkioWeight": disk.weight,
        "BlkioWeightDevice": [{"Path": d.path, "Weight": d.weight} for d in disk.weight_device],
        **{name: [{"Path": d.path, "Rate": d.rate} for d in each] for name, each in rates.items()},
    }
    return {name: value for name, value in settings.items() if value}


def _security(options: tuple[str, ...]) -> _Document:
    settings: _Document = {}
    if passed := [option for option in options if option != _UNMASKED_PATHS]:
        settings["SecurityOpt"] = passed
    if _UNMASKED_PATHS in options:
        settings |= {"MaskedPaths": [], "ReadonlyPaths": []}
    return settings


def _devices(task: Task) -> _Document:
    paths = dict.fromkeys(device.path for device in task.granted if device.path)
    files = [
        {"PathOnHost": d.source, "PathInContainer": d.target, "CgroupPermissions": d.permissions}
        for d in (*(HostDevice(path, path) for path in paths), *task.host_devices)
    ]
    by_kind = {request.kind: request for request in task.devices}
    requests = []
    for kind in dict.fromkeys(device.kind for device in task.granted):
        devices = [device for device in task.granted if device.kind == kind]
        requests += _driver_requests(by_kind.get(kind) or DeviceRequest(kind), devices)
    if names := [*(d.cdi for d in task.granted if d.cdi), *task.container.cdi_devices]:
        requests.append({"Driver": "cdi", "DeviceIDs": names})
    return {"Devices": files, "DeviceRequests": requests} if files or requests else {}


def _driver_requests(request: DeviceRequest, devices: list[Device]) -> list[_Document]:
    """Requests the devices that have only an id. Those with a path or a CDI name need no driver."""
    if not (by_id := [device for device in devices if not (device.path or device.cdi)]):
        return []
    if request.needs_path:
        raise RuntimeFailure(
            f"Docker finds only a GPU by its id, and {by_id[0].id} is of kind {request.kind}; "
            "give it a `path` or a `cdi` name in the agent's `device` setting"
        )
    # Docker picks the driver by the capabilities, as for `--gpus`.
    settings = {
        "Driver": request.driver,
        "DeviceIDs": [driver_id(device) for device in by_id],
        "Capabilities": [[request.kind, *request.capabilities]],
        "Options": dict(request.options),
    }
    return [{name: value for name, value in settings.items() if value}]
