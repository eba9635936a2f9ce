"""Times starting real containers through a real agent, and with the docker SDK alone.

Both start the same command in the same image, as many at once as a worker does. The product's
clock runs from the apply until the API lists every instance as running. With those running it also
times `serviced-sched ps`, as a whole process. It prints one line of JSON.

Without --image it imports this machine's static busybox, so it needs no registry.
"""

import argparse
import io
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import docker
from docker.errors import APIError
from docker.utils import kwargs_from_env

from serviced_sched.agent.worker.executor import STARTS_AT_ONCE
from serviced_sched.client import Client

COMMAND = ["sleep", "3600"]
_PROGRAM = [sys.executable, "-m", "serviced_sched"]
_POLL = 0.1
_TIMEOUT = 900.0


class Product(NamedTuple):
    running: float
    ready: float
    ps: float


@contextmanager
def imported_busybox(api: docker.APIClient) -> Iterator[str]:
    busybox = shutil.which("busybox")
    if not busybox or subprocess.run(["ldd", busybox], capture_output=True).returncode == 0:
        sys.exit("install a static busybox (busybox-static), or pass --image")
    files = io.BytesIO()
    with tarfile.open(fileobj=files, mode="w", dereference=True) as archive:
        archive.add(busybox, f"bin/{COMMAND[0]}")
    repository, tag = "serviced-sched-benchmark", secrets.token_hex(6)
    api.import_image_from_data(files.getvalue(), repository, tag, changes=["ENV PATH=/bin"])
    try:
        yield f"{repository}:{tag}"
    finally:
        api.remove_image(f"{repository}:{tag}", force=True)


def remove_labelled(api: docker.APIClient, label: str) -> None:
    listed = api.containers(all=True, filters={"label": label})
    with ThreadPoolExecutor(STARTS_AT_ONCE) as pool:
        list(pool.map(lambda each: api.remove_container(each["Id"], force=True), listed))
    for network in api.networks(filters={"label": label}):
        try:
            api.remove_network(network["Id"])
        except APIError as error:  # Docker can miscount when many leave at once
            print(f"left a network behind: {error.explanation}", file=sys.stderr)


def check_running(api: docker.APIClient, label: str, count: int) -> None:
    found = len(api.containers(filters={"label": label, "status": "running"}))
    if found != count:
        sys.exit(f"Docker runs {found} containers, and not {count}")


def time_sdk(api: docker.APIClient, image: str, count: int) -> float:
    name, run = "serviced-sched-benchmark", secrets.token_hex(6)

    def start(_: int) -> None:
        api.start(api.create_container(image, COMMAND, labels={name: run})["Id"])

    try:
        began = time.monotonic()
        with ThreadPoolExecutor(STARTS_AT_ONCE) as pool:
            list(pool.map(start, range(count)))
        seconds = time.monotonic() - began
        check_running(api, f"{name}={run}", count)
        return seconds
    finally:
        remove_labelled(api, f"{name}={run}")


def wait_until(holds: Callable[[], bool], what: str) -> float:
    deadline = time.monotonic() + _TIMEOUT
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting for {what}")
        time.sleep(_POLL)
    return time.monotonic()


@contextmanager
def one_host(api: docker.APIClient) -> Iterator[tuple[Client, dict[str, str], str]]:
    """Starts a cluster. Yields its client, its commands' environment and its containers' label."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        env = {k: v for k, v in os.environ.items() if not k.startswith("SERVICED_SCHED_")}
        env |= {"XDG_STATE_HOME": folder, "XDG_DATA_HOME": folder}
        leftovers = stack.enter_context(ExitStack())  # only once the agent has gone
        up = subprocess.Popen(
            [*_PROGRAM, "up", "--hosts", "1"], env=env, cwd=folder, stdout=subprocess.DEVNULL
        )
        stack.enter_context(up)
        stack.callback(up.send_signal, signal.SIGTERM)
        address = Path(folder, "serviced-sched", "up.json")
        wait_until(lambda: up.poll() is not None or _is_written(address), "the agent")
        if up.returncode is not None:
            sys.exit("the agent did not start")
        saved = json.loads(address.read_bytes())
        env |= {"SERVICED_SCHED_SERVER": saved["server"], "SERVICED_SCHED_TOKEN": saved["token"]}
        client = stack.enter_context(Client(saved["server"], saved["token"]))
        wait_until(lambda: bool(client.status()["leader"] and client.hosts()), "a leader")
        label = f"serviced-sched.cluster={client.status()['cluster']}"
        leftovers.callback(remove_labelled, api, label)
        yield client, env, label


def _is_written(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def time_product(api: docker.APIClient, image: str, count: int, ps_runs: int) -> Product:
    service = {"name": "idle", "image": image, "command": COMMAND, "instances": count}
    with one_host(api) as (client, env, label):

        def all_run() -> bool:
            if failed := client.instances(state=("failed", "restarting"), limit=1):
                sys.exit(f"an instance failed: {failed[0]['reason']}")
            return bool(client.status()["instances"] == {"running": count})

        began = time.monotonic()
        client.apply({"services": [service | {"stop_grace_period": 0}]})
        running = wait_until(all_run, "the containers")
        ready = wait_until(lambda: client.services()[0]["settled"], "readiness")
        check_running(api, label, count)
        ps = median(time_ps(env, count) for _ in range(ps_runs))
        return Product(running - began, ready - began, ps)


def time_ps(env: dict[str, str], count: int) -> float:
    began = time.monotonic()
    table = subprocess.check_output([*_PROGRAM, "ps"], env=env, text=True)
    seconds = time.monotonic() - began
    if table.count(" running ") != count:
        sys.exit(f"ps does not show {count} running instances:\n{table}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--containers", type=int, default=100)
    parser.add_argument("--image", help="an image that Docker has already, with `sleep` in it")
    parser.add_argument("--runs", type=int, default=1, help="runs of each side; gives medians")
    parser.add_argument("--ps-runs", type=int, default=9)
    options = parser.parse_args()
    if min(options.containers, options.runs, options.ps_runs) < 1:
        parser.error("every count must be at least 1")
    with ExitStack() as stack:
        api = stack.enter_context(closing(docker.APIClient(**kwargs_from_env())))
        image = options.image or stack.enter_context(imported_busybox(api))
        time_sdk(api, image, 1)  # or whichever side is first would pay for cold caches
        alone, through = [], []
        for _ in range(options.runs):
            alone.append(time_sdk(api, image, options.containers))
            through.append(time_product(api, image, options.containers, options.ps_runs))
    product = Product(*map(median, zip(*through, strict=True)))
    figures = {
        "sdk_seconds": median(alone),
        "apply_to_running_seconds": product.running,
        "apply_to_ready_seconds": product.ready,
        "ratio": product.running / median(alone),
        "ps_seconds": product.ps,
    }
    counts = {"containers": options.containers, "at_once": STARTS_AT_ONCE, "runs": options.runs}
    print(json.dumps(counts | {name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
