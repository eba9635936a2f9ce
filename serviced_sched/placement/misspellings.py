"""Names in a service's rules that match nothing. A host that has them may yet join."""

from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter

from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.expressions import parse_ranking, parse_requirement
from serviced_sched.model.names import SWARM_ROLE, SWARM_SYSTEM
from serviced_sched.model.service import BY_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.facts import DATASTORE_FACTS, DatastoreFacts, HostFacts
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.registry import PLUGIN_ERRORS, find_strategy
from serviced_sched.placement.rules.affinity import target_of
from serviced_sched.placement.rules.storage import RANK_PRESETS


def has_names(service: Service) -> bool:
    rules = (service.requires, service.spread, service.affinity, service.anti_affinity)
    choosy = any(volume.requires or volume.rank for volume in service.task.volumes)
    return any(rules) or choosy or bool(service.task.devices or service.strategy_options)


def _hint(word: str, choices: Collection[str]) -> str:
    """`GPU` has no letter in common with `gpu`, and is still the likeliest slip."""
    alike = sorted(choice for choice in choices if choice.casefold() == word.casefold())
    return f"; did you mean {alike[0]}?" if alike else did_you_mean(word, choices)


def named_in_options(ledger: Ledger, service: Service) -> list[str]:
    config = ledger.service_adapter(service)
    try:
        check = find_strategy(config.host_policy).check_options
        return list(map(str, check(config.options) or ())) if check else []
    except PLUGIN_ERRORS:  # applying refuses it, or its pending reason tells of it
        return []


_inventories: list[Ledger] = []  # the last one


def inventory(snapshot: Snapshot) -> Ledger:
    """A ledger of the hosts and datastores alone, which is kept while they do not change."""
    tables = attrgetter("pools", "hosts", "datastores")
    for ledger in _inventories:
        if tables(ledger.snapshot) == tables(snapshot):
            return ledger
    pools, hosts, datastores = map(dict, tables(snapshot))
    _inventories[:] = [ledger := Ledger(Snapshot(pools, hosts, datastores=datastores))]
    return ledger


def unknown_names(
    ledger: Ledger, services: Mapping[str, Service], service: Service
) -> Iterator[str]:
    if not has_names(service) or not len(ledger.table):
        return
    facts, labels = HostFacts(ledger, service), ledger.table.label_names
    required = parse_requirement(service.requires).names if service.requires else ()
    for name in sorted(
        {*required, *named_in_options(ledger, service)} - {SWARM_ROLE, SWARM_SYSTEM}
    ):
        no_such_kind = name.startswith("devices.") and name not in facts.names()
        if no_such_kind or facts.column(name) is None:
            yield f"no host has {name}{_hint(name, facts.names())}"
    terms = (*service.affinity, *service.anti_affinity)
    for label in dict.fromkeys([*(s.label for s in service.spread), *(t.per for t in terms)]):
        if label != BY_HOST and label not in labels:
            hint = _hint(label, {*labels, BY_HOST})
            yield f"no host has the label {label}{hint}"
    yield from _unknown_devices(ledger, service)
    yield from _unknown_to_datastores(ledger, service)
    for term in terms:
        if term.service and target_of(service, term) not in services:
            names = (s.name if s.app == service.app else s.key for s in services.values())
            yield f"there is no service {term.service}{did_you_mean(term.service, names)}"
        elif term.tag and not any(term.tag in other.tags for other in services.values()):
            tags = {tag for other in services.values() for tag in other.tags}
            yield f"no service has the tag {term.tag}{did_you_mean(term.tag, tags)}"


def _unknown_devices(ledger: Ledger, service: Service) -> Iterator[str]:
    for request in service.task.devices:
        cards = ledger.cards.of_kind(request.kind)
        if not cards.present.any():
            kinds = {device.kind for host in ledger.table.hosts for device in host.devices}
            yield f"no host has a {request.kind}{_hint(request.kind, kinds)}"
            continue
        for model in request.models:
            if not cards.of_models((model,)).any():
                models = {device.model for own in cards.devices for device in own}
                yield f"no host has a {request.kind} of model {model}{_hint(model, models)}"


def _unknown_to_datastores(ledger: Ledger, service: Service) -> Iterator[str]:
    stores = list(ledger.disks.datastores.values())
    facts = DatastoreFacts(stores, [store.size for store in stores])
    known = {*DATASTORE_FACTS, *(label for store in stores for label in store.labels)}
    for volume in service.sized_volumes:
        required = parse_requirement(volume.requires).names if volume.requires else ()
        ranked = parse_ranking(RANK_PRESETS.get(volume.rank, volume.rank)).names
        for name in sorted({*required, *ranked}):
            if facts.column(name) is None:
                choices = known | RANK_PRESETS.keys() if name == volume.rank else known
                yield f"no datastore has {name}{_hint(name, choices)}"
