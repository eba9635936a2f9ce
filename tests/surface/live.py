"""The `api` and `store` parts, which share one run of the scenario."""

import json
import re
from base64 import b64decode
from collections import defaultdict
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from serviced_sched.formats.load import load_definitions
from serviced_sched.model.errors import BadInput
from serviced_sched.store.layout import FOLDERS
from tests.surface.cluster import ADMIN_TOKEN, virtual_cluster
from tests.surface.commands import definition_files
from tests.surface.scenario import exchanges, operations

HEADERS = ("content-type", "link", "cache-control", "www-authenticate", "retry-after")
META_RECORDS = ("cluster", "intents", "settings", "verdicts", "restored")
LONGEST_SHOWN = 20_000  # bytes; a longer body or record is shown by its hash


@cache
def _run_scenario():
    with TemporaryDirectory() as folder, virtual_cluster(Path(folder)) as cluster:
        return list(exchanges(cluster)), operations(cluster), dict(cluster.written)


def api_answers():
    """Yields one file for each operation."""
    made, described, _ = _run_scenario()
    succeeded = {(each.method, each.route) for each in made if each.response.is_success}
    assert succeeded == described, f"the scenario must call {sorted(described - succeeded)}"
    files = defaultdict(list)
    for method, route, request, response in made:
        name = "-".join([*re.findall(r"\w+", route.removeprefix("/v1")), method.lower()])
        files[name].append(_exchange_text(request, response))
    for name, texts in files.items():
        yield name, "\n".join(texts)


def _exchange_text(request, response):
    token = request.headers.get("authorization", "nobody").removeprefix("Bearer ")
    caller = "admin" if token == ADMIN_TOKEN else token.partition(".")[0]
    lines = [f"> {request.method} {request.url.raw_path.decode()} as {caller}"]
    if request.content:
        lines.append(f"> {_shown(request.content)}")
    lines.append(f"< {response.status_code}")
    lines += (f"< {name}: {response.headers[name]}" for name in HEADERS if name in response.headers)
    if response.headers["content-type"] == "application/json":
        lines.append(json.dumps(response.json(), indent=1))
    elif response.headers["content-type"] == "application/x-ndjson":
        lines += map(_backup_line, response.text.splitlines())
    else:
        lines.append(response.text)
    return "\n".join(lines) + "\n"


def _backup_line(line):
    """Masks the real time and the checksum over it, and decodes a record's base64."""
    line = re.sub(r'"(taken|sha256)":"[^"]*"', r'"\1":"MASKED"', line)
    return re.sub(r'(?<="data":")[^"]*', lambda data: b64decode(data[0]).decode(), line)


def stored_records():
    """Yields one file for each folder, with the last bytes that were written to each key."""
    _, _, written = _run_scenario()
    files = defaultdict(str)
    for key, data in sorted(written.items()):
        files[key.partition("/")[0]] += f"{key}\n  {_shown(data)}\n"
    missing = {*FOLDERS, "agents", "leader"} - files.keys()
    missing |= {f"meta/{name}" for name in META_RECORDS} - written.keys()
    assert not missing, f"the scenario must store {sorted(missing)}"
    yield from files.items()
    yield "revision-hashes", "".join(_revision_hashes())


def _revision_hashes():
    for path in definition_files():
        try:
            definitions, _ = load_definitions([Path(path)])
        except BadInput:  # the `cli` part records why
            continue
        for service in definitions.services:
            # A Compose file's relative paths become absolute, and so differ between checkouts.
            if str(Path.cwd()) not in repr(service.task):
                yield f"{path} {service.key} {service.revision}\n"


def _shown(data):
    if len(data) > LONGEST_SHOWN:
        return f"{len(data)} bytes with the SHA-256 {sha256(data).hexdigest()}"
    return data.decode(errors="backslashreplace")
