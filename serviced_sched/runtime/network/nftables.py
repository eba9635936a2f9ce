"""Updates our nftables table with the smallest change, in one transaction."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.network.tools import run_json, run_tool

TABLE = "serviced-sched"
_NAME = f"ip {TABLE}"
# Adding the table first lets the deletion succeed when it does not exist.
_DELETE = f"add table {_NAME}\ndelete table {_NAME}"


class Elements(NamedTuple):
    """A set, or a map if its type has a colon."""

    type: str
    values: dict[str, str]  # each key, with its value in a map
    has_ranges: bool = False


class Chain(NamedTuple):
    rules: tuple[str, ...]
    hook: str = ""  # for a chain that the kernel calls


@dataclass
class Table:
    sets: dict[str, Elements] = field(default_factory=dict)
    chains: dict[str, Chain] = field(default_factory=dict)

    @property
    def sizes(self) -> Counter[str]:
        """The number of rules in each chain, and of elements in each set."""
        sizes = Counter({name: len(chain.rules) for name, chain in self.chains.items()})
        return sizes + Counter({name: len(each.values) for name, each in self.sets.items()})


def changes(old: Table, new: Table) -> Iterator[str]:
    """Yields the commands that turn `old` into `new`, so that none refers to a missing part."""
    for name, each in new.sets.items():
        if name not in old.sets:
            kind = "map" if ":" in each.type else "set"
            flags = "flags interval; " if each.has_ranges else ""
            yield f"add {kind} {_NAME} {name} {{ type {each.type}; {flags}}}"
    for name, chain in new.chains.items():
        if name not in old.chains:
            yield f"add chain {_NAME} {name}" + (f" {{ {chain.hook}; }}" if chain.hook else "")
    for name, each in new.sets.items():
        yield from _element_changes(name, old.sets[name].values if name in old.sets else {}, each)
    for name, chain in old.chains.items():
        if new.chains.get(name) != chain:
            yield f"flush chain {_NAME} {name}"
    for name, chain in new.chains.items():
        if old.chains.get(name) != chain:
            yield from (f"add rule {_NAME} {name} {rule}" for rule in chain.rules)
    yield from (f"delete chain {_NAME} {name}" for name in old.chains if name not in new.chains)
    yield from (f"delete set {_NAME} {name}" for name in old.sets if name not in new.sets)


def _element_changes(name: str, old: dict[str, str], new: Elements) -> Iterator[str]:
    if old == new.values:
        return
    if new.has_ranges and old:  # some versions of nft cannot swap overlapping ranges at once
        yield f"flush set {_NAME} {name}"
        old = {}
    if gone := [key for key, value in old.items() if new.values.get(key) != value]:
        yield f"delete element {_NAME} {name} {{ {', '.join(gone)} }}"
    added = ((key, value) for key, value in new.values.items() if old.get(key) != value)
    if texts := [f"{key} : {value}" if value else key for key, value in added]:
        yield f"add element {_NAME} {name} {{ {', '.join(texts)} }}"


class Nftables:
    def __init__(self) -> None:
        self._loaded: Table | None = None

    def apply(self, table: Table) -> bool:
        """Returns whether the table had to be loaded whole. Raises RuntimeFailure."""
        loaded, self._loaded = self._loaded, None
        if loaded:
            try:
                if script := "\n".join(changes(loaded, table)):
                    run_tool("nft", "-f", "-", script=script)
            except RuntimeFailure:  # someone else has changed it
                loaded = None
        if not loaded:
            commands = (_DELETE, f"add table {_NAME}", *changes(Table(), table))
            run_tool("nft", "-f", "-", script="\n".join(commands))
        self._loaded = table
        return not loaded

    def check(self) -> bool:
        """Returns whether the table is intact. If it is not, the next `apply` loads it whole."""
        if self._loaded and _loaded_sizes() != self._loaded.sizes:
            self._loaded = None
        return self._loaded is not None

    def remove(self) -> None:
        run_tool("nft", "-f", "-", script=_DELETE)
        self._loaded = None


def _loaded_sizes() -> Counter[str]:
    sizes = Counter[str]()
    try:
        entries = run_json("nft", "list", "table", "ip", TABLE)["nftables"]
    except RuntimeFailure:
        return sizes
    for entry in entries:
        if rule := entry.get("rule"):
            sizes[rule["chain"]] += 1
        elif elements := entry.get("set") or entry.get("map"):
            sizes[elements["name"]] = len(elements.get("elem", ()))
    return +sizes
