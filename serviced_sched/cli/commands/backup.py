"""`backup` and `restore`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from serviced_sched.cli.options import CaFile, DryRun, Format, Output, Server, TokenFile
from serviced_sched.cli.output import print_json, print_line, print_warnings
from serviced_sched.cli.store_options import Config, DataDir, Root, ZooKeeper, choose_store_access
from serviced_sched.cli.target import connect
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import counted


def backup(
    file: Annotated[str, typer.Argument(metavar="FILE", help="To write; - is standard output.")],
    zookeeper: ZooKeeper = None,
    root: Root = None,
    config: Config = None,
    data_dir: DataDir = None,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Copy all stored state to a file, through an agent or straight from the store.

    Secrets stay encrypted, and their key is not in it.
    """
    from serviced_sched.cli import backups, direct_store

    if file == backups.STREAM and output is Format.json:
        raise BadInput("the backup itself goes to standard output; name a file, or drop -o json")
    match choose_store_access(zookeeper, root, config, data_dir, server, ca_file):
        case "zookeeper":
            with direct_store.connect_to_zookeeper(zookeeper, root, config, to_write=False) as (
                _,
                store,
            ):
                data, taken = backups.take_backup(store)
        case "folder":
            data, taken = backups.take_backup_from_folder(Path(data_dir or "").absolute())
        case _:
            with connect(server, token_file, ca_file) as client:
                data, taken = backups.take_backup(client)
    report = backups.summarize(taken)
    report.update(file=file, bytes=len(data))
    backups.save_backup(file, data, report["cluster"])
    print_warnings(report["warnings"])
    if output is Format.json:
        print_json(report)
    elif file != backups.STREAM:
        print_line(f"Wrote {_contents(report)} to {file}.")


def restore(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="From `backup`; - is standard input.")
    ],
    zookeeper: ZooKeeper = None,
    root: Root = None,
    config: Config = None,
    data_dir: DataDir = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Discard the cluster that the store holds.")
    ] = False,
    dry_run: DryRun = False,
    output: Output = Format.table,
) -> None:
    """Put a backup into ZooKeeper, or into a folder for `up`. No container is stopped.

    The leader then changes nothing until `brake release`.
    """
    from serviced_sched.cli import backups, direct_store

    if not (way := choose_store_access(zookeeper, root, config, data_dir)):
        raise BadInput("name the store to restore into, with --zookeeper, --config or --data-dir")
    saved = backups.load_backup(file)
    report = backups.summarize(saved)
    if way == "zookeeper":
        with direct_store.connect_to_zookeeper(zookeeper, root, config, to_write=True) as (
            where,
            store,
        ):
            report |= backups.restore_into_store(store, saved, replace, dry_run)
    else:
        folder = Path(data_dir or "").absolute()
        where = f"in {folder}"
        report |= backups.restore_into_folder(folder, saved, replace, dry_run)
    print_warnings(report["warnings"])
    if output is Format.json:
        print_json(report)
    else:
        _print_restored(report, where, is_for_up=way == "folder")


def _print_restored(report: dict[str, Any], where: str, is_for_up: bool) -> None:
    verb = "Would restore" if report["dry_run"] else "Restored"
    print_line(f"{verb} {_contents(report)}, as of {report['taken']}, {where}.")
    if report["replaced"]:
        gone = "would be" if report["dry_run"] else "is"
        print_line(f"What the store held of cluster {report['replaced']} {gone} discarded.")
    if report["kept"]:
        print_line(
            f"Access does not go back, so these keep their state: {', '.join(report['kept'])}."
        )
    if report["dry_run"]:
        return
    steps = ["Start `serviced-sched up` with this --data-dir."] if is_for_up else []
    if report["restart"]:
        steps.append(
            f"Restart the agents that had joined it, with --leave-cluster {report['replaced']}: "
            f"{', '.join(report['restart'])}."
        )
    is_rollback = report["replaced"] == report["cluster"]
    if not is_rollback and report["records"].keys() & {"tokens", "grants", "secrets"}:
        steps.append(
            "Check `token list`, `grant list` and `secret list`, which are as of the backup."
        )
    steps += [
        "Check `serviced-sched ps`.",
        "Apply any files that are newer than the backup.",
        "Run `serviced-sched brake release`. Until then, the leader changes nothing.",
    ]
    print_line()
    for number, step in enumerate(steps, 1):
        print_line(f"{number}. {step}")


def _contents(report: dict[str, Any]) -> str:
    counts = report["records"]
    services = counted(counts.get("services", 0), "service")
    records = counted(sum(counts.values()), "record")
    return f"cluster {report['cluster'] or '(unreadable)'} ({services}, {records})"
