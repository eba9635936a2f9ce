"""Debian's Chromium, kept from calling anything but the servers of the tests."""

import shutil
from contextlib import contextmanager, suppress

from playwright.sync_api import Error, sync_playwright

from serviced_sched.cli.dashboard import link_to
from serviced_sched.client.locating import Target
from tests.support.programs import missing
from tests.support.stage import TOKEN

_NETWORK_CHANGED = "net::ERR_NETWORK_CHANGED"
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@contextmanager
def chromium():
    path = shutil.which("chromium") or missing("chromium", "apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


def go(page, url):
    """Again if Chromium dropped a request, as it does when another test starts a container."""
    dropped = []
    page.on("requestfailed", lambda request: dropped.append(request.failure))
    while True:
        try:
            page.goto(url)
        except Error as error:
            if _NETWORK_CHANGED not in error.message:
                raise
        else:
            if _NETWORK_CHANGED not in dropped:
                return
        with suppress(Error):  # the error page may overtake it
            page.goto("about:blank")
        dropped.clear()


def link(stage, token=TOKEN):
    return link_to(Target(stage.url, token), with_token=True)
