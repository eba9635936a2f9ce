"""The keys that tune or harden a container. Most have the same form in a definition file."""

from serviced_sched.formats.compose.mounts import tmpfs_mounts
from serviced_sched.formats.compose.nodes import Node
from serviced_sched.formats.native.container_options import OPTION_KEYS
from serviced_sched.formats.native.privileges import SECCOMP_FILE

_ALIKE = (
    *("shm_size", "sysctls", "ulimits", "extra_hosts", "read_only"),
    *(key for key in OPTION_KEYS if key != "cdi_devices"),  # Compose lists those in `devices`
)
_LISTS = ("dns", "dns_opt", "dns_search", "group_add")
TUNING = " ".join((*_ALIKE, "security_opt", "tmpfs"))


def tuning_keys(service: Node) -> dict[str, object]:
    return {
        **{key: service[key] for key in _ALIKE},
        **{key: _without_blanks(service[key]) for key in _LISTS},
        "security_opt": [_security_option(option) for option in service["security_opt"].items()],
        "tmpfs": list(tmpfs_mounts(service).values()),
    }


def _without_blanks(words: Node) -> Node:
    """A variable that is not set, as in `dns: ${DNS:-}`, asks for nothing."""
    if not words:
        return words
    items = [words] if words.is_text else words.items()
    return words.holding([item for item in items if item.text("")])


def _security_option(option: Node) -> Node:
    """A profile's path starts at the file that names it, which may be an included one."""
    if found := SECCOMP_FILE.fullmatch(option.text().strip()):
        return option.holding(f"seccomp={option.holding(found[1]).local_path().absolute()}")
    return option
