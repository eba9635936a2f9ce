"""Networks, aliases and ingress ports in definition files."""

import pytest

from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.formats.native.write import definitions_document
from serviced_sched.model.errors import BadInput
from serviced_sched.model.network import NetworkUse
from serviced_sched.model.task import Port

SHOP = """
app: shop
networks:
  front:
  back: {internal: true}
  proxy: {external: true}
  metrics: {name: monitoring}
services:
  - {name: web, image: web, networks: [proxy, front, back, metrics]}
  - {name: db, image: db, networks: {back: {aliases: [db.internal]}, default: }}
  - {name: plain, image: plain}
"""


def test_a_service_takes_each_networks_settings_from_the_top_level(read):
    web, db, plain = (service.task.networks for service in read(SHOP).services)
    assert set(web) == {
        NetworkUse("front"),
        NetworkUse("back", internal=True),
        NetworkUse("proxy", shared=True, external=True),
        NetworkUse("monitoring", shared=True),
    }
    assert db == (NetworkUse("back", ("db.internal",), internal=True), NetworkUse("default"))
    assert plain == ()


def test_networks_are_written_back_at_the_top_level(read):
    definitions = read(SHOP)
    document = definitions_document(definitions)
    assert document["networks"] == {
        "back": {"internal": True},
        "front": {},
        "monitoring": {"name": "monitoring"},
        "proxy": {"external": True},
    }
    assert parse_definitions(document).services == definitions.services


def test_different_networks_with_one_name_survive_writing(read):
    definitions = read("""
        services:
          - {app: a, name: web, image: web, networks: {back: {internal: true}}}
          - {app: b, name: web, image: web, networks: {back: {internal: false}, x: {name: back}}}
          - {app: c, name: web, image: web, networks: {default: {internal: true}}}
          - {app: d, name: web, image: web}
    """)
    assert parse_definitions(definitions_document(definitions)).services == definitions.services


def test_neither_order_nor_naming_the_default_network_changes_a_revision(service):
    released = service("image: web, aliases: [www]")
    assert service("image: web, networks: {default: {aliases: [www]}}") == released
    a, b = "a: {internal: true}", "b: {name: b}"
    assert service(f"image: w, networks: {{{a}, {b}}}") == service(
        f"image: w, networks: {{{b}, {a}}}"
    )


def test_a_redefined_default_network_applies_only_to_bridged_containers(read):
    services = read("""
        networks: {default: {internal: true}}
        services:
          - {name: web, image: web}
          - {name: probe, image: probe, network_mode: host}
          - {name: script, command: id}
    """).services
    assert [s.task.networks for s in services] == [(NetworkUse("default", internal=True),), (), ()]


def test_an_ingress_port_and_the_endpoint_mode_are_read(service):
    web = service(
        "image: web, endpoint_mode: dnsrr, ports: [{target: 80, published: 81, mode: ingress}, 9:9]"
    )
    assert web.task.ports == (Port(80, 81, ingress=True), Port(9, 9))
    assert web.endpoint_mode == "dnsrr"


INGRESS = "ports: [{target: 80, published: 80, mode: ingress}]"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("image: a, networks: [bakc]", "not in the top-level `networks`; did you mean back?"),
        ("image: a, networks: back", "must be a list or a map of names"),
        ("image: a, networks: {back: {alias: [a]}}", "did you mean aliases?"),
        ("image: a, networks: ['a b']", "is not a valid name"),
        (f"image: a, networks: {list(range(101))}", "are more than 100"),
        ("image: a, networks: {host: {external: true}}", "write `network_mode: host`"),
        ("image: a, networks: [back], network_mode: host", "cannot be set with network_mode"),
        ("image: a, networks: [default], network_mode: none", "cannot be set with network_mode"),
        ("command: id, networks: [back]", "cannot take effect in a plain process"),
        ("image: a, aliases: [a..b]", "is not a valid alias"),
        ("image: a, aliases: [db.blog.Serviced.Internal]", "outside serviced.internal"),
        ("image: a, endpoint_mode: dns", "is not one of vip, dnsrr"),
        ("image: a, ports: [{target: 80, mode: ingress}]", "give it as `published`"),
        (
            "image: a, ports: [{target: 80, published: 80, host_ip: 127.0.0.1, mode: ingress}]",
            "remove `host_ip` or `mode`",
        ),
        (f"image: a, network_mode: host, {INGRESS}", "remove mode: ingress"),
        (f"command: id, {INGRESS}", "remove mode: ingress"),
    ],
)
def test_a_mistake_is_refused_with_its_line(problems, keys, message):
    (problem,) = problems(f"networks: {{back: }}\nservices: [{{name: web, {keys}}}]")
    assert problem.startswith("shop.yaml:2: services[0].")
    assert message in problem


def test_no_document_can_choose_a_containers_address():
    web = {"name": "web", "image": "web", "attachment": {"address": "10.192.32.2", "mtu": 1400}}
    with pytest.raises(BadInput, match="attachment: unknown key"):
        parse_definitions({"services": [web]})


def test_only_a_snapshot_may_set_a_networks_owner(read, write):
    text = """
        hosts: [{name: a}]
        services:
          - name: web
            image: web
            networks: {edge: {name: proxy_default, external: true, owner: proxy}}
    """
    (stored,) = load_snapshot(write(text))[0].services["default.web"].task.networks
    (asked,) = read(text).services[0].task.networks
    assert (stored.id("default"), asked.id("default")) == ("proxy.default", "@proxy_default")
