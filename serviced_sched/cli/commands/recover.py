"""`recover`: brings back a managed ZooKeeper that has lost its quorum for good."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from serviced_sched.cli.confirmation import Yes, confirm
from serviced_sched.cli.decorators import command
from serviced_sched.cli.launch.flags import AgentDataDir, AgentName, ConfigFile
from serviced_sched.cli.launch.process import silence_store_log
from serviced_sched.cli.options import DryRun
from serviced_sched.cli.output import print_line, print_message
from serviced_sched.model.errors import BadInput

if TYPE_CHECKING:
    from serviced_sched.agent.ensemble.recovery import Recovery


@command("recover --dry-run", "recover --yes")
def recover(
    name: AgentName = None,
    data_dir: AgentDataDir = None,
    config: ConfigFile = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Make this scheduler the only one, after ZooKeeper has lost its quorum for good.

    Run it on one surviving scheduler only. It asks first, and stops no container.
    """
    from serviced_sched.agent.ensemble import recovery
    from serviced_sched.cli.launch.config import read_data_dir, read_name
    from serviced_sched.cli.launch.joined import find_host_settings, use_identity
    from serviced_sched.cli.launch.stores import find_managed_zookeeper

    sources = find_host_settings(config, name, data_dir)
    use_identity(sources)
    if not (zookeeper := find_managed_zookeeper(sources)):
        raise BadInput(
            f"{read_name(sources)} has no ZooKeeper member in {read_data_dir(sources)}; run this "
            "on a scheduler that was set up with `bootstrap` or `join`, as its agent's user"
        )
    silence_store_log()
    print_message("note", f"waiting up to {recovery.QUORUM_WAIT:g} s for a quorum to answer")
    plan = recovery.plan_recovery(zookeeper)
    if dry_run:
        for line in _consequences(plan):
            print_line(line)
        return
    if not yes:
        confirm(_consequences(plan), "nothing was changed")
    recovery.recover(zookeeper, plan)
    print_line(f"{plan.host} is now the only scheduler. Its earlier data is in {plan.copy}.")
    print_line("Start its agent if that is not running, and check `status`.")
    print_line("The CAs are being replaced. Take a new backup once `ca status` shows no rotation.")
    if plan.fenced:
        print_line("To bring a former scheduler back, run `join` there, with a token from")
        print_line("`join-token --role scheduler --host NAME`. If it is gone, run `remove-host`.")


def _consequences(plan: "Recovery") -> Iterator[str]:
    yield f"The cluster will go on from the data of {plan.host}."
    yield (
        f"Its last change is number {plan.last_transaction}, and any later one is lost. "
        "If other schedulers survive, use the one with the highest number."
    )
    if plan.fenced:
        yield (
            f"These will no longer be schedulers: {', '.join(plan.fenced)}. If they are only cut "
            "off, and still run, stop now: there would be two clusters."
        )
