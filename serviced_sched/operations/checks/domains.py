"""Checks that only one app uses each host name in Traefik's rules, unless a grant allows more."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from serviced_sched.model.access import covers
from serviced_sched.model.endpoints import routing_of
from serviced_sched.model.errors import Problem
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot


class DomainOwners:
    """Knows which app owns each host name. Creating one reads the labels of every service."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._services_by_domain: dict[str, list[Service]] = defaultdict(list)  # oldest first
        labelled = (service for service in snapshot.services.values() if service.task.labels)
        for service in sorted(labelled, key=lambda service: (service.order, service.key)):
            for domain in _domains_of(service):
                self._services_by_domain[domain].append(service)

    def may_share(self, app: str, domain: str) -> bool:
        grant = self._snapshot.grant(app)
        return bool(grant and covers(map(str.lower, grant.shared_domains), domain))

    def owner(self, domain: str) -> Service | None:
        """Returns the oldest service that uses the name and has no grant to share it."""
        services = self._services_by_domain.get(domain, ())
        return next((each for each in services if not self.may_share(each.app, domain)), None)

    def is_served(self, app: str, domain: str) -> bool:
        """Returns whether Traefik gets the app's routes for this host name."""
        owner = self.owner(domain)
        return (owner is not None and owner.app == app) or self.may_share(app, domain)

    def other_apps_service(self, app: str, domain: str) -> Service | None:
        return next(
            (each for each in self._services_by_domain.get(domain, ()) if each.app != app), None
        )


def find_domain_conflicts(
    before: Snapshot, after: Snapshot, services: Iterable[Service]
) -> Iterator[Problem]:
    """Yields a problem for each host name that a service adds, but that another app has.

    Only added names are checked, so that an existing conflict does not block other commands.
    """
    added = [
        (service, domain)
        for service in services
        for domain in sorted(_domains_of(service) - _domains_of(before.services.get(service.key)))
    ]
    if not added:
        return
    old, new = DomainOwners(before), DomainOwners(after)
    for service, domain in added:
        if (other := new.other_apps_service(service.app, domain)) and not old.is_served(
            service.app, domain
        ):
            fault = f"host name {domain} is already routed to {other.key}"
            message = f"service {service.name}: {fault}; {_format_fix(service, domain)}"
            yield Problem(message, service=service.key)


def unserved_domain_warnings(snapshot: Snapshot, services: Iterable[Service]) -> Iterator[str]:
    """Warns about conflicts that were stored earlier, or that the removal of a grant has caused."""
    uses = [(service, domain) for service in services for domain in sorted(_domains_of(service))]
    if not uses:
        return
    domains = DomainOwners(snapshot)
    for service, domain in uses:
        if not domains.is_served(service.app, domain) and (owner := domains.owner(domain)):
            yield (
                f"{service.key}: Traefik is given no router for host name {domain}, which belongs "
                f"to {owner.key}; {_format_fix(service, domain)}"
            )


def _domains_of(service: Service | None) -> set[str]:
    if not service or service.state == "removed":
        return set()
    return {domain for route in routing_of(service.task).routes for domain in route.hosts.named}


def _format_fix(service: Service, domain: str) -> str:
    return (
        "use another name, or have an administrator run "
        f"`grant set {service.app} --shared-domain {domain}`"
    )
