"""Schedulers on loopback, each with a real ZooKeeper member and a keeper, but no other loop."""

import itertools
import os
import signal
import threading
import time
from contextlib import suppress

from serviced_sched.agent.ensemble.health import check_health
from serviced_sched.agent.ensemble.keeper import EnsembleKeeper
from serviced_sched.agent.ensemble.managed import ManagedZooKeeper, keep_trying
from serviced_sched.agent.ensemble.stored import read_stored
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Conflict, Delete, Put, StoreUnavailable
from tests.support.identities import Issuer
from tests.support.programs import free_ports
from tests.support.waiting import until
from tests.support.zookeeper import require_zookeeper

PATIENCE = 150


class Scheduler:
    def __init__(self, group, name, data_dir):
        self._group, self.name = group, name
        self.identity, self.record = group.issuer.enrol(data_dir, name, "scheduler")
        self.zookeeper = ManagedZooKeeper(self.identity, group.issuer.keyring)
        self.folder = self.zookeeper.folder
        self.store = self.cache = self.keeper = None

    @property
    def is_leading(self):
        return self is self._group.running()[0]

    @property
    def id(self):
        return self.folder.load().id

    def start(self):
        self.zookeeper.ensure_running()
        self.store = self.zookeeper.open_store(30)
        self.cache = StoreCache(self.store, time.time, lambda: None)
        self.keeper = EnsembleKeeper(self.zookeeper, self, self._group.grace)
        self.keeper.start()

    def stop_agent(self):
        if keeper := self.keeper:
            keeper._loop.stop()
            self.keeper = None
            self.store.close()

    def crash(self):
        self.stop_agent()
        self.kill_member()

    def kill_member(self):
        if process_id := self.folder.process_id():
            os.kill(process_id, signal.SIGKILL)
            until(lambda: self.folder.process_id() != process_id)
        elif self.zookeeper.is_running:
            self.zookeeper.stop()

    def serves(self):
        return bool(check_health([self.folder.load().own], self.folder.credentials).up)


class Schedulers:
    def __init__(self, folder):
        require_zookeeper()
        self.issuer, self.folder = Issuer(), folder
        self.grace = 3600
        self.hosts, self._all, self._writers = {}, [], []

    def __getitem__(self, name):
        return self.hosts[name]

    def running(self):
        hosts = [each for each in list(self.hosts.values()) if each.keeper]
        return [each for each in hosts if not each.keeper.refusal] or [None]

    @property
    def store(self):
        return self.running()[0].store

    def new(self, name, data_dir=None):
        host = Scheduler(self, name, data_dir or self.folder / f"host-{len(self._all)}")
        self._all.append(host)
        return host

    def create(self, name, data_dir=None):
        self.hosts[name] = host = self.new(name, data_dir)
        host.zookeeper.create("127.0.0.1", free_ports(3))
        host.zookeeper.wait_until_serving()
        host.start()
        self.write(f"identities/{name}", layout.encode(host.record))
        return host

    def join(self, name, data_dir=None, port=None, start=True):
        access, host = self.running()[0].zookeeper.access(), self.new(name, data_dir)
        self.write(f"identities/{name}", layout.encode(host.record))
        host.zookeeper.join(access, "127.0.0.1", port or free_ports(3))
        self.hosts[name] = host
        if start:
            host.start()
        return host

    def grow(self, names):
        self.create(names[0])
        for name in names[1:]:
            self.join(name)
        voters = {1: 1, 2: 1, 3: 3, 4: 3}.get(len(names), 5)
        self.wait(lambda e: len(e.voters) == voters and len(e.up) == len(names))

    def remove(self, name):
        self.write(f"identities/{name}", None)

    def write(self, key, data):
        def attempt():
            old = self.store.read([key]).get(key)
            if data is not None:
                self.store.commit([Put(key, data, old.version if old else None)])
            elif old:
                self.store.commit([Delete(key, old.version)])

        keep_trying(attempt)

    def read(self, keys):
        return keep_trying(lambda: self.store.read(keys))

    def stored(self):
        return keep_trying(lambda: read_stored(self.store))

    def wait(self, condition):
        def check():
            ensemble = self.stored().ensemble
            assert ensemble
            assert not ensemble.turn and condition(ensemble), ensemble  # noqa: PT018
            return ensemble

        return until(check, PATIENCE)

    def wait_for(self, voters, observers="", down=""):
        """Each argument is a string of hosts' names, which have one letter each."""
        expected = sorted(voters), sorted(voters + observers), sorted(down)

        def matches(ensemble):
            members = ensemble.members
            return expected == (
                sorted(each.host for each in members if each.id in ensemble.voters),
                sorted(each.host for each in members),
                sorted(each.host for each in members if not each.is_up),
            )

        return self.wait(matches)

    def writer(self):
        self._writers.append(Writer(self))
        return self._writers[-1]

    def close(self):
        for writer in self._writers:
            writer.stop()
        for host in self._all:
            host.stop_agent()
        for host in self._all:
            host.zookeeper.stop()


class Writer:
    """Writes all the time, and remembers what was acknowledged."""

    def __init__(self, group):
        self._group, self._stopping = group, threading.Event()
        self.keys = []
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def _write(self):
        for number in itertools.count():
            if self._stopping.wait(0.05):
                return
            with suppress(StoreUnavailable, Conflict):
                if host := self._group.running()[0]:
                    host.store.commit([Put(key := f"written/{number}", b"x", None)])
                    self.keys.append(key)

    def check(self):
        """Waits for another write, and then finds every write that was acknowledged."""
        count = len(self.keys)
        until(lambda: len(self.keys) > count + 1, PATIENCE, "a write")
        keys = list(self.keys)
        assert sorted(self._group.read(keys)) == sorted(keys)

    def stop(self):
        self._stopping.set()
        self._thread.join()
