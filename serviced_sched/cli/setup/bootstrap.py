"""`bootstrap`: makes this host a scheduler that enrols itself. Each step can be repeated."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from serviced_sched.agent.ensemble.folder import MemberFolder
from serviced_sched.agent.ensemble.managed import ManagedZooKeeper, keep_trying
from serviced_sched.agent.identity.enrol import check_not_removed, enrol_scheduler
from serviced_sched.cli.commands.tokens import format_time
from serviced_sched.cli.direct_store import check_usable, retry_until_available
from serviced_sched.cli.key_files import save_keys
from serviced_sched.cli.launch.addresses import own_address
from serviced_sched.cli.launch.config import open_zookeeper, read_ensemble, read_secret_keys
from serviced_sched.cli.launch.exposure import check_external_ensemble
from serviced_sched.cli.launch.flags import AgentFlags
from serviced_sched.cli.launch.joined import ENSEMBLE_SETTINGS
from serviced_sched.cli.launch.process import silence_store_log
from serviced_sched.cli.launch.stores import check_member_address
from serviced_sched.cli.output import print_line, print_message
from serviced_sched.cli.setup import units
from serviced_sched.cli.setup.from_backup import RestoreJob
from serviced_sched.cli.setup.host import HostSetup
from serviced_sched.cli.setup.options import SetupOptions
from serviced_sched.model.errors import BadInput, Blocked, SchedulerError, Unreachable
from serviced_sched.runtime.docker.runtime import clusters_with_containers
from serviced_sched.security.keyring import Keyring, new_key
from serviced_sched.store import layout, records
from serviced_sched.store.backup import decode_cluster
from serviced_sched.store.interface import Store, StoreUnavailable
from serviced_sched.store.zookeeper.config import StoreDenied

_NOTHING_RESTORED = (
    "so nothing is restored. To roll its cluster back, run `serviced-sched restore FILE "
    "--replace`; if ZooKeeper has lost its quorum, run `serviced-sched recover`"
)


def run_bootstrap(
    flags: AgentFlags,
    options: SetupOptions,
    *,
    prints_token: bool,
    backup_file: str | None = None,
    passphrase_file: Path | None = None,
) -> None:
    if passphrase_file and backup_file is None:
        raise BadInput("--passphrase-file opens a backup; name that with --restore")
    host = HostSetup(flags, options)
    is_managed = _check_kind_of_ensemble(host)
    host.check("scheduler", own_address, needs_zookeeper=is_managed)
    silence_store_log()
    job = None if backup_file is None else RestoreJob(backup_file, passphrase_file)
    if job:
        job.check_host(host)
    if options.dry_run:
        _dry_run(host, job, is_managed)
        return
    if job and host.before and is_managed and not MemberFolder(host.folder).data_files():
        _forget_lost_ensemble(host, job)
    if host.before:
        if job:
            print_message("warning", f"{host.name} is already a scheduler, {_NOTHING_RESTORED}")
        # It does not wait for the store, since this may be the first scheduler to come back.
        host.update_addresses()
    elif is_managed:
        if not job:
            _check_no_earlier_cluster(host)
        _create_with_managed_zookeeper(host, job)
    else:
        _enrol_in_external_ensemble(host, job)
    if job and not host.before:
        job.announce(host)
    # A supervisor repeats the foreground command at each start, and would log a token each time.
    is_restart = options.foreground and host.before is not None
    host.start(partial(_announce, host, prints_token and not is_restart))


def _dry_run(host: HostSetup, job: RestoreJob | None, is_managed: bool) -> None:
    """Makes the checks that need no running ZooKeeper, and says what would follow."""
    if host.before and not (job and is_managed and not MemberFolder(host.folder).data_files()):
        host.describe_dry_run("stay the scheduler that it is")
        return
    if job:
        job.find_keys(host)
        job.check_schedulers_are_gone(host)
    elif is_managed:
        _check_no_earlier_cluster(host)
        _check_no_former_cluster(host)
    cluster = "the cluster in the backup" if job else "a new cluster"
    if not (is_managed or job):
        cluster = "the cluster in the external ZooKeeper"
    host.describe_dry_run(f"become a scheduler of {cluster}")


def _check_no_earlier_cluster(host: HostSetup) -> None:
    """A host that has lost its data folder would otherwise seem to have found its way back."""
    if "worker" not in host.settings.roles or "docker" not in host.settings.runtimes:
        return
    if host.saved_member():  # An earlier attempt has passed this check, and is being finished.
        return
    clusters = clusters_with_containers(host.name)
    if clusters and host.settings.leaves_cluster not in clusters:
        raise Blocked(
            f"{host.name} has containers of cluster {', '.join(clusters)}, so nothing was changed. "
            "To return to that cluster, run `join` with a token from `join-token --role scheduler "
            f"--host {host.name}`, or `bootstrap --restore FILE` if it has no scheduler left. To "
            f"create a new cluster beside those containers, pass --leave-cluster {clusters[0]}"
        )


def _check_kind_of_ensemble(host: HostSetup) -> bool:
    """Returns whether the cluster's ZooKeeper is managed."""
    sources, before, options = host.sources, host.before, host.options
    if host.folder.has_joined:
        check_not_removed(host.folder, host.name)
    if before and before.role == "worker":
        raise Blocked(
            f"{host.name} is a worker of a cluster; to create another, run `serviced-sched leave`"
        )
    is_managed = before.manages_zookeeper if before else "zookeeper" not in sources
    if is_managed and (given := [name for name in ENSEMBLE_SETTINGS if name in sources]):
        fix = "run `serviced-sched leave` first" if before else "name it with --zookeeper"
        raise BadInput(
            f"{given[0].replace('_', '-')} is for an external ensemble; leave it out, or {fix}"
        )
    if not is_managed and (options.zookeeper_port is not None or options.zookeeper_home):
        raise BadInput(
            "--zookeeper-port and --zookeeper-home are for the managed ZooKeeper, and this host "
            "uses an external ensemble; leave them out"
        )
    if is_managed and (member := host.saved_member()) and member.own.port != host.zookeeper_port:
        raise BadInput(
            f"zookeeper-port: this host's ZooKeeper is on port {member.own.port}; leave it out"
        )
    if not is_managed and "zookeeper" in sources:
        check_external_ensemble(sources)
    return is_managed


def _forget_lost_ensemble(host: HostSetup, job: RestoreJob) -> None:
    """Makes a scheduler whose ZooKeeper has no data a new machine, but keeps its containers."""
    job.find_keys(host)
    job.check_schedulers_are_gone(host)
    host.options.zookeeper_port = host.zookeeper_port
    host.options.zookeeper_home = host.zookeeper_home
    for unit in (units.AGENT, units.ZOOKEEPER) if host.unit else ():
        if units.is_installed(unit):
            units.systemctl("stop", unit)
    zookeeper = ManagedZooKeeper(host.folder, Keyring((), host.name))
    zookeeper.stop()
    zookeeper.folder.set_data_aside()
    zookeeper.folder.state.unlink(missing_ok=True)
    host.folder.forget_identity()
    host.before = None


def _check_no_former_cluster(host: HostSetup) -> None:
    if not host.saved_member() and (cluster := host.former_cluster()):
        raise Blocked(
            f"{host.name} belongs to cluster {cluster}. To give it an identity there, pass that "
            "cluster's --zookeeper; to create a new cluster, run `serviced-sched leave` first"
        )


def _create_with_managed_zookeeper(host: HostSetup, job: RestoreJob | None) -> None:
    if not job:
        _check_no_former_cluster(host)
    keys = job.find_keys(host) if job else read_secret_keys(host.sources, host.folder)
    if job:
        job.check_schedulers_are_gone(host)
    # The member reads the key from the identity's folder, even if a setting names another file.
    save_keys(host.folder.secret_key_file, keys := keys or (new_key(),))
    zookeeper = ManagedZooKeeper(host.folder, keyring := Keyring(keys, host.name))
    address, previous = host.settings.address, job.zookeeper_ca if job else None
    zookeeper.create(address, host.zookeeper_port, host.zookeeper_home, host.unit, previous)
    check_member_address(zookeeper.folder, host.settings.address)
    host.start_zookeeper(zookeeper)
    zookeeper.wait_until_serving()
    with closing(zookeeper.open_store()) as store:
        if job and job.is_needed_in(store):
            job.write(host, store)
        keep_trying(lambda: check_usable(store))
        keep_trying(_enrolment(host, store, keyring, is_managed=True))


def _enrol_in_external_ensemble(host: HostSetup, job: RestoreJob | None) -> None:
    with closing(open_zookeeper(host.sources, host.settings.session_timeout)) as store:
        _wait_for_ensemble(host, store)
        if job:
            _restore_into_external_ensemble(host, job, store)
        has_ca = _check_store(host, store)
        if not (keys := read_secret_keys(host.sources, host.folder)):
            if has_ca:
                raise Blocked(
                    "the ensemble already holds a cluster with a CA; run `serviced-sched join` "
                    "with a scheduler's token, or pass that cluster's --secret-key-file"
                )
            save_keys(host.folder.secret_key_file, keys := (new_key(),))
        keep_trying(_enrolment(host, store, Keyring(keys, host.name), is_managed=False))


def _wait_for_ensemble(host: HostSetup, store: Store) -> None:
    try:
        retry_until_available(lambda: store.read([layout.CLUSTER]))
    except StoreDenied:
        raise
    except StoreUnavailable as error:
        hosts = read_ensemble(host.sources)[0]
        raise Unreachable(f"{error}; check that ZooKeeper runs at {hosts}") from error


def _restore_into_external_ensemble(host: HostSetup, job: RestoreJob, store: Store) -> None:
    keys = job.find_keys(host)
    if is_needed := job.is_needed_in(store):
        job.check_fits_external_ensemble()
        job.check_schedulers_are_gone(host)
    if keys:
        save_keys(host.folder.secret_key_file, keys)
    if is_needed:
        job.write(host, store)


def _check_store(host: HostSetup, store: Store) -> bool:
    """Refuses a store that the agent would refuse. Returns whether it has a CA."""
    authority = records.AUTHORITIES.key("hosts")
    found = retry_until_available(lambda: store.read([layout.CLUSTER, authority]))
    check_usable(store)
    cluster = decode_cluster(found[layout.CLUSTER].data) if layout.CLUSTER in found else None
    if (former := host.former_cluster()) and not (cluster and cluster.id == former):
        raise Blocked(
            f"{host.name} belongs to cluster {former}, which is not in this ensemble; check "
            "--zookeeper and --root, or run `serviced-sched leave` first"
        )
    return authority in found


def _enrolment(
    host: HostSetup, store: Store, keyring: Keyring, *, is_managed: bool
) -> Callable[[], object]:
    return lambda: enrol_scheduler(
        store,
        host.folder,
        keyring,
        host.name,
        host.addresses,
        host.urls,
        manages_zookeeper=is_managed,
        pool=host.settings.pool,
    )


def _announce(host: HostSetup, prints_token: bool) -> None:
    print_line(f"{host.name} is ready, as a scheduler at {host.settings.url}")
    if not prints_token:
        return
    try:
        with host.connect() as client:
            created = client.create_join_token("worker")
    except SchedulerError as error:
        print_message("warning", f"made no join token: {error}; run `serviced-sched join-token`")
        return
    print_line()
    print_line(
        f"To add a worker, run this on it as root, before {format_time(created['expires'])}:"
    )
    print_line()
    print_line(f"  serviced-sched join {created['token']}")
    print_line()
    print_line("With three schedulers, the cluster survives the loss of any host. For their token,")
    print_line("run `serviced-sched join-token --role scheduler`.")
