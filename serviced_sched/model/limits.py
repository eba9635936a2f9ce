"""The limits on a whole input or a whole cluster, which docs/limits.md lists.

A limit on one value, such as the length of a name, is defined next to that value's parser.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, cast

import msgspec
from msgspec.structs import replace

from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.service import NO_TASK, PER_HOST, Service
from serviced_sched.model.snapshot import ServiceTotals, Snapshot
from serviced_sched.model.units import format_size
from serviced_sched.model.value import Value

_KIB = 1024
_MIB = 1024**2
_GIB = 1024**3
BYTES = "bytes"


class Limit(NamedTuple):
    """A maximum, and the advice for a user who exceeds it."""

    most: int
    unit: str  # BYTES, or the plural of what is counted
    fix: str

    @property
    def shown(self) -> str:
        return format_size(self.most) if self.unit == BYTES else f"{self.most:,}"

    @property
    def refusal(self) -> str:
        unit = "" if self.unit == BYTES else f" {self.unit}"
        return f"is over the limit of {self.shown}{unit}; {self.fix}"

    def check(self, amount: int, where: str) -> None:
        if amount > self.most:
            raise BadInput(Problem(self.refusal, where))


class Allowance:
    """Adds up what all the inputs of one command use, so that splitting avoids no limit."""

    def __init__(self) -> None:
        self._spent: Counter[Limit] = Counter()

    @property
    def is_overdrawn(self) -> bool:
        return any(spent > limit.most for limit, spent in self._spent.items())

    def spend(self, limit: Limit, amount: int, where: str) -> None:
        self._spent[limit] += amount
        limit.check(self._spent[limit], where)


_GIVE_LESS = "give less at once"

# Limits on text, before it is parsed.
INPUT_SIZE = Limit(128 * _MIB, BYTES, "it counts all the files that one command reads")
SMALL_FILE_SIZE = Limit(_MIB, BYTES, "check the path")
BACKUP_SIZE = Limit(1024 * _MIB, BYTES, "check that it is a backup")
REQUEST_SIZE = Limit(64 * _MIB, BYTES, _GIVE_LESS)
JOIN_REQUEST_SIZE = Limit(32 * _KIB, BYTES, "give fewer addresses")
QUERY_SIZE = Limit(64 * _KIB, BYTES, "name less in one request")
BODY_KEYS = Limit(100, "keys", "see /openapi.json for those that it takes")
BODY_ITEMS = Limit(250_000, "items", _GIVE_LESS)
LINES = Limit(5_000_000, "lines", _GIVE_LESS)
VALUES = Limit(4_000_000, "values", _GIVE_LESS)
CONTAINERS = Limit(1_000_000, "maps and lists", _GIVE_LESS)
DEPTH = Limit(50, "levels of nesting", "flatten it")
TEXT_LENGTH = Limit(1_000_000, "characters", "shorten it")

# Limits on what the text expands to.
ENTRIES = Limit(600_000, "entries in all", _GIVE_LESS)
ENTRY_VALUES = Limit(50_000, "values in one entry", "split it")
PORTS = Limit(500_000, "published ports in all", "publish fewer, or shorter ranges")
DEVICES = Limit(500_000, "devices in all", "list fewer")
EXPRESSION_TEXT = Limit(1_000_000, "characters of distinct expressions", "shorten or share them")
TREE_FILES = Limit(100_000, "files and directories", "name the tree's own directory")
DEFINITIONS = Limit(25_000, "serviced definitions", _GIVE_LESS)
CONTEXT_KEYS = Limit(10_000, "keys, with those that it inherits", "remove some")
TEMPLATE_STEPS = Limit(5_000_000, "steps in all templates", "loop less in them")
TEMPLATE_TEXT = Limit(64_000_000, "characters in all expanded templates", "repeat less in them")
MATCH_STEPS = Limit(500_000_000, "steps to match all imports", "simplify their Applications")
COMPOSE_FILES = Limit(10_000, "files read for Compose", "include fewer")
COMPOSE_VALUES = Limit(500_000, "values in Compose files", "repeat less in them")
COMPOSE_TEXT = Limit(50_000_000, "characters added to Compose files", "repeat less in them")
GANETI_LINE = Limit(16_384, "characters in a line", "shorten it")
GANETI_PREFIXES = Limit(100, "htools: cluster tags", "remove some")

# Limits on one mounted file or folder that is sent to the hosts.
_BUILD_IT_IN = "mount less, build it into the image, or use a path on the hosts"
PROJECT_FILES_SIZE = Limit(512 * _MIB, BYTES, _BUILD_IT_IN)
PROJECT_FILES = Limit(100_000, "files and folders", _BUILD_IT_IN)

# Limits on a cluster, whether it is live or in a file.
HOSTS = Limit(20_000, "hosts", "split it into several clusters")
SERVICES = Limit(200_000, "services", "remove some")
INSTANCES = Limit(1_100_000, "instances", "lower some counts")
POOLS = Limit(10_000, "pools", "use fewer")
DATASTORES = Limit(2_000, "datastores", "use fewer")

# Limits on the images and files that apps send to the cluster.
_USE_A_REGISTRY = "make the image smaller, or push it to a registry"
_WAIT_FOR_CLEANING = "remove services that are not needed, whose images are deleted within an hour"
BLOB_SIZE = Limit(32 * _GIB, BYTES, _USE_A_REGISTRY)  # of one layer, uncompressed
IMAGE_CONFIG_SIZE = Limit(4 * _MIB, BYTES, "give the image fewer labels and variables")
IMAGE_LAYERS = Limit(256, "layers", "join some steps of its Dockerfile")
APP_BLOBS_SIZE = Limit(100 * _GIB, BYTES, _WAIT_FOR_CLEANING)  # on one host, compressed
APP_BLOBS = Limit(20_000, "layers and bundles", _WAIT_FOR_CLEANING)

# Each of these records is one ZooKeeper node, which holds at most 1M.
RECORD_SIZE = Limit(128 * _KIB, BYTES, "shorten its labels, options and lists")
PROPOSAL_SIZE = Limit(512 * _KIB, BYTES, "apply it with --optimize instead")


def record_size(record: Value) -> int:
    """Returns a record's size in bytes, without a service's task, which is stored separately."""
    stored = replace(record, task=NO_TASK) if isinstance(record, Service) else record
    return len(msgspec.json.encode(stored))


def check_totals(after: Snapshot, where: str, before: Snapshot | None = None) -> None:
    """Raises BadInput if a change takes the cluster over a limit, or further over it.

    A cluster that is already over a limit, as when hosts have joined, may still shrink.
    """
    if after.totals and all(
        bound <= limit.most for limit, bound in _upper_bounds(after, after.totals)
    ):
        return
    for limit, total in _exact_totals(after):
        if total > limit.most and (before is None or total > dict(_exact_totals(before))[limit]):
            raise BadInput(Problem(f"with {total:,}, it {limit.refusal}", where))


def _upper_bounds(snapshot: Snapshot, totals: ServiceTotals) -> Iterator[tuple[Limit, int]]:
    """Yields an upper bound for each total, without reading every service."""
    yield SERVICES, len(snapshot.services)
    yield INSTANCES, totals.instances + totals.per_host * len(snapshot.hosts)
    yield POOLS, len(snapshot.pools)
    yield DATASTORES, len(snapshot.datastores)


def _exact_totals(snapshot: Snapshot) -> Iterator[tuple[Limit, int]]:
    """Yields each exact total. Stopped services count, so that starting one is never refused."""
    live = [s for s in snapshot.services.values() if s.state != "removed" and not s.run]
    counts = [service.counted_instances for service in live]
    yield SERVICES, len(counts)
    if PER_HOST in set(counts):
        sizes = Counter(host.pool for host in snapshot.hosts.values())
        counts = [sizes[s.pool] if n == PER_HOST else n for s, n in zip(live, counts, strict=True)]
    yield INSTANCES, sum(cast(list[int], counts))
    yield POOLS, len(snapshot.pools)
    yield DATASTORES, len(snapshot.datastores)
