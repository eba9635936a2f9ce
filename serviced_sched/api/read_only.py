"""The store as the API of an agent sees it when that agent has only the workers' password.

Commands are refused, not forwarded: any worker can forge the address that a token would go to.
"""

from collections.abc import Sequence

from serviced_sched.agent.agent import Agent
from serviced_sched.model.errors import Forbidden
from serviced_sched.store.interface import Operation


class ReadOnlyStore:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.read, self.feed, self.close = agent.store.read, agent.store.feed, agent.store.close

    def commit(self, operations: Sequence[Operation]) -> None:
        with self._agent.mirror.current(fresh=False) as mirror:
            # The lock is the one record of a scheduler that no worker can write.
            name = mirror.leader.name if mirror.leader else ""
            leader = mirror.agents.get(name)
        example = f", such as {name}: --server {leader.url}" if leader else "; none leads just now"
        raise Forbidden(
            f"{self._agent.settings.name} is a worker, which may not change the cluster, so "
            f"nothing was stored; send this to a scheduler{example}"
        )
