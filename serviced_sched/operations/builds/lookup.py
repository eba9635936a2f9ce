"""Asks hosts and registries which builds some tags mean, before a command runs.

A scheduler may have no Docker and no registry login, so it asks the workers.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import NamedTuple, TypeVar

from serviced_sched.model.builds import RegistryAnswer, is_build_of
from serviced_sched.model.service import Service
from serviced_sched.operations.builds.choose import (
    Evidence,
    choose_build,
    digest_to_verify,
    needs_registry,
)
from serviced_sched.operations.builds.record import FoundBuilds
from serviced_sched.runtime.interface import LOOKUP_SECONDS, ImageSource, RuntimeFailure

Answer = TypeVar("Answer")

_REGISTRY_TRIES = 3  # Each try uses another host, because a host may lack the login.
_THREADS = 64
_NO_ANSWER = RegistryAnswer(problem="no host could ask its registry in time")


class ImageQuery(NamedTuple):
    service: Service
    recorded: str  # the build that the service last ran with this tag, if any
    hosts: Sequence[str]  # the hosts to ask
    is_complete: bool = True  # false if the service has other hosts that are unreachable


def look_up_builds(
    queries: Sequence[ImageQuery], sources: Mapping[str, ImageSource]
) -> FoundBuilds:
    """Returns the build of each service. Raises Blocked if the hosts have different images.

    Hosts and registries that do not answer share one timeout, so their delays do not add up.
    """
    wanted = ((host, query.service.task.image) for query in queries for host in query.hosts)
    on_hosts = _ask_hosts(wanted, lambda host, images: sources[host].on_host(images))
    evidence, hosts_to_ask = {}, {}
    for service, recorded, hosts, is_complete in queries:
        image = service.task.image
        answered = [host for host in hosts if (host, image) in on_hosts]
        names_by_host = {host: on_hosts[host, image] for host in answered if on_hosts[host, image]}
        is_complete = is_complete and len(answered) == len(hosts)
        evidence[service.key] = Evidence(service, recorded, names_by_host, is_complete)
        # Hosts that have the image come first, because they probably have the login too.
        hosts_to_ask[service.key] = [
            *names_by_host,
            *(host for host in answered if host not in names_by_host),
        ]

    ask_registries = partial(_ask_registries, sources, hosts_to_ask)
    tags = {key: each.service.task.image for key, each in evidence.items() if needs_registry(each)}
    for key, answer in ask_registries(tags).items():
        evidence[key] = replace(evidence[key], registry=answer)
    digests = {key: digest for key, each in evidence.items() if (digest := digest_to_verify(each))}
    for key, answer in ask_registries(digests).items():
        if not answer.build:  # The image was built on the hosts.
            evidence[key] = replace(evidence[key], registry=RegistryAnswer())

    choices = {key: choose_build(each) for key, each in evidence.items()}
    return FoundBuilds(
        {key: choice.names for key, choice in choices.items()},
        [choice.warning for choice in choices.values() if choice.warning],
    )


def look_up_holders(
    image: str, hosts: Iterable[str], sources: Mapping[str, ImageSource]
) -> list[str]:
    """Returns those of the hosts that answer that they have the image."""
    wanted = ((host, image) for host in hosts)
    answers = _ask_hosts(wanted, lambda host, images: sources[host].has(images))
    return [host for (host, _), has_image in answers.items() if has_image]


def _ask_registries(
    sources: Mapping[str, ImageSource],
    hosts_to_ask: Mapping[str, Sequence[str]],
    images: Mapping[str, str],
) -> dict[str, RegistryAnswer]:
    """Returns the registry's answer for each service.

    The hosts ask one after another, because registries count requests against a rate limit.
    """
    answers = dict.fromkeys(images, _NO_ANSWER)
    deadline = monotonic() + LOOKUP_SECONDS
    for attempt in range(_REGISTRY_TRIES):
        asked = {
            key: (hosts_to_ask[key][attempt], image)
            for key, image in images.items()
            if not answers[key].build and attempt < len(hosts_to_ask[key])
        }
        if monotonic() >= deadline:
            break
        replies = _ask_hosts(asked.values(), lambda host, names: sources[host].in_registry(names))
        for key, (host, image) in asked.items():
            answer = replies.get((host, image), _NO_ANSWER)
            if is_build_of(image, answer.build) or (answer.problem and attempt == 0):
                answers[key] = answer
    return answers


def _ask_hosts(
    wanted: Iterable[tuple[str, str]], call: Callable[[str, list[str]], Mapping[str, Answer]]
) -> dict[tuple[str, str], Answer]:
    """Calls each host once, in parallel. The result leaves out hosts that failed or were late."""
    images: dict[str, set[str]] = defaultdict(set)
    for host, image in wanted:
        images[host].add(image)
    if not images:
        return {}
    threads = ThreadPoolExecutor(_THREADS, "builds")
    calls = {threads.submit(call, host, sorted(names)): host for host, names in images.items()}
    done, _ = wait(calls, LOOKUP_SECONDS + 1)
    threads.shutdown(wait=False, cancel_futures=True)
    return {
        (calls[future], image): answer
        for future in done
        if not isinstance(future.exception(), RuntimeFailure)
        for image, answer in future.result().items()
    }
