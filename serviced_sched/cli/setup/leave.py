"""`leave`: removes all that a cluster has put on this host, except the data of its volumes."""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.ensemble.managed import ManagedZooKeeper
from serviced_sched.agent.network.protocol import DaemonFolder
from serviced_sched.agent.saved_state import SavedState
from serviced_sched.agent.system import DataDir, DataDirInUse, make_runtime
from serviced_sched.agent.worker.kept_logs import kept_logs_folder
from serviced_sched.cli.direct_store import retry_until_available
from serviced_sched.cli.launch.config import (
    SettingSources,
    one_of,
    read_data_dir,
    read_name,
    read_roles,
    read_secret_keys,
)
from serviced_sched.cli.launch.flags import INSTALLED_CONFIG
from serviced_sched.cli.launch.joined import use_identity
from serviced_sched.cli.launch.process import silence_store_log
from serviced_sched.cli.launch.startup import leave_network
from serviced_sched.cli.launch.stores import open_store
from serviced_sched.cli.output import print_line, print_message
from serviced_sched.cli.setup import service, units
from serviced_sched.cli.setup.access import revoke_access
from serviced_sched.model.errors import BadInput, Blocked, SchedulerError
from serviced_sched.model.task import RuntimeName
from serviced_sched.model.units import format_list
from serviced_sched.runtime.blob_folder import BlobFolder
from serviced_sched.runtime.docker.helper_image import remove_unused_images
from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.interface import Runtime, RuntimeFailure
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.keyring import Keyring
from serviced_sched.store import records

_SESSION_TIMEOUT = 10.0
_MAX_NAMED = 5
_REMOVALS_AT_ONCE = 16


def run_leave(sources: SettingSources, *, force: bool, dry_run: bool = False) -> None:
    """The identity goes last, so that an interrupted command can be repeated."""
    silence_store_log()
    name, data_dir = read_name(sources), read_data_dir(sources)
    folder, state_file = IdentityFolder(data_dir, name), data_dir / f"{name}.state"
    has_units = service.installed_agent() == (name, data_dir) and units.systemd_runs()
    if (has_units and os.geteuid()) or (data_dir.exists() and not os.access(data_dir, os.W_OK)):
        raise BadInput(f"{name} was set up by another user; run this with sudo")
    if not (has_units or folder.path.exists() or state_file.exists()):
        print_line(f"{name} is in no cluster, going by {data_dir}; nothing was changed")
        print_line("If it was set up with another --data-dir or --name, pass that here too.")
        return
    if not (has_units and units.is_active(units.AGENT)):
        _lock(data_dir, name).close()
    zookeeper = _find_zookeeper(sources, folder)
    runtimes = _open_runtimes(sources, state_file, force)
    is_scheduler = _may_still_be_scheduler(sources, folder, zookeeper)
    if not force and (objections := [*_find_objections(name, runtimes, is_scheduler)]):
        raise Blocked(
            "\n".join([*objections, "Nothing was changed. To leave anyway, pass --force"])
        )
    if dry_run:
        parts = "identity, instances, network and kept logs" + ", and its units" * has_units
        print_line(f"{name} would leave, and lose its {parts}. Volumes would keep their data.")
        return

    if not is_scheduler and zookeeper.exists and not force:
        zookeeper.leave()  # It waits until the others no longer count on its vote.
    if has_units:
        units.remove(units.AGENT)
        units.remove(units.ZOOKEEPER)
    with closing(_lock(data_dir, name)):
        zookeeper.stop()
        volumes = _remove_instances(runtimes, force)
        leave_network(network := DaemonFolder.of_agent(data_dir, name))
        shutil.rmtree(network.path, ignore_errors=True)
        shutil.rmtree(kept_logs_folder(data_dir, name), ignore_errors=True)
        revoke_access(data_dir, name)
        state_file.unlink(missing_ok=True)
        blobs = BlobFolder.of_agent(data_dir, name).path  # It may be on a disk of its own.
        _remove_folders([blobs], "the cluster's images and files", keep_copy=is_scheduler)
        contents = "the cluster's keys, and any ZooKeeper data,"
        _remove_folders([zookeeper.path, folder.path], contents, keep_copy=is_scheduler)
        if has_units:
            INSTALLED_CONFIG.rename(old := INSTALLED_CONFIG.with_suffix(".yaml.old"))
            print_message("note", f"its settings are kept in {old}")
    if volumes:
        print_message("note", f"the data of these volumes is kept: {', '.join(volumes)}")
    print_line(f"{name} has left; if `hosts` still lists it, run `remove-host {name}` there")


def _lock(data_dir: Path, name: str) -> DataDir:
    try:
        return DataDir(data_dir, name)
    except DataDirInUse:
        raise Blocked(f"the agent {name} is running from {data_dir}; stop it first") from None


def _find_zookeeper(sources: SettingSources, folder: IdentityFolder) -> ManagedZooKeeper:
    keys: tuple[str, ...] = ()
    with suppress(BadInput):  # A damaged host must be able to leave.
        keys = read_secret_keys(sources, folder)
    return ManagedZooKeeper(folder, Keyring(keys, read_name(sources)))


def _open_runtimes(sources: SettingSources, state_file: Path, force: bool) -> list[Runtime]:
    """Opens the runtimes that may hold instances."""
    try:
        with closing(SavedState(state_file)) as saved:
            cluster = saved.state.cluster
    except BadInput:
        problem = f"{state_file} is damaged, so this host's instances cannot be found"
        if not force:
            raise Blocked(f"{problem}; to leave without removing them, pass --force") from None
        print_message("warning", problem)
        return []
    if not cluster:
        return []
    settings = AgentConfig(read_name(sources), read_data_dir(sources))
    configured: list[RuntimeName] = sources.parse_each("runtime", one_of(RuntimeName))
    runtimes = [make_runtime("process", cluster, settings)]
    if "worker" in read_roles(sources) and "docker" in (configured or ["docker"]):
        runtimes.append(make_runtime("docker", cluster, settings))
    return runtimes


def _may_still_be_scheduler(
    sources: SettingSources, folder: IdentityFolder, zookeeper: ManagedZooKeeper
) -> bool:
    """Returns False only if the cluster is known to do without this host's keys and data."""
    if not (
        folder.secret_key_file.exists() or zookeeper.path.exists() or folder.token_file.exists()
    ):
        return False
    with suppress(SchedulerError):
        if zookeeper.exists and zookeeper.folder.load().ending:
            return False
        if folder.enrolment().is_removed:
            return False
        use_identity(sources)
        key = records.IDENTITIES.key(read_name(sources))
        authority = records.AUTHORITIES.key("hosts")
        with closing(open_store(sources, _SESSION_TIMEOUT).store) as store:
            return set(retry_until_available(lambda: store.read([key, authority]))) != {authority}
    return True


def _find_objections(name: str, runtimes: list[Runtime], is_scheduler: bool) -> Iterator[str]:
    if is_scheduler:
        yield (
            f"{name} may still be a scheduler, whose loss can cost the cluster its quorum; run "
            f"`remove-host {name}` first. If it is the last one, leaving ends the cluster"
        )
    for runtime in runtimes:
        try:
            running = [
                each.ref for each in runtime.observe() if each.state in ("running", "paused")
            ]
        except RuntimeFailure as error:
            yield f"its containers cannot be listed: {error}"
        else:
            if names := sorted(f"{ref.service}/{ref.slot}" for ref in running):
                yield f"{name} runs {format_list(names, _MAX_NAMED)}; run `drain {name}` first"


def _remove_instances(runtimes: list[Runtime], force: bool) -> list[str]:
    """Returns the names of the volumes that stay."""
    volumes: list[str] = []
    for runtime in runtimes:
        try:
            with ThreadPoolExecutor(_REMOVALS_AT_ONCE) as pool:
                list(pool.map(runtime.remove, [each.ref for each in runtime.observe()]))
            if isinstance(runtime, DockerRuntime):
                remove_unused_images()
            # The locks of old and incomplete copies stay with their data.
            volumes += (f"{v.app}.{v.name}" for v in runtime.volumes() if v.app)
        except RuntimeFailure as error:
            if not force:
                raise Blocked(f"{error}; fix that and repeat this, or pass --force") from error
            print_message("warning", f"some instances may be left: {error}")
    return volumes


def _remove_folders(folders: list[Path], contents: str, *, keep_copy: bool) -> None:
    """They may be all that is left of a cluster, and then they are only moved out of the way."""
    present = [each for each in folders if each.exists()]
    if not keep_copy:
        for each in present:
            shutil.rmtree(each)
    elif present:
        aside = folders[0].with_suffix(f".left-{datetime.now():%Y%m%d-%H%M%S-%f}")
        aside.mkdir(mode=0o700)
        for each in present:
            each.rename(aside / each.name)
        print_message(
            "warning",
            f"{contents} are kept in {aside}; delete that folder once you no longer need them",
        )
