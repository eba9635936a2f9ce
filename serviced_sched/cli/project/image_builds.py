"""Decides which services' images are built on this machine, and builds them."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from msgspec import json, structs

from serviced_sched.cli.output import print_message, print_warnings
from serviced_sched.cli.project import docker_command
from serviced_sched.cli.project.docker_command import LocalImage, short_name
from serviced_sched.cli.project.options import BuildOptions
from serviced_sched.cli.project.platforms import check_image, choose_platform
from serviced_sched.model.builds import has_digest, includes_registry
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput, Blocked, Problem
from serviced_sched.model.local_sources import (
    SERVICE_CONTEXT,
    BuildRecipe,
    LocalBuild,
    is_remote_context,
)
from serviced_sched.model.names import service_key
from serviced_sched.model.service import Service
from serviced_sched.model.task import revision_of
from serviced_sched.model.units import format_list


class ImageBuilds:
    """The builds of some definitions. Creating this runs nothing."""

    def __init__(self, definitions: Definitions, options: BuildOptions) -> None:
        self._options, self._variables = options, definitions.local.variables
        self._services = {service.key: service for service in definitions.services}
        self._builds: dict[str, LocalBuild] = {}
        self.problems: list[Problem] = []  # what is missing here, and would stop a build
        for key, build in definitions.local.builds.items():
            service, missing = self._services[key], _find_missing_source(build.recipe)
            if build.has_image and options.no_build:
                continue
            if reason := build.has_image and (_reason_to_pull(service) or missing):
                print_warnings([f"{key} is not built, and uses {service.task.image}: {reason}"])
                continue
            self._builds[key] = build
            faults = [missing] if missing else self._find_missing_secrets(build.recipe)
            self.problems += (Problem(f, build.where) for f in faults if not options.no_build)
        # Each service that runs a built image has the key of the service that builds it.
        self.builders = self._find_builders()
        self._local_names = {key: self._services[key].task.image for key in self.builders}
        self._services |= {key: self._in_registry(self._services[key]) for key in self.builders}
        self.definitions = replace(definitions, services=tuple(self._services.values()))

    @property
    def to_build(self) -> list[str]:
        return [] if self._options.no_build else list(self._builds)

    def build(self, architectures: Mapping[str, set[str]]) -> dict[str, LocalImage]:
        """Builds the images for each service's hosts. Returns each service's image."""
        builder = docker_command.daemon_architecture()
        same: dict[str, list[str]] = {}
        work = {}
        for key in self._in_build_order():
            recipe = self._recipe(key)
            hosts = architectures.get(key, set())
            platform = choose_platform(self._services[key], recipe.platforms, hosts, builder)
            identity = _identity(recipe, platform)
            same.setdefault(identity, []).append(key)
            work[identity] = recipe, platform
        images: dict[str, LocalImage] = {}
        for identity, keys in same.items():
            image = self._build_one(keys, *work[identity])
            for key in (key for key, builder in self.builders.items() if builder in keys):
                hosts = architectures.get(key, set())
                print_warnings(check_image(self._services[key], image.architecture, hosts))
                images[key] = image
        return images

    def push(self, images: Mapping[str, LocalImage]) -> dict[str, str]:
        """Pushes the images that are named for a registry. Returns those services' builds."""
        builds: dict[str, str] = {}
        pushed: dict[tuple[str, str], str] = {}
        for key, image in images.items():
            service = self._services[key]
            if not self._is_pushed(service) or not includes_registry(name := service.task.image):
                continue
            tags = self._builds[key].recipe.tags if key in self._builds else ()
            for each in (name, *filter(includes_registry, tags)):
                if (image.id, each) not in pushed:
                    pushed[image.id, each] = _push(image, each)
            builds[key] = pushed[image.id, name]
        return builds

    def name_images(self, images: Mapping[str, LocalImage]) -> dict[str, str]:
        """Returns one name for all the services of each image, or its id if that name has moved."""
        names: dict[str, str] = {}
        for key, image in images.items():
            if image.id not in names:
                name = self._local_names[self.builders[key]]
                named = docker_command.inspect_image(name)
                names[image.id] = name if named and named.id == image.id else image.id
        return {key: names[image.id] for key, image in images.items()}

    def _build_one(self, keys: list[str], recipe: BuildRecipe, platform: str) -> LocalImage:
        subject = format_list(keys) + (f" for {platform}" if platform else "")
        print_message("note", f"building {subject}")
        first = self._local_names[keys[0]]
        if not (image := docker_command.build_image(recipe, platform, first, self._variables)):
            raise Blocked(
                f"{self._builds[keys[0]].where}: the build of {subject} failed, so nothing was "
                "changed; Docker's output above says why"
            )
        names = {
            n for key in keys for n in (self._local_names[key], *self._builds[key].recipe.tags)
        }
        for name in sorted(names - {first}):
            docker_command.tag_image(image, name)
        return image

    def _recipe(self, key: str) -> BuildRecipe:
        recipe = self._builds[key].recipe
        contexts = dict(recipe.additional_contexts)
        for name, other in self._service_contexts(key).items():
            image = self._local_names.get(other, self._services[other].task.image)
            contexts[name] = f"docker-image://{image}"
        arguments = recipe.args | self._options.arguments
        return structs.replace(recipe, args=arguments, additional_contexts=contexts)

    def _service_contexts(self, key: str) -> dict[str, str]:
        return {
            name: service_key(self._services[key].app, context.removeprefix(SERVICE_CONTEXT))
            for name, context in self._builds[key].recipe.additional_contexts.items()
            if context.startswith(SERVICE_CONTEXT)
        }

    def _in_build_order(self) -> list[str]:
        """As in Compose, `depends_on` orders builds too, so one can start FROM another's image."""
        before = {
            key: [*self._service_contexts(key).values(), *self._services[key].dependencies]
            for key in self._builds
        }
        order = TopologicalSorter(dict.fromkeys(self._builds, ()))  # Ties keep the files' order.
        for key, others in before.items():
            order.add(key, *others)
        try:
            return [key for key in order.static_order() if key in self._builds]
        except CycleError as error:
            circle = " -> ".join(error.args[1])
            raise BadInput(f"builds wait for each other ({circle}); remove one link") from None

    def _find_builders(self) -> dict[str, str]:
        """Includes the services that have no `build`, but name the image of another's."""
        by_name = {
            short_name(name): key
            for key, build in self._builds.items()
            for name in (*build.recipe.tags, self._services[key].task.image)
        }
        return {
            key: builder
            for key, service in self._services.items()
            if (
                builder := key
                if key in self._builds
                else by_name.get(short_name(service.task.image))
            )
        }

    def _is_pushed(self, service: Service) -> bool:
        return not self._options.no_push and service.task.pull_policy != "never"

    def _in_registry(self, service: Service) -> Service:
        """Puts the image's name under --registry, unless it names a registry already."""
        registry, image = self._options.registry, service.task.image
        if not (registry and self._is_pushed(service)) or includes_registry(image):
            return service
        task = structs.replace(service.task, image=f"{registry}/{image}")
        return structs.replace(service, task=task, revision=revision_of(task))

    def _find_missing_secrets(self, recipe: BuildRecipe) -> Iterator[str]:
        for secret in recipe.secrets:
            if secret.file and not os.path.exists(secret.file):  # noqa: PTH110 (never raises)
                yield f"there is no file {secret.file} for secret {secret.id}; check the path"
            if (name := secret.environment) and not (name in self._variables or name in os.environ):
                yield f"{name} is not set, and secret {secret.id} needs it; set it"


def _identity(recipe: BuildRecipe, platform: str) -> str:
    """Returns a text that is equal for two builds if they give the same image."""
    essentials = structs.replace(recipe, tags=(), platforms=(platform,))
    return json.encode(essentials, order="sorted").decode()


def _reason_to_pull(service: Service) -> str:
    if has_digest(service.task.image):
        return "its image has a digest"
    return "its pull_policy asks the registry" if service.task.pull_policy == "always" else ""


def _find_missing_source(recipe: BuildRecipe) -> str:
    if is_remote_context(recipe.context):
        return ""
    if not os.path.isdir(recipe.context):  # noqa: PTH112 (never raises)
        return f"there is no folder {recipe.context} to build"
    names = [recipe.dockerfile] if recipe.dockerfile else ["Dockerfile", "dockerfile"]
    paths = [Path(recipe.context, name) for name in names]
    has_file = recipe.dockerfile_inline or any(map(os.path.isfile, paths))
    return "" if has_file else f"there is no file {paths[0]} to build"


def _push(image: LocalImage, name: str) -> str:
    print_message("note", f"pushing {name}")
    if build := docker_command.push_image(image, name):
        return build
    raise Blocked(
        f"{name} could not be pushed, so nothing was changed; Docker's output above says why. "
        "Check `docker login`, or pass --no-push to send it to the cluster itself"
    )
