"""A client that counts the containers that answer it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from tests.support.docker_view import page_at
from tests.support.waiting import until

# Deaf for its first second and at once when stopped, so that a step taken too early is seen.
SERVER = (
    "trap exit TERM; echo $VERSION > /www/index.html; sleep 1; "
    "[ $VERSION != broken ] || exit 3; httpd -p 8080 -h /www; sleep 600 & wait"
)
# Without the start period, a start that took three seconds would count as a failed move.
HEALTHCHECK = {"http": 8080, "interval": "1s", "start_period": "1m"}


def answers(cluster, app):
    """Oldest first, then any that began meanwhile, so a handover within a round is no gap."""
    pages = {}
    while new := [c for c in cluster.docker.running(app) if c not in pages]:
        for each in sorted(new, key=lambda each: each.started_at):
            pages[each] = page_at(*each.ports[0]) if each.ports else None
    return [page.strip() for page in pages.values() if page]


@contextmanager
def polled(cluster, app):
    """A list that grows by how many answered in each round."""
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
