"""Debian's Chromium, set up so that it can call only the tests' servers."""

import shlex
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

from serviced_sched.cli.commands.dashboard import format_link
from serviced_sched.client.config import ServerAndToken
from tests.support.programs import missing
from tests.support.stage import TOKEN

WITHOUT_NETLINK = [sys.executable, "-IS", str(Path(__file__).with_name("without_netlink.py"))]
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@contextmanager
def chromium():
    path = shutil.which("chromium") or missing("chromium", "apt-get install chromium")
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        launcher = Path(folder, "chromium")
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join([*WITHOUT_NETLINK, path])} "$@"\n')
        launcher.chmod(0o700)
        yield playwright.chromium.launch(executable_path=launcher, args=_FLAGS)


def link(stage, token=TOKEN):
    return format_link(ServerAndToken(stage.url, token), with_token=True)
