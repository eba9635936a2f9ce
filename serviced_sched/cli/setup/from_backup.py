"""`bootstrap --restore`: recovers a cluster that has lost all its schedulers, from a backup."""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from serviced_sched.agent.ensemble.managed import keep_trying
from serviced_sched.agent.identity.schedulers import fetch_cas
from serviced_sched.cli.backups import load_backup, restore_files, steps_for_images, summarize
from serviced_sched.cli.deadline import BackgroundCall
from serviced_sched.cli.launch.config import read_secret_keys
from serviced_sched.cli.output import print_line, print_warnings
from serviced_sched.cli.setup.host import HostSetup
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.errors import BadInput, Blocked, SchedulerError
from serviced_sched.model.identity import SCHEDULER_NAME
from serviced_sched.model.units import format_list
from serviced_sched.runtime.blob_folder import BlobFolder
from serviced_sched.security.tls import named_context
from serviced_sched.store import layout
from serviced_sched.store.backup import RESTORING, decode_cluster
from serviced_sched.store.backup_keys import missing_key_ids
from serviced_sched.store.interface import Store, folder_of
from serviced_sched.store.records import AUTHORITIES, IDENTITIES, TOKENS, RecordKind
from serviced_sched.store.restore import restore

T = TypeVar("T")

_PROBE_TIMEOUT = 3.0
_MAX_NAMED = 5


class RestoreJob:
    """One backup on its way into one host. Only `write` changes anything."""

    def __init__(self, file: str, passphrase_file: Path | None) -> None:
        self._file, self._backup = file, load_backup(file, passphrase_file)
        self._summary = summarize(self._backup)
        self._records = self._backup.records
        if not (cluster := decode_cluster(self._records[layout.CLUSTER])):
            raise BadInput(f"{file}: its record {layout.CLUSTER} is unreadable; use another backup")
        self.cluster = cluster
        authorities = _readable(self._records, AUTHORITIES)
        self._authority, lost_ensemble = authorities.get("hosts"), authorities.get("zookeeper")
        self.zookeeper_ca = lost_ensemble.signer if lost_ensemble else None
        self._identities = _readable(self._records, IDENTITIES)
        self._schedulers = [each for each in self._identities.values() if each.role == "scheduler"]
        self._has_written = False
        self._is_braked = True

    def check_host(self, host: HostSetup) -> None:
        """Raises if the backup cannot go to this host."""
        if (former := host.former_cluster()) not in ("", self.cluster.id):
            raise Blocked(
                f"{self._file} is a backup of cluster {self.cluster.id}, and {host.name} belongs "
                f"to cluster {former}; use another host, or run `serviced-sched leave` first"
            )
        if (
            (namesake := self._identities.get(host.name))
            and not host.before
            and namesake.role == "worker"
        ):
            raise Blocked(f"a worker in the backup is named {host.name}; choose another --name")

    def find_keys(self, host: HostSetup) -> tuple[str, ...]:
        """Returns the host's keys and the backup's. Raises if they would not open the cluster."""
        records, own = self._records, read_secret_keys(host.sources, host.folder)
        keys = tuple(dict.fromkeys((*own, *(self._backup.keys or ()))))
        if AUTHORITIES.key("hosts") in records and not self._authority:
            raise BadInput(
                f"{self._file}: the cluster's CA in it is unreadable; use another backup"
            )
        missing = missing_key_ids(records, keys)
        ca_keys = {ca.key.key_id for ca in self._authority.cas} if self._authority else set()
        # A few secrets may have been unreadable in the cluster too, and must not stop its recovery.
        if missing & ca_keys or (missing and missing == missing_key_ids(records, ())):
            how = "without a passphrase" if self._backup.keys is None else "without access to it"
            raise Blocked(
                f"{self._file} lacks the key to the cluster's {'CA and ' if ca_keys else ''}"
                f"secrets, as it was taken {how}, so nothing was changed. Use a backup that has "
                "the key, or pass a copy of the key with --secret-key-file"
            )
        if missing:
            self._summary["warnings"].append(
                f"no key opens the secrets with key {', '.join(sorted(missing))}; set them again"
            )
        return keys

    def check_schedulers_are_gone(self, host: HostSetup) -> None:
        """Workers would follow either of two clusters that have the same CA."""
        urls = {url: each.name for each in self._schedulers for url in each.urls}
        calls = {
            url: BackgroundCall(partial(self._is_scheduler_at, url), _PROBE_TIMEOUT)
            for url in urls.keys() - {host.settings.url}
        }
        if alive := sorted({urls[url] for url, call in calls.items() if call.result(False)}):
            raise Blocked(
                f"cluster {self.cluster.id} still has a scheduler, {', '.join(alive)}, so nothing "
                "was changed. Add this host with `join`, after `recover` there if ZooKeeper has no "
                "quorum. To go on from the backup instead, stop the agent there first"
            )

    def is_needed_in(self, store: Store) -> bool:
        """Returns False if the store holds the cluster, as it may when only the key was lost."""
        found = keep_trying(lambda: store.read([layout.CLUSTER, layout.RESTORED]))
        held = decode_cluster(found[layout.CLUSTER].data) if layout.CLUSTER in found else None
        if held and held.id not in (self.cluster.id, RESTORING):
            raise Blocked(
                f"the ensemble holds cluster {held.id}, and {self._file} is a backup of cluster "
                f"{self.cluster.id}, so nothing was changed; name another --root"
            )
        is_needed = not held or held.id == RESTORING
        self._is_braked = is_needed or layout.RESTORED in found
        return is_needed

    def check_fits_external_ensemble(self) -> None:
        if self.cluster.format < FORMAT_VERSION:
            raise Blocked(
                f"{self._file} is from a cluster whose agents may be too old for `bootstrap`, so "
                "nothing was changed; `restore` it, upgrade the agents, and then run `bootstrap`"
            )

    def write(self, host: HostSetup, store: Store) -> None:
        # The files go first, since a second attempt does nothing once the records are stored.
        blobs = BlobFolder.of_agent(host.data_dir, host.name)
        self._summary["warnings"] += restore_files(self._backup, blobs)
        backup = self._backup._replace(records=self._without_schedulers())
        # An attempt whose last answer was lost has finished, and the next then has nothing to do.
        keep_trying(lambda: self.is_needed_in(store) and restore(store, backup, replace=False))
        self._has_written = True

    def announce(self, host: HostSetup) -> None:
        print_warnings(self._summary["warnings"])
        if self._has_written:
            print_line(f"Restored cluster {self.cluster.id}, as of {self._summary['taken']}.")
        else:
            print_line(f"ZooKeeper already holds cluster {self.cluster.id}, and keeps its records.")
        print_line("No container is restarted. What is left to do:")
        print_line()
        for number, step in enumerate(self._next_steps(host), 1):
            print_line(f"{number}. {step}")
        print_line()

    def _next_steps(self, host: HostSetup) -> list[str]:
        steps = []
        if not self._authority:
            steps.append("On each other host, `join` with a token from `join-token --host NAME`.")
        elif {url for each in self._schedulers for url in each.urls}.isdisjoint(host.urls):
            steps.append(
                "Workers and contexts do not know this address. On each worker, `join` with a "
                f"token from `join-token --host NAME`. Elsewhere, `login {host.settings.url}`."
            )
        else:
            steps.append(
                "Workers return by themselves. One that `hosts` lacks, or shows as unreachable, "
                "needs `join` with a token from `join-token --host NAME`."
            )
        if not self._is_braked:
            return [*steps, "Run `remove-host` for each scheduler that is gone for good."]
        if former := sorted({each.name for each in self._schedulers} - {host.name}):
            steps.append(
                f"These are no longer schedulers: {format_list(former, _MAX_NAMED)}. On each that "
                "returns, `join` at once with a token from `join-token --role scheduler --host "
                "NAME`. For the others, run `remove-host NAME --force`."
            )
            if len(former) > 1 and not any(host.settings.url in s.urls for s in self._schedulers):
                steps[-1] += " Start one at a time, or they may form a second cluster."
        return [
            *steps,
            *steps_for_images(self._summary),
            "Check `token list`, `grant list`, `secret list` and `hosts`, which are as of the "
            "backup, and apply any files that are newer.",
            "Check `ps`, and run `brake release`. Until then the leader starts, stops and moves "
            "nothing, since the backup may be older than what runs.",
        ]

    def _is_scheduler_at(self, url: str) -> bool:
        assert self._authority
        with suppress(SchedulerError):
            return bool(fetch_cas(url, named_context(SCHEDULER_NAME, self._authority.bundle)))
        return False

    def _without_schedulers(self) -> dict[str, bytes]:
        """Returns the records to store, in which the lost schedulers have no access.

        ZooKeeper's CA goes too, so that their members cannot connect to the new one.
        """
        lost = self._schedulers
        dropped = {
            AUTHORITIES.key("zookeeper"),
            *(IDENTITIES.key(each.name) for each in lost),
            *(TOKENS.key(each.token_name) for each in lost),
        }
        records = {key: data for key, data in self._records.items() if key not in dropped}
        # This need not wait for hosts of an older version. None can reach a managed ZooKeeper.
        records[layout.CLUSTER] = layout.encode(replace(self.cluster, format=FORMAT_VERSION))
        if self._authority:
            authority = self._authority.with_removed({each.id: time.time() for each in lost})
            records[AUTHORITIES.key("hosts")] = layout.encode(authority)
        return records


def _readable(records: dict[str, bytes], kind: RecordKind[T]) -> dict[str, T]:
    found = {}
    for key, data in records.items():
        if folder_of(key) == kind.folder:
            with suppress(layout.CorruptRecord):
                found[key.partition("/")[2]] = layout.decode_checked(key, data, kind)
    return found
