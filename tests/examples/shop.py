"""examples/shop on the testbed: under `up`, or on a ZooKeeper cluster of one or three workers."""

import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import httpx

from serviced_sched.security.keyring import new_key
from tests.support.cluster import COMMAND, environment_in
from tests.support.docker_view import DockerView
from tests.support.shop_base import import_shop_base
from tests.support.waiting import until

SOURCE = Path(__file__).parents[2] / "examples" / "shop"
TIMEOUT = 180


def set_up_for_shop(testbed, laptop, *workers):
    """Starts the schedulers a, b and c, and puts the shop on the laptop. Returns the workers.

    Of the schedulers, only a runs instances.
    """
    testbed.bootstrap("a")
    testbed.join_hosts("b", "c", token_role="scheduler", role="scheduler")
    agents = testbed.join_hosts(*workers)
    testbed.wait_for_voters(3)
    import_shop_base(laptop.host)
    laptop.copy(SOURCE)
    return agents


class Shop:
    """A subclass says how the cluster starts and stops, and how commands and clients reach it."""

    host_names = ("worker",)

    def __init__(self, testbed, folder):
        self.testbed, self.folder = testbed, shutil.copytree(SOURCE, folder / "shop")
        self.host, *others = testbed.add_hosts(*self.host_names)
        self.version = "1"
        import_shop_base(self.host)
        for host in others:  # They would otherwise fetch it within the first deploy's timeout.
            host.load(self.host.docker.api.get_image("shop-base"))
        self.start()
        self.docker = self._docker_view()
        self.wait_until_settled()

    def run(self, *arguments, status=0):
        """Run a command on the host, in the shop's folder."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = self._spawn(*arguments, **pipes)
        output, errors = process.communicate()
        assert process.returncode == status, f"exit {process.returncode}: {output}{errors}"
        return subprocess.CompletedProcess(arguments, status, output, errors)

    def wait_for(self, *arguments, status=0):
        return self.run(*arguments, "--wait", "--timeout", str(TIMEOUT), status=status)

    def report(self, *arguments):
        return json.loads(self.run(*arguments, "-o", "json").stdout)

    def release(self, version, *flags, status=0):
        self.version = version
        return self.wait_for("apply", ".", *flags, status=status)

    def wait_until_settled(self):
        def is_settled():
            rows = self.report("services")
            assert rows
            assert all(row["settled"] for row in rows), self.run("ps").stdout
            return True

        until(is_settled, TIMEOUT, "the shop to settle")

    def get(self, path):
        """Requests a page through nginx. A failure is an AssertionError, so `until` retries."""
        try:
            with self.host.node.entered():
                response = httpx.get(f"http://{self.address}:8080{path}", trust_env=False)
        except httpx.TransportError as error:
            raise AssertionError(error) from error
        assert response.is_success, response.text
        return response.text

    def served_versions(self, replicas=3):
        """Returns the version that each replica reports through nginx."""
        answers = set()
        until(lambda: answers.add(self.get("/")) or len(answers) == replicas, what="every replica")
        return sorted(answer.split()[0] for answer in answers)

    def rows(self, database="db"):
        """Each order's id and time, so that a table that was filled again would differ."""
        [container] = self.docker.running("shop", database)
        return self.docker.execute(container, "psql -U shop -Atc 'table orders'").splitlines()

    def order(self, database="db"):
        """Place an order through nginx, Flask, Redis and the worker. Returns all the rows."""
        before = self.rows(database)
        until(lambda: self.get("/order"), what="the shop to take an order")
        until(lambda: len(self.rows(database)) > len(before), what="the order to be stored")
        return self.rows(database)

    def restart_everything(self):
        self.stop()
        self.host.reboot()
        assert not self.docker.running()
        self.start()
        until(lambda: len(self.docker.running("shop")) == 7, TIMEOUT, "every container")
        self.wait_until_settled()

    def _spawn(self, *arguments, **options):
        environment = environment_in(self.folder.parent) | self._access()
        environment |= {"VERSION": self.version, "DOCKER_HOST": self.host.docker_url}
        return self.host.spawn([*COMMAND, *arguments], cwd=self.folder, env=environment, **options)


class ShopUnderUp(Shop):
    """`up` has no cluster network, and so no stable address. nginx looks up `web` only once."""

    address = "127.0.0.1"

    def served_versions(self):
        self.wait_for("restart", "proxy")
        return super().served_versions()

    def order(self, database="db"):
        self.wait_for("restart", "proxy")
        return super().order(database)

    def start(self):
        log = self.folder.parent / "up.log"
        with log.open("w") as output:
            self._up = self._spawn("up", ".", stdout=output, stderr=output)
        until(lambda: "Ctrl-C" in log.read_text() or self._up.poll() is not None, TIMEOUT, "`up`")
        assert self._up.poll() is None, log.read_text()

    def stop(self):
        self._up.send_signal(signal.SIGTERM)
        assert self._up.wait(TIMEOUT) == 0

    def _access(self):
        return {}  # commands find `up` through its address file

    def _docker_view(self):
        return DockerView(self.host.docker, [self.report("status")["cluster"]])


class ShopOnZooKeeper(Shop):
    @property
    def address(self):
        return self.host.address

    def start(self):
        testbed = self.testbed
        if testbed.agents:
            testbed.zookeeper.start()
            testbed.join(*[agent.start() for agent in testbed.agents])
            return
        key = self.folder.parent / "secret-key"
        key.write_text(new_key())
        testbed.join(
            testbed.launch("scheduler", role="scheduler", secret_key_file=key),
            *(testbed.launch(name, role="worker", secret_key_file=key) for name in self.host_names),
        )
        self.release(self.version)

    def stop(self):
        """Kills the agents and stops ZooKeeper, as in a power cut."""
        for agent in self.testbed.agents:
            agent.kill()
        self.testbed.zookeeper.stop()

    def _access(self):
        scheduler = self.testbed.agents[0]
        return {"SERVICED_SCHED_SERVER": scheduler.url, "SERVICED_SCHED_TOKEN": self.testbed.token}

    def _docker_view(self):
        return self.testbed.docker


class ShopOnThreeHosts(ShopOnZooKeeper):
    """Its extra versions `deaf-1` and `deaf-2` ignore SIGTERM, as many real apps do."""

    host_names = ("a", "b", "c")

    @property
    def address(self):
        return self.testbed.hosts[self.host_of("proxy")].address

    def host_of(self, service):
        [container] = self.testbed.docker.running("shop", service)
        return container.host

    def release(self, version, *flags, status=0):
        text = (SOURCE / "app" / "app.py").read_text()
        if version.startswith("deaf-"):
            text, handlers = re.subn(r" *signal\.signal\(.*\n", "", text)
            assert handlers == 1
        (self.folder / "app" / "app.py").write_text(text)
        return super().release(version, *flags, status=status)
