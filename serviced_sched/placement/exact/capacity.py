"""What new instances share: a host's resources, its ports, datastores, quotas and addresses."""

from collections import defaultdict

import numpy as np

from serviced_sched.model.network import SUBNET_SLOTS, Group
from serviced_sched.model.ports import ALL_ADDRESSES, claimed_ports
from serviced_sched.placement.admission import strategy_of
from serviced_sched.placement.exact.problem import Problem
from serviced_sched.placement.exact.program import ones
from serviced_sched.placement.quotas import cost_of
from serviced_sched.placement.rules.ports import PortRule
from serviced_sched.placement.rules.storage import meeting_requirement


def limit_hosts(problem: Problem) -> None:
    table, program, ports = problem.table, problem.program, problem.ledger.rule(PortRule)
    free = {"cpu": table.free_cpu, "memory": table.free_memory}
    for row, entries in problem.on_host.items():
        for resource, left in free.items():
            sizes = {column: getattr(batch.service, resource) for batch, column in entries}
            over = [column for batch, column in entries if batch.service.oversubscribe]
            room = int(left[row]) - sum(sizes.pop(c) * problem.ordinary[c] for c in over)
            # Oversubscribers overfill a host no further than the ordinary plan lets them.
            usual = sum(size * problem.ordinary[c] for c, size in sizes.items()) if over else 0
            program.capacity(sizes, max(room, usual))
        ceiling = table.pools[table.hosts[row].pool].max_instances_per_host
        program.capacity({column: 1 for _, column in entries}, ceiling - int(table.instances[row]))
        holders: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)  # by port and address
        for batch, column in entries:
            for held in claimed_ports(ports.claim(batch.service, row)):
                holders[held][column] = 1
        for (port, _), columns in holders.items():
            program.capacity(columns | holders.get((port, ALL_ADDRESSES), {}), 1)


def limit_services(problem: Problem) -> None:
    """These span a service's batches."""
    ledger, program = problem.ledger, problem.program
    for key, service in problem.services.items():
        if service.gang:
            whole = (program.column(1), -problem.wanted[key])
            program.row([*ones(column for _, column in problem.of(key)), whole], 0, 0)
        separate = strategy_of(ledger, service) == "require-separate"
        if most := 1 if separate else service.max_per_host:
            for row, columns in problem.grouped([key], np.arange(len(problem.table))).items():
                left = most - int(ledger.siblings(service)[row])
                program.capacity(dict.fromkeys(columns, 1), left)


def limit_datastores(problem: Problem) -> None:
    book, program = problem.ledger.disks, problem.program
    sizes: dict[tuple[str, int], dict[int, int]] = defaultdict(dict)  # by datastore and row
    for batch, columns in zip(problem.batches, problem.columns, strict=True):
        for volume in batch.service.sized_volumes:
            if volume.source in batch.service.disks:
                continue
            granted = [s for s in book.datastores.values() if book.is_granted(s, batch.service.app)]
            stores = meeting_requirement(granted, volume)
            for row, column in columns.items():
                disks = []
                for store in (store for store in stores if book.hosts_with(store)[row]):
                    disks.append(program.column(program.upper[column]))
                    sizes[store.name, 0 if store.shared else row][disks[-1]] = volume.size
                program.row([*ones(disks), (column, -1)], 0, 0)
    for (name, row), wanted in sizes.items():
        program.capacity(wanted, int(book.free(book.datastores[name])[row]))


def limit_quotas(problem: Problem) -> None:
    """A batch is charged for what it places beyond the slots that are counted already."""
    book, program = problem.ledger.quotas, problem.program
    costs: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)  # by app and resource
    for batch, columns in zip(problem.batches, problem.columns, strict=True):
        service = batch.service
        if columns and (limits := book.limits(service.app)):
            owed = sum(book.has_slot(service.key, index) for index in batch.slots)
            new = program.column(len(batch.slots) - owed)
            program.row([*ones(columns.values()), (new, -1)], owed)
            for resource in limits:
                costs[service.app, resource][new] = cost_of(service)[resource]
    for (app, resource), wanted in costs.items():
        program.capacity(wanted, max(book.limits(app)[resource] - book.used[app][resource], 0))


def limit_addresses(problem: Problem) -> None:
    """Each group fills the free slots that it has on a host, and then needs new subnets."""
    book, program = problem.ledger.subnets, problem.program
    if book.has_spare(problem.wanted.total()):
        return
    members: dict[Group, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for batch, columns in zip(problem.batches, problem.columns, strict=True):
        service = batch.service
        for row, column in columns.items() if service.task.needs_address else ():
            if book.networked[row]:
                members[service.task.group(service.app, service.name)][row].append(column)
    opened, kept = [], 0
    for group, by_row in members.items():
        slots = book.demand.free_slots(group).tolist()
        for row, own in by_row.items():
            opened.append(program.column(-(-int(program.most(own)) // SUBNET_SLOTS)))
            program.row([*ones(own), (opened[-1], -SUBNET_SLOTS)], slots[row])
            usual = sum(problem.ordinary[column] for column in own)
            kept += max(-((slots[row] - usual) // SUBNET_SLOTS), 0)
    # The ordinary plan takes several steps, and may use a subnet that an earlier one freed.
    program.capacity(dict.fromkeys(opened, 1), max(book.demand.free_subnets, kept))
