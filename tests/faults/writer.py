"""A client that keeps applying through every agent, and checks that acknowledged applies last."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

from serviced_sched.client import NotFound, Unreachable
from serviced_sched.model.names import service_key
from serviced_sched.model.service import Service
from serviced_sched.store import layout
from tests.faults.rig import eventually

PARTS = ("first", "second", "third")


def find_broken_applies(stored, acknowledged):
    """Returns the applies that are partly stored, or were acknowledged and are missing.

    `stored` gives the stored services of each app that was applied.
    """
    return [
        f"{app} was {'' if app in acknowledged else 'not '}acknowledged, and has {parts}"
        for app, parts in stored.items()
        if len(parts) != len(PARTS) and (parts or app in acknowledged)
    ]


class Writer:
    """Applies a new app each time, so that no later apply can hide a loss.

    It starts no containers.
    """

    def __init__(self, rig, interval=1.0):
        self.acknowledged, self.unanswered = [], []
        self._rig, self._interval = rig, interval
        self._numbers, self._prefix = count(), rig.new_app().app
        self._audited = 0
        self._stopping = threading.Event()

    def __enter__(self):
        # Each agent has its own thread, so that one that hangs delays no call to another.
        self._threads = ThreadPoolExecutor(len(self._rig.agents))
        self._writing = [self._threads.submit(self._write, agent) for agent in self._rig.agents]
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._threads.shutdown()
        for thread in self._writing:
            thread.result()

    def next_app(self):
        """Returns a new app name. The names sort in the order in which they were made."""
        return f"{self._prefix}-{next(self._numbers):06}"

    def await_acknowledgement(self):
        """Waits until an apply that has not been sent yet is acknowledged."""
        mark = self.next_app()
        eventually(lambda: max(self.acknowledged, default="") > mark, "an apply to be acknowledged")

    def audit(self, skip_latest=0):
        """Checks that acknowledged applies are in ZooKeeper, and that no other is partly stored.

        Apps that pass are removed, so that the store does not grow. `skip_latest` postpones that
        many of the latest applies, and also the unanswered ones, which may still arrive.
        """
        acknowledged = self.acknowledged[
            self._audited : max(0, len(self.acknowledged) - skip_latest)
        ]
        apps = acknowledged + ([] if skip_latest else self.unanswered)
        stored = eventually(lambda: [self._stored(apps)], "ZooKeeper to be read")[0]
        problems = find_broken_applies(stored, set(acknowledged))
        assert not problems, problems
        self._audited += len(acknowledged)
        if names := [service_key(app, part) for app, parts in stored.items() for part in parts]:
            with suppress(NotFound):  # an earlier try was not answered, but worked
                self._rig.ask(lambda client: client.command("remove", *names))

    def _write(self, agent):
        with agent.new_client() as client:
            while not self._stopping.wait(self._interval):
                app = self.next_app()
                keys = {"instances": 0, "environment": {"APP": app}}
                services = [self._rig.service(part, **keys) for part in PARTS]
                try:
                    client.apply({"app": app, "services": services})
                except Unreachable:
                    self.unanswered.append(app)
                else:
                    self.acknowledged.append(app)

    def _stored(self, apps):
        """Returns each app's stored services.

        A service counts only if its revision is stored too.
        """
        read = self._rig.store.read
        slots = {
            layout.key(layout.SERVICES, service_key(app, part)): (app, part)
            for app in apps
            for part in PARTS
        }
        revision_of = {
            key: layout.key(layout.REVISIONS, layout.decode(record.data, Service).revision)
            for key, record in read(slots).items()
        }
        revisions = read(set(revision_of.values()))
        stored = {app: [] for app in apps}
        for key, revision in revision_of.items():
            app, part = slots[key]
            if revision in revisions and app.encode() in revisions[revision].data:
                stored[app].append(part)
        return stored
