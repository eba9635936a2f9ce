import json
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.programs import program

ALERTS = Path(__file__).parents[2] / "deploy" / "prometheus" / "alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]

# A healthy cluster, sampled each minute for an hour.
HEALTHY = {
    "leader{}": "1+0x60",
    'agents{role="scheduler"}': "2+0x60",
    "zookeeper_failures_survived{}": "1+0x45 0 0 1+0x12",
    "leader_terms_total{}": "1+0x60",
    'hosts{state="ready"}': "3+0x60",
    'hosts{state="lost"}': "0+0x60",
    'hosts{state="cordoned"}': "1+0x60",
    'hosts{state="draining"}': "1+0x60",
    'hosts{state="avoided"}': "0+0x45 1 0+0x13",
    "braked_hosts{}": "0+0x49 3 0+0x9",
    "store_restored{}": "0+0x60",
    'redundant{by="host"}': "1+0x45 0 1+0x13",
    'jobs{state="running"}': "1+0x60",
    'jobs{state="stalled"}': "0+0x45 1+0x14",
    'last_run_failed{app="a",service="s"}': "1+0x20 0+0x39",
    'last_run_skipped{app="a",service="s"}': "0+0x30 1+0x29",
    "pending_age_seconds{}": "30+0x60",
    'instance_failures_total{cause="exit"}': "0+0x40 1+0x19",
    "instances_unhealthy{}": "0+0x60",
    'memory_reserved_bytes{pool="p"}': "80+0x60",
    'memory_capacity_bytes{pool="p"}': "100+0x60",
    'cpu_reserved_cores{pool="p"}': "1+0x60",
    'cpu_capacity_cores{pool="p"}': "10+0x60",
    'commit_seconds_bucket{le="1"}': "0+10x60",
    'commit_seconds_bucket{le="5"}': "0+10x60",
    'commit_seconds_bucket{le="+Inf"}': "0+10x60",
    "corrupt_records{}": "0+0x60",
    "lost_images{}": "0+0x60",
    "certificate_life_seconds{}": "9000+0x60",
    "certificate_expiry_seconds{}": "9000-60x50 9000-60x9",
}
FAULTS = [
    ("NoLeader", "leader{}", "0+0x60"),
    ("NoLeader", "leader{}", "1+0x20"),
    ("NoStandby", 'agents{role="scheduler"}', "1+0x60"),
    ("ZooKeeperAtRisk", "zookeeper_failures_survived{}", "0+0x60"),
    ("LeaderFlapping", "leader_terms_total{}", "0+1x60"),
    ("HostsDown", 'hosts{state="lost"}', "1+0x60"),
    ("HostsDown", 'hosts{state="degraded"}', "1+0x60"),
    ("HostsDown", 'hosts{state="unreachable"}', "1+0x60"),
    ("BrakeOn", "braked_hosts{}", "3+0x60"),
    ("StoreRestored", "store_restored{}", "0+0x49 1+0x10"),
    ("NotRedundant", 'redundant{by="host"}', "0+0x60"),
    ("HostsAvoided", 'hosts{state="avoided"}', "1+0x40 0 0 1+0x6 0 1+0x9"),
    ("HostsShort", 'short_hosts{resource="disk"}', "1+0x60"),
    ("RunFailed", 'last_run_failed{app="a",service="s"}', "0+0x49 1+0x10"),
    ("RunsSkipped", 'last_run_skipped{app="a",service="s"}', "1+0x60"),
    ("JobStalled", 'jobs{state="stalled"}', "1+0x60"),
    ("InstancesPending", "pending_age_seconds{}", "0+60x60"),
    ("AutoscaleBlocked", 'autoscaled_services{state="no-room"}', "1+0x60"),
    ("InstancesFailing", 'instance_failures_total{cause="exit"}', "0+0.2x60"),
    ("InstancesExited", 'instances{state="exited"}', "1+0x60"),
    ("InstancesUnhealthy", "instances_unhealthy{}", "1+0x60"),
    ("PoolNearlyFull", 'memory_reserved_bytes{pool="p"}', "95+0x60"),
    ("PoolNearlyFull", 'cpu_reserved_cores{pool="p"}', "10+0x60"),
    ("CertificateNotRenewed", "certificate_expiry_seconds{}", "6000-60x60"),
    ("SlowCommits", 'commit_seconds_bucket{le="1"}', "0+5x60"),
    ("LostImages", "lost_images{}", "1+0x60"),
    ("CorruptRecords", "corrupt_records{}", "1+0x60"),
]


def promtool(*arguments):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_are_valid_and_each_has_a_case():
    promtool("check", "rules", "--lint-fatal", ALERTS)
    assert {rule["alert"] for rule in RULES} == {f"ServicedSched{name}" for name, _, _ in FAULTS}


@pytest.mark.parametrize(("alert", "series", "values"), [(None, "leader{}", "1+0x60"), *FAULTS])
def test_each_fault_fires_its_own_alert_and_no_other(tmp_path, alert, series, values):
    firing = [{"labels": f'{{alertname="ServicedSched{alert}"}}', "value": 1}] if alert else []
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f"serviced_sched_{name}", "values": samples}
            for name, samples in (HEALTHY | {series: values}).items()
        ],
        "promql_expr_test": [
            {
                "expr": 'max by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "50m",
                "exp_samples": firing,
            }
        ],
    }
    (tmp_path / "case.json").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "case.json")
