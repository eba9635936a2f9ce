"""Finds the names in a service's rules that match nothing, and suggests similar known names."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from types import MappingProxyType
from typing import NamedTuple

from serviced_sched.model.expressions import parse_ranking, parse_requirement
from serviced_sched.model.names import SWARM_ROLE, SWARM_SYSTEM, split_key
from serviced_sched.model.service import BY_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.facts import (
    DATASTORE_FACTS,
    DatastoreFacts,
    Inventory,
)
from serviced_sched.placement.rules.affinity import target_of
from serviced_sched.placement.rules.storage import RANK_PRESETS
from serviced_sched.placement.strategies import PLUGIN_ERRORS, find_strategy, strategy_of


class UnknownName(NamedTuple):
    """A label, fact, service, tag, device or resource that a service names, but nothing has."""

    name: str  # as the service writes it
    problem: str
    closest: str  # the most similar known name, or empty if none is similar
    is_hard: bool  # whether a hard rule uses it

    def __str__(self) -> str:
        return f"{self.problem}; did you mean {self.closest}?" if self.closest else self.problem


def uses_names(service: Service) -> bool:
    """Returns whether the service has any rule or option that could contain a misspelt name."""
    rules = (service.requires, service.spread, service.affinity, service.anti_affinity)
    selects_datastores = any(volume.requires or volume.rank for volume in service.task.volumes)
    needs = (service.task.devices, service.resources, service.strategy_options)
    return any(rules) or selects_datastores or any(needs)


def names_in_options(snapshot: Snapshot, service: Service) -> list[str]:
    """Returns the facts and labels that the service's `strategy_options` refer to."""
    strategy, options = strategy_of(snapshot, service)
    try:
        check = find_strategy(strategy).check_options
        return list(map(str, check(MappingProxyType(options)) or ())) if check else []
    except PLUGIN_ERRORS:  # The error is reported by `apply`, or in the service's pending reason.
        return []


def find_unknown_names(inventory: Inventory, service: Service) -> list[UnknownName]:
    """Returns the names in the service's rules that match nothing now.

    Such a name is not always a mistake, since a host that joins later may have it.
    """
    if not uses_names(service):
        return []
    snapshot, found = inventory.snapshot, list[UnknownName]()
    if snapshot.hosts:
        found += _unknown_host_names(inventory, service)
        found += _unknown_devices(inventory, service)
        found += _unknown_resources(inventory, service)
        found += _unknown_datastore_names(snapshot, service)
    found += _unknown_services(snapshot.services, service)
    return [each for each in found if each.name not in service.allow_unknown]


def _closest_word(word: str, choices: Iterable[str]) -> str:
    """Returns the choice that is most like the word, or an empty string.

    Case and swapped letters are tried first, because difflib does not match `GPU` with `gpu`, or
    `ue` with `eu`.
    """
    known = {choice.casefold(): choice for choice in sorted(choices, reverse=True)}
    word = word.casefold()
    swapped = (word[:n] + word[n + 1] + word[n] + word[n + 2 :] for n in range(len(word) - 1))
    close = [w for w in (word, *swapped) if w in known] or get_close_matches(word, known, n=1)
    return known[close[0]] if close else ""


def _unknown_host_names(inventory: Inventory, service: Service) -> Iterator[UnknownName]:
    required = parse_requirement(service.requires).names if service.requires else ()
    in_options = names_in_options(inventory.snapshot, service)
    for name in sorted({*required, *in_options} - {SWARM_ROLE, SWARM_SYSTEM}):
        if not inventory.has(name):
            # The prefix is left out of the comparison, as it would make any two names look alike.
            prefix = next((p for p in ("labels.", "devices.") if name.startswith(p)), "")
            known = {f"labels.{label}" for label in inventory.labels} if prefix else set()
            choices = (
                n.removeprefix(prefix) for n in known | inventory.names if n.startswith(prefix)
            )
            close = _closest_word(name.removeprefix(prefix), choices)
            yield UnknownName(
                name, f"no host has {name}", close and prefix + close, name in required
            )
    uses = [(level.label, level.max_skew is not None) for level in service.spread]
    uses += ((term.per, not term.soft) for term in (*service.affinity, *service.anti_affinity))
    for label in dict(uses):
        if label != BY_HOST and label not in inventory.labels:
            close = _closest_word(label, {*inventory.labels, BY_HOST})
            yield UnknownName(label, f"no host has the label {label}", close, (label, True) in uses)


def _unknown_services(services: Mapping[str, Service], service: Service) -> Iterator[UnknownName]:
    for term in (*service.affinity, *service.anti_affinity):
        if term.service and (key := target_of(service, term)) not in services:
            close = _closest_service(services, key)
            if "." not in term.service:
                close = close.removeprefix(f"{service.app}.")
            problem = f"there is no service {term.service}"
            yield UnknownName(term.service, problem, close, not term.soft)
        elif term.tag and not any(term.tag in other.tags for other in services.values()):
            close = _closest_word(
                term.tag, {tag for other in services.values() for tag in other.tags}
            )
            yield UnknownName(term.tag, f"no service has the tag {term.tag}", close, not term.soft)


def _closest_service(services: Mapping[str, Service], key: str) -> str:
    """Returns the key of the service that is most like this key, or an empty string.

    The app and the name are compared separately, because all keys in one app look alike. Apps often
    have similar names on purpose, like team-a and team-b, so another app is suggested only if its
    name has the same letters.
    """
    app, name = split_key(key)
    apps = {each.app for each in services.values()}
    anagrams = (each for each in apps if sorted(each.casefold()) == sorted(app.casefold()))
    close_app = app if app in apps else _closest_word(app, anagrams)
    close = _closest_word(name, (each.name for each in services.values() if each.app == close_app))
    return close and f"{close_app}.{close}"


def _unknown_devices(inventory: Inventory, service: Service) -> Iterator[UnknownName]:
    for request in service.task.devices:
        kind, models = request.kind, inventory.device_models
        if kind not in models:
            yield UnknownName(kind, f"no host has a {kind}", _closest_word(kind, models), True)
            continue
        for model in request.models:
            if model.casefold() not in map(str.casefold, models[kind]):
                close = _closest_word(model, models[kind])
                # Real models differ by one character, like A100 and V100, so this only warns.
                yield UnknownName(model, f"no host has a {kind} of model {model}", close, False)


def _unknown_resources(inventory: Inventory, service: Service) -> Iterator[UnknownName]:
    for name in service.resources:
        if name in inventory.resources:
            continue
        problem = f"no host has the resource {name}"
        if name in inventory.device_models:
            yield UnknownName(name, f"{problem}, but some have devices of that kind", "", True)
        elif close := _closest_word(name, inventory.resources):
            yield UnknownName(name, problem, close, True)
        else:
            yield UnknownName(name, f"{problem}; give an agent `--resource {name}=N`", "", True)


def _unknown_datastore_names(snapshot: Snapshot, service: Service) -> Iterator[UnknownName]:
    stores = list(snapshot.datastores.values())
    facts = DatastoreFacts(stores, [store.size for store in stores])
    known = {*DATASTORE_FACTS, *(label for store in stores for label in store.labels)}
    for volume in service.sized_volumes:
        required = parse_requirement(volume.requires).names if volume.requires else ()
        ranked = parse_ranking(RANK_PRESETS.get(volume.rank, volume.rank)).names
        for name in sorted({*required, *ranked}):
            if facts.column(name) is None:
                choices = known | RANK_PRESETS.keys() if name == volume.rank else known
                close = _closest_word(name, choices)
                yield UnknownName(name, f"no datastore has {name}", close, name in required)
