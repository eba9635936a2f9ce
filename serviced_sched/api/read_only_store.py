"""Makes a worker's API refuse commands, and point to a scheduler."""

from collections.abc import Sequence
from typing import NoReturn

from serviced_sched.agent.agent import Agent
from serviced_sched.model.errors import Forbidden
from serviced_sched.store.interface import Operation


class ReadOnlyStore:
    """The store, as the API sees it on an agent that has only the workers' password.

    Commands are refused and not forwarded, because any worker can forge the address to which the
    caller's token would be sent.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.read, self.feed, self.close = agent.store.read, agent.store.feed, agent.store.close

    def commit(self, operations: Sequence[Operation]) -> None:
        refuse_command(self._agent)


def refuse_command(agent: Agent) -> NoReturn:
    with agent.cache.current(fresh=False) as cache:
        # The leader's lock is the only record about a scheduler that no worker can write.
        name = cache.leader.name if cache.leader else ""
        leader = cache.agents.get(name)
    example = (
        f", such as {name}: --server {leader.url}" if leader else "; there is no leader right now"
    )
    raise Forbidden(
        f"{agent.config.name} is a worker, which may not change the cluster, so "
        f"nothing was stored; send this to a scheduler{example}"
    )
