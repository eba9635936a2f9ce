from serviced_sched.formats.native.read import parse_definitions

KEYS = {
    "read_only": True,
    "tmpfs": "/scratch:size=2m",
    "shm_size": "9M",
    "sysctls": {"net.core.somaxconn": 777},
    "ulimits": {"nofile": {"soft": 300, "hard": 400}},
    "extra_hosts": ["db=192.0.2.5"],
    "security_opt": ["no-new-privileges:true"],
}
SHOW = (
    "touch /x 2>/dev/null || echo read-only; "
    "for f in /scratch /dev/shm; do echo $(( $(stat -f -c '%b * %S' $f) >> 20 )); done; "
    "cat /proc/sys/net/core/somaxconn; ulimit -Sn; ulimit -Hn; "
    "grep -w db /etc/hosts; grep NoNewPrivs /proc/self/status"
)


def test_each_tuning_key_is_seen_inside_the_container(in_docker):
    (service,) = parse_definitions({"services": [{"name": "web", "image": "x"} | KEYS]}).services
    shown = in_docker.output_of(SHOW, **{key: getattr(service.task, key) for key in KEYS})
    assert " ".join(shown.split()) == "read-only 2 9 777 300 400 192.0.2.5 db NoNewPrivs: 1"
