"""Runs one health check."""

import socket
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from string import punctuation
from urllib.parse import quote

from serviced_sched.model.task import HealthCheck
from serviced_sched.runtime.interface import CopyRef, Runtime, RuntimeFailure


def probe(
    runtime: Runtime, ref: CopyRef, check: HealthCheck, hide: Callable[[str], str] = str
) -> None:
    """Raises RuntimeFailure unless the copy is healthy. What the copy said goes through `hide`."""
    try:
        if check.http:
            address = runtime.address(ref, check.http.port)
            with closing(HTTPConnection(*address, timeout=check.timeout)) as connection:
                connection.request("GET", quote(check.http.path, safe=punctuation))
                status = connection.getresponse().status
            if status >= 400:
                raise RuntimeFailure(f"GET {check.http.path} gave {status}")
        elif check.tcp:
            socket.create_connection(runtime.address(ref, check.tcp), check.timeout).close()
        else:
            code, output = runtime.execute(ref, check.test, check.timeout)
            if code:
                raise RuntimeFailure(
                    f"exit code {code}" + (f": {hide(output)}" if output.strip() else "")
                )
    except (OSError, HTTPException) as error:
        port = check.http.port if check.http else check.tcp
        raise RuntimeFailure(f"port {port}: {hide(str(error))}") from None
