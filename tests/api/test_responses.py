"""Checks that a long scenario's real answers match OpenAPI, and do not name other apps."""

import json
import re
from typing import NamedTuple

import pytest
from jsonschema import Draft202012Validator

from tests.support.api_cluster import ADMIN_TOKEN, virtual_cluster
from tests.support.api_scenario import Caller, Exchange, exchanges

APPS = ("shop", "ml", "ops", "guest")
LIMITED_TOKENS = {"shop-ci": "shop", "ml-ci": "ml", "shop-spy": "shop", "ml-spy": "ml"}


class Run(NamedTuple):
    document: dict
    exchanges: list[Exchange]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs the scenario. Two limited tokens repeat each of its requests that changes nothing."""
    with virtual_cluster(tmp_path_factory.mktemp("answers")) as cluster:
        recorded = []
        admin = Caller(cluster.request, recorded, ADMIN_TOKEN)
        tokens = [
            admin.post("/tokens/{name}", {"role": "viewer", "apps": [app]}, name=f"{app}-spy")
            for app in ("shop", "ml")
        ]
        for exchange in exchanges(cluster):
            recorded.append(exchange)
            if changes_nothing(exchange):
                recorded += (repeat(cluster, exchange, token.json()["token"]) for token in tokens)
            if exchange.route == "/v1/secrets/{app}/{name}/remove" and exchange.response.is_error:
                plan_port_conflicts_with_shop(admin.with_token(tokens[1].json()["token"]))
        for route in ("/healthz", "/readyz", "/metrics"):
            response = cluster.request("GET", route, headers=auth_headers(ADMIN_TOKEN))
            recorded.append(Exchange("GET", route, response.request, response))
        return Run(cluster.request("GET", "/openapi.json").json(), recorded)


def plan_port_conflicts_with_shop(ml):
    """Asks for the ports that `shop` has midway through the scenario, so that messages name it."""
    ingress = {"target": 80, "published": 8090, "mode": "ingress"}
    pinned = [{"name": host, "host": host, "ports": ["8088:80"]} for host in ("a1", "a2", "b1")]
    for services, status in ((pinned, 200), ([{"name": "rival", "ports": [ingress]}], 400)):
        definitions = {"app": "ml", "services": [each | {"image": "x"} for each in services]}
        ml.post("/plan", {"definitions": definitions}, status)


def changes_nothing(exchange):
    method, route, request, _ = exchange
    return method == "GET" or route == "/v1/plan" or b"dry_run" in request.content


def auth_headers(token):
    return {"Authorization": f"Bearer {token}"}


def repeat(cluster, exchange, token):
    method, route, request, _ = exchange
    response = cluster.request(
        method, request.url, content=request.content, headers=auth_headers(token)
    )
    return Exchange(method, route, response.request, response)


def described_answers(document):
    for route, methods in document["paths"].items():
        for method, operation in methods.items():
            for status, answer in operation["responses"].items():
                yield f"{method.upper()} {route} {status}", answer


def is_specific(schema, document):
    """Returns whether the schema says what the answer's fields, or its rows' fields, are."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return is_specific(document["components"]["schemas"][name], document)
    if "anyOf" in schema:
        return all(is_specific(member, document) for member in schema["anyOf"])
    if schema.get("type") == "array":
        return is_specific(schema["items"], document)
    return bool(schema.get("properties"))


def forbid_extra_fields(schema):
    """Returns the schema with undeclared fields forbidden."""
    if isinstance(schema, list):
        return [forbid_extra_fields(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: forbid_extra_fields(value) for key, value in schema.items()}
    is_record = schema.get("type") == "object" and "properties" in schema
    return {"additionalProperties": False} | result if is_record else result


def find_mismatches(document, exchange):
    method, route, _, response = exchange
    described = document["paths"][route][method.lower()]["responses"]
    status = str(response.status_code)
    content = (described.get(status) or described[f"{status[0]}XX"])["content"]
    media_type = response.headers["content-type"].partition(";")[0]
    if media_type not in content:
        return [f"{media_type} is not described"]
    if media_type != "application/json":
        return []
    schema = content[media_type]["schema"] | {"components": document["components"]}
    errors = Draft202012Validator(schema).iter_errors(response.json())
    return [f"{error.json_path}: {error.message[:200]}" for error in errors]


def test_every_answer_is_described(run):
    vague = [
        name
        for name, answer in described_answers(run.document)
        if not answer.get("content")
        or not all(
            is_specific(body["schema"], run.document)
            if media_type == "application/json"
            else body["schema"]["type"] == "string"
            for media_type, body in answer["content"].items()
        )
    ]
    assert vague == []


def test_real_answers_match_their_descriptions(run):
    document = forbid_extra_fields(run.document)
    distinct = {
        (e.method, e.route, e.response.status_code, e.response.content): e for e in run.exchanges
    }
    found = {
        f"{exchange.method} {exchange.route}: {mismatch}"
        for exchange in distinct.values()
        for mismatch in find_mismatches(document, exchange)
    }
    assert sorted(found) == []


def test_every_route_gave_a_real_answer(run):
    paths = run.document["paths"]
    succeeded = {(e.method.lower(), e.route) for e in run.exchanges if e.response.is_success}
    assert succeeded == {(method, route) for route in paths for method in paths[route]}


def test_a_field_that_is_not_described_is_a_mismatch(run):
    document = forbid_extra_fields(run.document)
    del document["components"]["schemas"]["Resources"]["properties"]["cpu"]
    hosts = next(e for e in run.exchanges if e.route == "/v1/hosts")
    assert "'cpu' was unexpected" in find_mismatches(document, hosts)[0]


def test_no_answer_to_a_limited_token_names_another_app(run):
    leaks, redacted = set(), set()
    for method, route, request, response in run.exchanges:
        token = request.headers.get("authorization", "").removeprefix("Bearer ").partition(".")[0]
        if token not in LIMITED_TOKENS:
            continue
        others = re.compile(rf"\b(?:{'|'.join(set(APPS) - {LIMITED_TOKENS[token]})})\b")
        # An error may quote what the caller itself sent.
        sent = others.findall(f"{request.url} {request.content}") if response.is_error else []
        for name in set(others.findall(response.text)) - set(sent):
            leaks.add((token, method, route, name))
        if "another app's service" in response.text:
            redacted.add((route, response.status_code))
    assert leaks == set()
    assert redacted >= {("/v1/plan", 200), ("/v1/plan", 400), ("/v1/capacity", 200)}


def test_the_status_orders_its_counts_by_state(run):
    answers = (e.response for e in run.exchanges if e.route == "/v1/status")
    statuses = [json.loads(answer.content) for answer in answers if answer.is_success]
    counts = [s[kind] for s in statuses for kind in ("hosts", "services", "instances", "jobs")]
    assert max(map(len, counts)) > 3
    assert [list(each) for each in counts] == [sorted(each) for each in counts]
