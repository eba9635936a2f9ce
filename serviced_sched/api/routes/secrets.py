"""The routes for secrets. No route returns a secret's value."""

from base64 import b64decode

from pydantic import Field

from serviced_sched.api.parameters import Body, DryRunBody
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.operations import secrets
from serviced_sched.operations.operation import CommandRequest

router = operator_router()


class SecretValueBody(Body):
    value: str | None = Field(None, description="The value, as text")
    base64: str | None = Field(None, description="Or any bytes, in base64")

    def content(self) -> bytes:
        try:
            if self.value is not None and self.base64 is None:
                return self.value.encode()
            if self.base64 is not None and self.value is None:
                return b64decode("".join(self.base64.split()), validate=True)
        except ValueError:  # The error's own message is dropped, as it may quote the secret.
            if self.value is None:
                raise BadInput(Problem("is not base64; send text as `value`", "base64")) from None
            raise BadInput(Problem("is not UTF-8 text; send it as `base64`", "value")) from None
        raise BadInput(Problem("needs `value` or `base64`, and not both", "body"))


class SecretBody(SecretValueBody, DryRunBody):
    force: bool = Field(False, description="Even if the agent lacks the stored secrets' key")


@router.get("/secrets")
@serves(secrets.list_secrets)
def list_secrets() -> None:
    """Lists each secret's name and times, and the services that use it."""


@router.post("/secrets/rekey")
@serves(secrets.rekey_secrets)
def rekey_secrets() -> CommandRequest:
    """Encrypts every secret with the first of this agent's keys."""
    return CommandRequest()


@router.post("/secrets/{app}/{name}")
@serves(secrets.set_secret)
def set_secret(app: str, name: str, body: SecretBody) -> secrets.SetSecretRequest:
    """Creates a secret, or changes its value. Instances keep the old value until replaced."""
    return secrets.SetSecretRequest(app, name, body.content(), body.force)


@router.post("/secrets/{app}/{name}/compare")
@serves(secrets.compare_secret)
def compare_secret(app: str, name: str, body: SecretValueBody) -> secrets.SecretValueRequest:
    """Returns whether a secret has this value.

    This reveals nothing new, because an operator could also run a service that reads the secret.
    """
    return secrets.SecretValueRequest(app, name, body.content())


@router.post("/secrets/{app}/{name}/remove")
@serves(secrets.remove_secret)
def remove_secret(app: str, name: str) -> secrets.SecretRequest:
    """Removes a secret that no service uses."""
    return secrets.SecretRequest(app, name)
