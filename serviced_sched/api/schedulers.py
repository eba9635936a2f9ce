"""The schedulers that a loss of hosts could take with it."""

from serviced_sched.agent.agent import Agent


def live_schedulers(agent: Agent) -> frozenset[str]:
    """Empty under `up`, whose hosts are one machine and only stand for a real cluster's."""
    if agent.settings.machine:
        return frozenset()
    with agent.cache.current(fresh=False) as cache:
        return frozenset(name for name, each in cache.agents.items() if "scheduler" in each.roles)
