"""Reads the login for a registry from Docker's config.json, as `docker pull` does."""

import logging
from typing import Any

from docker.auth import AuthConfig, decode_auth, resolve_index_name, resolve_repository_name
from docker.errors import DockerException
from docker.utils.config import load_general_config

from serviced_sched.runtime.interface import RuntimeFailure

log = logging.getLogger(__name__)


def login_for(image: str) -> dict[str, Any]:
    """Returns the login for the image's registry, if any. Other entries are not read."""
    registry, _ = resolve_repository_name(image)
    config = load_general_config()
    try:
        return _from_helper(config, registry) or _from_file(config, registry)
    except (AttributeError, TypeError, ValueError) as error:
        raise RuntimeFailure(
            f"the login for {registry} in Docker's config.json is malformed; "
            f"run `docker login {registry}` on this host as the agent's user"
        ) from error


def _from_helper(config: dict[str, Any], registry: str) -> dict[str, Any]:
    helpers = {key: config[key] for key in ("credsStore", "credHelpers") if config.get(key)}
    try:
        return dict(AuthConfig(helpers).resolve_authconfig(registry) or {})
    except DockerException as error:
        # The image may be public, so the pull goes on without the helper.
        log.warning("Docker's credential helper gave no login for %s: %s", registry, error)
        return {}


def _from_file(config: dict[str, Any], registry: str) -> dict[str, Any]:
    # The older ~/.dockercfg has the entries at its top level.
    entries = config.get("auths", config) or {}
    addresses = (address for address in entries if resolve_index_name(address) == registry)
    address = registry if registry in entries else next(addresses, None)
    if address is None:
        return {}
    entry = entries[address]
    keys = ("username", "password", "identitytoken", "registrytoken")
    login = {key: entry[key] for key in keys if entry.get(key)}
    if entry.get("auth"):
        login["username"], login["password"] = decode_auth(entry["auth"])
    return login | {"serveraddress": address} if login else {}
