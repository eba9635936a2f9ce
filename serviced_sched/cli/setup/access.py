"""Lets whoever set a host up run commands there with no further option."""

import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from serviced_sched.cli.output import print_message
from serviced_sched.client.config import read_token
from serviced_sched.client.contexts import (
    Login,
    contexts_file,
    edit_contexts,
    load_contexts,
    remove_host_context,
    save_context,
    save_host_context,
)
from serviced_sched.model.names import valid_name
from serviced_sched.security.identity_folder import IdentityFolder


def grant_access(data_dir: Path, name: str, local_url: str, *, also_behind_sudo: bool) -> None:
    """Saves a context for this user, and for the one behind sudo. Raises BadInput.

    That user cannot read the identity folder, and so gets a copy of the CA and the token.
    """
    user = _user_behind_sudo()
    if not (user and _shares_contexts_with(user)):
        before = load_contexts().current
        saved = save_host_context(data_dir, name, local_url)
        if local_url and before not in ("", None, saved):
            print_message("note", f"the current context is now {saved}, and no longer {before}")
        user = user if also_behind_sudo else None
    if user and local_url:
        folder = IdentityFolder(data_dir, name)
        cas, token = folder.cas(), read_token(folder.token_file)
        schedulers = folder.enrolment().schedulers
        with _acting_as(user):
            save_context(_context_name(name), [local_url], cas, token, schedulers)


def revoke_access(data_dir: Path, name: str) -> None:
    user = _user_behind_sudo()
    if not (user and _shares_contexts_with(user)):
        remove_host_context(data_dir, name)
    if user:
        with _acting_as(user):
            if isinstance(load_contexts().contexts.get(_context_name(name)), Login):
                with edit_contexts() as saved:
                    saved.remove(_context_name(name))


def _context_name(host: str) -> str:
    return valid_name(f"host-{host}", dots=True)


def _user_behind_sudo() -> pwd.struct_passwd | None:
    with suppress(KeyError, ValueError):
        if not os.geteuid() and (user := pwd.getpwuid(int(os.environ["SUDO_UID"]))).pw_uid:
            return user
    return None


def _shares_contexts_with(user: pwd.struct_passwd) -> bool:
    """`sudo -E` keeps HOME. A file of root's in that folder would lock the user out of it."""
    return next(p for p in contexts_file().parents if p.exists()).stat().st_uid == user.pw_uid


@contextmanager
def _acting_as(user: pwd.struct_passwd) -> Iterator[None]:
    """Takes the user's rights, so that a link in their home cannot make root write elsewhere."""
    environment, group, groups = dict(os.environ), os.getegid(), os.getgroups()
    if not _shares_contexts_with(user):
        os.environ["XDG_CONFIG_HOME"] = str(Path(user.pw_dir, ".config"))
        os.environ["XDG_STATE_HOME"] = str(Path(user.pw_dir, ".local", "state"))
    try:
        os.setgroups([])
        os.setegid(user.pw_gid)
        os.seteuid(user.pw_uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)
        os.environ.clear()
        os.environ.update(environment)
