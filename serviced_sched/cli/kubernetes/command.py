"""The commands that the chart's pods run. Help pages import this, so it imports nothing heavy."""

import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal, NoReturn, TypeVar

import typer

from serviced_sched.cli.decorators import Only, command
from serviced_sched.cli.launch.flags import ConfigFile
from serviced_sched.cli.launch.process import (
    exit_now,
    listen_on,
    start_logging,
    watch_stop_signals,
)
from serviced_sched.cli.options import parse_option
from serviced_sched.cli.output import print_line
from serviced_sched.cli.target import Target
from serviced_sched.cli.typer_ext import PlainErrorGroup
from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.model.names import DEFAULT_POOL

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_INTERVAL = 2.0
_SESSION_TIMEOUT = 10.0
_JOIN_TOKEN_LIFE = "5m"
_SECRETS = Path("/etc/serviced-sched/secrets")
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_Namespace = Annotated[str, typer.Option(metavar="NAME", help="The release's namespace.")]
_AccountDir = Annotated[
    Path, typer.Option(metavar="DIR", help="Holds the pod's token, and the CA of Kubernetes.")
]

GROUP = typer.Typer(name="kubernetes", cls=PlainErrorGroup)


@GROUP.callback()
def kubernetes() -> None:
    """Run a step of the Helm chart, inside one of its pods."""


@GROUP.command()
@command("kubernetes secrets --namespace sched PLAN")
def secrets(
    plan: Annotated[str, typer.Argument(metavar="PLAN", help="What the chart needs, as JSON.")],
    namespace: _Namespace,
    account_dir: _AccountDir = _ACCOUNT,
) -> None:
    """Create the tokens, keys and certificates that are missing, and keep the others."""
    import msgspec

    from serviced_sched.cli.kubernetes.api import Kubernetes
    from serviced_sched.cli.kubernetes.secrets import Plan, carry_out

    try:
        parsed = msgspec.json.decode(plan, type=Plan)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadInput(f"PLAN: {error}; use the image of the chart's own version") from None
    for line in carry_out(parsed, Kubernetes(account_dir), namespace):
        print_line(line)


@GROUP.command()
@command("kubernetes address --namespace a --service b --node ::1 FILE")
def address(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Gets the addresses.")],
    namespace: _Namespace,
    service: Annotated[str, typer.Option(metavar="NAME", help="The Service for outside hosts.")],
    node: Annotated[str, typer.Option(metavar="IP", help="The address of this pod's node.")],
    account_dir: _AccountDir = _ACCOUNT,
) -> None:
    """Wait until a Service has an address outside Kubernetes, and write it to a file."""
    from serviced_sched.cli.kubernetes.address import outside_addresses
    from serviced_sched.cli.kubernetes.api import Kubernetes

    def look() -> str:
        found = Kubernetes(account_dir).get("v1", "Service", namespace, service)
        if not (found and (addresses := outside_addresses(found, node))):
            raise Unreachable(
                f"the Service {service} has no outside address yet; if it will get none, "
                "set workers.external.addresses"
            )
        return ",".join(addresses)

    start_logging("info")
    file.write_text(f"{_wait_for(look)}\n")


@GROUP.command()
@command("kubernetes bootstrap --address-file /tmp/address")
def bootstrap(
    address_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What `address` has written.")
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Wait for ZooKeeper, and then run a scheduler that gives itself an identity."""
    from serviced_sched.cli.direct_store import retry_until_available
    from serviced_sched.cli.kubernetes.store_format import raise_format
    from serviced_sched.cli.launch.config import SettingSources, open_zookeeper, read_logging
    from serviced_sched.client.config import read_text

    def prepare_store() -> None:
        with closing(open_zookeeper(sources, _SESSION_TIMEOUT)) as store:
            retry_until_available(lambda: raise_format(store))

    sources = SettingSources({}, config)
    start_logging(*read_logging(sources))
    # `bootstrap` alone would exit, and Kubernetes waits up to five minutes before a restart.
    _wait_for(prepare_store)
    public = [f"--public-address={read_text(address_file).strip()}"] if address_file else []
    # Whoever may read a pod's log must not find a join token there.
    _become(config, "bootstrap", "--foreground", "--no-join-token", *public)


@GROUP.command()
@command("kubernetes admit --listen 0.0.0.0:4979 --account USER")
def admit(
    listen: Annotated[str, typer.Option(metavar="ADDR", help="Where workers' pods ask.")],
    account: Annotated[str, typer.Option(metavar="USER", help="The workers' service account.")],
    target: Annotated[Target, Only("server", "token_file", "ca_file")],
    named_for: Annotated[Literal["pod", "node"], typer.Option(help="What names a worker.")] = "pod",
    pool: Annotated[
        str, typer.Option(metavar="NAME", help="The pool that workers join.")
    ] = DEFAULT_POOL,
    tls_cert_file: Annotated[
        Path, typer.Option(metavar="FILE", help="The certificate to serve.")
    ] = _SECRETS / "tls-cert",
    tls_key_file: Annotated[Path, typer.Option(metavar="FILE", help="Its key.")] = _SECRETS
    / "tls-key",
    account_dir: _AccountDir = _ACCOUNT,
) -> None:
    """Give each worker's pod a join token for its own name."""
    import uvicorn

    from serviced_sched.cli.kubernetes.admission import make_app
    from serviced_sched.cli.kubernetes.api import Kubernetes
    from serviced_sched.security.tls import KeyPair, renewing_context

    def create_join_token(name: str) -> str:
        with target.connect() as client:
            return client.create_join_token(expires=_JOIN_TOKEN_LIFE, host=name, pool=pool)["token"]

    tls = renewing_context(KeyPair(tls_cert_file, tls_key_file))
    config = uvicorn.Config(
        make_app(Kubernetes(account_dir), account, named_for, create_join_token),
        http="h11",  # It limits the size of headers.
        log_config=None,
        lifespan="off",
        timeout_graceful_shutdown=1,
        ssl_context_factory=lambda *_: tls,
    )
    listener = parse_option("listen", listen_on, listen)
    start_logging("info")
    uvicorn.Server(config).run([listener])


@GROUP.command()
@command("kubernetes join --admission https://a:4979 --certified-name a")
def join(
    admission: Annotated[str, typer.Option(metavar="URL", help="Where `admit` listens.")],
    certified_name: Annotated[str, typer.Option(metavar="NAME", help="In its certificate.")],
    ca_file: Annotated[
        Path, typer.Option(metavar="FILE", help="The CA of that certificate.")
    ] = _SECRETS / "ca",
    config: ConfigFile = None,
    account_dir: _AccountDir = _ACCOUNT,
) -> None:
    """Run a worker's agent. If it has no valid certificate, get a token from `admit` and join."""
    from serviced_sched.cli.kubernetes.admission import ask_for_join_token
    from serviced_sched.cli.launch.config import (
        SettingSources,
        read_data_dir,
        read_logging,
        read_name,
    )
    from serviced_sched.security.identity_folder import IdentityFolder

    sources = SettingSources({}, config)
    start_logging(*read_logging(sources))
    folder = IdentityFolder(read_data_dir(sources), read_name(sources))
    # A restarted container must look after its instances even while no scheduler answers.
    if folder.has_joined and folder.holder().expires > time.time():
        _become(config, "agent")
    token = _wait_for(lambda: ask_for_join_token(admission, certified_name, ca_file, account_dir))
    os.environ["SERVICED_SCHED_JOIN_TOKEN"] = token
    _become(config, "join", "--foreground")


def _become(config: Path | None, *arguments: str) -> NoReturn:
    settings = ["--config", str(config)] if config else []
    os.execv(sys.executable, [sys.executable, "-m", "serviced_sched", *arguments, *settings])


def _wait_for(attempt: Callable[[], T]) -> T:
    """Repeats an attempt until it works, and logs each new reason. A signal ends the process."""
    stopping, last_reason = watch_stop_signals(), ""
    while True:
        try:
            return attempt()
        except Unreachable as error:
            if last_reason != (last_reason := str(error)):
                log.warning("waiting: %s", error)
        if stopping.wait(_RETRY_INTERVAL):
            exit_now(0)
