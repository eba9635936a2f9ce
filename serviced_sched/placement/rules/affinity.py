"""Keeping services together or apart, per host or per label, whichever of them declares it."""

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
    """One service's term, as it bears on one that declares it or that it names."""

    owner: str
    term: Affinity
    targets: tuple[str, ...]  # the keys of the services that it names

    @property
    def subject(self) -> str:
        return f"tag {self.term.tag}" if self.term.tag else self.term.service


class _BondRule(Rule):
    ignores_neighbours = True

    def __init__(self, ledger: LedgerView) -> None:
        super().__init__(ledger)
        self._tagged: dict[str, set[str]] = defaultdict(set)
        self._naming: dict[str, set[tuple[str, Affinity]]] = defaultdict(set)  # by key or "#tag"
        # By the same names: how many hard terms name each, and how many of them are over a label.
        self._hard: Counter[str] = Counter()
        self._hard_over_label: Counter[str] = Counter()

    @property
    def in_use(self) -> bool:
        return bool(self._naming)

    def terms(self, service: Service) -> tuple[Affinity, ...]:
        terms: tuple[Affinity, ...] = getattr(service, self.name)
        return terms

    def count_service(self, service: Service, sign: int) -> None:
        change = set.add if sign > 0 else set.discard
        for tag in service.tags:
            change(self._tagged[tag], service.key)
        for term in self.terms(service):
            change(self._naming[target := target_of(service, term)], (service.key, term))
            if not term.soft:
                self._hard[target] += sign
                self._hard_over_label[target] += sign * (term.per != BY_HOST)

    def related(self, service: Service) -> Collection[str]:
        terms = self.declared_terms(service) + self.terms_naming(service)
        return {key for each in terms for key in (each.owner, *each.targets)}

    def requirement(self, service: Service) -> Hashable:
        return None

    def host_signature(self, service: Service, *, is_related: bool) -> list[Vector | Mask]:
        terms = self.declared_terms(service) + self.terms_naming(service)
        return [self.table.domains(t.term.per).codes for t in terms if t.term.per != BY_HOST]

    def _has_hard_terms(self, service: Service) -> bool:
        """Whether it declares one, or one names it. This is far quicker than `named_by`."""
        if not self._hard:
            return False
        is_named = any(map(self._hard.get, _names_of(service)))
        return is_named or any(not term.soft for term in self.terms(service))

    def declared_terms(self, service: Service) -> list[AffinityTerm]:
        return [self._bond(service.key, term) for term in self.terms(service)]

    def terms_naming(self, service: Service) -> list[AffinityTerm]:
        """Other services' terms that name this one."""
        if not self._naming:
            return []
        found = {pair for name in _names_of(service) for pair in self._naming.get(name, ())}
        others = [pair for pair in found if pair[0] != service.key]
        return [self._bond(key, term) for key, term in sorted(others, key=repr)]

    def _bond(self, owner: str, term: Affinity) -> AffinityTerm:
        if term.tag:
            return AffinityTerm(owner, term, tuple(sorted(self._tagged.get(term.tag, ()))))
        return AffinityTerm(owner, term, (target_of(self.ledger.service(owner), term),))

    def _around(self, per: str, counts: Vector) -> Vector:
        """For each host, the sum over its domain. A host without the label is in none."""
        if per == BY_HOST:
            return counts
        domains = self.table.domains(per)
        around: Vector = per_domain(domains, counts)[domains.codes] * (domains.codes > 0)
        return around

    def _standing(self, keys: tuple[str, ...]) -> Vector:
        return sum(map(self.ledger.staying_counts, keys), self.table.zeros())

    def _place(self, per: str, row: int) -> str:
        host, value = self.table.names[row], self.table.labels[row].get(per)
        return host if per == BY_HOST else f"{host} is in {per} {value}, which"


def _names_of(service: Service) -> tuple[str, ...]:
    """Returns the names by which a term can refer to it."""
    return service.key, *[f"#{tag}" for tag in service.tags]


def target_of(service: Service, term: Affinity) -> str:
    if term.tag:
        return f"#{term.tag}"
    return term.service if "." in term.service else service_key(service.app, term.service)


class AntiAffinityRule(_BondRule):
    name, stage = "anti_affinity", "matching"

    def room(self, request: PlacementRequest) -> Vector | None:
        room = None
        for bond, rivals in self._terms_with_rivals(request.service):
            if not bond.term.soft:
                most = (
                    1 if request.service.key in rivals and bond.term.per == BY_HOST else UNLIMITED
                )
                allowed = most * (self._near(bond, rivals) == 0)
                if bond.term.per != BY_HOST:  # a host without the label may be in any domain
                    allowed *= self.table.domains(bond.term.per).codes > 0
                room = allowed if room is None else np.minimum(room, allowed)
        return room

    def refusal(self, request: PlacementRequest, row: int) -> str:
        service = request.service
        if bond := self._lacks_label(service, row):
            whose = "its" if bond.owner == service.key else f"{bond.owner}'s"
            host = self.table.names[row]
            return f"{host} has no label {bond.term.per}, which {whose} anti-affinity needs"
        bond, rivals = next(
            (b, r)
            for b, r in self._terms_with_rivals(service)
            if not b.term.soft and self._near(b, r)[row]
        )
        there = [key for key in rivals if self._near(bond, (key,))[row]]
        whose = "its" if bond.owner == service.key else f"{bond.owner}'s"
        place = self._place(bond.term.per, row)
        return f"{place} has {format_list(there)}, against {whose} anti-affinity"

    def fix(self, request: PlacementRequest, row: int) -> str:
        return "with a soft anti-affinity"

    def is_steady(self, service: Service) -> bool:
        own = (bond.term for bond in self.declared_terms(service) if service.key in bond.targets)
        return all(term.per == BY_HOST and not term.soft for term in own)

    def unmet_counts(self, service: Service) -> Iterator[Vector]:
        return (
            self._near(b, rivals) for b, rivals in self._terms_with_rivals(service) if b.term.soft
        )

    def locality(self, service: Service) -> Locality:
        if not self._has_hard_terms(service):
            return "fixed"
        is_over_label = any(map(self._hard_over_label.get, _names_of(service))) or any(
            not term.soft and term.per != BY_HOST for term in service.anti_affinity
        )
        return "group" if is_over_label else "host"

    def can_gain_room(self, service: Service) -> bool:
        return False

    def avoided_services(self, service: Service) -> Iterable[AvoidedServices]:
        terms = self._terms_with_rivals(service)
        return [AvoidedServices(keys, each.term.per, not each.term.soft) for each, keys in terms]

    def count_closed_hosts(self, services: Sequence[Service]) -> Mapping[str, int]:
        """Each instance of a rival closes one host. Many services may have the same rivals."""
        known: dict[tuple[tuple[str, ...], tuple[str, ...]], int] = {}
        counts = {}
        for service in filter(self._has_hard_terms, services):
            avoided = tuple([target_of(service, t) for t in service.anti_affinity if not t.soft])
            avoided_as = tuple(filter(self._hard.get, _names_of(service)))
            if (avoided, avoided_as) not in known:
                rivals = {key for name in avoided for key in self._keys_named(name)}
                for name in avoided_as:
                    rivals.update(key for key, term in self._naming[name] if not term.soft)
                known[avoided, avoided_as] = sum(map(self.ledger.most_instances, rivals))
            counts[service.key] = known[avoided, avoided_as]
        return counts

    def _keys_named(self, name: str) -> Collection[str]:
        return self._tagged.get(name[1:], ()) if name.startswith("#") else (name,)

    def _terms_with_rivals(self, service: Service) -> list[tuple[AffinityTerm, tuple[str, ...]]]:
        """Each term, with the services that it keeps this one from."""
        own = [(bond, bond.targets) for bond in self.declared_terms(service)]
        return own + [(bond, (bond.owner,)) for bond in self.terms_naming(service)]

    def _lacks_label(self, service: Service, row: int) -> AffinityTerm | None:
        """A hard term whose label the host does not have."""
        known = {BY_HOST, *self.table.labels[row]}
        hard = (bond for bond, _ in self._terms_with_rivals(service) if not bond.term.soft)
        return next((bond for bond in hard if bond.term.per not in known), None)

    def _near(self, bond: AffinityTerm, rivals: tuple[str, ...]) -> Vector:
        # A rival that is stopping is still there; one on a lost host is taken to be gone.
        present = sum(map(self.ledger.present_counts, rivals), self.table.zeros())
        return self._around(bond.term.per, present * ~self.table.lost)


class AffinityRule(_BondRule):
    """An instance must join what it names. What it names must return to it, if it is left alone."""

    name, stage = "affinity", "matching"
    applies_during_overlap = False

    @cached_property
    def _anti(self) -> AntiAffinityRule:
        return self.ledger.rule(AntiAffinityRule)

    def room(self, request: PlacementRequest) -> Vector | None:
        hard = [allowed for bond, allowed in self._wishes(request.service) if not bond.term.soft]
        return UNLIMITED * np.logical_and.reduce(hard) if hard else None

    def refusal(self, request: PlacementRequest, row: int) -> str:
        bond = next(b for b, ok in self._wishes(request.service) if not b.term.soft and not ok[row])
        per, host = bond.term.per, self.table.names[row]
        if per != BY_HOST and per not in self.table.labels[row]:
            return f"{host} has no label {per}, which an affinity goes by"
        if bond.owner != request.service.key:
            return f"{self._place(per, row)} has no {bond.owner} that waits for it, by affinity"
        return f"{self._place(per, row)} has no instance of {bond.subject}, by its affinity"

    def fix(self, request: PlacementRequest, row: int) -> str:
        return "with a soft affinity"

    def is_steady(self, service: Service) -> bool:
        declared = self.declared_terms(service)
        return not self.terms_naming(service) and not any(
            self._may_go_first(service, b) for b in declared
        )

    def has_steady_preferences(self, service: Service) -> bool:
        return self.is_steady(service) and self._anti.is_steady(service)

    def preferences(self, service: Service) -> list[Preference]:
        found = []
        if (stranded := self._stranded_followers(service)) is not None:
            found.append(Preference("room for what must join it", stranded))
        if (self.in_use or self._anti.in_use) and (unmet := self.unmet_affinity(service)).any():
            found.append(Preference("soft affinities", unmet, is_soft_affinity=True))
        return found

    def running_costs(self, service: Service) -> list[Vector]:
        """Room for what must join it guides only a first placement."""
        return [self.unmet_affinity(service)] if self.in_use or self._anti.in_use else []

    def locality(self, service: Service) -> Locality:
        return "group" if self._has_hard_terms(service) else "fixed"

    def avoided_services(self, service: Service) -> Iterable[AvoidedServices]:
        return ()

    def unmet_affinity(self, service: Service) -> Vector:
        """Soft affinities and anti-affinities weigh alike."""
        apart = self._anti.unmet_counts(service)
        together = (1 * ~allowed for bond, allowed in self._wishes(service) if bond.term.soft)
        return sum((*apart, *together), self.table.zeros())

    def services_to_join(self, service: Service, *, only_hard: bool = False) -> Collection[str]:
        terms = (
            each for each in self.declared_terms(service) if not (only_hard and each.term.soft)
        )
        return [key for each in terms for key in each.targets]

    def allowed_hosts(self, service: Service) -> Mask:
        """The hosts that its own definition allows, whatever room they have.

        A follower that waits elsewhere cannot hold it, or neither of the two could ever move.
        """
        allowed = self.ledger.scope(service)
        for bond, near in self._own_wishes(service):
            if not bond.term.soft:
                allowed &= near
        if (apart := self._anti.room(PlacementRequest(service))) is not None:
            allowed &= apart > 0
        return allowed

    def _own_wishes(self, service: Service) -> Iterator[tuple[AffinityTerm, Mask]]:
        for bond in self.declared_terms(service):
            per = bond.term.per
            near = self._around(per, self._standing(bond.targets))
            if not near.any() and self._may_go_first(service, bond):
                near = self._around(per, self.ledger.staying_counts(service.key))
                if not near.any():
                    near = self._around(per, self.table.zeros() + 1)
            yield bond, near > 0

    def _wishes(self, service: Service) -> Iterator[tuple[AffinityTerm, Mask]]:
        yield from self._own_wishes(service)
        for bond in self.terms_naming(service):
            per = bond.term.per
            waiting = self._around(per, self.ledger.staying_counts(bond.owner)) > 0
            alone = waiting & (self._around(per, self._standing(bond.targets)) == 0)
            if alone.any() and (alone & self.allowed_hosts(service)).any():
                vacated = self.ledger.vacated
                yield bond, alone if vacated is None else alone | vacated

    def _may_go_first(self, service: Service, bond: AffinityTerm) -> bool:
        """Where services name themselves or each other, one of them has to go first.

        A soft term never waits, so it is no reason for a hard one to give way.
        """
        return service.key in bond.targets or any(
            back.owner in bond.targets and (bond.term.soft or not back.term.soft)
            for back in self.terms_naming(service)
        )

    def _stranded_followers(self, service: Service) -> Vector | None:
        """For the first instance of a group: how many of the rest each host would leave out."""
        if not self._naming or self.ledger.staying_counts(service.key).any():
            return None
        bonds = [
            b for b in self.declared_terms(service) if service.key in b.targets
        ] + self.terms_naming(service)
        stranded, taken = self.table.zeros(), resources.size(service)
        for bond in (bond for bond in bonds if not bond.term.soft):
            follower = self.ledger.service(bond.owner)
            if follower.state != "running" or not isinstance(follower.instances, int):
                continue
            wanted = follower.instances - (follower.key == service.key)
            rooms = (r.room(PlacementRequest(follower)) for r in self.ledger.rules if r is not self)
            room = np.minimum.reduce([room for room in rooms if room is not None])
            if bond.term.per == BY_HOST and not follower.oversubscribe:
                free, size = resources.free(self.table) - taken[:, None], resources.size(follower)
                for left, amount in zip(free, size.tolist(), strict=True):
                    if amount:
                        room = np.minimum(room, resources.room(left, amount))
                taken += wanted * size
            stranded += np.maximum(
                wanted - self._around(bond.term.per, np.minimum(room, wanted)), 0
            )
        return stranded if stranded.any() else None
