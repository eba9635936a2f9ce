"""Each host name in Traefik's rules belongs to one app, unless a grant lets another share it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from serviced_sched.model.access import covers
from serviced_sched.model.endpoints import routing_of
from serviced_sched.model.errors import Problem
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot


class DomainOwners:
    """Making one reads the labels of every service."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._claims: dict[str, list[Service]] = defaultdict(list)  # by host name, oldest first
        labelled = (service for service in snapshot.services.values() if service.task.labels)
        for service in sorted(labelled, key=lambda service: (service.order, service.key)):
            for domain in _domains_of(service):
                self._claims[domain].append(service)

    def may_share(self, app: str, domain: str) -> bool:
        grant = self._snapshot.grant(app)
        return bool(grant and covers(map(str.lower, grant.shared_domains), domain))

    def owner(self, domain: str) -> Service | None:
        """The oldest service that routes it without a grant to share it."""
        claims = self._claims.get(domain, ())
        return next((each for each in claims if not self.may_share(each.app, domain)), None)

    def is_served(self, app: str, domain: str) -> bool:
        owner = self.owner(domain)
        return (owner is not None and owner.app == app) or self.may_share(app, domain)

    def rival(self, app: str, domain: str) -> Service | None:
        return next((each for each in self._claims.get(domain, ()) if each.app != app), None)


def _domains_of(service: Service | None) -> set[str]:
    if not service or service.state == "removed":
        return set()
    return {domain for route in routing_of(service.task).routes for domain in route.hosts.named}


def find_domain_conflicts(
    before: Snapshot, after: Snapshot, services: Iterable[Service]
) -> Iterator[Problem]:
    """Only a name that a service gains is checked, so an old clash blocks no other command."""
    gained = [
        (service, domain)
        for service in services
        for domain in sorted(_domains_of(service) - _domains_of(before.services.get(service.key)))
    ]
    if not gained:
        return
    old, new = DomainOwners(before), DomainOwners(after)
    for service, domain in gained:
        if (rival := new.rival(service.app, domain)) and not old.is_served(service.app, domain):
            fault = f"host name {domain} is already routed to {rival.key}"
            message = f"service {service.name}: {fault}; {_fix(service, domain)}"
            yield Problem(message, service=service.key)


def unserved_domain_warnings(snapshot: Snapshot, services: Iterable[Service]) -> Iterator[str]:
    """Warnings of clashes that were stored earlier, or that a withdrawn grant has left."""
    claims = [(service, domain) for service in services for domain in sorted(_domains_of(service))]
    if not claims:
        return
    domains = DomainOwners(snapshot)
    for service, domain in claims:
        if not domains.is_served(service.app, domain) and (owner := domains.owner(domain)):
            yield (
                f"{service.key}: Traefik is given no router for host name {domain}, which belongs "
                f"to {owner.key}; {_fix(service, domain)}"
            )


def _fix(service: Service, domain: str) -> str:
    return (
        "use another name, or have an administrator run "
        f"`grant set {service.app} --shared-domain {domain}`"
    )
