CLUSTER = {
    "hosts": [
        {"name": "a", "resources": {"licences": 4, "bandwidth": 1000}},
        {"name": "b"},
        {"name": "c", "resources": {"licences": 3}},
    ],
    "services": [{"name": "cad", "instances": 2, "standby": True, "resources": {"licences": 3}}],
    "placements": [
        {"service": "cad", "index": 0, "host": "a"},
        {"service": "cad", "index": 0, "host": "c", "goal": "standby"},
        {"service": "cad", "index": 1, "host": "b"},
    ],
}


def test_hosts_shows_the_use_even_of_a_resource_that_a_host_no_longer_offers(machine):
    file = machine.write("cluster.json", CLUSTER)
    heading, a, b, _ = machine.run("hosts", "--cluster", file).out.splitlines()
    assert "RESOURCES" in heading
    assert "0/1000 bandwidth, 3/4 licences" in a
    assert "3/0 licences" in b
    assert machine.json("hosts", "--cluster", file)[2]["resources"] == {
        "licences": {"total": 3, "reserved": 0, "held_for_standbys": 3}
    }
