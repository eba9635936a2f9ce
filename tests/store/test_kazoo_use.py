"""Only `store/zookeeper/protocol.py` may use what kazoo does not document."""

import ast
from pathlib import Path

import pytest

import serviced_sched

SOURCE = Path(serviced_sched.__file__).parent
ZOOKEEPER = SOURCE / "store" / "zookeeper"
PROTOCOL = ZOOKEEPER / "protocol.py"

PUBLIC_MODULES = {"kazoo.exceptions", "kazoo.retry", "kazoo.security"}
PUBLIC_NAMES = {
    "kazoo.client.KazooClient",
    "kazoo.handlers.threading.KazooTimeoutError",
    "kazoo.protocol.states.KazooState",
}
PRIVATE_NAMES = {"kazoo.exceptions.EXCEPTIONS"}
NAMED_TUPLE_METHODS = {"_asdict", "_replace"}


def kazoo_imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name for name in names if name.partition(".")[0] == "kazoo")


def private_uses(source):
    """Returns undocumented imports from kazoo, and private attributes of any other object."""
    tree, found = ast.parse(source), set()
    for name in kazoo_imports(tree):
        module, _, last = name.rpartition(".")
        is_public = name in PUBLIC_NAMES or (module in PUBLIC_MODULES and not last.startswith("_"))
        if name in PRIVATE_NAMES or not is_public:
            found.add(name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            is_private = node.attr.startswith("_") and not node.attr.endswith("__")
            if is_private and node.attr not in NAMED_TUPLE_METHODS:
                found.add(node.attr)
    return found


@pytest.mark.parametrize(
    "path", sorted(set(ZOOKEEPER.glob("*.py")) - {PROTOCOL}), ids=lambda p: p.name
)
def test_other_modules_use_only_kazoos_public_parts(path):
    assert private_uses(path.read_text()) == set()


def test_the_check_finds_the_private_parts_that_the_protocol_uses():
    assert private_uses(PROTOCOL.read_text()) >= {"_call", "kazoo.protocol.serialization.Connect"}


def test_nothing_outside_the_zookeeper_store_touches_kazoo():
    for path in SOURCE.rglob("*.py"):
        if path.parent != ZOOKEEPER and "kazoo" in (source := path.read_text()):
            tree = ast.parse(source)
            attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
            assert (list(kazoo_imports(tree)), "kazoo" in attributes) == ([], False), path
