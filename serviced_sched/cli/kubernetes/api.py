"""Calls the Kubernetes API from inside a pod."""

import os
from pathlib import Path
from typing import Any

import httpx

from serviced_sched.cli.launch.process import url_of
from serviced_sched.client.config import read_token
from serviced_sched.model.errors import BadInput, Denied, Unreachable
from serviced_sched.security.tls import client_context

_TIMEOUT = 20.0


class Kubernetes:
    """`account` is the folder with the cluster's `ca.crt` and the pod's `token`."""

    def __init__(self, account: Path) -> None:
        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}", "") for part in ("HOST", "PORT"))
        if not (host and port.isdecimal()):
            raise BadInput("KUBERNETES_SERVICE_HOST and its port are not set; run this in a pod")
        self._account, self._url = account, url_of(host, int(port), tls=True)

    def get(self, api: str, kind: str, namespace: str, name: str) -> dict[str, Any] | None:
        response = self._call("GET", _path(api, kind, namespace, name))
        return None if response.status_code == httpx.codes.NOT_FOUND else _body(response)

    def apply(self, body: dict[str, Any], manager: str, *, force: bool) -> bool:
        """Sets some fields of an object, or creates it. Returns False if another write came first.

        Without `force`, the server refuses to change a field that another manager has set.
        """
        metadata = body["metadata"]
        response = self._call(
            "PATCH",
            _path(body["apiVersion"], body["kind"], metadata["namespace"], metadata["name"]),
            json=body,
            params={"fieldManager": manager, "force": force},
            headers={"Content-Type": "application/apply-patch+yaml"},
        )
        return response.status_code != httpx.codes.CONFLICT and bool(_body(response))

    def owner_of(self, token: str) -> dict[str, Any]:
        """Returns the user of a token. It asks with that token, so it needs no Role."""
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        user: dict[str, Any] = _body(self._call("POST", path, token, json={}))["status"]["userInfo"]
        return user

    def _call(self, method: str, path: str, token: str = "", **options: Any) -> httpx.Response:
        # Both files are read each time, because the kubelet renews them.
        bearer = {"Authorization": f"Bearer {token or read_token(self._account / 'token')}"}
        tls = client_context(self._account / "ca.crt")
        try:
            with httpx.Client(
                headers=bearer, verify=tls, timeout=_TIMEOUT, trust_env=False
            ) as http:
                return http.request(method, self._url + path, **options)
        except httpx.TransportError as error:
            raise Unreachable(f"Kubernetes at {self._url} does not answer: {error}") from None


def _path(api: str, kind: str, namespace: str, name: str) -> str:
    return f"/{'apis' if '/' in api else 'api'}/{api}/namespaces/{namespace}/{kind.lower()}s/{name}"


def _body(response: httpx.Response) -> dict[str, Any]:
    if response.is_success:
        body: dict[str, Any] = response.json()
        return body
    is_json = response.headers.get("Content-Type") == "application/json"
    reason = response.json().get("message") if is_json else response.reason_phrase
    kind = Denied if response.status_code in (401, 403) else Unreachable
    raise kind(f"Kubernetes refused {response.request.method} {response.url.path}: {reason}")
