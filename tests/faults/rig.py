"""A testbed with three ZooKeeper members, and a relay in front of each host's Docker daemon.

While a rig is open, the thread that opened it is in the operator's network namespace, which no
partition touches. So a client can still call an agent that is cut off from the rest.
"""

import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

from serviced_sched.client import Client, Unreachable
from serviced_sched.store import election, layout
from serviced_sched.store.interface import StoreUnavailable
from tests.faults.docker_relay import DockerRelay
from tests.faults.ensemble import Ensemble
from tests.faults.history import History
from tests.support.cluster import COMMAND
from tests.support.testbed import API_PORT, HostAgent, Testbed, open_network
from tests.support.waiting import until

SESSION = 6
TIMEOUT = 240  # the timeout for everything, so that a loaded machine fails no test
_CALL_TIMEOUT = 10


def eventually(condition, what):
    """Waits like `until`, on a cluster in which any part may be unreachable for a while."""

    def attempt():
        try:
            return condition() or time.sleep(0.2)  # many processes share this machine
        except (StoreUnavailable, Unreachable) as error:
            time.sleep(0.2)
            raise AssertionError(error) from error

    return until(attempt, TIMEOUT, what)


def wait_out(seconds):
    """Waits for one of the product's timers to run out. A longer wait under load is harmless."""
    time.sleep(seconds)


class Agent(HostAgent):
    patience = TIMEOUT

    def __init__(self, docker, command, host, *arguments):
        super().__init__(host, *arguments)
        self.node, self.docker, self.command = host.node, docker, command

    def new_client(self):
        """Returns a client that times out quickly on a frozen agent, and still works after a
        restart.
        """
        return Client(f"http://{self._host}:{API_PORT}", self._token, timeout=_CALL_TIMEOUT)


class Rig(Testbed):
    def __init__(self, folder, network, ensemble):
        super().__init__(folder, network, network.add("hub"), ensemble, SESSION)
        self.ensemble = ensemble
        self._turns = count()

    def launch(self, name, *, command=COMMAND, **flags):
        docker = DockerRelay(str(self._host_for(name, flags).socket))
        self._cleanup.callback(docker.close)
        defaults = {"session_timeout": SESSION, "cores": 8, "memory": "8G"}
        return super().launch(
            name,
            kind=partial(Agent, docker, command),
            environment={"DOCKER_HOST": f"unix://{docker.path}"},
            **defaults | flags,
        )

    def start_hosts(self, schedulers, workers):
        """Starts agents that all run containers. Those in `schedulers` may also lead."""
        self.add_hosts(*schedulers, *workers)
        both = [self.launch(name) for name in schedulers]
        return self.join(*both, *[self.launch(name, role="worker") for name in workers])

    def agent(self, name):
        return next(agent for agent in self.agents if agent.name == name)

    def leader(self):
        """Returns the agent that holds the leader's lock in ZooKeeper."""
        lock = eventually(lambda: self.store.read([election.LOCK]), "a leader")[election.LOCK]
        return self.agent(election.holder(lock).name)

    def is_present(self, agent):
        """Returns whether the agent has a session in ZooKeeper."""
        return bool(self.store.read([layout.key(layout.AGENTS, agent.name)]))

    def await_absence(self, *agents):
        eventually(lambda: not any(map(self.is_present, agents)), "sessions to expire")

    def await_recovery(self):
        eventually(self.ensemble.leader, "all of ZooKeeper to serve")
        self.join(*self.agents)
        eventually(lambda: all(map(self.is_present, self.agents)), "every agent to be back")

    def ask(self, question):
        """Calls `question` with each agent's client in turn, and returns the first answer."""

        def ask_next():
            with self.agents[next(self._turns) % len(self.agents)].new_client() as client:
                return [question(client)]

        return eventually(ask_next, "an agent to answer")[0]

    def service(self, name, **keys):
        idle = {"command": ["sleep", "86400"], "memory": "64M", "stop_grace_period": 1}
        return {"name": name, "image": "box:1"} | idle | keys

    def apply(self, *services, app, **document):
        self.ask(lambda client: client.apply({"app": app, "services": services} | document))
        return app

    def set_grace(self, seconds):
        self.ask(lambda client: client.apply({"pools": [{"name": "default", "grace": seconds}]}))

    def new_app(self):
        """Returns the History of a new app, which records all that Docker runs for it."""
        app = f"app-{self.root[-8:]}-{next(self._turns)}"
        return History(app, self.docker, self._cleanup.enter_context(self.docker.events(app)))

    def deploy_everywhere(self):
        """Deploys one instance on each host, without pinning them. Returns their history."""
        hosts = {agent.name for agent in self.agents}
        history = self.new_app()
        web = self.service("web", instances=len(hosts), strategy="prefer-separate")
        self.apply(web, app=history.app)
        eventually(lambda: {run.host for run in history.running()} == hosts, "web to run")
        return history

    def prove_working(self, agent):
        """Starts and stops a container on the agent's host.

        That also needs a leader and a quorum.
        """
        probe = self.service("probe", host=agent.name)
        app = self.apply(probe, app=f"probe-{next(self._turns)}")
        eventually(lambda: self.docker.running(app), f"a new container on {agent.name}")
        self.apply(probe | {"instances": 0}, app=app)
        eventually(lambda: not self.docker.containers(app), f"a container to leave {agent.name}")


@contextmanager
def open_rig(folder):
    """Yields a rig that has no agents yet."""
    with open_network() as network, ExitStack() as stack:
        ensemble = Ensemble(folder, network)
        for member in ensemble.members:
            stack.callback(member.kill)
            member.start()
        eventually(ensemble.leader, "ZooKeeper to form a quorum")
        yield stack.enter_context(Rig(folder, network, ensemble))
