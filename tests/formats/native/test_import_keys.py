import pytest

from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.formats.native.write import definitions_document
from serviced_sched.model.errors import BadInput
from serviced_sched.model.imports import MAX_IMPORTS, Import

EACH = {"service": "zk", "target": 2181, "each": True}


def read(**keys):
    return parse_definitions({"services": [{"name": "web", "image": "web"} | keys]})


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("db:5432", Import("db", 5432, 5432)),
        ("1514:log:514/udp", Import("log", 1514, 514, "udp")),
        ({"service": "db", "target": "1", "address": "pg:2"}, Import("db", 1, 1, address="pg:2")),
        (
            EACH | {"port": "@{index+1}", "instance": 0, "for_instance": 0},
            Import("zk", "@{index+1}", 2181, each=True, instance=0, for_instance=0),
        ),
    ],
)
def test_an_import_is_read_and_written_back(written, meant):
    definitions = read(imports=[written], own_ports=[80, "@{index+81}"])
    task = definitions.services[0].task
    assert (task.imports, task.own_ports) == ((meant,), (80, "@{index+81}"))
    assert parse_definitions(definitions_document(definitions)).services == definitions.services


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"imports": ["db"]}, "write it like db:5432"),
        ({"imports": ["db:0"]}, "from 1 to 65535"),
        ({"imports": ["db:1/sctp"]}, "not one of tcp, udp"),
        ({"imports": ["db:@{index+1}"]}, "add `each: true`"),
        ({"imports": [EACH | {"port": "@{case 0}1@{end}"}]}, "from 1 to 65535"),
        ({"imports": [EACH | {"port": "@{host.name}"}]}, "from 1 to 65535"),
        ({"imports": [EACH | {"address": "zk"}]}, "a host name and a port"),
        ({"imports": [EACH | {"address": "localhost:1"}]}, "a host name and a port"),
        ({"imports": [f"db:{n + 1}" for n in range(MAX_IMPORTS + 1)]}, "more than 1,000"),
        ({"imports": ["db:1"], "network_mode": "host"}, "with network_mode: host"),
        ({"imports": ["db:1"], "image": "", "command": "run"}, "in a plain process"),
        ({"imports": ["db:1"], "secrets": [{"source": "s", "environment": "a.b"}]}, "rename it"),
    ],
)
def test_an_import_that_cannot_work_is_refused(keys, advice):
    with pytest.raises(BadInput) as refusal:
        read(**keys)
    [problem] = refusal.value.problems
    assert advice in problem.message
