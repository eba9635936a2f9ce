"""A secured cluster in this process whose worker runs real programs, and a user of it.

The user's commands take the longest way: to the joined worker `door`, then to the scheduler `s1`,
and then to the joined worker `w1`, which runs every instance.
"""

import os
import subprocess
from contextlib import contextmanager
from itertools import count

from serviced_sched.client import Client
from tests.support.certificates import CertificateAuthority
from tests.support.joining import Cluster
from tests.support.local import COMMAND
from tests.support.terminal import Window
from tests.support.waiting import until

_NUMBERS = count(1)


class Site:
    def __init__(self, cluster, runtime, image):
        self.cluster, self.runtime, self.image = cluster, runtime, image
        self.admin = cluster.admin
        self.worker = cluster.host("w1")
        self.worker.runtime = runtime
        self.worker.join(cluster.token())
        self._authority = CertificateAuthority(cluster.path / "public")
        self.options = {
            "worker": {"runtimes": ("docker" if image else "process",)},
            "door": {"key_pair": self._authority.issue("door", "127.0.0.1")},
        }
        self.worker.start(**self.options["worker"])
        self.door = cluster.add("door", **self.options["door"])
        self.secret = self.token("admin").secret

    def token(self, role, *apps):
        """Returns a client with a new token, whose `name` and `secret` it has too."""
        name = f"token-{next(_NUMBERS)}"
        secret = self.admin.create_token(name, role, apps=apps)["token"]
        client = Client(self.door.url, secret, ca_file=self._authority.file)
        client.name, client.secret = name, secret
        return self.cluster.enter_context(client)

    def define(self, name, app="shop", **keys):
        entry = {"name": name, "host": "w1", "command": ["sleep", "3000"], "stop_grace_period": 1}
        if self.image:
            entry |= {"image": self.image, "pull_policy": "never"}
        self.admin.apply({"app": app, "services": [entry | keys]})

    def deploy(self, name, app="shop", **keys):
        self.define(name, app, **keys)

        def is_running():
            rows = self.admin.instances(f"{app}.{name}")
            return rows and all(row["started_at"] and not row["outdated"] for row in rows)

        until(is_running, what=f"{name} to run")

    def events(self, kind, client=None):
        return [each for each in (client or self.admin).events()["events"] if each["kind"] == kind]

    def processes(self, service="web"):
        """Returns the command lines of the processes that an instance can see."""
        script = "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '"
        return self.admin.exec(service, ["sh", "-c", script]).stdout.decode(errors="replace")

    def environment(self, **variables):
        return os.environ | {
            "SERVICED_SCHED_SERVER": self.door.url,
            "SERVICED_SCHED_CA_FILE": str(self._authority.file),
            "SERVICED_SCHED_TOKEN": self.secret,
            **variables,
        }

    @contextmanager
    def spawn(self, *arguments, env=None, **options):
        with subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            env=self.environment(**env or {}),
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *arguments, input=b"", **options):
        """Returns a command's exit status, stdout and stderr."""
        with self.spawn(*arguments, **options) as process:
            out, err = process.communicate(input, timeout=90)
            return process.returncode, out, err

    def window(self, *arguments, **options):
        return Window([*COMMAND, *arguments], env=self.environment(TERM="vt220"), **options)


@contextmanager
def open_site(folder, runtime, image=""):
    with Cluster(folder) as cluster:
        yield Site(cluster, runtime, image)
