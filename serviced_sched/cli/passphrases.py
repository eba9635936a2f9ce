"""Finds a backup's passphrase: in a file, in a variable, or by asking at the terminal.

Help pages import this module, so it loads the cipher only to check a passphrase.
"""

import os
import sys
from getpass import getpass
from pathlib import Path
from typing import Annotated

import typer

from serviced_sched.client.config import read_text
from serviced_sched.model.errors import BadInput

VARIABLE = "SERVICED_SCHED_PASSPHRASE"
HOW_TO_GIVE = f"pass --passphrase-file or set {VARIABLE}"

PassphraseFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help=f"Holds the backup's passphrase. Default: {VARIABLE}."),
]


def find_passphrase(file: Path | None) -> str | None:
    """Returns the passphrase that was given, if one was. It never asks."""
    text = read_text(file) if file else os.environ.get(VARIABLE)
    # An empty one is probably a script's unset variable, and must not turn encryption off.
    if text is not None and not text.strip():
        raise BadInput(f"{file or VARIABLE}: is empty; give a passphrase, or leave it out")
    return text


def choose_new_passphrase(file: Path | None, encrypt: bool | None) -> str | None:
    """Returns the passphrase for a new backup. It asks for one only if `encrypt` is true."""
    from serviced_sched.security.passphrase import check_new_passphrase

    if encrypt is False:
        if file:
            raise BadInput("--no-encrypt and --passphrase-file contradict each other; drop one")
        return None
    if given := find_passphrase(file):
        return check_new_passphrase(given)
    return ask_for_new_passphrase() if encrypt else None


def ask_for_new_passphrase() -> str:
    from serviced_sched.security.passphrase import check_new_passphrase

    passphrase = check_new_passphrase(_ask("A passphrase to encrypt the backup: "))
    if _ask("The same again: ") != passphrase:
        raise BadInput("the passphrases differ, so nothing was written; try again")
    return passphrase


def passphrase_to_open(file: Path | None) -> str:
    return find_passphrase(file) or _ask("The backup's passphrase: ")


def _ask(prompt: str) -> str:
    # Standard input may be the backup itself. getpass reads from the terminal instead.
    if not sys.stderr.isatty():
        raise BadInput(f"the backup needs a passphrase; {HOW_TO_GIVE}")
    try:
        return getpass(prompt)
    except (EOFError, UnicodeDecodeError):
        raise BadInput(f"no passphrase could be read; {HOW_TO_GIVE}") from None
