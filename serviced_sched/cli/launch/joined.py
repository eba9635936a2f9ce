"""How a host's identity changes its settings: what it no longer needs, and what it defaults to."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from serviced_sched.agent.config import AgentConfig
from serviced_sched.cli.launch.addresses import address_towards, can_listen_on
from serviced_sched.cli.launch.config import (
    SettingSources,
    read_advertised,
    read_data_dir,
    read_ensemble,
    read_listen_address,
    read_name,
    read_roles,
    read_zookeeper_security,
    to_yaml,
    uses_own_ensemble,
)
from serviced_sched.cli.launch.flags import INSTALLED_CONFIG, SETTING_NAMES
from serviced_sched.cli.launch.process import is_unspecified, join_address
from serviced_sched.client.config import DEFAULT_PORT, read_text
from serviced_sched.model.ensemble import ZooKeeperAccess
from serviced_sched.model.errors import BadInput
from serviced_sched.security.identity_folder import Enrolment, IdentityFolder
from serviced_sched.security.private_files import write_private
from serviced_sched.store.zookeeper.config import EnsembleAddress

ENSEMBLE_SETTINGS = (
    "zookeeper",
    "root",
    *(name for name in SETTING_NAMES if name.startswith("zookeeper_") and name.endswith("_file")),
)
SCHEDULER_SETTINGS = ("token_file", "secret_key_file")


def identity_folder(sources: SettingSources) -> IdentityFolder:
    return IdentityFolder(read_data_dir(sources), read_name(sources))


def find_host_settings(
    config: Path | None, name: str | None = None, data_dir: str | None = None
) -> SettingSources:
    """Returns the settings of this host's agent, for a command that runs beside it.

    Without a file or a folder, they are those of the installed unit. Without a name, it is that of
    the only host that has joined in the folder. The rest are those that the agent last ran with.
    """
    flags = {"name": name, "data_dir": data_dir}
    sources = SettingSources(flags, config)
    if not config and "data_dir" not in sources and INSTALLED_CONFIG.exists():
        sources = SettingSources(flags, INSTALLED_CONFIG)
    with suppress(OSError, ValueError):
        folders = [
            IdentityFolder(p.parent, p.stem) for p in read_data_dir(sources).glob("*.identity")
        ]
        [only] = [each for each in folders if each.has_joined] or folders
        sources.set_default("name", only.path.stem)
    with suppress(BadInput):  # The host has not joined, or this user may not read the file.
        sources.add_defaults(_last_settings_file(identity_folder(sources)))
    return sources


def remember_settings(sources: SettingSources) -> None:
    """Saves a joined host's settings for `find_host_settings`, since flags are in no file."""
    if sources.identity:
        with suppress(OSError):  # An agent must start on a full disk too.
            write_private(_last_settings_file(sources.identity), to_yaml(sources.as_texts()))


def use_identity(sources: SettingSources) -> None:
    """Makes these the settings of a joined host, if it has joined, and sets `sources.identity`.

    It drops the settings that no longer apply. A host that has moved to an identity still has them.
    """
    folder = identity_folder(sources)
    if not os.path.isdir(folder.path) or not folder.has_joined:  # noqa: PTH112 (it never raises)
        return
    sources.identity, enrolment = folder, folder.enrolment()
    if not uses_own_ensemble(folder):
        sources.unused += sources.drop(ENSEMBLE_SETTINGS)
    elif _ensemble_file(folder).exists():
        sources.add_defaults(_ensemble_file(folder))
    if enrolment.role == "worker":
        sources.unused += sources.drop(SCHEDULER_SETTINGS)
        sources.set_default("role", "worker")
    _check_role(sources, enrolment.role)
    sources.set_default("pool", enrolment.pool)
    if enrolment.addresses:
        use_address(sources, find_own_address(sources) or last_address(sources, enrolment))


def follow_address(settings: AgentConfig) -> None:
    """Saves a scheduler's new address or port, which its agent then tells the cluster."""
    if (folder := settings.identity) and "scheduler" in settings.roles:
        with folder.lock():
            old = folder.enrolment()
            addresses = (settings.address, *old.addresses[1:])
            urls = (settings.url, *old.urls[1:])
            folder.save_enrolment(replace(old, addresses=addresses, urls=urls))


def find_own_address(sources: SettingSources) -> str:
    """Returns the host that `advertise` or else `listen` names, or an empty string."""
    listen = read_listen_address(sources)[0] if "listen" in sources else ""
    return read_advertised(sources)[0] or ("" if is_unspecified(listen) else listen)


def last_address(sources: SettingSources, enrolment: Enrolment) -> str:
    """Returns the address that the host joined with, unless it is a worker that has lost that."""
    address = enrolment.addresses[0]
    if enrolment.role == "scheduler" or "listen" in sources or can_listen_on(address):
        return address
    return address_towards(enrolment.schedulers)


def use_address(sources: SettingSources, address: str) -> None:
    """Advertises this address. The API listens there too, unless `listen` is set."""
    host, port = read_advertised(sources)
    if not host:
        sources.drop(["advertise"])
        sources.set_default("advertise", join_address(address, port))
    sources.set_default("listen", join_address(address, port or DEFAULT_PORT))


def external_access(sources: SettingSources) -> ZooKeeperAccess:
    """Returns what a scheduler that joins needs to use this host's external ensemble."""
    security = read_zookeeper_security(sources)
    hosts, root = read_ensemble(sources)
    ensemble = EnsembleAddress.parse(hosts, root)
    return ZooKeeperAccess(
        ensemble.servers,
        ensemble.root,
        ca=read_text(security.ca_file) if security.ca_file else "",
        scheduler_passwords=security.scheduler_passwords,
        worker_passwords=security.worker_passwords,
    )


def save_external_access(folder: IdentityFolder, access: ZooKeeperAccess) -> None:
    """Saves settings that apply wherever the host's own give no value."""
    settings = {"zookeeper": ",".join(access.servers), "root": access.root}
    contents = {
        "zookeeper-ca": access.ca,
        "zookeeper-scheduler-password": "\n".join(access.scheduler_passwords),
        "zookeeper-worker-password": "\n".join(access.worker_passwords),
    }
    for name, text in contents.items():
        if text:
            write_private(folder.path / name, text)
            settings[f"{name}-file"] = name
    write_private(_ensemble_file(folder), to_yaml({k: [v] for k, v in settings.items()}))


def forget_external_access(folder: IdentityFolder) -> None:
    for path in folder.path.glob("zookeeper[-.]*"):
        path.unlink()


def _last_settings_file(folder: IdentityFolder) -> Path:
    return folder.path / "last-settings.yaml"


def _ensemble_file(folder: IdentityFolder) -> Path:
    return folder.path / "zookeeper.yaml"


def _check_role(sources: SettingSources, role: str) -> None:
    name, is_scheduler = read_name(sources), "scheduler" in read_roles(sources)
    if role == "worker" and is_scheduler:
        raise BadInput(
            f"role: {name} joined as a worker; to make it a scheduler, run `join` with a token "
            "from `serviced-sched join-token --role scheduler`"
        )
    if role == "scheduler" and not is_scheduler:
        raise BadInput(
            f"role: {name} joined as a scheduler, and has the cluster's keys; to make it a worker, "
            f"run `remove-host {name}`, and then `join` with a worker's token"
        )
