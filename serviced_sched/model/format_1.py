"""What agents of version 0.1.0 understand of the records that commands store.

The tables describe a release, so they never change. Anything that they lack is new, and an old
agent would drop it or fail to read it.
"""

from collections.abc import Iterator

from msgspec import Struct

from serviced_sched.model.value import defaults_of

FIELDS = {
    name: frozenset(fields.split())
    for name, fields in {
        "Affinity": "service tag per soft",
        "ConfigFile": "target content mode uid gid",
        "Cordon": "host since removed",
        "Datastore": "name path size shared hosts labels",
        "Dependency": "job states",
        "Device": "id kind model path",
        "DeviceRequest": "kind count share models",
        "Filter": "id action when limit priority reason watermark",
        "Grant": "app pools hosts datastores privileges quota",
        "HealthCheck": "test http tcp interval timeout retries start_period",
        "HostDevice": "source target permissions",
        "HttpCheck": "port path",
        "Job": """kind id submitted reason cancelled by priority after moves host ignore_soft pool
            max_moves consolidate planned service revision restarts previous""",
        "Limits": "cpu memory pids",
        "Move": "service index source serial target",
        "Pool": """name strategy grace cpu_overcommit memory_overcommit strategy_options labels
            max_instances_per_host min_size max_size default_size considered_per_cycle
            placed_per_cycle starting_per_host redundancy failure_domains make_room preempt""",
        "Port": "target published protocol host_ip",
        "Proposal": "suggestions expires",
        "Quota": "cpu memory instances",
        "RestartPolicy": "condition delay max_attempts window",
        "Schedule": """name action app services instances at cron timezone by handled outcome
            message""",
        "SealedSecret": "app name ciphertext key_id created updated",
        "SecretUse": "source target environment mode uid gid",
        "Service": """name app task revision instances min_instances max_instances cpu memory
            strategy pool host oversubscribe priority disposable_data strategy_options requires
            tags affinity anti_affinity max_per_host spread burst gang standby movable
            on_disconnect update_config rollback_config min_available launch start_level
            depends_on change_options unexpanded state state_since held restarts version applied
            restores cause disks order""",
        "Settings": """predictive_queue max_running_jobs auto_rebalance rebalance_gain
            rebalance_settle rebalance_moves brake_hosts brake_share""",
        "Size": "cpu memory",
        "Spread": "label max_skew",
        "Suggestion": "service index host claims",
        "Task": """image command entrypoint environment user working_dir labels limits ports
            volumes configs healthcheck stop_signal stop_grace_period pull_policy devices granted
            init templated secrets revealed privileged network_mode cap_add cap_drop host_devices
            stop_delay restart_policy one_shot read_only tmpfs shm_size sysctls ulimits
            extra_hosts security_opt aliases""",
        "Tmpfs": "target options",
        "Token": "sha256 name role apps created expires",
        "Ulimit": "name soft hard",
        "UpdatePolicy": "parallelism order monitor delay deadline failure_action max_failure_ratio",
        "HostRuling": "ruling pulse",
        "HostRulings": "hosts",
        "Volume": "type source target read_only per_instance size requires rank create",
    }.items()
}

# These fields take one of a fixed set of values.
CHOICES = {
    field: frozenset(words.split(","))
    for field, words in {
        "Dependency.states": "cancelled,done,failed,queued,rejected,running,superseded,waiting",
        "Filter.action": "accept,pause,rate-limit,reject",
        "Grant.privileges": "capabilities,devices,host-mounts,host-network,privileged,process",
        "Job.kind": "drain,make-room,rebalance,reschedule,restart,rollback,rollout",
        "Port.protocol": "tcp,udp",
        "RestartPolicy.condition": "any,none,on-failure",
        "Schedule.action": "rebalance,restart,scale,start,stop",
        "Schedule.outcome": ",failed,fired,missed,skipped",
        "Service.change_options": "restartAllOnInstanceChanged,restartAllOnInstanceZeroDown",
        "Service.instances": "per-host",
        "Service.launch": "auto,manual",
        "Service.on_disconnect": "replace,stop,wait",
        "Service.state": "paused,removed,running,stopped",
        "Task.network_mode": "bridge,host",
        "Task.pull_policy": "always,missing,never",
        "Token.role": "admin,operator,viewer",
        "UpdatePolicy.failure_action": "continue,pause,rollback",
        "UpdatePolicy.order": "auto,start-first,stop-first",
        "HostRuling.ruling": ",dead,released",
        "Volume.type": "bind,volume",
    }.items()
}

# An old agent may drop these new fields, since it then behaves as its release always did. If they
# were refused, an operator could not remove a filter or stop a service during an upgrade. The
# network range has no effect in format 1, but must be right before the format is raised.
_DROPPABLE = frozenset(
    {
        "Job.has_fixed_moves",
        "Service.actions",
        "Schedule.overridden",
        "Settings.last_filter",
        "Settings.network_range",
    }
)


def additions(value: object, field: str = "") -> Iterator[str]:
    """Yields the name of each type, field and choice in the value that format 1 lacks."""
    if isinstance(value, Struct):
        yield from _struct_additions(value)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from additions(item, field)
    elif isinstance(value, str) and field in CHOICES and value not in CHOICES[field]:
        yield f"{field}={value}"


def _struct_additions(value: Struct) -> Iterator[str]:
    kind = type(value).__name__
    if kind not in FIELDS:
        yield kind
        return
    for name, default in defaults_of(type(value)):
        if (part := getattr(value, name)) == default:
            continue  # a default is not stored, and means what it did in the release
        if name in FIELDS[kind]:
            yield from additions(part, f"{kind}.{name}")
        elif f"{kind}.{name}" not in _DROPPABLE:
            yield f"{kind}.{name}"
