"""Counts how many containers answer requests, to check availability during a change."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from tests.support.docker_view import page_at
from tests.support.waiting import until

# A server that starts answering after a second and stops at once, so an early step shows.
SERVER = (
    "trap exit TERM; echo $VERSION > /www/index.html; sleep 1; "
    "[ $VERSION != broken ] || exit 3; httpd -p 8080 -h /www; sleep 600 & wait"
)
# Without the start period, a start that took three seconds would count as a failed move.
HEALTHCHECK = {"http": 8080, "interval": "1s", "start_period": "1m"}


def answers(cluster, app):
    """Returns the pages of the containers that answer.

    It asks the oldest first, and then any that started meanwhile, so a handover during a round is
    not counted as a gap.
    """
    pages = {}
    while new := [c for c in cluster.docker.running(app) if c not in pages]:
        for each in sorted(new, key=lambda each: each.started_at):
            pages[each] = page_at(*each.ports[0]) if each.ports else None
    return [page.strip() for page in pages.values() if page]


@contextmanager
def polled(cluster, app):
    """Yields a list to which each round of polling adds how many containers answered."""
    counts, finished = [], Event()

    def poll():
        while not finished.wait(0.02):
            counts.append(len(answers(cluster, app)))

    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(poll)
        try:
            until(lambda: counts or client.done(), what="the first round")
            yield counts
        finally:
            finished.set()
            client.result()
