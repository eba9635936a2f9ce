"""`backup` and `restore`: copy a cluster's stored state to a file, and put it back."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.decorators import Only, command
from serviced_sched.cli.options import DryRun
from serviced_sched.cli.output import print_json, print_line, print_warnings
from serviced_sched.cli.passphrases import PassphraseFile, choose_new_passphrase
from serviced_sched.cli.store_options import StoreOptions
from serviced_sched.cli.target import AgentTarget, Target
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import counted

if TYPE_CHECKING:
    from serviced_sched.cli.backups import BackupSummary, RestoreResult
    from serviced_sched.client import Client
    from serviced_sched.store.interface import Store


_KeyFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="The agents' key for secrets. Default: as in their settings."
    ),
]


@command(
    "backup cluster.backup --passphrase-file phrase",
    "backup cluster.backup --zookeeper zk1:2181  # with no agent",
)
def backup(
    file: Annotated[str, typer.Argument(metavar="FILE", help="To write; - is standard output.")],
    store_options: StoreOptions,
    passphrase_file: PassphraseFile = None,
    encrypt: Annotated[
        bool | None,
        typer.Option(
            "--encrypt/--no-encrypt",
            help="Ask for a passphrase, or use none. Default: ask at a terminal, if there is a CA.",
        ),
    ] = None,
    secret_key_file: _KeyFile = None,
    *,
    target: AgentTarget,
) -> None:
    """Copy all stored state to a file, through an agent or straight from the store.

    With a passphrase, the file is encrypted, and also holds the key to the secrets and the CA.
    """
    from serviced_sched.cli import backups, direct_store, key_files

    if file == backups.STREAM and target.is_json:
        raise BadInput("the backup itself goes to standard output; name a file, or drop -o json")
    access = direct_store.choose_access(store_options, target)
    key_place = key_files.find_key_place(access, store_options, secret_key_file)
    if secret_key_file and not secret_key_file.exists():
        raise BadInput(f"--secret-key-file: {secret_key_file} does not exist; check the path")
    passphrase = choose_new_passphrase(passphrase_file, encrypt)
    may_ask = encrypt is None and sys.stdin.isatty() and sys.stderr.isatty()
    with ExitStack() as stack:
        source: Store | Client
        if access.settings:
            _, source = stack.enter_context(
                direct_store.connect_to_zookeeper(access.settings, to_write=False)
            )
        elif access.kind == "folder":
            source = stack.enter_context(backups.open_backed_up_folder(store_options.folder))
        else:
            source = stack.enter_context(target.connect())
        blobs = backups.find_blob_folder(access, store_options)
        data, contents = backups.take_backup(source, key_place, blobs, passphrase, may_ask=may_ask)
    summary = backups.summarize(contents)
    summary["warnings"] += key_files.warnings_of_backup(contents)
    backups.save_backup(file, data, summary)
    print_warnings(summary["warnings"])
    if target.is_json:
        print_json({**summary, "file": file, "bytes": len(data)})
    elif file != backups.STREAM:
        how = ", encrypted" if summary["encrypted"] else ""
        print_line(f"Wrote {_describe_contents(summary)} to {file}{how}.")


@command(
    "restore cluster.backup --replace  # on a scheduler",
    "restore cluster.backup --zookeeper zk1:2181 --dry-run",
)
def restore(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="From `backup`; - is standard input.")
    ],
    store_options: StoreOptions,
    replace: Annotated[
        bool, typer.Option("--replace", help="Discard the cluster that the store holds.")
    ] = False,
    dry_run: DryRun = False,
    passphrase_file: PassphraseFile = None,
    secret_key_file: _KeyFile = None,
    *,
    target: Annotated[Target, Only("output")],
) -> None:
    """Put a backup into ZooKeeper, or into a folder for `up`. No container is stopped.

    The leader then changes nothing until `brake release`.
    """
    from serviced_sched.cli import backups, direct_store, key_files

    access = direct_store.choose_access(store_options, target, needs_store=True)
    if not access.kind:
        raise BadInput(
            "name the store to restore into, with --zookeeper, --config or --data-dir; "
            "on a new machine, run `serviced-sched bootstrap --restore FILE`"
        )
    key_place = key_files.find_key_place(access, store_options, secret_key_file)
    contents = backups.load_backup(file, passphrase_file)
    summary = backups.summarize(contents)
    summary["warnings"] += key_files.warnings_of_restore(contents, key_place)
    if sources := access.settings:
        backups.check_is_own_cluster(summary, sources)
        with direct_store.connect_to_zookeeper(sources, to_write=True) as (where, store):
            result = backups.restore_into_store(store, contents, key_place, replace, dry_run)
    else:
        folder, where = store_options.folder, f"in {store_options.folder}"
        result = backups.restore_into_folder(folder, contents, key_place, replace, dry_run)
    if not dry_run:
        blobs = backups.find_blob_folder(access, store_options)
        summary["warnings"] += backups.restore_files(contents, blobs)
    print_warnings(summary["warnings"])
    if target.is_json:
        print_json({**summary, **result})
    else:
        _print_restored(summary, result, where, is_for_up=access.kind == "folder")


def _print_restored(
    summary: "BackupSummary", result: "RestoreResult", where: str, is_for_up: bool
) -> None:
    from serviced_sched.cli.backups import steps_for_images

    verb = "Would restore" if result["dry_run"] else "Restored"
    print_line(f"{verb} {_describe_contents(summary)}, as of {summary['taken']}, {where}.")
    if result["replaced"]:
        gone = "would be" if result["dry_run"] else "is"
        print_line(f"What the store held of cluster {result['replaced']} {gone} discarded.")
    if result["kept"]:
        kept = ", ".join(result["kept"])
        print_line(f"Access and runs are not rolled back, so these keep their state: {kept}.")
    if result["key_file"]:
        written = "would be" if result["dry_run"] else "was"
        print_line(f"The key for secrets {written} written to {result['key_file']}.")
    if result["dry_run"]:
        return
    steps = ["Start `serviced-sched up` with this --data-dir."] if is_for_up else []
    if result["key_file"] and not is_for_up:
        steps.append("Give that file, as secret-key-file, to each agent that has lost its own.")
    if result["restart"]:
        steps.append(
            f"Restart the agents that had joined it, with --leave-cluster {result['replaced']}: "
            f"{', '.join(result['restart'])}."
        )
    is_rollback = result["replaced"] == summary["cluster"]
    if not is_rollback and summary["records"].keys() & {"tokens", "grants", "secrets"}:
        steps.append(
            "Check `token list`, `grant list` and `secret list`, which are as of the backup."
        )
    steps += [
        *steps_for_images(summary),
        "Check `serviced-sched ps`.",
        "Apply any files that are newer than the backup.",
        "Run `serviced-sched brake release`. Until then, the leader changes nothing.",
    ]
    print_line()
    for number, step in enumerate(steps, 1):
        print_line(f"{number}. {step}")


def _describe_contents(summary: "BackupSummary") -> str:
    counts = summary["records"]
    services = counted(counts.get("services", 0), "service")
    records = counted(sum(counts.values()), "record")
    return f"cluster {summary['cluster'] or '(unreadable)'} ({services}, {records})"
