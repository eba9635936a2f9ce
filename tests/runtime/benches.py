"""A test bench: a runtime, with short helpers that run commands on it and inspect the result."""

import secrets

import httpx

from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import CopyRef
from tests.support.waiting import until

WEB = CopyRef("shop.web", 0, 1)
OTHER = CopyRef("shop.web", 1, 2)
FOR_EVER = "exec sleep 600"


class Bench:
    def __init__(self, make_runtime, **task_defaults):
        self.cluster = secrets.token_hex(6)
        self.host = f"host-{secrets.token_hex(3)}.test"
        self.clusters = set()
        self._make_runtime = make_runtime
        self._task_defaults = task_defaults
        self._runtimes = []
        self.runtime = self.new_runtime()

    def new_runtime(self, cluster=None, host=None):
        self.clusters.add(cluster or self.cluster)
        self._runtimes.append(self._make_runtime(cluster or self.cluster, host or self.host))
        return self._runtimes[-1]

    def remove_all(self):
        for runtime in self._runtimes:
            for copy in runtime.observe():
                runtime.remove(copy.ref)

    def task(self, script=FOR_EVER, **fields):
        return Task(**{"command": ("sh", "-c", script), **self._task_defaults, **fields})

    def exiting(self, code, line="done"):
        return self.task(f"echo {line}; exit {code}")

    def start(self, task, ref=WEB):
        self.runtime.prepare(task)
        self.runtime.start(ref, task)

    def run(self, script=FOR_EVER, ref=WEB, **fields):
        self.start(self.task(script, **fields), ref)

    def output_of(self, script=FOR_EVER, ref=WEB, **fields):
        self.run(script, ref, **fields)
        self.exited(ref)
        return self.log(ref)

    def seen(self, ref=WEB):
        return next((copy for copy in self.runtime.observe() if copy.ref == ref), None)

    def exited(self, ref=WEB):
        return until(lambda: (copy := self.seen(ref)).state == "exited" and copy)

    def log(self, ref=WEB, tail=None):
        return b"".join(self.runtime.logs(ref, tail, follow=False)).decode()

    def printed(self, text, ref=WEB):
        until(lambda: text in self.log(ref), what=f"{text!r} in the log")

    def shell(self, script, ref=WEB):
        code, output = self.runtime.execute(ref, ("sh", "-c", script), 60)
        assert code == 0, output
        return output


class FakeBench(Bench):
    def exiting(self, code, line="done"):
        task = self.task()
        self.runtime.behave(task.image, exits_after=0, exit_code=code, output=f"{line}\n".encode())
        return task


def page_at(host, port):
    def fetch():
        try:
            return httpx.get(f"http://{host}:{port}/", trust_env=False).text
        except httpx.TransportError:
            return None

    return until(fetch, what=f"a page at {host}:{port}")
