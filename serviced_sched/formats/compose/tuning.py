"""The keys that tune or harden a container. What cannot take effect is listed, not refused."""

from pathlib import PurePosixPath

from serviced_sched.formats.compose.keys import ignore
from serviced_sched.formats.compose.mounts import tmpfs_mounts
from serviced_sched.formats.compose.nodes import Node
from serviced_sched.formats.compose.notes import Topic
from serviced_sched.formats.native.privileges import SECURITY_OPTION

TUNING = "shm_size sysctls ulimits extra_hosts security_opt read_only tmpfs"


def tuning_keys(service: Node, files: list[Node]) -> dict[str, object]:
    """`files` are its configs and secrets, which are copied in before it starts."""
    targets = [PurePosixPath(file["target"].text()) for file in files]
    options, mounts = [], []
    for option in service["security_opt"].items():
        if SECURITY_OPTION.fullmatch(option.text().strip()):
            options.append(option)
        else:
            ignore(option, value=option.text())
    for folder, mount in tmpfs_mounts(service).items():
        if any(target.is_relative_to(folder) for target in targets):
            ignore(mount, Topic.COPIED, folder)
        else:
            mounts.append(mount)
    read_only = service["read_only"]
    if read_only.flag() and files:
        ignore(read_only, Topic.COPIED)
    return {
        **{key: service[key] for key in ("shm_size", "sysctls", "ulimits", "extra_hosts")},
        "security_opt": options,
        "tmpfs": mounts,
        "read_only": None if files else read_only,
    }
