"""Describes the answers of the routes in the OpenAPI document.

FastAPI would build a validator for each type in a route's `responses` when the agent starts, and
never use it. So a route holds only a reference to its type, and the schemas are made on the first
request for the document.
"""

from typing import Any

from fastapi import FastAPI
from pydantic import TypeAdapter

from serviced_sched.formats.native.schema import Document
from serviced_sched.model import api

Responses = dict[int | str, dict[str, Any]]

_JSON = "application/json"
_TYPES: dict[str, Any] = {}  # the response types, by their references


def json_answer(kind: Any, description: str = "Success") -> dict[str, Any]:
    """Returns the entry of `responses` for JSON of this type."""
    reference = f"#/answers/{len(_TYPES)}"
    _TYPES[reference] = Document if kind == api.DefinitionDocument else kind
    return {"description": description, "content": {_JSON: {"schema": {"$ref": reference}}}}


def text_answer(media_type: str, description: str) -> dict[str, Any]:
    """Returns the entry of `responses` for an answer that is not JSON."""
    schema = {"type": "string", "contentMediaType": media_type}
    return {"description": description, "content": {media_type: {"schema": schema}}}


# Naming the range also keeps FastAPI from describing a 422 that is never sent.
ERRORS: Responses = {
    "4XX": json_answer(
        api.ErrorBody,
        "400 bad input, 401 denied, 403 forbidden, 404 unknown, 409 stale, 412 blocked",
    ),
    "500": json_answer(api.ErrorBody, "The agent failed, and its log says why"),
    "503": json_answer(api.ErrorBody, "The store or another agent does not answer"),
}


class DescribedApp(FastAPI):
    """An application whose OpenAPI document has the schema of each `json_answer`."""

    _document: dict[str, Any] | None = None

    def openapi(self) -> dict[str, Any]:
        if self._document is None:
            self._document = _with_schemas(super().openapi())
        return self._document


def _with_schemas(document: dict[str, Any]) -> dict[str, Any]:
    bodies = [
        body
        for methods in document["paths"].values()
        for operation in methods.values()
        for response in operation["responses"].values()
        if (body := response.get("content", {}).get(_JSON))
    ]
    references = sorted({body["schema"].get("$ref") for body in bodies} & _TYPES.keys())
    schemas, shared = TypeAdapter.json_schemas(
        [(each, "validation", TypeAdapter(_TYPES[each])) for each in references],
        ref_template="#/components/schemas/{model}",
    )
    for body in bodies:
        body["schema"] = schemas.get((body["schema"].get("$ref"), "validation"), body["schema"])
    request_schemas = document.setdefault("components", {}).setdefault("schemas", {})
    assert request_schemas.keys().isdisjoint(shared["$defs"]), "a body has the name of an answer"
    document["components"]["schemas"] = dict(sorted((request_schemas | shared["$defs"]).items()))
    return document
