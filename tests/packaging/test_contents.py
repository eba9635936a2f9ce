import ast
import re
import sys
import zipfile
from importlib.metadata import packages_distributions

from tests.packaging.distributions import PACKAGES, source_files
from tests.support.image import pyproject


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def project_name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def test_the_wheel_holds_every_source_file_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}

    assert packed == set(source_files()), "pyproject.toml must list each package and data file"
    assert {"serviced_sched/py.typed", "serviced_strategies/py.typed"} <= packed


def test_every_imported_library_is_a_declared_dependency():
    declared = set(map(project_name, pyproject()["project"]["dependencies"]))
    providers = packages_distributions()
    importers = {
        module: name
        for name, path in source_files().items()
        if path.suffix == ".py"
        for module in imported_modules(path)
        if module not in sys.stdlib_module_names and module not in PACKAGES
    }

    undeclared = {
        module: name
        for module, name in importers.items()
        if declared.isdisjoint(map(project_name, providers.get(module, ())))
    }
    assert "kazoo" in importers
    assert not undeclared
