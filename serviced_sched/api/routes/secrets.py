"""The routes for secrets. None returns a value."""

from base64 import b64decode

from pydantic import Field

from serviced_sched.api.auth import TheToken, ThisAgent, allow
from serviced_sched.api.routing import Body, TheOperations, operator_router
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.operations import secrets
from serviced_sched.operations.listings.views import Json
from serviced_sched.operations.permissions import check_app, check_role

router = operator_router()


class SecretValue(Body):
    value: str | None = Field(None, description="The value, as text")
    base64: str | None = Field(None, description="Or any bytes, in base64")

    def content(self) -> bytes:
        try:
            if self.value is not None and self.base64 is None:
                return self.value.encode()
            if self.base64 is not None and self.value is None:
                return b64decode("".join(self.base64.split()), validate=True)
        except ValueError:  # its message may quote the value
            if self.value is None:
                raise BadInput(Problem("is not base64; send text as `value`", "base64")) from None
            raise BadInput(Problem("is not UTF-8 text; send it as `base64`", "value")) from None
        raise BadInput(Problem("needs `value` or `base64`, and not both", "body"))


class SecretRequest(SecretValue):
    force: bool = Field(False, description="Even if the agent lacks the stored secrets' key")


@router.get("/secrets")
@allow("viewer", per_app=True)
def list_secrets(agent: ThisAgent) -> list[Json]:
    """Every secret's name, times and users."""
    return secrets.secrets_report(agent.cache)


@router.post("/secrets/rekey")
def rekey_secrets(agent: ThisAgent, operations: TheOperations) -> Json:
    """Encrypt every secret with the first of this agent's keys."""
    return secrets.rekey(operations, agent.cache, agent.keyring)


@router.post("/secrets/{app}/{name}")
@allow("operator", per_app=True)
def set_secret(
    agent: ThisAgent, operations: TheOperations, app: str, name: str, body: SecretRequest
) -> Json:
    """Create a secret, or change its value. Instances keep the old one until they are replaced."""
    if body.force:
        check_role(operations.token, "admin", "storing a secret under another key")
    value = body.content()
    return secrets.store(operations, agent.cache, agent.keyring, app, name, value, body.force)


@router.post("/secrets/{app}/{name}/compare")
@allow("operator", per_app=True)
def compare_secret(
    agent: ThisAgent, token: TheToken, app: str, name: str, body: SecretValue
) -> Json:
    """Whether a secret has this value. An operator could as well run a service that reads it."""
    check_app(token, app)  # nothing is stored, so no later check would do this
    return secrets.compare(agent.cache, agent.keyring, app, name, body.content())


@router.post("/secrets/{app}/{name}/remove")
@allow("operator", per_app=True)
def remove_secret(agent: ThisAgent, operations: TheOperations, app: str, name: str) -> Json:
    """Remove a secret that no service uses."""
    return secrets.remove(operations, agent.cache, app, name)
