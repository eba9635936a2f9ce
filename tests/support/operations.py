"""Short ways to run the real operations in tests."""

from serviced_sched.operations import (
    grants,
    hosts,
    jobs,
    schedules,
    secrets,
    tokens,
    volumes,
)
from serviced_sched.operations.commit import Change
from serviced_sched.operations.explain import explanation
from serviced_sched.operations.grants import grants_report
from serviced_sched.operations.initialising import initialise
from serviced_sched.operations.plan import history_report, plan_report
from serviced_sched.operations.rebalance import Rebalancing
from serviced_sched.operations.redundancy import capacity_report
from serviced_sched.operations.schedules import schedules_report
from serviced_sched.operations.services import Operations
from serviced_sched.operations.volumes import volumes_report

__all__ = [
    "capacity_report",
    "explanation",
    "grants_report",
    "history_report",
    "plan_report",
    "schedules_report",
    "volumes_report",
]


def rebalance_report(snapshot, now, max_moves):
    return Rebalancing(max_moves).rehearse(snapshot, now)


class Commands(Operations):
    """Has a method for each command."""

    def store(self, records, deletions=()):
        return self.commit(lambda *_: Change({}, records, (), deletions))

    def initialise(self, texts):
        return initialise(self, self._cache, texts)

    def cordon(self, host):
        return hosts.cordon(self, host)

    def uncordon(self, host):
        return hosts.uncordon(self, host)

    def drain(self, host, ignore_soft=False, dry_run=False):
        return hosts.drain(self, host, ignore_soft, dry_run)

    def reschedule(self, service, index, to="", dry_run=False):
        return hosts.reschedule(self, service, index, to, dry_run)

    def remove_host(self, host, force=False, dry_run=False):
        return hosts.remove_host(self, host, force, dry_run)

    def declare_dead(self, host, dry_run=False):
        return hosts.declare_dead(self, host, dry_run)

    def release_brake(self, pool=None, dry_run=False):
        return hosts.release(self, pool, dry_run)

    def rebalance(self, max_moves=None):
        return Rebalancing(max_moves).submit(self)

    def cancel(self, job):
        return jobs.cancel(self, job)

    def reprioritise(self, job, priority):
        return jobs.reprioritise(self, job, priority)

    def add_filter(self, rule):
        return jobs.add(self, rule)

    def remove_filter(self, filter_id):
        return jobs.remove(self, filter_id)

    def set_grant(self, app, parts):
        return grants.amend(self, app, parts)

    def remove_grant(self, app):
        return grants.remove(self, app)

    def add_schedule(self, *arguments, **options):
        return schedules.add(self, schedules.Wanted(*arguments, **options))

    def remove_schedule(self, name):
        return schedules.remove(self, name)

    def create_token(self, name, role, apps=(), expires=None):
        return tokens.create(self, self._cache, name, role, apps, expires)

    def revoke_token(self, name):
        return tokens.revoke(self, self._cache, name)

    def set_secret(self, keyring, app, name, value, force=False):
        return secrets.store(self, self._cache, keyring, app, name, value, force)

    def rekey_secrets(self, keyring):
        return secrets.rekey(self, self._cache, keyring)

    def remove_secret(self, app, name):
        return secrets.remove(self, self._cache, app, name)

    def adopt_volume(self, name, host=None):
        return volumes.adopt(self, volumes.Wanted(name, host=host))

    def remove_volume(self, name, host=None, slot=None, dry_run=False):
        return volumes.remove(self, volumes.Wanted(name, host=host, slot=slot), dry_run=dry_run)
