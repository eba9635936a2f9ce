"""A real scheduler in this process, whose hosts are only records. One thread reports for them all.

Every assignment becomes ready at once, unless its image is `broken` or `slow`. For logs and
measured use, `add_workers` adds hosts that have real agents and a fake runtime.
"""

import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
from msgspec.structs import replace

from serviced_sched import __version__
from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.system import System
from serviced_sched.api.server import ApiServer
from serviced_sched.cli.launch.process import listen_on, url_of
from serviced_sched.client import Client
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.cluster import Member
from serviced_sched.model.host import Host
from serviced_sched.model.report import SETTLED, AssignmentReport, HostReport
from serviced_sched.model.task import Task
from serviced_sched.store import layout
from serviced_sched.store.interface import Delete, Put
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.fake_runtime import FakeRuntime
from tests.support.waiting import until

TOKEN = "the stage's token+/#&%"  # a link has to escape these


def host(name, cores=8, gigabytes=16, pool="default", **labels):
    return Host(name, cores * 1000, gigabytes << 30, pool=pool, labels=labels)


class Stage:
    def __init__(self, folder, hosts=(), **settings):
        self.complaint = "exited with status 1"  # the message of each `broken` instance
        self.runtimes = {}  # of the hosts that have real agents
        self.hosts_url = ""  # where the hosts that are only records say that their agents are
        self._folder, self._hosts, self._settings = Path(folder), hosts, settings
        self._cleanup, self._lock = ExitStack(), threading.Lock()

    def __enter__(self):
        with ExitStack() as stack:
            database = stack.enter_context(closing(SqliteDatabase(self._folder / "store.sqlite")))
            self._database, self._store = database, database.connect()
            listener = listen_on("127.0.0.1:0")
            self.url = url_of(*listener.getsockname())
            settings = AgentConfig(
                "sched-1", self._folder, ("scheduler",), TOKEN, url=self.url, **self._settings
            )
            self.agent = Agent(settings, database.connect(), "SQLite")
            self.agent.start()
            stack.callback(self.agent.stop)
            self._serve(listener)
            stack.callback(self.stop_serving)
            until(lambda: self.agent.is_leading and self.agent.is_ready)
            self.client = stack.enter_context(Client(self.url, TOKEN))
            self.http = stack.enter_context(httpx.Client(base_url=self.url, trust_env=False))
            self.join(*self._hosts)
            self._start_reporting(stack)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def join(self, *hosts):
        for each in hosts:
            member = Member(
                each.name, each.name, ("worker",), self.hosts_url, "x", __version__, 10.0
            )
            self._store.commit(
                [
                    Put(layout.key(layout.AGENTS, each.name), layout.encode(member), None, True),
                    Put(layout.key(layout.HOSTS, each.name), layout.encode(each), None),
                ]
            )

    def add_workers(self, *hosts):
        for each in hosts:
            runtime = FakeRuntime(time.time)
            runtime.behaviours = next(iter(self.runtimes.values()), runtime).behaviours
            self.runtimes[each.name] = runtime
            listener = listen_on("127.0.0.1:0")
            size = {"cpu": each.cpu, "memory": each.memory, "pool": each.pool}
            url = url_of(*listener.getsockname())
            config = AgentConfig(
                each.name, self._folder, ("worker",), url=url, labels=each.labels, **size
            )
            system = System(runtime=lambda *_, runtime=runtime: runtime, images=lambda: None)
            agent = Agent(config, self._database.connect(), "SQLite", system)
            for part in (agent, ApiServer(agent, listener)):
                part.start()
                self._cleanup.callback(part.stop)
        until(lambda: self.runtimes.keys() <= {row["name"] for row in self.client.hosts()})

    def behave(self, image, **behaviour):
        next(iter(self.runtimes.values())).behave(image, **behaviour)

    def cut_off(self, *names):
        self._store.commit([Delete(layout.key(layout.AGENTS, name), 0) for name in names])

    def apply(self, app, *services, wait=True):
        entries = [{"image": "app"} | service for service in services]
        self.client.apply({"app": app, "services": entries})
        keys = [f"{app}.{service['name']}" for service in services]
        until(lambda: not wait or all(row["settled"] for row in self.client.services(keys=keys)))

    def token(self, role, *apps):
        return self.client.create_token("-".join([role, *apps]), role, apps=apps)["token"]

    def overview(self, token=TOKEN, **query):
        headers = {"Authorization": f"Bearer {token}"}
        return (
            self.http.get("/v1/overview", params=query, headers=headers).raise_for_status().json()
        )

    def stop_serving(self):
        self._server.stop()

    def serve_again(self):
        self._serve(listen_on(self.url.removeprefix("http://")))

    def report(self, name, **changes):
        key = layout.key(layout.STATUS, name)
        with self._lock:
            record = self._store.read([key]).get(key)
            last = layout.decode(record.data, HostReport) if record else HostReport()
            data = layout.encode(replace(last, pulse=last.pulse + 1, **changes))
            self._store.commit([Put(key, data, record.version if record else None)])

    def _serve(self, listener):
        self._server = ApiServer(self.agent, listener)
        self._server.start()

    def _start_reporting(self, stack):
        woken, ended = threading.Event(), threading.Event()
        feed = self._store.feed(woken.set, folders=[layout.ASSIGNMENTS])

        def work():
            while woken.wait():
                woken.clear()  # clear it first, or the signal to end could be lost
                if ended.is_set():
                    return
                for key, record in feed.poll().items():
                    name = key.partition("/")[2]
                    assignments = layout.decode(record.data, HostAssignments).assignments
                    if name in self.runtimes:
                        continue
                    if self._store.read([layout.key(layout.AGENTS, name)]):
                        self.report(
                            name, assignments={c.serial: self._report_for(c) for c in assignments}
                        )

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        for step in (thread.join, woken.set, ended.set):  # they run in reverse
            stack.callback(step)

    def _report_for(self, assignment):
        report = SETTLED[assignment.goal]
        if not report.ready:
            return report
        key = layout.key(layout.REVISIONS, assignment.revision)
        image = layout.decode(self._store.read([key])[key].data, Task).image
        if image == "broken":
            return AssignmentReport(
                "restarting", message=self.complaint, next_try=time.time() + 600
            )
        if image == "slow":
            return AssignmentReport("running", "starting", started_at=assignment.since)
        return replace(report, started_at=assignment.since, ready_at=assignment.since)
