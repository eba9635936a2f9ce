"""What every group of routes shares."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, ConfigDict

from serviced_sched.api.access import bearer_of
from serviced_sched.api.operations import Operations
from serviced_sched.api.requests import OperatorRoute


def operator_router() -> APIRouter:
    # The route class checks the token; the dependency puts it in the OpenAPI description.
    return APIRouter(prefix="/v1", route_class=OperatorRoute, dependencies=[Depends(bearer_of)])


async def _operations(request: Request) -> Operations:
    operations: Operations = request.app.state.operations
    return operations


TheOperations = Annotated[Operations, Depends(_operations)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
