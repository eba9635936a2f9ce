"""`agent`: runs one member of a cluster."""

from serviced_sched.cli.decorators import command
from serviced_sched.cli.launch.flags import AgentFlags, ConfigFile


@command(
    "agent --config /etc/serviced-sched/agent.yaml",
    "agent --zookeeper zk1:2181 --role worker --insecure",
)
def agent(flags: AgentFlags, config: ConfigFile = None) -> None:
    """Run a cluster member. Each setting can also come from SERVICED_SCHED_<NAME> or --config."""
    from serviced_sched.cli.launch.config import SettingSources
    from serviced_sched.cli.launch.run import run_agent

    run_agent(SettingSources(vars(flags), config))
