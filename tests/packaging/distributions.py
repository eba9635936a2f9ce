"""Builds and installs the package as its users do, away from the checkout and with no network."""

import os
import shutil
import subprocess
import sys

from tests.support.image import ROOT, wheelhouse

PACKAGES = {"serviced_sched": ROOT / "serviced_sched", "serviced_strategies": ROOT / "strategies"}


def run(*command, cwd, status=0):
    """Returns the command's output. Nothing in its environment points to the checkout."""
    inherited = ("PYTHON", "MYPY", "GIT_", "PIP_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_NO_CACHE_DIR": "1"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, f"exit {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def source_files():
    """Each file of the packages, by the name that it has in a wheel."""
    return {
        f"{package}/{path.relative_to(folder)}": path
        for package, folder in PACKAGES.items()
        for path in folder.rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def build_wheel(source, folder):
    """Builds from a source tree or an sdist, with only the declared build tools."""
    pip = (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-deps", "-f", wheelhouse(), "-w", folder, source, cwd=source.parent)
    [wheel] = folder.glob("*.whl")
    return wheel


def build_sdist(source, folder):
    script = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", script, folder, cwd=source)
    [sdist] = folder.glob("*.tar.gz")
    return sdist


def repository_of_tracked_files(folder):
    """Makes a repository of the tracked files as they are now, and returns its URL."""
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    settings = ("user.name=Test", "user.email=test@example.invalid", "commit.gpgSign=false")
    git = ("git", *(word for setting in settings for word in ("-c", setting)))
    run(*git, "init", cwd=folder)
    run(*git, "add", "--all", cwd=folder)
    run(*git, "commit", "--no-verify", "--message", "Tracked files", cwd=folder)
    return f"git+{folder.as_uri()}"


def install(requirement, venv):
    """Installs into a new virtual environment. Returns the folder of its programs."""
    run(sys.executable, "-m", "venv", venv, cwd=venv.parent)
    run(venv / "bin" / "pip", "install", "-f", wheelhouse(), requirement, cwd=venv.parent)
    return venv / "bin"
