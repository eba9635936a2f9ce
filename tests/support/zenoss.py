"""The Zenoss Core application as a serviced source tree, with a stand-in for every program."""

import json
from pathlib import Path, PurePosixPath

from serviced_sched.model.units import format_size
from tests.support.programs import free_port

ZENOSS_CORE = json.loads((Path(__file__).parents[1] / "data" / "zenoss-core.json").read_text())
ADDRESS_TARGET = 8080  # the PortNumber behind every AddressConfig


def write_zenoss_tree(folder, image, command):
    """Writes the source tree, and returns its root.

    Each instance prints "NAME/INDEX of PARENT: MEGABYTES MB in production", then runs `command`, a
    line of shell. With no `image` the services are plain processes.
    """
    paths = [PurePosixPath(service["path"]) for service in ZENOSS_CORE["services"]]
    for organiser in {parent for path in paths for parent in path.parents[:-1]}:
        _write(folder / organiser, {"Name": organiser.name, "Launch": "auto"})

    ports = set()
    for path, service in zip(paths, ZENOSS_CORE["services"], strict=True):
        definition = _definition(path, service, image, command)
        if service["needs_address"]:
            definition["Endpoints"] = [_endpoint(path.name, _another_port(ports))]
        _write(folder / path, definition)

    for path in map(PurePosixPath, ZENOSS_CORE["skipped_because_parent_has_no_service_json"]):
        unread = {"Name": path.name, "Command": command, "ImageID": image, "Instances": {"Min": 1}}
        _write(folder / path, unread)
    return folder / ZENOSS_CORE["template"]


def _definition(path, service, image, command):
    is_root = len(path.parts) == 1
    parent = "nobody" if is_root else "{{(parent .).Name}}"
    greeting = (
        f"{{{{.Name}}}}/{{{{.InstanceID}}}} of {parent}: "
        '{{bytesToMB .RAMCommitment}} MB in {{getContext . "global.conf.stage"}}'
    )
    return {
        "Name": path.name,
        "Command": f"echo '{greeting}'; {command}",
        "ImageID": image,
        "Instances": {"min": 1, "default": service["instances"]},
        "RAMCommitment": format_size(service["memory_bytes"]),
        "CPUCommitment": service["cpu_commitment"],
        "HostPolicy": service["host_policy"],
        "Launch": service["launch"],
        "StartLevel": service["start_level"],
        "EmergencyShutdownLevel": service["emergency_shutdown_level"],
        "Context": {"global.conf.stage": "production"} if is_root else {},
        "Tags": ["daemon"],
    }


def _endpoint(name, port):
    return {
        "Name": name,
        "Application": f"{{{{(parent .).Name}}}}_{name}",
        "Purpose": "export",
        "PortNumber": ADDRESS_TARGET,
        "Protocol": "tcp",
        "AddressConfig": {"Port": port, "Protocol": "tcp"},
    }


def _another_port(taken):
    port = next(port for port in iter(free_port, None) if port not in taken)
    taken.add(port)
    return port


def _write(folder, definition):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "service.json").write_text(json.dumps(definition, indent=4))
