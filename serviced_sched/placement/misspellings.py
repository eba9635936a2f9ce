"""Names in a service's rules that match nothing. A host that has them may yet join."""

from collections.abc import Iterator

from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.expressions import parse_requirement
from serviced_sched.model.service import BY_HOST, Service
from serviced_sched.placement.facts import HostFacts
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.registry import PLUGIN_ERRORS, find_strategy
from serviced_sched.placement.rules.affinity import target_of


def has_names(service: Service) -> bool:
    rules = (service.requires, service.spread, service.affinity, service.anti_affinity)
    return any(rules) or bool(service.task.devices or service.strategy_options)


def _named_in_options(ledger: Ledger, service: Service) -> list[str]:
    config = ledger.service_adapter(service)
    try:
        check = find_strategy(config.host_policy).check_options
        return list(map(str, check(config.options) or ())) if check else []
    except PLUGIN_ERRORS:  # applying refuses it, or its pending reason tells of it
        return []


def unknown_names(ledger: Ledger, service: Service) -> Iterator[str]:
    if not has_names(service) or not len(ledger.table):
        return
    facts, labels = HostFacts(ledger, service), ledger.table.label_names
    required = parse_requirement(service.requires).names if service.requires else ()
    for name in sorted({*required, *_named_in_options(ledger, service)}):
        if facts.column(name) is None:
            yield f"no host has {name}{did_you_mean(name, facts.names())}"
    terms = (*service.affinity, *service.anti_affinity)
    for label in dict.fromkeys([*(s.label for s in service.spread), *(t.per for t in terms)]):
        if label != BY_HOST and label not in labels:
            yield f"no host has the label {label}{did_you_mean(label, labels)}"
    for request in service.task.devices:
        if not ledger.cards.of_kind(request.kind).present.any():
            kinds = {device.kind for host in ledger.table.hosts for device in host.devices}
            yield f"no host has a {request.kind}{did_you_mean(request.kind, kinds)}"
    services = ledger.snapshot.services
    for term in terms:
        if term.service and target_of(service, term) not in services:
            names = (s.name if s.app == service.app else s.key for s in services.values())
            yield f"there is no service {term.service}{did_you_mean(term.service, names)}"
        elif term.tag and not any(term.tag in other.tags for other in services.values()):
            tags = {tag for other in services.values() for tag in other.tags}
            yield f"no service has the tag {term.tag}{did_you_mean(term.tag, tags)}"
