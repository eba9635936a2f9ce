"""Connects to the Docker daemon, and turns the SDK's errors into messages for the operator."""

import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPException
from math import ceil
from typing import Any, NamedTuple, cast

from docker import APIClient
from docker.errors import APIError, DockerException
from docker.utils import kwargs_from_env
from requests import Response
from urllib3.exceptions import HTTPError

from serviced_sched.runtime.interface import RuntimeDown, RuntimeFailure

DEFAULT_ENDPOINT = "unix:///var/run/docker.sock"
_TRANSPORT_ERRORS = (OSError, HTTPError, HTTPException)
_LONGEST_MESSAGE = 300
# Parts of Docker's messages that tell an operator nothing. They are removed for display only.
_BOILERPLATE = re.compile(
    r'(Get|Head|Post) "?https?://\S+: '
    r"|driver failed programming external connectivity on endpoint \S+ \(\w+\): "
    r"|failed to create (shim )?task( for container)?: "
    r"|(OCI runtime|runc) create failed: "
    r"|: unknown$"
)


class _Client(APIClient):
    # The SDK parses every login in config.json as it starts, fails on one malformed entry, and has
    # no option to prevent that. `credentials` reads only the login that a request needs.
    _general_configs = property(lambda _: {"auths": {}}, lambda _, __: None)

    def request(self, *args: Any, **kwargs: Any) -> Response:
        # The SDK pulls with no timeout, so a frozen daemon would block the caller for ever.
        kwargs["timeout"] = kwargs.get("timeout") or self.timeout
        return super().request(*args, **kwargs)


class Engine:
    """Gives each operation a new API client.

    The SDK's client is not thread-safe. Creating one costs no request once the API version is
    known.
    """

    def __init__(self) -> None:
        self._endpoint = os.environ.get("DOCKER_HOST") or DEFAULT_ENDPOINT
        self._environment = {**os.environ, "DOCKER_HOST": self._endpoint}
        self._version: str | None = None

    @contextmanager
    def session(self, action: str, timeout: float = 60) -> Iterator[APIClient]:
        """Yields a client, and turns its errors into RuntimeFailure.

        `action` completes the message "cannot ...". `timeout` is how long Docker may stay silent.
        """
        api = self._connect(timeout)
        try:
            yield api
        except APIError as error:
            if error.status_code == HTTPStatus.BAD_REQUEST:
                self._version = None  # an upgraded daemon may be refusing the old API version
            raise failure(action, error_text(error)) from error
        except _TRANSPORT_ERRORS as error:
            raise self._unreachable(error) from error
        except (DockerException, ValueError) as error:
            raise failure(action, str(error)) from error
        finally:
            api.close()

    def _connect(self, timeout: float) -> APIClient:
        try:
            settings = kwargs_from_env(environment=self._environment)
            api = _Client(version=self._version, timeout=cast(int, timeout), **settings)
        except Exception as error:  # malformed variables raise many kinds of error
            if isinstance(error.__cause__, _TRANSPORT_ERRORS):
                raise self._unreachable(error) from error
            raise RuntimeDown(
                f"cannot use Docker at {self._endpoint}: {_one_line(str(error))}; "
                "check the DOCKER_* variables"
            ) from error
        self._version = api.api_version
        return api

    def _unreachable(self, error: BaseException) -> RuntimeDown:
        self._version = None  # the daemon may come back as another version
        while not isinstance(error, APIError) and (cause := error.__cause__ or error.__context__):
            error = cause
        # A stack frame of the SDK holds the failed socket open until garbage collection.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, APIError):
            reason = error_text(error)
        elif isinstance(error, OSError) and error.strerror:
            reason = error.strerror
        else:
            reason = str(error)
        advice = (
            "give the agent's user access to its socket"
            if isinstance(error, PermissionError)
            else "check that the daemon is running"
        )
        return RuntimeDown(
            f"Docker does not answer at {self._endpoint} ({_one_line(reason)}); {advice}"
        )


def error_text(error: APIError) -> str:
    return str(error.explanation or f"Docker answered with status {error.status_code}")


def failure(action: str, reason: str, advice: str = "") -> RuntimeFailure:
    message = f"cannot {action}: {_one_line(reason)}"
    return RuntimeFailure(f"{message}; {advice}" if advice else message)


def _one_line(text: str) -> str:
    line = _BOILERPLATE.sub("", " ".join(text.split()))
    # Docker nests its errors, so the cause is at the end.
    return line if len(line) <= _LONGEST_MESSAGE else f"...{line[-_LONGEST_MESSAGE:]}"


class Daemon(NamedTuple):
    version: str = ""
    api_version: str = ""
    problem: str = ""  # why the daemon gave no version
    denied: bool = False  # this user may not open its socket


def probe_daemon(timeout: float) -> Daemon:
    """Checks whether the Docker daemon can be used, by connecting as the runtime does."""
    try:
        with Engine().session("ask Docker for its version", ceil(timeout)) as api:
            return Daemon(str(api.version().get("Version", "")), api.api_version)
    except RuntimeFailure as error:
        return Daemon(problem=str(error), denied=_is_permission_error(error))


def _is_permission_error(error: BaseException | None) -> bool:
    while error and not isinstance(error, PermissionError):
        error = error.__cause__ or error.__context__
    return error is not None
