"""The DNS settings of a container that finds services through a name server on its gateway."""

from contextlib import suppress
from pathlib import Path

from serviced_sched.model.container_options import ContainerOptions
from serviced_sched.model.network import SHORT_NAME_ZONE

_HOSTS_SETTINGS = Path("/etc/resolv.conf")


def dns_options(own: ContainerOptions) -> dict[str, list[str]]:
    """For its HostConfig.

    Docker forwards no name without a dot if the container has an `ndots` option, even `ndots:0`,
    which is Docker's default. The container inherits the host's options unless it has any itself.
    """
    options = [option for option in own.dns_opt if option != "ndots:0"] or ["edns0"]
    if not any(option.startswith("ndots:") for option in options):
        return {"DnsOptions": options}
    search = [domain for domain in own.dns_search or _hosts_domains() if domain != "."]
    return {"DnsOptions": options, "DnsSearch": [*search, SHORT_NAME_ZONE]}


def _hosts_domains() -> list[str]:
    with suppress(OSError):
        for line in reversed(_HOSTS_SETTINGS.read_text(errors="replace").splitlines()):
            if (words := line.split())[:1] in (["search"], ["domain"]):
                return words[1:]
    return []
