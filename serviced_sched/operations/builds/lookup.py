"""Finding the builds that definitions' tags stand for, before a command is decided.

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
from serviced_sched.operations.builds import choose
from serviced_sched.operations.builds.choose import Evidence
from serviced_sched.operations.builds.record import FoundBuilds
from serviced_sched.runtime.interface import LOOKUP_SECONDS, ImageSource, RuntimeFailure

Answer = TypeVar("Answer")

_REGISTRY_TRIES = 3  # hosts, since one may lack the login
_THREADS = 64
_NO_ANSWER = RegistryAnswer(problem="no host could ask its registry in time")


class ImageQuery(NamedTuple):
    service: Service
    recorded: str
    hosts: Sequence[str]  # the hosts to ask
    is_complete: bool = True  # false if the service has other hosts that are unreachable


def look_up_builds(
    questions: Sequence[ImageQuery], sources: Mapping[str, ImageSource]
) -> FoundBuilds:
    """Raises Blocked if hosts disagree. A host or registry that is silent costs one deadline."""
    wanted = ((host, q.service.task.image) for q in questions for host in q.hosts)
    held = _ask(wanted, lambda host, images: sources[host].on_host(images))
    evidence, askers = {}, {}
    for service, recorded, hosts, is_complete in questions:
        image = service.task.image
        answered = [host for host in hosts if (host, image) in held]
        own = {host: held[host, image] for host in answered if held[host, image]}
        is_complete = is_complete and len(answered) == len(hosts)
        evidence[service.key] = Evidence(service, recorded, own, is_complete)
        # A host that has the image most likely has the login too.
        askers[service.key] = [*own, *(host for host in answered if host not in own)]

    ask_registries = partial(_ask_registries, sources, askers)
    tags = {key: e.service.task.image for key, e in evidence.items() if choose.needs_registry(e)}
    for key, answer in ask_registries(tags).items():
        evidence[key] = replace(evidence[key], registry=answer)
    digests = {key: d for key, e in evidence.items() if (d := choose.doubtful_digest(e))}
    for key, answer in ask_registries(digests).items():
        if not answer.build:  # it was built on the hosts
            evidence[key] = replace(evidence[key], registry=RegistryAnswer())

    choices = {key: choose.choose(each) for key, each in evidence.items()}
    return FoundBuilds(
        {key: choice.names for key, choice in choices.items()},
        [choice.warning for choice in choices.values() if choice.warning],
    )


def _ask_registries(
    sources: Mapping[str, ImageSource],
    askers: Mapping[str, Sequence[str]],
    images: Mapping[str, str],
) -> dict[str, RegistryAnswer]:
    """By service. Hosts take turns, because registries count requests against a rate limit."""
    answers = dict.fromkeys(images, _NO_ANSWER)
    deadline = monotonic() + LOOKUP_SECONDS
    for turn in range(_REGISTRY_TRIES):
        asked = {
            key: (askers[key][turn], image)
            for key, image in images.items()
            if not answers[key].build and turn < len(askers[key])
        }
        if monotonic() >= deadline:
            break
        said = _ask(asked.values(), lambda host, names: sources[host].in_registry(names))
        for key, (host, image) in asked.items():
            answer = said.get((host, image), _NO_ANSWER)
            if is_build_of(image, answer.build) or (answer.problem and turn == 0):
                answers[key] = answer
    return answers


def _ask(
    wanted: Iterable[tuple[str, str]], call: Callable[[str, list[str]], Mapping[str, Answer]]
) -> dict[tuple[str, str], Answer]:
    """One call for each host, all at once. The result lacks the hosts that failed or were late."""
    images: dict[str, set[str]] = defaultdict(set)
    for host, image in wanted:
        images[host].add(image)
    if not images:
        return {}
    threads = ThreadPoolExecutor(_THREADS, "builds")
    calls = {threads.submit(call, host, sorted(own)): host for host, own in images.items()}
    done, _ = wait(calls, LOOKUP_SECONDS + 1)
    threads.shutdown(wait=False, cancel_futures=True)
    return {
        (calls[future], image): answer
        for future in done
        if not isinstance(future.exception(), RuntimeFailure)
        for image, answer in future.result().items()
    }
