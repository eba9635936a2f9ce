"""The keys of a Compose service that are refused, and the few that are safe to ignore."""

from serviced_sched.formats.compose.nodes import Node
from serviced_sched.model.errors import BadInput

# Only Compose's own command line acts on them, so they change nothing in a container.
IGNORED = "attach build develop"

_WINDOWS = "is only for Windows containers, which are not supported"
REFUSED = {
    "cpu_count": f"{_WINDOWS}; use `cpus`",
    "cpu_percent": f"{_WINDOWS}; use `cpus`",
    "credential_spec": f"{_WINDOWS}; remove it",
    "isolation": f"{_WINDOWS}; remove it, or name a sandbox in `runtime`",
    "external_links": (
        "is not supported; put both services on a network with the same `name`, "
        "or give an address in `extra_hosts`"
    ),
    "models": "is not supported; run the model as a service, and put its URL in `environment`",
    "provider": "is not supported; create the resource yourself, and put its URL in `environment`",
    "pre_start": (
        "is not supported; make the step a service, and wait for it with `depends_on` "
        "and `condition: service_completed_successfully`"
    ),
    "use_api_socket": (
        "is not supported; mount /var/run/docker.sock, and give registry logins as a secret"
    ),
}
_ASKS_FOR_NOTHING: tuple[object, ...] = (None, "", "0", "false", "default", [], {})


def refuse_unsupported(service: Node) -> None:
    problems = [
        problem
        for key, node in service.entries().items()
        if key in REFUSED and node.plain() not in _ASKS_FOR_NOTHING
        for problem in node.refusal(REFUSED[key]).problems
    ]
    if problems:
        raise BadInput(*problems)
