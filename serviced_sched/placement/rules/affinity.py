"""Affinity and anti-affinity: rules that keep services together or apart, by host or by label.

A term affects both the service that declares it and the services that it names.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from serviced_sched.model.names import service_key
from serviced_sched.model.service import BY_HOST, Affinity, Service
from serviced_sched.model.units import format_list
from serviced_sched.placement import resources
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import (
    UNLIMITED,
    AvoidedServices,
    LedgerView,
    Locality,
    Preference,
    Rule,
)
from serviced_sched.placement.table import Mask, Vector, per_domain


class AffinityTerm(NamedTuple):
    """One affinity or anti-affinity term, with the service that declares it and those it names."""

    owner: str  # the key of the service that declares it
    term: Affinity
    targets: tuple[str, ...]  # the keys of the services that it names

    @property
    def subject(self) -> str:
        return f"tag {self.term.tag}" if self.term.tag else self.term.service


class _TermRule(Rule):
    """The base of both rules. It indexes the terms by the service or tag that they name."""

    ignores_neighbours = True

    def __init__(self, ledger: LedgerView) -> None:
        super().__init__(ledger)
        self._tagged: dict[str, set[str]] = defaultdict(set)
        # A term that names a batch service names its runs. These are by the service's key.
        self._runs: dict[str, set[str]] = defaultdict(set)
        # The key is a service's key, or "#" and a tag.
        self._terms_by_target: dict[str, set[tuple[str, Affinity]]] = defaultdict(set)
        # With the same keys, these count all hard terms, and the hard terms that use a label.
        self._hard_counts: Counter[str] = Counter()
        self._hard_label_counts: Counter[str] = Counter()

    @property
    def in_use(self) -> bool:
        return bool(self._terms_by_target)

    def terms(self, service: Service) -> tuple[Affinity, ...]:
        terms: tuple[Affinity, ...] = getattr(service, self.name)
        return terms

    def count_service(self, service: Service, sign: int) -> None:
        change = set.add if sign > 0 else set.discard
        for tag in service.tags:
            change(self._tagged[tag], service.key)
        if service.run and not service.is_one_off:
            change(self._runs[service.parent], service.key)
        for term in self.terms(service):
            change(self._terms_by_target[target := target_of(service, term)], (service.key, term))
            if not term.soft:
                self._hard_counts[target] += sign
                self._hard_label_counts[target] += sign * (term.per != BY_HOST)

    def related(self, service: Service) -> Collection[str]:
        terms = self.declared_terms(service) + self.terms_naming(service)
        return {key for each in terms for key in (each.owner, *each.targets)}

    def requirement(self, service: Service) -> Hashable:
        return None

    def host_signature(self, service: Service, *, is_related: bool) -> list[Vector | Mask]:
        terms = self.declared_terms(service) + self.terms_naming(service)
        return [self.table.domains(t.term.per).codes for t in terms if t.term.per != BY_HOST]

    def _has_hard_terms(self, service: Service) -> bool:
        """Returns whether the service declares a hard term, or is named by one.

        This is much faster than `terms_naming`.
        """
        if not self._hard_counts:
            return False
        is_named = any(map(self._hard_counts.get, _names_of(service)))
        return is_named or any(not term.soft for term in self.terms(service))

    def declared_terms(self, service: Service) -> list[AffinityTerm]:
        return [self._resolve_term(service.key, term) for term in self.terms(service)]

    def terms_naming(self, service: Service) -> list[AffinityTerm]:
        """Returns the terms of other services that name this service."""
        if not self._terms_by_target:
            return []
        found = {
            pair for name in _names_of(service) for pair in self._terms_by_target.get(name, ())
        }
        others = [pair for pair in found if pair[0] != service.key]
        return [self._resolve_term(key, term) for key, term in sorted(others, key=repr)]

    def _resolve_term(self, owner: str, term: Affinity) -> AffinityTerm:
        if term.tag:
            return AffinityTerm(owner, term, tuple(sorted(self._tagged.get(term.tag, ()))))
        target = target_of(self.ledger.service(owner), term)
        return AffinityTerm(owner, term, (target, *sorted(self._runs.get(target, ()))))

    def _sum_per_domain(self, per: str, counts: Vector) -> Vector:
        """Returns for each host the sum over its domain. A host without the label gets 0."""
        if per == BY_HOST:
            return counts
        domains = self.table.domains(per)
        around: Vector = per_domain(domains, counts)[domains.codes] * (domains.codes > 0)
        return around

    def _staying_counts(self, keys: tuple[str, ...]) -> Vector:
        return sum(map(self.ledger.staying_counts, keys), self.table.zeros())

    def _describe_place(self, per: str, row: int) -> str:
        host, value = self.table.names[row], self.table.labels[row].get(per)
        return host if per == BY_HOST else f"{host} is in {per} {value}, which"


def _names_of(service: Service) -> tuple[str, ...]:
    """Returns the names by which a term can refer to the service."""
    name = service.key if service.is_one_off else service.parent
    return name, *[f"#{tag}" for tag in service.tags]


def target_of(service: Service, term: Affinity) -> str:
    """Returns the key of the service that a term names, or "#" and the tag that it names."""
    if term.tag:
        return f"#{term.tag}"
    return term.service if "." in term.service else service_key(service.app, term.service)


class AntiAffinityRule(_TermRule):
    name, stage = "anti_affinity", "matching"

    def room(self, request: PlacementRequest) -> Vector | None:
        room = None
        for entry, avoided in self._terms_with_avoided(request.service):
            if not entry.term.soft:
                most = (
                    1 if request.service.key in avoided and entry.term.per == BY_HOST else UNLIMITED
                )
                allowed = most * (self._count_nearby(entry, avoided) == 0)
                # A host without the label is refused, since it could be in any domain.
                if entry.term.per != BY_HOST:
                    allowed *= self.table.domains(entry.term.per).codes > 0
                room = allowed if room is None else np.minimum(room, allowed)
        return room

    def refusal(self, request: PlacementRequest, row: int) -> str:
        service = request.service
        if entry := self._find_term_missing_label(service, row):
            owner = "its" if entry.owner == service.key else f"{entry.owner}'s"
            host = self.table.names[row]
            return f"{host} has no label {entry.term.per}, which {owner} anti-affinity needs"
        entry, avoided = next(
            (entry, keys)
            for entry, keys in self._terms_with_avoided(service)
            if not entry.term.soft and self._count_nearby(entry, keys)[row]
        )
        there = [key for key in avoided if self._count_nearby(entry, (key,))[row]]
        owner = "its" if entry.owner == service.key else f"{entry.owner}'s"
        place = self._describe_place(entry.term.per, row)
        return f"{place} has {format_list(there)}, against {owner} anti-affinity"

    def fix(self, request: PlacementRequest, row: int) -> str:
        return "with a soft anti-affinity"

    def is_steady(self, service: Service) -> bool:
        own = (entry.term for entry in self.declared_terms(service) if service.key in entry.targets)
        return all(term.per == BY_HOST and not term.soft for term in own)

    def unmet_counts(self, service: Service) -> Iterator[Vector]:
        """Yields, for each soft term, how many avoided instances are near each host."""
        return (
            self._count_nearby(entry, avoided)
            for entry, avoided in self._terms_with_avoided(service)
            if entry.term.soft
        )

    def locality(self, service: Service) -> Locality:
        if not self._has_hard_terms(service):
            return "fixed"
        is_over_label = any(map(self._hard_label_counts.get, _names_of(service))) or any(
            not term.soft and term.per != BY_HOST for term in service.anti_affinity
        )
        return "group" if is_over_label else "host"

    def can_gain_room(self, service: Service) -> bool:
        return False

    def avoided_services(self, service: Service) -> Iterable[AvoidedServices]:
        terms = self._terms_with_avoided(service)
        return [AvoidedServices(keys, each.term.per, not each.term.soft) for each, keys in terms]

    def count_closed_hosts(self, services: Sequence[Service]) -> Mapping[str, int]:
        """Counts one closed host for each instance of an avoided service.

        Many services may avoid the same services, so each sum is computed once.
        """
        known: dict[tuple[tuple[str, ...], tuple[str, ...]], int] = {}
        counts = {}
        for service in filter(self._has_hard_terms, services):
            targets = tuple([target_of(service, t) for t in service.anti_affinity if not t.soft])
            targeted_as = tuple(filter(self._hard_counts.get, _names_of(service)))
            if (targets, targeted_as) not in known:
                keys = {key for name in targets for key in self._keys_named(name)}
                for name in targeted_as:
                    keys.update(key for key, term in self._terms_by_target[name] if not term.soft)
                known[targets, targeted_as] = sum(map(self.ledger.most_instances, keys))
            counts[service.key] = known[targets, targeted_as]
        return counts

    def _keys_named(self, name: str) -> Collection[str]:
        return self._tagged.get(name[1:], ()) if name.startswith("#") else (name,)

    def _terms_with_avoided(self, service: Service) -> list[tuple[AffinityTerm, tuple[str, ...]]]:
        """Returns each term that affects the service, with the services that it must avoid."""
        own = [(entry, entry.targets) for entry in self.declared_terms(service)]
        return own + [(entry, (entry.owner,)) for entry in self.terms_naming(service)]

    def _find_term_missing_label(self, service: Service, row: int) -> AffinityTerm | None:
        """Returns a hard term whose label the host does not have, if there is one."""
        known = {BY_HOST, *self.table.labels[row]}
        hard = (entry for entry, _ in self._terms_with_avoided(service) if not entry.term.soft)
        return next((entry for entry in hard if entry.term.per not in known), None)

    def _count_nearby(self, entry: AffinityTerm, avoided: tuple[str, ...]) -> Vector:
        # An instance that is stopping still counts. One on a lost host is assumed to be gone.
        present = sum(map(self.ledger.present_counts, avoided), self.table.zeros())
        return self._sum_per_domain(entry.term.per, present * ~self.table.lost)


class AffinityRule(_TermRule):
    """Places an instance near the services that its affinity names.

    The service that declares the term is the follower, and a service that it names is a target. If
    a follower runs with no target near it, the target's next instance must go there.
    """

    name, stage = "affinity", "matching"
    applies_during_overlap = False

    @cached_property
    def _anti(self) -> AntiAffinityRule:
        return self.ledger.rule(AntiAffinityRule)

    def room(self, request: PlacementRequest) -> Vector | None:
        hard = [
            allowed
            for entry, allowed in self._hosts_by_term(request.service)
            if not entry.term.soft
        ]
        return UNLIMITED * np.logical_and.reduce(hard) if hard else None

    def refusal(self, request: PlacementRequest, row: int) -> str:
        entry = next(
            entry
            for entry, ok in self._hosts_by_term(request.service)
            if not entry.term.soft and not ok[row]
        )
        per, host = entry.term.per, self.table.names[row]
        if per != BY_HOST and per not in self.table.labels[row]:
            return f"{host} has no label {per}, which an affinity needs"
        place = self._describe_place(per, row)
        if entry.owner != request.service.key:
            return f"{place} has no instance of {entry.owner} that needs this service near it"
        return f"{place} has no instance of {entry.subject}, which its affinity needs"

    def fix(self, request: PlacementRequest, row: int) -> str:
        return "with a soft affinity"

    def is_steady(self, service: Service) -> bool:
        declared = self.declared_terms(service)
        return not self.terms_naming(service) and not any(
            self._may_go_first(service, entry) for entry in declared
        )

    def has_steady_preferences(self, service: Service) -> bool:
        return self.is_steady(service) and self._anti.is_steady(service)

    def preferences(self, service: Service) -> list[Preference]:
        found = []
        if (left_out := self._count_followers_left_out(service)) is not None:
            found.append(Preference("room for the instances that must join it", left_out))
        if (self.in_use or self._anti.in_use) and (unmet := self.unmet_affinity(service)).any():
            found.append(Preference("soft affinities", unmet, is_soft_affinity=True))
        return found

    def running_costs(self, service: Service) -> list[Vector]:
        """Leaves out the room for followers, which guides only a first placement."""
        return [self.unmet_affinity(service)] if self.in_use or self._anti.in_use else []

    def locality(self, service: Service) -> Locality:
        return "group" if self._has_hard_terms(service) else "fixed"

    def avoided_services(self, service: Service) -> Iterable[AvoidedServices]:
        return ()

    def unmet_affinity(self, service: Service) -> Vector:
        """Counts soft affinities and soft anti-affinities with equal weight."""
        apart = self._anti.unmet_counts(service)
        together = (
            1 * ~allowed for entry, allowed in self._hosts_by_term(service) if entry.term.soft
        )
        return sum((*apart, *together), self.table.zeros())

    def services_to_join(self, service: Service, *, only_hard: bool = False) -> Collection[str]:
        terms = (
            each for each in self.declared_terms(service) if not (only_hard and each.term.soft)
        )
        return [key for each in terms for key in each.targets]

    def allowed_hosts(self, service: Service) -> Mask:
        """Returns the hosts that the service's own definition allows, whatever room they have.

        A follower that waits on any other host does not restrict the service. Otherwise neither of
        the two could ever move.
        """
        allowed = self.ledger.scope(service)
        for entry, near in self._hosts_by_own_term(service):
            if not entry.term.soft:
                allowed &= near
        if (apart := self._anti.room(PlacementRequest(service))) is not None:
            allowed &= apart > 0
        return allowed

    def _hosts_by_own_term(self, service: Service) -> Iterator[tuple[AffinityTerm, Mask]]:
        """Yields each term that the service declares, with the hosts that satisfy it."""
        for entry in self.declared_terms(service):
            per = entry.term.per
            near = self._sum_per_domain(per, self._staying_counts(entry.targets))
            if not near.any() and self._may_go_first(service, entry):
                near = self._sum_per_domain(per, self.ledger.staying_counts(service.key))
                if not near.any():
                    near = self._sum_per_domain(per, self.table.zeros() + 1)
            yield entry, near > 0

    def _hosts_by_term(self, service: Service) -> Iterator[tuple[AffinityTerm, Mask]]:
        """Yields each term that restricts the service now, with the hosts that satisfy it."""
        yield from self._hosts_by_own_term(service)
        for entry in self.terms_naming(service):
            per = entry.term.per
            waiting = self._sum_per_domain(per, self.ledger.staying_counts(entry.owner)) > 0
            alone = waiting & (self._sum_per_domain(per, self._staying_counts(entry.targets)) == 0)
            if alone.any() and (alone & self.allowed_hosts(service)).any():
                vacated = self.ledger.vacated
                yield entry, alone if vacated is None else alone | vacated

    def _may_go_first(self, service: Service, entry: AffinityTerm) -> bool:
        """Returns whether the service may start although no target of this term runs yet.

        When services name themselves or each other, one of them has to go first. A service with a
        soft term never waits, so a soft term is no reason to relax a hard one.
        """
        return service.key in entry.targets or any(
            reverse.owner in entry.targets and (entry.term.soft or not reverse.term.soft)
            for reverse in self.terms_naming(service)
        )

    def _count_followers_left_out(self, service: Service) -> Vector | None:
        """Returns how many followers would not fit if the service went to each host.

        It applies only to the service's first instance. It returns None for later ones, and if all
        followers fit everywhere.
        """
        if not self._terms_by_target or self.ledger.staying_counts(service.key).any():
            return None
        entries = [
            entry for entry in self.declared_terms(service) if service.key in entry.targets
        ] + self.terms_naming(service)
        left_out, taken = self.table.zeros(), resources.size(service)
        for entry in (entry for entry in entries if not entry.term.soft):
            follower = self.ledger.service(entry.owner)
            if follower.state != "running" or not isinstance(follower.instances, int):
                continue
            wanted = follower.instances - (follower.key == service.key)
            rooms = (r.room(PlacementRequest(follower)) for r in self.ledger.rules if r is not self)
            room = np.minimum.reduce([room for room in rooms if room is not None])
            if entry.term.per == BY_HOST and not follower.oversubscribe:
                free, size = resources.free(self.table) - taken[:, None], resources.size(follower)
                for available, amount in zip(free, size.tolist(), strict=True):
                    if amount:
                        room = np.minimum(room, resources.room(available, amount))
                taken += wanted * size
            left_out += np.maximum(
                wanted - self._sum_per_domain(entry.term.per, np.minimum(room, wanted)), 0
            )
        return left_out if left_out.any() else None
