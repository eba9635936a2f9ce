"""`bootstrap`: makes this host a scheduler that enrols itself. Each step can be repeated."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial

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
from serviced_sched.cli.launch.stores import check_member_address
from serviced_sched.cli.output import print_line, print_message
from serviced_sched.cli.setup.host import HostSetup
from serviced_sched.cli.setup.options import SetupOptions
from serviced_sched.model.errors import BadInput, Blocked, SchedulerError, Unreachable
from serviced_sched.security.keyring import Keyring, new_key
from serviced_sched.store import layout, records
from serviced_sched.store.backup import decode_cluster
from serviced_sched.store.interface import Store, StoreUnavailable
from serviced_sched.store.zookeeper.config import StoreDenied


def run_bootstrap(flags: AgentFlags, options: SetupOptions, *, prints_token: bool) -> None:
    host = HostSetup(flags, options)
    is_managed = _check_kind_of_ensemble(host)
    host.check("scheduler", own_address, needs_zookeeper=is_managed)
    # The store logs each error that it raises. With no handler, Python would print it twice.
    logging.getLogger("serviced_sched.store").addHandler(logging.NullHandler())
    if host.before:
        # It does not wait for the store, since this may be the first scheduler to come back.
        host.update_addresses()
    elif is_managed:
        _create_with_managed_zookeeper(host)
    else:
        _enrol_in_external_ensemble(host)
    # A supervisor repeats the foreground command at each start, and would log a token each time.
    is_restart = options.foreground and host.before is not None
    host.start(partial(_announce, host, prints_token and not is_restart))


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


def _create_with_managed_zookeeper(host: HostSetup) -> None:
    if not host.saved_member() and (cluster := host.former_cluster()):
        raise Blocked(
            f"{host.name} belongs to cluster {cluster}. To give it an identity there, pass that "
            "cluster's --zookeeper; to create a new cluster, run `serviced-sched leave` first"
        )
    # The member reads the key from the identity's folder, even if a setting names another file.
    keys = read_secret_keys(host.sources, host.folder) or (new_key(),)
    save_keys(host.folder.secret_key_file, keys)
    zookeeper = ManagedZooKeeper(host.folder, keyring := Keyring(keys, host.name))
    zookeeper.create(host.settings.address, host.zookeeper_port, host.zookeeper_home, host.unit)
    check_member_address(zookeeper.folder, host.settings.address)
    host.start_zookeeper(zookeeper)
    zookeeper.wait_until_serving()
    with closing(zookeeper.open_store()) as store:
        keep_trying(_enrolment(host, store, keyring, is_managed=True))


def _enrol_in_external_ensemble(host: HostSetup) -> None:
    with closing(open_zookeeper(host.sources, host.settings.session_timeout)) as store:
        has_ca = _check_store(host, store)
        if not (keys := read_secret_keys(host.sources, host.folder)):
            if has_ca:
                raise Blocked(
                    "the ensemble already holds a cluster with a CA; run `serviced-sched join` "
                    "with a scheduler's token, or pass that cluster's --secret-key-file"
                )
            save_keys(host.folder.secret_key_file, keys := (new_key(),))
        keep_trying(_enrolment(host, store, Keyring(keys, host.name), is_managed=False))


def _check_store(host: HostSetup, store: Store) -> bool:
    """Refuses a store that the agent would refuse. Returns whether it has a CA."""
    authority = records.AUTHORITIES.key("hosts")
    try:
        found = retry_until_available(lambda: store.read([layout.CLUSTER, authority]))
    except StoreDenied:
        raise
    except StoreUnavailable as error:
        hosts = read_ensemble(host.sources)[0]
        raise Unreachable(f"{error}; check that ZooKeeper runs at {hosts}") from error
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
