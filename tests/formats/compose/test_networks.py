"""Networks, names and ports of Compose files and Swarm stacks."""

import pytest

from serviced_sched.model.network import NetworkUse
from serviced_sched.model.task import Port


def test_networks_separate_services_and_internal_blocks_outside_traffic(shop):
    text = """
        services:
          front: {image: box, networks: [front]}
          db: {image: box, networks: [back], expose: [80]}
        networks: {front: {}, back: {internal: true}}
    """
    shop.write({"compose.yaml": text})
    front, db = (service.task.group("shop", service.name) for service in shop.load().values())
    assert (front.networks, front.internal) == (("shop.front",), False)
    assert (db.networks, db.internal) == (("shop.back",), True)
    assert shop.warning == ""


def test_dotted_names_are_kept_as_aliases(shop):
    text = """
        services:
          search.node: {image: search}
          chat:
            image: chat
            container_name: chat.1
            networks: {default: {aliases: [chat.internal]}}
          client: {image: client, links: ["search.node:es.local"]}
    """
    shop.write({"compose.yaml": text})
    services = shop.load()
    assert services["search-node"].task.aliases == ("es.local", "search.node")
    assert services["chat"].task.aliases == ("chat.1", "chat.internal")
    assert services["chat"].task.networks == ()
    assert "no effect" not in shop.warning


def test_an_alias_applies_on_its_network_unless_a_service_there_has_that_name(shop):
    text = """
        services:
          db: {image: db, networks: [a]}
          other: {image: db, container_name: pg, networks: {a: {aliases: [db]}, b: {aliases: [db]}}}
        networks: {a: , b: }
    """
    shop.write({"compose.yaml": text})
    task = shop.load()["other"].task
    assert (task.aliases, task.networks) == (("pg",), (NetworkUse("a"), NetworkUse("b", ("db",))))
    assert "db (use other)" in shop.warning


@pytest.mark.parametrize(
    ("declared", "use"),
    [
        ("{driver: overlay, attachable: true, driver_opts: {encrypted: ''}}", NetworkUse("net")),
        ("{driver: bridge, ipam: {driver: default}, enable_ipv6: false}", NetworkUse("net")),
        ("{name: '', external: false}", NetworkUse("net")),
        ("{name: edge, internal: true}", NetworkUse("edge", internal=True, shared=True)),
        ("{external: true}", NetworkUse("net", shared=True, external=True)),
        ("{external: true, name: edge}", NetworkUse("edge", shared=True, external=True)),
        ("{external: {name: edge}}", NetworkUse("edge", shared=True, external=True)),
    ],
)
def test_a_declaration_is_honoured_without_a_warning(shop, declared, use):
    assert shop.web("networks: [net]", f"networks: {{net: {declared}}}").task.networks == (use,)
    assert shop.warning == ""


def test_the_default_network_may_be_redefined(shop):
    web = shop.web("", "networks: {default: {external: true, name: edge}}")
    assert [use.id("shop") for use in web.task.networks] == ["@edge"]
    assert shop.web("", "networks: {default: {internal: true}}").task.group("shop", "web").internal
    assert shop.web("networks: [default]", "networks: {default: {driver: overlay}}") == shop.web("")


def test_a_stack_joins_the_hosts_network_by_its_name(shop):
    keys = "deploy: {}\nports: [80:80]\nnetworks: [outside]"
    task = shop.web(keys, "networks: {outside: {external: true, name: host}}").task
    assert (task.network_mode, task.networks, task.ports) == ("host", (), (Port(80, 80),))


def test_fixed_addresses_are_accepted_with_a_warning(shop):
    declared = "networks: {net: {enable_ipv6: true, ipam: {config: [{subnet: 172.20.0.0/24}]}}}"
    web = shop.web("networks: {net: {ipv4_address: 172.20.0.2}}", declared)
    assert web.task.networks == (NetworkUse("net"),)
    assert shop.warning.endswith(
        "reach a service by its name: networks.ipam (net), networks.enable_ipv6 (net), "
        "networks.net.ipv4_address (web)"
    )


def test_an_unused_network_is_not_checked(shop):
    assert shop.web("", "networks: {lan: {driver: macvlan}}") == shop.web("")


def bridge_option(name, value):
    return f"{{driver_opts: {{com.docker.network.bridge.{name}: {value}}}}}"


@pytest.mark.parametrize(
    ("keys", "declared", "message"),
    [
        ("networks: [nett]", "{}", "4: services.web.networks[0]: 'nett' is not in the top-level"),
        ("networks: [net]\nnetwork_mode: host", "{}", "cannot be set with network_mode: host"),
        ("networks: [net, default]", "{external: {name: host}}", "can be on no other"),
        ("networks: [net]", "{driver: macvlan}", "5: networks.net.driver: 'macvlan' is not"),
        ("networks: [net]", "{driver: host}", "`network_mode: host` instead"),
        ("networks: [net]", "{driver: weave}", "every network here spans the hosts"),
        ("networks: [net]", "{internl: true}", "did you mean internal?"),
        ("networks: [net]", "{internal: maybe}", "5: networks.net.internal: 'maybe' is neither"),
        ("networks: [net]", "{name: a, external: {name: b}}", "keep one of them"),
        ("networks: [net]", bridge_option("enable_icc", "false"), "a network of its own"),
        ("networks: [net]", bridge_option("enable_ip_masquerade", 0), "`internal: true`"),
        ("networks: [net]", bridge_option("host_binding_ipv4", "127.0.0.1"), "each port"),
        ("x-serviced-sched: {networks: [net]}", "{}", "is set by the Compose file itself"),
    ],
)
def test_an_unsupported_network_setting_is_refused_with_the_fix(shop, keys, declared, message):
    shop.write_web(keys, f"networks: {{net: {declared}}}")
    assert message in shop.refusal()


@pytest.mark.parametrize(
    ("keys", "port"),
    [
        ("ports: [81:80]\ndeploy: {replicas: 3}", Port(80, 81, ingress=True)),
        ("ports: [81:80/udp]\ndeploy: {}", Port(80, 81, "udp", ingress=True)),
        ("ports: [{target: 80, published: 81, mode: ingress}]", Port(80, 81, ingress=True)),
        ("ports: [81:80]", Port(80, 81)),
        ("ports: [{target: 80, published: 81, mode: host}]\ndeploy: {}", Port(80, 81)),
        ("ports: [127.0.0.1:81:80]\ndeploy: {}", Port(80, 81, host_ip="127.0.0.1")),
        ("ports: [80]\ndeploy: {}", Port(80)),
        ("ports: ['0:80']\ndeploy: {}", Port(80)),
        ("ports: [81:80]\ndeploy: {}\nnetwork_mode: host", Port(80, 80)),
        ("ports: [80:80]\ndeploy: {}\nx-serviced-sched: {network_mode: host}", Port(80, 80)),
    ],
)
def test_which_ports_answer_on_every_host(shop, keys, port):
    assert shop.web(keys).task.ports == (port,)
    assert shop.warning == ""


@pytest.mark.parametrize("keys", ["", ", published: 81, host_ip: 127.0.0.1"])
def test_ingress_mode_is_ignored_for_a_random_port_or_one_with_an_address(shop, keys):
    (port,) = shop.web(f"ports: [{{target: 80, mode: ingress{keys}}}]").task.ports
    assert not port.ingress
    assert "ports.mode: ingress (web)" in shop.warning
