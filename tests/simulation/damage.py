"""Damage to the store: it is wiped, is restored from a backup, or has a record made unreadable."""

from serviced_sched.store import layout
from serviced_sched.store.interface import Record

DAMAGES = ("restore", "wipe", "corrupt record")
_GARBAGE = (b"", b"\xff\x00", b'{"generation": "', b"[1]")
# These are never corrupted, since an agent stops if it cannot read its cluster or its leader.
_NEVER_CORRUPTED = (layout.CLUSTER, f"{layout.AGENTS}/", "leader/")


class Damage:
    def __init__(self, world):
        self._world, self._database, self._draw = world, world.database, world.kernel.draw
        self._backup = {}
        self._originals = {}

    def back_up(self):
        records, ephemeral = self._database.records, self._database.owners
        self._backup = {key: record for key, record in records.items() if key not in ephemeral}
        self._world.kernel.note("store", "is backed up")

    def inflict(self, kind):
        world = self._world
        world.damage = kind
        world.count(kind, "store")
        if kind == "corrupt record":
            return self._corrupt()
        if layout.CLUSTER not in self._backup:  # an outage kept the cluster from being created
            self.back_up()
        if kind == "wipe":
            self._replace_with({})
            world.run(world.fault_duration())
        # The `restore` command sets the brake itself. Restoring ZooKeeper's own files does not.
        marker = {layout.RESTORED: Record(b"{}", 0)} if world.kernel.chance(0.3) else {}
        return self._replace_with(self._backup | marker)

    def repair(self):
        """Restores each corrupt record that the cluster has not rewritten, as an operator would."""
        for key, (good, bad) in self._originals.items():
            if self._database.records.get(key) is bad:
                self._database.change({key: Record(good.data, bad.version + 1)})

    def _corrupt(self):
        records, draw = self._database.records, self._draw
        keys = sorted(key for key in records if not key.startswith(_NEVER_CORRUPTED))
        folder = draw.choice(sorted({key.partition("/")[0] for key in keys}))
        key = draw.choice([key for key in keys if key.startswith(f"{folder}/")])
        bad = Record(draw.choice(_GARBAGE), records[key].version + 1)
        self._originals[key] = records[key], bad
        self._database.change({key: bad})

    def _replace_with(self, records):
        world = self._world
        world.set_store_down(True)
        world.run(self._draw.uniform(0.5, 3))
        for link in world.links:
            link.session = None
        self._database.owners.clear()
        stored = self._database.records
        self._database.change(dict.fromkeys(stored) | records)
        world.set_store_down(False)
