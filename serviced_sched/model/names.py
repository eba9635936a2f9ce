"""What things may be called. Names become store keys, paths and container names as they are."""

import re
from hashlib import sha256
from ipaddress import ip_address

DEFAULT_APP = "default"
DEFAULT_POOL = "default"
MAX_NAME_LENGTH = 63
# Host labels that Swarm's constraints test, and that no host needs to have.
SWARM_ROLE = "node.role"
SWARM_SYSTEM = "node.platform.os"

_DIGEST_LENGTH = 6
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_DNS_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def is_dns_name(text: str) -> bool:
    return _DNS_NAME.fullmatch(text) is not None


def is_host_address(text: str) -> bool:
    """Whether it is an IP address with no zone, or a name."""
    try:
        return ip_address(text) is not None and "%" not in text
    except ValueError:
        return is_dns_name(text)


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


def valid_name(text: str, dots: bool = False) -> str:
    """Only the names of hosts and tags may hold dots."""
    name = _replaced(text, dots)
    return name if 0 < len(name) <= MAX_NAME_LENGTH else _with_digest(name, text)


def volume_name(path: str) -> str:
    """Distinct for distinct paths, and independent of the others: a new name would lose data."""
    return path if valid_name(path) == path else _with_digest(_replaced(path), path)


def _replaced(text: str, dots: bool = False) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]" if dots else r"[^A-Za-z0-9_-]", "-", text).lstrip("-_.")


def _with_digest(name: str, original: str) -> str:
    digest = sha256(original.encode(errors="backslashreplace")).hexdigest()[:_DIGEST_LENGTH]
    stem = name[: MAX_NAME_LENGTH - _DIGEST_LENGTH - 1].rstrip("-")
    return f"{stem}-{digest}" if stem else digest
