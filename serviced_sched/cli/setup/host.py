"""The steps that `bootstrap` and `join` share: check the host, and then start its programs."""

import socket
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from msgspec import structs

from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.ensemble.folder import LocalMember, MemberFolder
from serviced_sched.agent.ensemble.managed import ManagedZooKeeper, check_ports
from serviced_sched.agent.saved_state import SavedState
from serviced_sched.agent.system import DataDir, DataDirInUse
from serviced_sched.cli.launch import config
from serviced_sched.cli.launch.addresses import can_listen_on
from serviced_sched.cli.launch.config import SettingSources
from serviced_sched.cli.launch.flags import AgentFlags
from serviced_sched.cli.launch.joined import (
    SCHEDULER_SETTINGS,
    find_own_address,
    identity_folder,
    last_address,
    use_address,
    use_identity,
)
from serviced_sched.cli.launch.network_config import (
    parse_dns_address,
    read_dns_upstreams,
    read_network,
)
from serviced_sched.cli.launch.process import is_unspecified, url_of
from serviced_sched.cli.launch.stores import (
    check_member_address,
    find_managed_zookeeper,
    listens_everywhere,
)
from serviced_sched.cli.options import parse_option
from serviced_sched.cli.output import print_line, print_message
from serviced_sched.cli.setup import service, units
from serviced_sched.cli.setup.access import grant_access
from serviced_sched.cli.setup.options import SetupOptions
from serviced_sched.cli.setup.prerequisites import (
    find_problems,
    find_rsync_problem,
    find_systemd_problem,
)
from serviced_sched.client import Client
from serviced_sched.client.config import DEFAULT_PORT, read_token
from serviced_sched.model.cluster import Role
from serviced_sched.model.ensemble import DEFAULT_ZOOKEEPER_PORT
from serviced_sched.model.errors import BadInput, SchedulerError
from serviced_sched.operations.identity.admission import check_addresses
from serviced_sched.security.identity_folder import Enrolment


class HostSetup:
    """This host, while it is being set up. Nothing changes until `check` has passed."""

    settings: AgentConfig  # `check` reads them.

    def __init__(self, flags: AgentFlags, options: SetupOptions) -> None:
        self.options, self._flags = options, flags
        self.sources = self._read_sources()
        self.name, self.folder = config.read_name(self.sources), identity_folder(self.sources)
        self.data_dir = self.folder.path.parent
        self.before: Enrolment | None = None
        self._listener: socket.socket | None = None
        self._local_url = ""
        try:
            self.before = self.folder.enrolment() if self.folder.has_joined else None
        except PermissionError:
            raise BadInput(f"data-dir: cannot use {self.data_dir}; run this with sudo") from None
        except BadInput:  # Joining again is what repairs it.
            pass

    def check(self, role: Role, guess_address: Callable[[], str], *, needs_zookeeper: bool) -> None:
        """Reads every setting, and raises BadInput with all that this host lacks."""
        sources = self.sources
        self._check_role(role)
        use_address(sources, find_own_address(sources) or self._last_address() or guess_address())
        host, port = config.read_listen_address(sources)
        self.settings = self._read_settings(port)
        network = read_network(sources, self.settings)
        home = self.zookeeper_home if needs_zookeeper else None
        problems = [] if self.options.foreground else [*find_systemd_problem()]
        if problems := [*problems, *find_problems(self.settings, network, home)]:
            raise BadInput(*problems)
        if problem := find_rsync_problem(self.settings):
            print_message("warning", f"no volume can move to or from this host yet: {problem}")
        if not self._check_no_other_agent():
            self._listener = self._listen(port)
            port = self._listener.getsockname()[1]
            self.settings = self._read_settings(port)
        loopback = "::1" if host == "::" else "127.0.0.1"
        self._local_url = url_of(loopback if is_unspecified(host) else host, port, tls=True)
        check_addresses(self.addresses, self.urls)
        if needs_zookeeper and not MemberFolder(self.folder).exists:
            everywhere = listens_everywhere(sources, self.settings.address)
            check_ports("" if everywhere else self.settings.address, self.zookeeper_port)

    @property
    def zookeeper_home(self) -> str:
        member = self.saved_member()
        return self.options.zookeeper_home or (member.home if member else "")

    @property
    def zookeeper_port(self) -> int:
        if (port := self.options.zookeeper_port) is not None:
            return port
        member = self.saved_member()
        return member.own.port if member else DEFAULT_ZOOKEEPER_PORT

    @property
    def unit(self) -> str:
        """The unit that is to run the ZooKeeper member, if any."""
        return "" if self.options.foreground else units.ZOOKEEPER

    @property
    def addresses(self) -> tuple[str, ...]:
        """What the certificate lists. The host's own address comes first."""
        return tuple(dict.fromkeys((self.settings.address, *(h for h, _ in self._public()))))

    @property
    def urls(self) -> tuple[str, ...]:
        public = (url_of(host, port or DEFAULT_PORT, tls=True) for host, port in self._public())
        return tuple(dict.fromkeys((self.settings.url, *public)))

    def former_cluster(self) -> str:
        """Returns the id of the cluster that the agent would insist on returning to."""
        with closing(SavedState(self.data_dir / f"{self.name}.state")) as saved:
            cluster = saved.state.cluster
        return "" if cluster == self.settings.leaves_cluster else cluster

    def update_addresses(self) -> None:
        """Saves the addresses of a host that has joined before. Its agent tells the cluster."""
        enrolment = self.folder.enrolment()
        if enrolment.manages_zookeeper:
            check_member_address(MemberFolder(self.folder), self.settings.address)
        urls = self.urls if enrolment.role == "scheduler" else ()
        with self.folder.lock():
            enrolment = structs.replace(
                self.folder.enrolment(), addresses=self.addresses, urls=urls
            )
            self.folder.save_enrolment(enrolment)

    def start_zookeeper(self, zookeeper: ManagedZooKeeper) -> None:
        """Starts the member, and does not wait for it."""
        zookeeper.update(listens_everywhere=listens_everywhere(self.sources, self.settings.address))
        if self.options.zookeeper_home:
            zookeeper.update(home=str(Path(self.options.zookeeper_home).absolute()))
        if self.options.foreground:
            if not units.is_installed(units.ZOOKEEPER):
                zookeeper.set_unit("")
            zookeeper.ensure_running()
            import_module("serviced_sched.cli.launch.run")  # while Java starts
        else:
            self._save_settings()  # With them, `leave` finds a host that was only half set up.
            service.start_zookeeper(zookeeper)

    def start(self, when_ready: Callable[[], object]) -> None:
        """Starts the host, which has its identity. In the foreground, this does not return."""
        sources = self._read_sources()
        use_identity(sources)
        if zookeeper := find_managed_zookeeper(sources):
            self.start_zookeeper(zookeeper)
        is_scheduler = self.folder.enrolment().role == "scheduler"
        local_url = self._local_url if is_scheduler else ""
        try:
            grant_access(self.data_dir, self.name, local_url, also_behind_sudo=bool(self.unit))
        except BadInput as error:  # A container may have no home that can be written.
            print_message("warning", f"saved no context for commands on this host: {error}")
        if self.options.foreground:
            # This is slow to load, so it comes after ZooKeeper has been started.
            from serviced_sched.cli.launch.run import run_agent

            run_agent(sources, self._listener, when_ready)
        if self._listener:
            self._listener.close()
        self._save_settings()
        service.start_agent(self.folder, self.name, self._local_url)
        if zookeeper:
            zookeeper.wait_until_serving()
        if is_scheduler:  # A worker has no token to ask with.
            self._warn_of_faults()
        when_ready()

    def describe_dry_run(self, outcome: str) -> None:
        """Ends a dry run, once every check has passed."""
        if self._listener:
            self._listener.close()
        how = "in the foreground" if self.options.foreground else f"as the unit {units.AGENT}"
        print_line(f"{self.name} would {outcome}.")
        print_line(f"Its agent would run {how}, at {self.settings.url}, from {self.data_dir}.")

    def connect(self) -> Client:
        """Returns an administrator's client of this scheduler's own API."""
        token = read_token(self.folder.token_file)
        return Client(self._local_url, token, ca_file=self.folder.ca_file)

    def _last_address(self) -> str:
        return (
            last_address(self.sources, self.before) if self.before and self.before.addresses else ""
        )

    def _warn_of_faults(self) -> None:
        with suppress(SchedulerError), self.connect() as client:
            for row in client.hosts():
                for fault in row["faults"].values() if row["name"] == self.name else ():
                    print_message("warning", f"{self.name} is degraded: {fault}")

    def _read_sources(self) -> SettingSources:
        sources = SettingSources(vars(self._flags), self.options.config)
        if not self.options.foreground:
            service.add_installed_settings(sources)
        return sources

    def _read_settings(self, port: int) -> AgentConfig:
        """Reads them as the agent will, so that a bad one is found before anything changes."""
        settings = config.read_config_without_tokens(self.sources, None, port)
        config.read_logging(self.sources)
        config.read_secret_keys(self.sources, None)
        read_dns_upstreams(self.sources)
        self.sources.parse_one("dns_listen", parse_dns_address)
        for name in "token_file", "metrics_token_file":
            self.sources.parse_path(name, read_token)
        return replace(settings, url=settings.url.replace("http://", "https://"))

    def _save_settings(self) -> None:
        given = SettingSources(vars(self._flags), self.options.config).as_texts()
        if "scheduler" in self.settings.roles:
            given |= service.save_secret_variables(self.sources)
        # The machine may be renamed, and the agent finds its containers and keys by these.
        service.save_settings(given | {"name": [self.name], "data_dir": [str(self.data_dir)]})

    def _check_role(self, role: Role) -> None:
        if role == "worker":
            self.sources.set_default("role", "worker")
        is_scheduler = "scheduler" in config.read_roles(self.sources)
        if role == "worker" and is_scheduler:
            raise BadInput(
                "role: the token is a worker's; pass --role worker, or use a token from "
                "`serviced-sched join-token --role scheduler`"
            )
        if role == "scheduler" and not is_scheduler:
            raise BadInput(
                "role: this would make the host a scheduler; pass --role scheduler,worker, or "
                "`join` with a token from `serviced-sched join-token --role worker`"
            )
        if role == "worker":
            self.sources.drop(SCHEDULER_SETTINGS)
            options = self.options
            if options.public_address or options.zookeeper_home or options.zookeeper_port:
                raise BadInput(
                    "--public-address, --zookeeper-port and --zookeeper-home are for schedulers, "
                    "and the token is a worker's; leave them out"
                )

    def _check_no_other_agent(self) -> bool:
        """Returns whether the unit's agent runs, which is the only one that may."""
        if not self.options.foreground and units.is_active(units.AGENT):
            return True
        if (self.data_dir / f"{self.name}.lock").exists():
            try:
                DataDir(self.data_dir, self.name).close()
            except DataDirInUse:
                raise BadInput(
                    f"the agent {self.name} is already running from {self.data_dir}; stop it "
                    "first, which leaves its instances running"
                ) from None
        return False

    def _listen(self, port: int) -> socket.socket:
        if not port and not self.options.foreground:
            raise BadInput("listen: a unit needs a fixed port; give one, or pass --foreground")
        try:
            return config.open_listener(self.sources)
        except BadInput as error:
            if "listen" in self._read_sources() or can_listen_on(self.settings.address):
                raise
            raise BadInput(
                f"advertise: {self.settings.address} is not an address of this host. If it leads "
                f"here through NAT, also pass --listen 0.0.0.0:{port}"
            ) from error

    def _public(self) -> list[tuple[str, int | None]]:
        """Returns the scheduler's other addresses. Unless new ones are given, they stay."""
        texts = [
            part.strip() for text in self.options.public_address or () for part in text.split(",")
        ]
        if not texts and self.before:
            texts = [url.removeprefix("https://") for url in self.before.urls[1:]]
        return [parse_option("public-address", config.parse_advertised_address, t) for t in texts]

    def saved_member(self) -> LocalMember | None:
        with suppress(BadInput):
            return MemberFolder(self.folder).load()
        return None
