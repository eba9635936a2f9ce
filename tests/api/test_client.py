"""The Python client against a real agent. `tests/client` has the tests that need none."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_type_hints

import httpx
import pytest
from pydantic import TypeAdapter
from typing_extensions import is_typeddict

from serviced_sched.client import BadInput, Client, Denied, NotFound, Stale, Unreachable, types
from serviced_sched.formats.native.schema import Document
from serviced_sched.model import api
from tests.support.local import IDLE
from tests.support.waiting import until

MANUAL = Path(__file__).parents[2] / "docs" / "api.md"


def test_the_client_applies_scales_reads_and_removes_a_service(client):
    web = IDLE | {"name": "web", "command": "echo one; echo two; exec sleep 600"}
    cursor = client.events()["cursor"]
    client.apply({"app": "py", "services": [web]})
    client.scale("py.web", 2)
    until(lambda: client.services("web", app="py")[0]["ready"] == 2)
    for row in client.instances(app="py"):
        until(lambda id=row["id"]: b"".join(client.logs(id, tail=1)) == b"two\n")
    client.command("remove", "py.web")
    kinds = [e["kind"] for e in client.events(cursor)["events"] if e["app"] == "py"]
    assert [kind for kind in kinds if kind in ("apply", "scale", "remove")] == [
        "apply",
        "scale",
        "remove",
    ]


@pytest.mark.parametrize("result", [types.ChangeResult, types.RollbackResult])
def test_a_command_on_services_is_typed_as_changing_only_services(result):
    # With a union here, mypy would refuse `change["version"]` in a correct script.
    assert get_type_hints(result)["changes"] == list[types.ServiceChange]


def test_each_kind_of_error_has_its_own_exception(cluster, client):
    with pytest.raises(BadInput) as caught:
        client.apply({"services": [{"name": "a", "memroy": 1}, {"name": "b", "cpu": "lots"}]})
    assert [p.where for p in caught.value.problems] == ["services[0].memroy", "services[1].cpu"]
    with pytest.raises(NotFound, match="no service named 'nothing'"):
        client.scale("nothing", 1)
    with pytest.raises(NotFound):
        list(client.logs("host-1-999999"))
    with pytest.raises(BadInput, match="verb"):
        client.command("explode", "web")
    with pytest.raises(Stale):
        client.apply({}, expect={"default.web": "absent"})
    with Client(cluster.server, "wrong") as unauthorised, pytest.raises(Denied):
        unauthorised.hosts()
    with (
        Client(cluster.deaf_address, "any") as absent,
        pytest.raises(Unreachable, match="no agent"),
    ):
        absent.hosts()


def test_the_manuals_example_runs(cluster):
    [example] = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    result = subprocess.run(
        [sys.executable, "-c", example], env=cluster.env, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert len(cluster.client.instances("shop.clock")) == 3
    cluster.client.command("remove", app="shop")


# These return bytes or use a WebSocket, so no route declares JSON for them.
STREAMS = ("backup", "logs", "exec", "run", "export_volume", "import_volume")
JSON_METHODS = sorted(
    name for name in vars(Client) if not name.startswith("_") and name not in STREAMS
)
SAMPLE_ARGUMENTS = {"definitions": {}, "settings": {}}


class Sent(Exception):
    """Ends a client's call, and holds the request that it was about to send."""


def return_type(method):
    return get_type_hints(getattr(Client, method), localns={"api": api})["return"]


def request_sent_by(method, server):
    def intercept(request):
        raise Sent(request)

    with Client(server, "any") as client, pytest.raises(Sent) as sent:  # noqa: PT012
        client._http.event_hooks["request"].append(intercept)
        call = getattr(client, method)
        required = [
            parameter.name
            for parameter in inspect.signature(call).parameters.values()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            and parameter.default is parameter.empty
        ]
        call(*(SAMPLE_ARGUMENTS.get(name, "x") for name in required))
    return sent.value.args[0]


@pytest.fixture(scope="module")
def openapi_paths(cluster):
    headers = {"Authorization": f"Bearer {cluster.token}"}
    answer = httpx.get(f"{cluster.server}/openapi.json", headers=headers, trust_env=False)
    return answer.json()["paths"]


@pytest.mark.parametrize("method", JSON_METHODS)
def test_each_method_returns_the_type_that_its_route_declares(cluster, openapi_paths, method):
    request = request_sent_by(method, cluster.server)
    [route] = [
        routes[request.method.lower()]
        for template, routes in openapi_paths.items()
        if re.sub(r"{\w+}", "x", template) == request.url.path
    ]
    declared = route["responses"]["200"]["content"]["application/json"]["schema"]

    returned = return_type(method)
    if returned == api.DefinitionDocument:  # OpenAPI describes it by the definition file's schema.
        returned = Document
    schemas, _ = TypeAdapter.json_schemas(
        [(method, "validation", TypeAdapter(returned))], ref_template="#/components/schemas/{model}"
    )
    assert schemas[method, "validation"] == declared


def typed_dicts_in(annotation):
    members = get_args(annotation)
    if is_typeddict(annotation):
        yield annotation
        members = get_type_hints(annotation).values()
    for member in members:
        yield from typed_dicts_in(member)


def test_every_type_in_a_result_can_be_imported_from_the_client():
    used = {each for method in JSON_METHODS for each in typed_dicts_in(return_type(method))}
    assert api.PortRow in used
    assert used <= {getattr(types, name) for name in types.__all__}
