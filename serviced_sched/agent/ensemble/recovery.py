"""Makes one surviving member the whole ensemble, after the quorum is lost for good.

One write of the member's saved state decides it. Everything after that follows from the state, so
the command or the agent finishes an interrupted recovery.
"""

import os
import shutil
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.agent.ensemble.folder import LocalMember, MemberFolder
from serviced_sched.agent.ensemble.health import check_health
from serviced_sched.agent.ensemble.managed import ManagedZooKeeper, keep_trying
from serviced_sched.agent.ensemble.stored import ENSEMBLE
from serviced_sched.agent.ensemble.transaction_log import last_transaction
from serviced_sched.model.ensemble import Ensemble
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.events import Event
from serviced_sched.model.identity import Authority, Trust
from serviced_sched.operations.identity.authorities import scheduler_identities
from serviced_sched.operations.identity.rotation import start_rotation
from serviced_sched.security.certificates import new_ca
from serviced_sched.security.keyring import Keyring
from serviced_sched.store import layout, records, transactions
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Put, Store

# A quorum that is electing a leader does not answer. That takes up to `syncLimit` and an election.
QUORUM_WAIT = 15.0
_POLL_INTERVAL = 0.5


class Recovery(NamedTuple):
    """What a recovery does, or would do."""

    host: str
    fenced: tuple[str, ...]  # the hosts of the other members
    last_transaction: int  # ZooKeeper's id of the latest change that this member has
    copy: Path  # where the data is kept as it was


def plan_recovery(zookeeper: ManagedZooKeeper, wait: float = QUORUM_WAIT) -> Recovery:
    """Raises Blocked unless this member can, and must, be recovered."""
    folder = zookeeper.folder
    local = folder.load()
    if local.ending:
        raise Blocked(local.why_ended)
    if not folder.data_files():
        raise Blocked(
            f"the ZooKeeper member of {folder.host} has no data; run `recover` on another "
            "scheduler, or `bootstrap --restore FILE` here"
        )
    generation = local.ensemble.generation
    if not local.is_recovering:
        _check_no_quorum(zookeeper, wait)
        generation += 1
    return Recovery(
        folder.host,
        tuple(sorted({each.host for each in local.others} - {folder.host})),
        last_transaction(folder.data_files()),
        folder.path / f"before-recovery-{generation}",
    )


def _check_no_quorum(zookeeper: ManagedZooKeeper, wait: float) -> None:
    local, deadline = zookeeper.update(), time.monotonic() + wait
    while True:
        health = check_health(local.ensemble.members, zookeeper.folder.credentials)
        if health.is_fenced:
            raise Blocked(replace(local, ending="fenced").why_ended)
        if hosts := [each.host for each in local.ensemble.members if each.id in health.up]:
            raise Blocked(
                f"ZooKeeper has a quorum, and answers on {', '.join(hosts)}, so there is nothing "
                "to recover; to drop a scheduler that is gone, run `remove-host`"
            )
        if time.monotonic() > deadline:
            return
        time.sleep(_POLL_INTERVAL)


def recover(zookeeper: ManagedZooKeeper, plan: Recovery) -> None:
    folder = zookeeper.folder
    # While this lock is held, a member that systemd or the agent starts again has to wait.
    with folder.editing():
        local = folder.load()
        if not local.is_recovering:
            recovered = _as_only_member(zookeeper, local)
            zookeeper.stop()
            _copy_data(folder, plan.copy)
            zookeeper.save(local := recovered)
    zookeeper.wait_until_serving()
    with closing(zookeeper.open_store()) as store:
        cache = StoreCache(store, time.time, lambda: None)
        keep_trying(lambda: publish_recovery(store, cache, local, zookeeper.keyring))
    voters = check_health([local.own], folder.credentials).voters
    with folder.editing():
        if voters and (latest := folder.load()).is_recovering:
            folder.save(replace(latest, ensemble=replace(latest.ensemble, version=voters.version)))


def _as_only_member(zookeeper: ManagedZooKeeper, local: LocalMember) -> LocalMember:
    """It trusts only a new CA, so no former member can connect to it."""
    ca = new_ca("zookeeper", zookeeper.keyring, time.time(), previous=local.authority.signer)
    own = replace(local.own, is_up=True, trust=Trust(ca.id, (ca.id,)))
    before = local.ensemble
    ensemble = Ensemble((own,), before.last_id, (own.id,), generation=before.generation + 1)
    return replace(local, ensemble=ensemble, authority=Authority("zookeeper", (ca,), ca.id))


def _copy_data(folder: MemberFolder, copy: Path) -> None:
    shutil.rmtree(copy, ignore_errors=True)  # An interrupted attempt may have left part of one.
    try:
        shutil.copytree(folder.data, copy / folder.data.name)
        shutil.copy2(folder.state, copy)
    except OSError as error:
        shutil.rmtree(copy, ignore_errors=True)
        cause = error.args[0][0][2] if isinstance(error, shutil.Error) else error.strerror
        raise BadInput(f"cannot copy the data to {copy}: {cause}; nothing was changed") from None
    for path in (*copy.rglob("*"), copy):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def publish_recovery(store: Store, cache: StoreCache, local: LocalMember, keyring: Keyring) -> None:
    """Stores the new ensemble and its CA, and removes the other schedulers, in one commit."""
    with cache.current() as cache:
        before = cache.ensemble
        if before and before.generation >= local.ensemble.generation:
            return
        now, host = time.time(), local.own.host
        former = [each for each in scheduler_identities(cache) if each.name != host]
        names = ", ".join(each.name for each in former) or "none"
        text = f"ZooKeeper goes on from this member; removed: {names}"
        stored: list[transactions.Record] = [local.authority]
        events, deletions = [Event(now, "recover", text, host=host)], list[str]()
        if former:  # They held the key of the hosts' CA, as after `remove-host`.
            rotation = start_rotation(cache, keyring, now, removed=former)
            stored += (r for r in rotation.records if not _is_zookeepers_authority(r))
            events += rotation.events
            deletions += rotation.deletions
            deletions += (records.IDENTITIES.key(each.name) for each in former)
            deletions += (records.TOKENS.key(each.token_name) for each in former)
        commits = transactions.commits(cache, stored, events, deletions)
        last_id = max(local.ensemble.last_id, before.last_id if before else 0)
        ensemble = layout.encode(replace(local.ensemble, last_id=last_id))
        commits[-1].append(Put(ENSEMBLE, ensemble, cache.versions.get(ENSEMBLE)))
    for commit in commits:
        store.commit(commit)


def _is_zookeepers_authority(record: transactions.Record) -> bool:
    return isinstance(record, Authority) and record.purpose == "zookeeper"
