"""`bootstrap`, `join` and `leave`. Help pages import this module, so it imports nothing heavy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from serviced_sched.cli.decorators import command
from serviced_sched.cli.launch.flags import AgentDataDir, AgentFlags, AgentName, ConfigFile
from serviced_sched.cli.options import DryRun
from serviced_sched.cli.output import print_message
from serviced_sched.cli.passphrases import PassphraseFile
from serviced_sched.cli.setup.options import SetupOptions


@command(
    "bootstrap --advertise 10.0.0.5",
    "bootstrap --advertise 10.0.0.5 --foreground --data-dir data",
    "bootstrap --advertise 10.0.0.5 --restore cluster.backup",
)
def bootstrap(
    options: SetupOptions,
    flags: AgentFlags,
    join_token: Annotated[
        bool,
        typer.Option("--join-token/--no-join-token", help="Print the command that adds a worker."),
    ] = True,
    restore: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Recover the cluster in this backup, with its keys."),
    ] = None,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Create a secure cluster, with this host as its first scheduler and worker.

    It runs its own ZooKeeper, unless --zookeeper names one. Repeating it is harmless.
    """
    from serviced_sched.cli.setup.bootstrap import run_bootstrap

    with _advice_if_interrupted():
        run_bootstrap(
            flags,
            options,
            prints_token=join_token,
            backup_file=restore,
            passphrase_file=passphrase_file,
        )


@command("join TOKEN", "join --join-token-file token.txt --advertise 10.0.0.6")
def join(
    token: Annotated[
        str | None,
        typer.Argument(
            metavar="[TOKEN]",
            help="From `join-token`, or - for standard input. Default: SERVICED_SCHED_JOIN_TOKEN.",
        ),
    ] = None,
    join_token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds the join token.")
    ] = None,
    *,
    options: SetupOptions,
    flags: AgentFlags,
) -> None:
    """Add this host to a cluster, as a worker or as a scheduler, whichever the token is for."""
    from serviced_sched.cli.setup.join import read_join_token, run_join

    with _advice_if_interrupted():
        run_join(read_join_token(token, join_token_file), flags, options)


@command("leave", "leave --data-dir /srv/sched --force")
def leave(
    name: AgentName = None,
    data_dir: AgentDataDir = None,
    config: ConfigFile = None,
    force: Annotated[
        bool,
        typer.Option("--force", help="Even if instances run here, or this is still a scheduler."),
    ] = False,
    dry_run: DryRun = False,
) -> None:
    """Remove this host's units, identity, containers and network. Volumes keep their data.

    First run `drain` and `remove-host` for it.
    """
    from serviced_sched.cli.launch.joined import find_host_settings
    from serviced_sched.cli.setup.leave import run_leave

    run_leave(find_host_settings(config, name, data_dir), force=force, dry_run=dry_run)


@contextmanager
def _advice_if_interrupted() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print_message(
            "note",
            "interrupted; repeat the command to finish. To give up instead, run `leave` here, "
            "after `remove-host` if the cluster already lists this host",
        )
        raise
