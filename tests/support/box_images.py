"""Small busybox images, as one archive for `docker load`. Each has the same id on every host.

| Image                 | What it has                                        |
|-----------------------|----------------------------------------------------|
| `box:1`, `box:latest` | `/version` holds 1                                 |
| `box:2`               | `/version` holds 2                                 |
| `box:volume`          | `VOLUME /data`                                     |
| `box:check`           | a `HEALTHCHECK` that passes once /tmp/ready exists |

Their default command serves /www on port 8080.
"""

import hashlib
import io
import json
import platform
import tarfile
from functools import cache

from tests.support.containers import busybox_filesystem

_DEFAULTS = {"Env": ["PATH=/bin"], "Cmd": ["httpd", "-f", "-p", "8080", "-h", "/www"]}
_CHECK = {"Test": ["CMD-SHELL", "test -f /tmp/ready"], "Interval": 10**9, "Retries": 60}
_IMAGES = [
    (["box:1", "box:latest"], 1, {}),
    (["box:2"], 2, {}),
    (["box:volume"], 1, {"Volumes": {"/data": {}}}),
    (["box:check"], 1, {"Healthcheck": _CHECK}),
]
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


@cache
def box_images(architecture=None):
    files, manifest, busybox = {}, [], busybox_filesystem()

    def add(content):
        digest = hashlib.sha256(content).hexdigest()
        files[digest] = content
        return digest

    for tags, version, settings in _IMAGES:
        layers = [add(busybox), add(_tar({"version": b"%d\n" % version}))]
        config = {
            "architecture": architecture or _ARCHITECTURES[platform.machine()],
            "os": "linux",
            "created": "2025-01-01T00:00:00Z",
            "config": _DEFAULTS | settings,
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{layer}" for layer in layers]},
        }
        manifest.append(
            {"Config": add(json.dumps(config).encode()), "RepoTags": tags, "Layers": layers}
        )
    return _tar(files | {"manifest.json": json.dumps(manifest).encode()})


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
