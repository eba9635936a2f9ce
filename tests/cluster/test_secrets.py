import base64
import json
from secrets import token_hex

from kazoo.client import KazooClient

from serviced_sched.security.keyring import new_key
from tests.support.local import Machine
from tests.support.waiting import until

SCRIPT = (
    'echo "file $(cat /run/secrets/key) variable $PW"; '
    'echo "$(cat /run/secrets/key)$PW" | tr 0-9a-f g-v; exec sleep 600'
)
DISGUISE = str.maketrans("0123456789abcdef", "ghijklmnopqrstuv")


def znodes(address, root):
    def below(path):
        yield path, client.get(path)[0].decode(errors="replace")
        for child in client.get_children(path):
            yield from below(f"{path}/{child}")

    client = KazooClient(address)
    client.start()
    try:
        return dict(below(root))
    finally:
        client.stop()
        client.close()


def test_a_container_reads_secrets_that_appear_nowhere_else(cluster, service, tmp_path):
    key, password = token_hex(12), token_hex(12)
    (key_file := tmp_path / "secret-key").write_text(new_key())
    options = {"secret_key_file": key_file, "log_level": "debug"}
    front, worker = cluster.join(
        cluster.launch("a", role="scheduler", **options),
        cluster.launch("b", role="worker", **options),
    )
    uses = ["key", {"source": "pw", "environment": "PW"}]
    check = {"test": 'echo "refused $PW"; false', "interval": 0.1, "retries": 1}
    document = {
        "app": "shop",
        "services": [service("web", SCRIPT, secrets=uses, healthcheck=check)],
    }
    outputs = []

    with Machine(tmp_path) as machine:
        machine.env |= {"SERVICED_SCHED_SERVER": front.url, "SERVICED_SCHED_TOKEN": cluster.token}

        def run(*arguments, **options):
            outputs.append(machine.run(*arguments, **options))
            return outputs[-1].out

        run("secret", "set", "shop.key", stdin=key)
        run("secret", "set", "pw", "--app", "shop", stdin=password)
        run("apply", machine.write("shop.json", document))
        until(lambda: "exit code 1: refused ***" in run("ps", "web", "-o", "json"), what="a check")
        disguised = (key + password).translate(DISGUISE)
        until(lambda: disguised in run("logs", "web"), what="the container to read both")
        assert "file *** variable ***\n" in run("logs", "web")
        reports = ("ps", "services", "hosts", "status", "events", "jobs", "secret list")
        for command in (*reports, "plan shop.json", "explain web", "history web"):
            run(*command.split())
            run(*command.split(), "-o", "json")
        run("snapshot")

    stored = znodes(cluster.zookeeper.address, cluster.root)
    assert f"{cluster.root}/secrets/shop.pw" in stored
    everything = json.dumps([stored, outputs, front.log(), worker.log()])
    for value in (key, password, key_file.read_text()):
        assert value not in everything
        assert base64.b64encode(value.encode()).decode() not in everything
