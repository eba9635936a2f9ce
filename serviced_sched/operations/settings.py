"""The operations that read and change the cluster's settings."""

from collections.abc import Mapping

from serviced_sched.model import api
from serviced_sched.model.cluster import DEFAULT_SETTINGS
from serviced_sched.model.errors import Blocked
from serviced_sched.model.events import Event
from serviced_sched.model.units import format_duration
from serviced_sched.operations.commit import repairs_record
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.operations.setting_values import (
    SHORT_CERTIFICATE_LIFE,
    format_setting,
    settings_by_name,
    update_settings,
)
from serviced_sched.planning.network.address_checks import check_range
from serviced_sched.planning.network.single_addresses import address_change_warnings
from serviced_sched.store import layout
from serviced_sched.store.records import CAUTIOUS_SETTINGS


class SettingsRequest(CommandRequest, frozen=True):
    texts: Mapping[str, object]  # the new values as text, by the setting's name
    init: bool = False  # these are a new cluster's first settings


@query("viewer", per_app=True)
def list_settings(cluster: ClusterView, _request: None) -> api.SettingValues:
    return settings_by_name(cluster.snapshot.settings)


@command("admin")
def configure(cluster: ClusterView, request: SettingsRequest) -> Change[api.SettingsResult]:
    if request.init:
        return _initialise(cluster, request.texts)
    snapshot = cluster.snapshot
    is_unreadable = snapshot.settings is CAUTIOUS_SETTINGS
    base = DEFAULT_SETTINGS if is_unreadable else snapshot.settings
    settings = update_settings(base, request.texts)
    before, after = dict(settings_by_name(snapshot.settings)), settings_by_name(settings)
    warnings = []
    if settings.network_range != base.network_range:
        check_range(snapshot, settings.network_range)
        warnings = address_change_warnings(snapshot, settings)
    life = settings.certificate_life
    if life != base.certificate_life and life < SHORT_CERTIFICATE_LIFE:
        warnings.append(
            f"certificates now last {format_duration(life)}; a worker that is off for "
            f"{format_duration(life * 2 / 3)} may have to join again"
        )
    answer = _settings_result(after, warnings)
    events = [
        Event(cluster.now, "config", f"{name} is {value}")
        for name, value in after.items()
        if value != before[name]
    ]
    return Change(answer, [settings] if events or repairs_record(cluster, settings) else [], events)


def _initialise(cluster: ClusterView, texts: Mapping[str, object]) -> Change[api.SettingsResult]:
    """Stores a new cluster's settings, even if they are the defaults.

    It refuses to change settings that are already stored.
    """
    snapshot = cluster.snapshot
    settings = update_settings(snapshot.settings, texts)
    answer = _settings_result(settings_by_name(settings), [])
    before, after = dict(settings_by_name(snapshot.settings)), dict(answer)
    if layout.SETTINGS not in cluster.cache.versions:
        if settings.network_range != snapshot.settings.network_range:
            check_range(snapshot, settings.network_range)
        message = ", ".join(f"{name} is {format_setting(value)}" for name, value in after.items())
        return Change(answer, [settings], [Event(cluster.now, "init", message)])
    if different := [name for name in after if after[name] != before[name]]:
        stored = ", ".join(f"{name} is {format_setting(before[name])}" for name in different)
        fixes = " and ".join(
            f"`config set {name} {format_setting(after[name])}`" for name in different
        )
        raise Blocked(
            f"this cluster has its settings already ({stored}), so nothing was changed; use {fixes}"
        )
    return Change(answer)


def _settings_result(settings: api.SettingValues, warnings: list[str]) -> api.SettingsResult:
    result: api.SettingsResult = {**settings, "warnings": warnings}
    if not warnings:
        del result["warnings"]
    return result
