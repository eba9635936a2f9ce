import pytest

from serviced_sched.formats.native.write import definitions_document, to_yaml
from serviced_sched.model.autoscale import Autoscale

BOUND = "image: web, max_instances: 9"
CPU = f"{BOUND}, autoscale: {{cpu: 70%}}"
OWN_DATA = "volumes: [{source: data, target: /data, per_instance: true}]"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("cpu: 70%", Autoscale("70%")),
        ("cpu: 0.5, memory: 080 %", Autoscale(500, "80%")),
        ("cpu: 12000m, memory: 1G", Autoscale(12000, 1024**3)),
        ("query: 'sum(up)', per_instance: 0.00001", Autoscale(query="sum(up)", per_instance=1e-5)),
        ("cpu: 150%, warmup: 0, down_after: 1h", Autoscale("150%", warmup=0, down_after=3600)),
    ],
)
def test_a_policy_is_read_and_written_back(read, keys, expected):
    keys = f"{BOUND}, memory: 2G, autoscale: {{{keys}}}"
    defined = read(f"services: [{{name: web, {keys}}}]")
    assert defined.services[0].autoscale == expected
    assert read(to_yaml(definitions_document(defined))).services == defined.services


@pytest.mark.parametrize(
    ("keys", "path", "fix"),
    [
        ("autoscale: {cpu: 70%}", "", "add `max_instances`"),
        ("instances: per-host, autoscale: {cpu: 70%}", "", "per-host"),
        ("batch: 3, autoscale: {cpu: 70%}", "", "work that ends"),
        ("schedule: '0 3 * * *', autoscale: {cpu: 70%}", "", "work that ends"),
        (f"{CPU}, one_shot: true", "", "work that ends"),
        (f"{CPU}, change_options: [restartAllOnInstanceChanged]", "", "would restart all"),
        (f"{CPU}, {OWN_DATA}", "", "disposable_data"),
        (f"{CPU}, cpu: 2, limits: {{cpu: 1}}", ".cpu", "no instance could exceed it"),
        (f"{BOUND}, limits: {{memory: 1G}}, autoscale: {{memory: 100%}}", ".memory", "lower it"),
        (f"{BOUND}, autoscale: {{memory: 70%}}", ".memory", "give a size like 512M"),
        (f"{BOUND}, autoscale: {{memory: 70}}", ".memory", "like 70% or 512M"),
        (f"{BOUND}, autoscale: {{cpu: 70}}", ".cpu", "write 70% for a percentage"),
        (f"{BOUND}, autoscale: {{cpu: 0%}}", ".cpu", "from 1% to 999%"),
        (f"{BOUND}, autoscale: {{cpu: .nan}}", ".cpu", "not a number of cores"),
        (f"{BOUND}, autoscale: {{}}", "", "like {cpu: 70%}"),
        (f"{BOUND}, autoscale: true", "", "must be a map"),
        (f"{BOUND}, autoscale: {{query: up}}", "", "give `per_instance`"),
        (f"{BOUND}, autoscale: {{cpu: 1, per_instance: 5}}", "", "needs a `query`"),
        (f"{BOUND}, autoscale: {{query: {'u' * 2001}}}", ".query", "2000 characters"),
        (f"{BOUND}, autoscale: {{cpu: 1, down_after: 1s}}", "", "at least 10s"),
        (f"{BOUND}, autoscale: {{cpu: 1, url: 'http://a'}}", ".url", "unknown key"),
    ],
    ids=lambda value: value[-40:],
)
def test_what_cannot_be_autoscaled_is_refused_with_the_fix(problems, keys, path, fix):
    [problem] = problems(f"services: [{{name: web, {keys}}}]")
    assert problem.startswith(f"shop.yaml:1: services[0].autoscale{path}: ")
    assert fix in problem


@pytest.mark.parametrize("data", [f"{OWN_DATA}, disposable_data: true", "volumes: ['data:/data']"])
def test_shared_or_disposable_data_is_no_obstacle(service, data):
    assert service(f"{CPU}, {data}").autoscale
