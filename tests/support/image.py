"""The real Dockerfile, built with no network on a base made of this machine's Python."""

import hashlib
import io
import re
import secrets
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from docker.errors import NotFound

from serviced_sched.runtime.network.tools import find_tool
from tests.support import programs

ROOT = Path(__file__).parents[2]

_LABEL = "serviced-sched-test.base"
_NOT_SOURCE = (".git", ".venv", ".tools", ".*_cache", ".hypothesis", "*.egg-info", "build", "dist")
# The official images leave out bytecode and the test suite too.
_NOT_IN_BASE = ("__pycache__", "site-packages", "test", "config-*", "idlelib", "_test*", "_tk*")
# What a manylinux wheel may expect of the system, beyond what Python itself links to.
_WHEEL_LIBRARIES = r"lib(?:stdc\+\+|gcc_s|z|pthread|dl|rt|util)\.so\.\d"
_NETWORK_TOOLS = (
    *("ip", "bridge", "nft", "wg", "wireguard-go", "conntrack", "nsenter"),
    *("iptables", "iptables-nft", "iptables-legacy"),
)
_IPTABLES_EXTENSIONS = "libxt_*.so", "libipt_*.so"


@pytest.fixture(scope="session")
def product_image(docker_client, busybox_image, tmp_path_factory):
    """The name of the product's image. It has a volume, so remove containers with `v=True`."""
    context = copy_of_source(tmp_path_factory.mktemp("image") / "context")
    shutil.copytree(wheelhouse(), context / "dist" / "wheelhouse")
    with imported_image(docker_client, _fill_base) as base:
        yield build_image(docker_client, context, BASE=base)


def copy_of_source(folder):
    """Copies the working tree without earlier builds' files, which setuptools would include."""
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(*_NOT_SOURCE, "__pycache__"))


def pyproject():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())


def wheelhouse():
    """Returns a cached folder with all the wheels that are needed to build and run the package."""
    project = pyproject()
    wanted = project["build-system"]["requires"] + project["project"]["dependencies"]
    key = hashlib.sha256(repr((wanted, sysconfig.get_config_var("SOABI"))).encode()).hexdigest()
    folder = programs.TOOLS.parent / f"wheelhouse-{key[:12]}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch, "wheels")
            command = [sys.executable, "-m", "pip", "wheel", "-q", "-w", partial, *wanted]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, f"could not gather wheels:\n{done.stderr}"
            with suppress(OSError):  # another test run got there first
                partial.rename(folder)
    return folder


def build_image(docker_client, context, **arguments):
    """Builds an image and returns its name. It is removed with the imported image that it is on."""
    name = f"serviced-sched-test:{secrets.token_hex(6)}"
    steps = docker_client.api.build(
        str(context), name, buildargs=arguments, network_mode="none", forcerm=True, decode=True
    )
    log = ""
    for step in steps:
        log += step.get("stream", "")
        assert "error" not in step, f"{log}\n{step['error']}"
    return name


@contextmanager
def imported_image(docker_client, fill, *instructions):
    """Yields an image of busybox and what `fill(RootFilesystem)` adds.

    Afterwards it is removed, along with every image that was built on it.
    """
    api, tag = docker_client.api, secrets.token_hex(6)
    with tempfile.NamedTemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            fill(RootFilesystem(archive))
        file.flush()
        paths = "ENV PATH=/usr/local/bin:/bin LD_LIBRARY_PATH=/usr/lib"
        changes = [paths, f"LABEL {_LABEL}={tag}", *instructions]
        api.import_image_from_file(file.name, "serviced-sched-test", tag, changes=changes)
    try:
        yield f"serviced-sched-test:{tag}"
    finally:
        # The label is inherited, so this finds the untagged build stages too.
        while images := api.images(all=True, filters={"label": f"{_LABEL}={tag}"}):
            for leaf in {i["Id"] for i in images} - {i["ParentId"] for i in images}:
                with suppress(NotFound):
                    api.remove_image(leaf, force=True)


class RootFilesystem:
    """An archive that starts out with busybox, and in which root owns everything."""

    def __init__(self, archive):
        self._archive, self._names = archive, set()
        busybox = shutil.which("busybox")
        self.copy(busybox, "/bin/busybox")
        for applet in subprocess.check_output([busybox, "--list"], text=True).split():
            self.link(f"/bin/{applet}", "busybox")
        self.folder("/tmp", 0o1777)
        self.write("/etc/passwd", "root:x:0:0:root:/root:/bin/sh\n")
        self.write("/etc/group", "root:x:0:\n")

    def folder(self, path, mode=0o755):
        self._add(path, mode=mode, type=tarfile.DIRTYPE)

    def link(self, path, target):
        self._add(path, mode=0o777, type=tarfile.SYMTYPE, linkname=target)

    def write(self, path, text, mode=0o644):
        self._add(path, text.encode(), mode=mode)

    def copy(self, source, path, without=()):
        """Copies a file or a tree, following links."""
        source = Path(source)
        if source.is_dir():
            for child in source.iterdir():
                if not any(child.match(pattern) for pattern in without):
                    self.copy(child, f"{path}/{child.name}", without)
        elif source.exists():
            # Bytecode is valid only while its source keeps its time.
            self._add(path, source.read_bytes(), mode=0o755, mtime=int(source.stat().st_mtime))

    def copy_libraries_of(self, *binaries):
        listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
        for name, path in set(re.findall(r"^\t(?:(\S+) => )?(/\S+) \(", listing, re.MULTILINE)):
            # The loader is named by its full path.
            self.copy(path, Path("/usr/lib", name or path))

    def _add(self, path, content=b"", **fields):
        path = Path(path)
        if path in self._names or path == path.parent:
            return
        self.folder(path.parent)
        self._names.add(path)
        entry = tarfile.TarInfo(str(path.relative_to("/")))
        for name, value in (fields | {"size": len(content)}).items():
            setattr(entry, name, value)
        self._archive.addfile(entry, io.BytesIO(content))


def _fill_base(root):
    _add_python(root)
    _add_network_tools(root)
    _add_copying_tools(root)


def _add_copying_tools(root):
    """Adds rsync, which the Dockerfile installs, and the tar and ldd of the official base."""
    tools = {n: shutil.which(n) or programs.missing(n, "make install") for n in ("rsync", "tar")}
    for name, path in tools.items():
        root.copy(path, f"/usr/local/bin/{name}")
    root.copy_libraries_of(*tools.values())
    # The real one is a script for bash, which this base lacks.
    listing = subprocess.check_output(["ldd", tools["rsync"]], text=True)
    (loader,) = re.findall(r"^\t(/\S+) \(", listing, re.MULTILINE)
    root.write("/usr/local/bin/ldd", f'#!/bin/sh\nexec {loader} --list "$1"\n', 0o755)


def _add_network_tools(root):
    """Adds the tools that the Dockerfile installs when it has a network."""
    tools = {
        name: find_tool(name) or programs.missing(name, "make install") for name in _NETWORK_TOOLS
    }
    for name, path in tools.items():
        root.copy(path, f"/usr/local/bin/{name}")
    extensions = [
        path for name in _IPTABLES_EXTENSIONS for path in Path("/usr/lib").glob(f"*/xtables/{name}")
    ]
    for path in *extensions, "/etc/protocols":
        root.copy(path, path)
    root.copy_libraries_of(*tools.values(), *extensions)
    root.link("/var/run", "../run")


def _add_python(root):
    python, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    home = f"/usr/local/{sys.platlibdir}/{stdlib.name}"
    root.copy(python, "/usr/local/bin/python3")
    root.copy(stdlib, home, without=_NOT_IN_BASE)
    root.copy(Path(find_spec("pip").origin).parent, f"{home}/site-packages/pip")
    root.write("/usr/local/bin/pip", '#!/bin/sh\nexec /usr/local/bin/python3 -m pip "$@"\n', 0o755)
    root.link(f"{home}/dist-packages", "site-packages")  # where Debian's Python looks

    known = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    for_wheels = re.findall(rf"=> (\S+/{_WHEEL_LIBRARIES})$", known, re.MULTILINE)
    for library in for_wheels:
        root.copy(library, f"/usr/lib/{Path(library).name}")
    modules = [m for m in stdlib.glob("lib-dynload/*.so") if "tkinter" not in m.name]
    root.copy_libraries_of(python, *modules, *for_wheels)
