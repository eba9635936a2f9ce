"""A snapshot as the JSON that commands report. The API and `--cluster FILE` share these."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, get_args

from serviced_sched.model.assignment import Copy
from serviced_sched.model.brake import brakes
from serviced_sched.model.devices import WHOLE, claimed_devices
from serviced_sched.model.host import Host
from serviced_sched.model.job import Move
from serviced_sched.model.names import split_key
from serviced_sched.model.report import NOT_REPORTED, CopyReport, HostReport, Phase
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import claimed_disks
from serviced_sched.model.units import to_cores
from serviced_sched.planning.intents import find_app, find_service
from serviced_sched.planning.slots import Vacancy, demand, is_current, slots_of
from serviced_sched.planning.working import WorkingState

Json = dict[str, Any]

_UNPLACED = "not placed yet"
_UNDEFINED = "its service has no definition, so it is left alone; apply one"
_RESTORED = "the store has gone back in time, so nothing is started, stopped or moved"
_BRAKED = f"waiting for `brake release`: {_RESTORED}"
_STATE_OF_PHASE = {"assigned": "starting", "stopped": "stopping"}
INSTANCE_STATES = (
    "pending",
    *(p for p in get_args(Phase) if p not in _STATE_OF_PHASE),
    "unreachable",
    "standby",
)


def slot(key: str, index: int | None) -> Json:
    app, service = split_key(key)
    return {"app": app, "service": service, "index": index}


def move_row(move: Move) -> Json:
    return slot(move.service, move.index) | {"from": move.source, "to": move.target or None}


def brake_report(snapshot: Snapshot) -> list[Json]:
    """Empty while it is off."""
    rows: list[Json] = [
        {"cause": "vanished", "pool": pool, "hosts": brake.hosts, "reason": brake.reason}
        for pool, brake in brakes(snapshot).items()
    ]
    restored: Json = {"cause": "restored", "pool": None, "hosts": [], "reason": _RESTORED}
    return [restored] * snapshot.restored + rows


class Views:
    def __init__(self, snapshot: Snapshot) -> None:
        self.state = WorkingState(snapshot)
        self._snapshot = snapshot

    def select(self, names: Collection[str] = (), app: str | None = None) -> list[Service]:
        if names:
            keys = {find_service(self._snapshot, name, app).key for name in names}
        elif app is not None:
            keys = {service.key for service in find_app(self._snapshot, app)}
        else:
            keys = set(self._snapshot.services)
        return [self._snapshot.services[key] for key in sorted(keys, key=split_key)]

    def instances(self, services: list[Service]) -> list[Json]:
        return [row for service in services for row in self._instances_of(service)]

    def undefined(self, app: str | None = None) -> list[Json]:
        """The copies of services that a restore has forgotten, or whose record is unreadable."""
        found = (c for c in self._snapshot.copies() if c.service not in self._snapshot.services)
        return [
            self._copy(copy, self.state.ledger.service(copy.service), _UNDEFINED)
            | {"outdated": False}
            for copy in sorted(found, key=lambda copy: (copy.service, copy.index))
            if app in (None, split_key(copy.service)[0])
        ]

    def services(self, services: list[Service]) -> list[Json]:
        return [self._service(service) for service in services]

    def hosts(self) -> list[Json]:
        table, states = self.state.ledger.table, self._host_states()
        braked = {name for brake in brakes(self._snapshot).values() for name in brake.hosts}
        return [
            {
                "name": host.name,
                "state": states[host.name],
                "cordoned": host.cordon is not None,
                "lost": host.name in self.state.lost,
                "unreachable_since": host.unreachable_since,
                "braked": host.name in braked,
                "declared_dead": host.ruling == "dead",
                "avoided_until": self._snapshot.avoided_until(host.name),
                "pool": host.pool,
                "labels": table.labels[row],
                "burst": host.burst,
                "load": self._snapshot.reports.get(host.name, HostReport()).load,
                "devices": self._devices(row),
                "datastores": self._datastores(row),
                "address": host.address,
                "runtimes": list(host.runtimes),
                "faults": host.faults,
                "cores": to_cores(host.cpu),
                "memory": host.memory,
                "capacity": _amounts(table.total_cpu[row], table.total_memory[row]),
                "reserved": _amounts(table.used_cpu[row], table.used_memory[row]),
                "held_for_standbys": _amounts(table.held_cpu[row], table.held_memory[row]),
                "instances": int(table.instances[row]),
            }
            for row, host in enumerate(table.hosts)
        ]

    def counts(self, apps: Collection[str] = ()) -> Json:
        services = [service for service in self.select() if not apps or service.app in apps]
        return {
            "brake": brake_report(self._snapshot),
            "hosts": dict(Counter(self._host_states().values())),
            "services": dict(Counter(service.state for service in services)),
            "instances": dict(Counter(row["state"] for row in self.instances(services))),
        }

    def placements(self, service: Service) -> Iterator[Json]:
        copies = self.state.ledger.copies_of(service.key)
        standbys = {copy.index: copy.host for copy in copies if copy.goal == "standby"}
        for copy in copies:
            if copy.is_active and copy.host not in self.state.lost:
                held = {
                    "devices": list(claimed_devices(copy.claims)),
                    "datastores": _datastores(copy),
                    "standby": standbys.get(copy.index),
                }
                row = slot(copy.service, copy.index) | {"host": copy.host}
                yield row | {name: value for name, value in held.items() if value}

    def vacancies(self, service: Service) -> list[Vacancy]:
        if service.state != "running":
            return []
        return demand(self.state, service, slots_of(self.state, service)).vacancies

    def reasons(self, service: Service) -> dict[int, str]:
        waiting = self._snapshot.waiting.get(service.key, ())
        return {index: entry.reason for entry in waiting for index in entry.indexes()}

    def _host_states(self) -> dict[str, str]:
        draining = {job.host for job in self.state.jobs.open() if job.kind == "drain"}

        def state(host: Host) -> str:
            if host.state == "ready" and self._snapshot.avoided_until(host.name):
                return "avoided"
            return "draining" if host.state == "cordoned" and host.name in draining else host.state

        return {name: state(host) for name, host in self._snapshot.hosts.items()}

    def _devices(self, row: int) -> list[Json]:
        found = []
        for kind in dict.fromkeys(d.kind for d in self.state.ledger.table.hosts[row].devices):
            cards = self.state.ledger.cards.of_kind(kind)
            found += [
                {"id": card.id, "kind": kind, "model": card.model, "free": max(0, free) / WHOLE}
                for card, free in zip(cards.devices[row], cards.free[row].tolist(), strict=False)
            ]
        return found

    def _datastores(self, row: int) -> list[Json]:
        book = self.state.ledger.disks
        return [
            {"name": s.name, "shared": s.shared, "size": s.size, "free": int(book.free(s)[row])}
            for s in book.datastores.values()
            if book.hosts_with(s)[row]
        ]

    def _instances_of(self, service: Service, *, standbys: bool = True) -> list[Json]:
        reasons, vacancies = self.reasons(service), self.vacancies(service)
        rows = []
        superseded = set()
        for vacancy in vacancies:
            if vacancy.lost and (vacancy.host or service.host or vacancy.behind):
                continue  # it can only wait for that host, so it is shown there
            superseded.add(vacancy.lost)
            row = slot(service.key, vacancy.slot) | _details(NOT_REPORTED, "")
            reason = _BRAKED if self._snapshot.restored else reasons.get(vacancy.slot, _UNPLACED)
            rows.append(row | {"host": None, "state": "pending", "reason": reason})
        for copy in self.state.ledger.copies_of(service.key):
            if copy not in superseded and (standbys or copy.goal != "standby"):
                rows.append(self._copy(copy, service, reasons.get(copy.index, "")))
        return sorted(rows, key=lambda row: (row["index"], row["host"] is None))

    def _copy(self, copy: Copy, service: Service, waits: str) -> Json:
        report, host = self._snapshot.report(copy), self._snapshot.hosts[copy.host]
        state = _STATE_OF_PHASE.get(report.phase, report.phase)
        if not host.reachable:
            state = "unreachable"
        elif copy.goal == "stop" and state != "unknown":
            state = "stopping"
        elif copy.goal == "standby" and report.phase in ("assigned", "prepared"):
            state = "standby"
        elif copy.is_held and report.phase == "assigned":
            state = "pulling"
        own_news = report.message if host.reachable else ""
        return (
            slot(copy.service, copy.index)
            | _details(report, host.address)
            | {
                "host": copy.host,
                "state": state,
                "reason": own_news or waits,
                "why": copy.why or None,
                "id": copy.id,
                "revision": copy.revision,
                "devices": list(claimed_devices(copy.claims)),
                "datastores": _datastores(copy),
                "outdated": not is_current(copy, service),
                "ready": report.ready and state == "running",
            }
        )

    def _service(self, service: Service) -> Json:
        rows = self._instances_of(service, standbys=False)
        slots = slots_of(self.state, service)
        wanted = demand(self.state, service, slots)
        taken = {index for index, slot in slots.items() if slot.occupant}
        count = len(taken | {vacancy.slot for vacancy in wanted.vacancies}) - len(wanted.surplus)
        copies = [c for c in self.state.ledger.copies_of(service.key) if c.goal != "standby"]
        job = self.state.jobs.update_of(service.key)
        update = self._snapshot.status(job) if job else None
        if service.instances == PER_HOST and service.state == "running":
            lost = self.state.lost  # such a host is owed no instance
            count -= sum(slot.occupant.host in lost for slot in slots.values() if slot.occupant)
            rows = [row for row in rows if row["host"] not in lost]
        if service.state == "running":
            behind = [row for row in rows if not row["ready"] or row["outdated"]]
            settled = not (behind or wanted.surplus or job) and all(c.goal == "run" for c in copies)
        else:
            behind = [row for row in rows if row["state"] != service.state]
            settled = not behind and service.state != "removed"
        # What is wrong says more than what merely waits for it.
        behind.sort(key=lambda row: (not row["reason"], row["ready"]))
        return {
            "app": service.app,
            "service": service.name,
            "state": service.state,
            "instances": service.instances,
            "wanted": count if service.state in ("running", "paused") else 0,
            "ready": sum(row["ready"] for row in rows),
            "outdated": sum(row["outdated"] for row in rows),
            "settled": settled,
            "reason": _describe(behind[0]) if behind else "",
            "strategy": self.state.ledger.service_adapter(service).host_policy,
            "pool": service.pool,
            "image": service.task.image,
            "revision": service.revision,
            "held": service.held,
            "version": service.version,
            "rolled_back": service.cause or None,
            "job": job.id if job else None,
            "stalled": update.message if update and update.stalled else None,
        }


def _datastores(copy: Copy) -> dict[str, str]:
    return {volume: claim.datastore for volume, claim in claimed_disks(copy.claims).items()}


def _details(report: CopyReport, address: str) -> Json:
    return {
        "id": None,
        "revision": None,
        "devices": [],
        "datastores": {},
        "why": None,
        "outdated": False,
        "ready": False,
        "health": None if report.health == "none" else report.health,
        "container": report.container or None,
        "ports": [
            {
                "address": address if port.host_ip in ("", "0.0.0.0", "::") else port.host_ip,
                "published": port.published,
                "target": port.target,
                "protocol": port.protocol,
            }
            for port in report.endpoints
        ],
        "started_at": report.started_at,
        "restarts": report.restarts,
        "exit_code": report.exit_code,
        "oom_killed": report.oom_killed,
        "next_try": report.next_try,
    }


def _describe(row: Json) -> str:
    unready = row["state"] == "running" and not row["ready"]
    doing = "waiting to be ready" if unready else row["state"]
    return f"{row['service']}/{row['index']}: {row['reason'] or doing}"


def _amounts(millicores: Any, memory: Any) -> Json:
    return {"cpu": to_cores(int(millicores)), "memory": int(memory)}
