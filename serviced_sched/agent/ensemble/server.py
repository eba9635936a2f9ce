"""The program that a systemd unit or the agent runs. It prepares a member, and becomes its JVM.

It exits with status 2 if the member must not be started again, and with 1 if that may help.
"""

import errno
import os
import shutil
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from serviced_sched.agent.ensemble.configuration import prepare
from serviced_sched.agent.ensemble.folder import MemberFolder, is_valid
from serviced_sched.agent.ensemble.health import check_health
from serviced_sched.agent.ensemble.programs import missing_programs
from serviced_sched.model.errors import BadInput, SchedulerError
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.keyring import Keyring, parse_keys

_FENCE_TIMEOUT = 1.0
_PORT_WAIT = 1.0  # A process that is exiting releases its lock a moment before its ports.


def check_ports(address: str, port: int) -> None:
    """Raises BadInput unless a member could listen on this port and the next two.

    An empty address stands for all.
    """
    if not 0 < port <= 65533:
        raise BadInput(f"zookeeper-port: {port} is out of range; use one from 1024 to 65533")
    for each in range(port, port + 3):
        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            socket.create_server((address, each), family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRNOTAVAIL:
                raise BadInput(f"ZooKeeper cannot listen at {address}, which is not up") from None
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise BadInput(
                f"ZooKeeper cannot listen on port {each}: {cause}; it needs ports {port} to "
                f"{port + 2}, so free them, or set up this host with another --zookeeper-port"
            ) from None


def main(data_dir: str, name: str) -> NoReturn:
    identity = IdentityFolder(Path(data_dir).absolute(), name)
    folder = MemberFolder(identity)
    os.umask(0o077)
    if not os.path.isdir(folder.path):  # noqa: PTH112 (Path.is_dir raises if it may not look)
        print(f"{folder.path} holds no member; run `bootstrap` or `join`", file=sys.stderr)
        sys.exit(2)
    try:
        lock = folder.take_run_lock()
    except OSError as error:
        sys.exit(f"cannot use {folder.path}: {error.strerror}; run as the agent's user")
    if lock is None:
        sys.exit(f"the ZooKeeper member in {folder.path} is already running")
    os.set_inheritable(lock, True)
    with folder.output.open("w") as output:
        try:
            arguments = _prepare_start(folder, identity)
        except (SchedulerError, OSError) as error:
            print(error, file=sys.stderr)
            print(error, file=output, flush=True)
            sys.exit(2 if isinstance(error, _Ended) else 1)
        for stream in sys.stdout, sys.stderr:
            os.dup2(output.fileno(), stream.fileno())
    os.chdir(folder.path)
    environment = {
        "RES_OPTIONS": "timeout:1 attempts:1",  # It looks up its own host's name, only to log it.
        **os.environ,
        "LC_ALL": "C.UTF-8",  # Otherwise Java cannot open a path with other letters than ASCII.
    }
    os.execve(arguments[0], arguments, environment)


class _Ended(BadInput):
    """The member has left its cluster."""


def _prepare_start(folder: MemberFolder, identity: IdentityFolder) -> list[str]:
    with folder.editing():
        local = folder.load()
        if local.ending:
            raise _Ended(local.why_ended)
        if packages := missing_programs(local.home):
            raise BadInput(f"ZooKeeper cannot start; run `apt-get install {' '.join(packages)}`")
        try:
            path = identity.secret_key_file
            keys = parse_keys(path.read_text(encoding="utf-8-sig", errors="replace"), str(path))
            folder.credentials.renew(local.authority, Keyring(keys, folder.host), local.own.address)
        except (SchedulerError, OSError):
            holder = folder.credentials.holder()
            if not (holder and is_valid(holder, time.time())):
                raise
        # Two former members could otherwise form a quorum of their own, with the old data.
        if check_health(local.others, folder.credentials, _FENCE_TIMEOUT).is_fenced:
            folder.save(local := replace(local, ending="fenced"))
            raise _Ended(local.why_ended)
        deadline = time.monotonic() + _PORT_WAIT
        while time.monotonic() < deadline:
            with suppress(BadInput):
                check_ports(local.listen_address, local.own.port)
                break
            time.sleep(_PORT_WAIT / 20)
        check_ports(local.listen_address, local.own.port)
        java = Path(shutil.which("java") or "java").absolute()
        return [str(java), *prepare(folder, local)]


if __name__ == "__main__":
    main(*sys.argv[1:])
