"""`BuildEntry`: how a service's image is built. Its keys are those of Compose's `build`."""

from os.path import normpath
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from serviced_sched.formats.native.entry import Entry, get_context, one_or_more
from serviced_sched.formats.native.source import quote
from serviced_sched.formats.native.tuning import ExtraHosts, Ulimits, to_ulimits
from serviced_sched.formats.native.values import (
    Environment,
    Flag,
    Labels,
    Options,
    Size,
    Text,
    as_text,
)
from serviced_sched.model.builds import has_digest
from serviced_sched.model.local_sources import (
    SERVICE_CONTEXT,
    BuildRecipe,
    BuildSecret,
    is_remote_context,
)
from serviced_sched.model.task import find_image_problem

_Texts = Annotated[tuple[Text, ...], one_or_more(Text)]


def _resolve_path(path: str, info: ValidationInfo) -> str:
    if (folder := get_context(info).folder) is None:
        raise ValueError(
            "an agent builds nothing; run the `apply` command where the source is, "
            "or give only an `image`"
        )
    if path.startswith("~"):
        raise ValueError("~ differs from user to user; write the absolute path")
    return as_text(normpath(folder / path))


def _resolve_context(context: str, info: ValidationInfo) -> str:
    path = _resolve_path(context, info)
    return context if is_remote_context(context) else path


class BuildSecretEntry(Entry):
    """A secret that a Dockerfile reads with `RUN --mount=type=secret`. No image holds it."""

    id: Text = Field(description="Its id in the Dockerfile.")
    file: Text = Field("", description="A file with the value, relative to this one.")
    environment: Text = Field("", description="A variable with the value.")

    @field_validator("file")
    @classmethod
    def _resolve_file(cls, file: str, info: ValidationInfo) -> str:
        return file and _resolve_path(file, info)

    @model_validator(mode="after")
    def _check_file_or_variable(self) -> Self:
        if bool(self.file) == bool(self.environment):
            raise ValueError("give exactly one of `file` and `environment`")
        return self


class BuildEntry(Entry):
    """How `up` and `apply` build the image with the local Docker: a folder, or these keys."""

    has_short_form: ClassVar[bool] = True

    context: Text = Field(
        ".", validate_default=True, description="A folder, relative to this file, or a Git URL."
    )
    dockerfile: Text = Field("", description="Relative to the context; by default Dockerfile.")
    dockerfile_inline: Text = Field("", description="The text of the Dockerfile.")
    target: Text = Field("", description="The stage to build.")
    args: Environment = Field(default_factory=dict, description="Values for ARG.")
    labels: Labels = Field(default_factory=dict, description="Labels of the image.")
    additional_contexts: Options = Field(
        default_factory=dict, description="Named contexts: folders, URLs, or service:NAME."
    )
    secrets: tuple[BuildSecretEntry, ...] = ()
    ssh: _Texts = Field((), description="SSH agents or keys, as `default` or ID=PATH.")
    tags: _Texts = Field((), description="More names for the image.")
    platforms: _Texts = Field((), description="The platforms that it can be built for.")
    cache_from: _Texts = Field((), description="As for `docker build`.")
    cache_to: _Texts = Field((), description="As for `docker build`.")
    no_cache: Flag = Field(False, description="Run every step again.")
    no_cache_filter: _Texts = Field((), description="The stages whose steps always run again.")
    pull: Flag = Field(False, description="Look for newer base images.")
    network: Text = Field("", description="The network of RUN steps.")
    extra_hosts: ExtraHosts = Field((), description="Lines for /etc/hosts, as NAME=ADDRESS.")
    shm_size: Size = Field(0, description="The size of /dev/shm in RUN steps.")
    ulimits: Ulimits = Field(default_factory=dict, description="Resource limits of RUN steps.")
    entitlements: _Texts = Field((), description="Privileges of the build, like network.host.")

    @classmethod
    def long_form(cls, text: str) -> object:
        return {"context": text}

    @field_validator("context")
    @classmethod
    def _resolve_main_context(cls, context: str, info: ValidationInfo) -> str:
        if not context:  # It may be an unset variable, and must not stand for the whole project.
            raise ValueError("is empty; give a folder, like . or ./app")
        return _resolve_context(context, info)

    @field_validator("additional_contexts")
    @classmethod
    def _resolve_named_contexts(cls, named: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        return {
            name: context
            if context.startswith(SERVICE_CONTEXT)
            else _resolve_context(context, info)
            for name, context in named.items()
        }

    @field_validator("ssh")
    @classmethod
    def _resolve_ssh_keys(cls, entries: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        pairs = (entry.partition("=")[::2] for entry in entries)
        return tuple(f"{name}={_resolve_path(key, info)}" if key else name for name, key in pairs)

    @field_validator("dockerfile_inline")
    @classmethod
    def _refuse_two_dockerfiles(cls, text: str, info: ValidationInfo) -> str:
        if text and info.data.get("dockerfile"):
            raise ValueError("cannot go with `dockerfile`; remove one of them")
        return text

    @field_validator("tags")
    @classmethod
    def _check_tags(cls, tags: tuple[str, ...]) -> tuple[str, ...]:
        for tag in tags:
            if not tag or has_digest(tag):
                raise ValueError(f"{quote(tag)} is not a tag; write it like shop/web:3")
            if problem := find_image_problem(tag):
                raise ValueError(f"{quote(tag)} {problem}")
        return tags

    def to_recipe(self) -> BuildRecipe:
        converted: dict[str, Any] = {
            "secrets": tuple(BuildSecret(**dict(secret)) for secret in self.secrets),
            "ulimits": to_ulimits(self.ulimits),
        }
        return BuildRecipe(**dict(self) | converted)
