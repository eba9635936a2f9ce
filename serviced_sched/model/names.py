"""What things may be called. Names become store keys, paths and container names as they are."""

import re

DEFAULT_APP = "default"
DEFAULT_POOL = "default"
MAX_NAME_LENGTH = 63
# Host labels that Swarm's constraints test, and that no host needs to have.
SWARM_ROLE = "node.role"
SWARM_SYSTEM = "node.platform.os"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def check_name(name: str) -> str:
    """For apps, services, pools and volumes."""
    return _checked(name, _NAME, "letters, digits, - and _")


def check_host_name(name: str) -> str:
    return _checked(name, _HOST_NAME, "letters, digits, dots, - and _")


def _checked(name: str, pattern: re.Pattern[str], allowed: str) -> str:
    if not pattern.fullmatch(name):
        raise ValueError(
            f"{name!r} is not a valid name; use up to {MAX_NAME_LENGTH} {allowed}, "
            "starting with a letter or digit"
        )
    return name


def service_key(app: str, name: str) -> str:
    return f"{app}.{name}"


def split_key(key: str) -> tuple[str, str]:
    app, _, name = key.partition(".")
    return app, name
