"""Shortcuts for running the real operations in tests."""

import dataclasses
from copy import copy

from serviced_sched.model.access import ADMINISTRATOR
from serviced_sched.model.job import NO_OPTIONS
from serviced_sched.operations import (
    brake,
    explain,
    grants,
    hosts,
    job_filters,
    jobs,
    moves,
    plan,
    rebalance,
    redundancy,
    runs,
    schedules,
    secrets,
    services,
    settings,
    tokens,
    volumes,
)
from serviced_sched.operations.operation import (
    Change,
    ClusterView,
    CommandRequest,
    command,
    run_without_storing,
)
from serviced_sched.operations.runner import Operations


def ask(operation, snapshot, request=None, now=0.0):
    """Runs a query or a dry run on a snapshot."""
    return run_without_storing(operation, ClusterView(snapshot, now), request)


def explanation(snapshot, service, index, now=0.0):
    return ask(explain.explain, snapshot, explain.ExplainRequest(service, index), now)


def plan_report(snapshot, definitions, prune, now, **options):
    return ask(plan.plan, snapshot, plan.PlanRequest(definitions, prune, **options), now)


def capacity_report(snapshot, now, service=None, **size):
    return ask(redundancy.capacity, snapshot, redundancy.CapacityRequest(service, **size), now)


def rebalance_report(snapshot, now, max_moves):
    return ask(rebalance.rebalance, snapshot, rebalance.RebalanceRequest(max_moves), now)


def history_report(snapshot, service):
    return ask(services.history, snapshot, services.HistoryRequest(service))


def job_report(snapshot, job_id):
    return ask(jobs.show_job, snapshot, jobs.JobRequest(job_id))


def grants_report(snapshot):
    return ask(grants.list_grants, snapshot)


def schedules_report(snapshot, now):
    return ask(schedules.list_schedules, snapshot, now=now)


def volumes_report(snapshot):
    return ask(volumes.list_volumes, snapshot)


@command("admin")
def _store(_cluster, request):
    records, deletions = request
    return Change({}, records, (), deletions)


class Commands(Operations):
    """Runs the real commands against a store, with one method for each command."""

    _token, _job = ADMINISTRATOR, NO_OPTIONS

    def acting_for(self, token):
        """Returns a copy of this object that runs commands with the token."""
        return self._copy_with(_token=token)

    def measuring_with(self, measure_volumes):
        """Returns a copy of this object whose commands measure data with this function."""
        agent = dataclasses.replace(self._agent, measure_volumes=measure_volumes)
        return self._copy_with(_agent=agent)

    def queueing(self, options):
        """Returns a copy of this object whose commands give these options to their jobs."""
        return self._copy_with(_job=options)

    def store(self, records, deletions=()):
        """Stores and deletes records directly, as one command."""
        return self._run(_store, (records, deletions))

    def apply(self, definitions, prune=False, **options):
        request = services.ApplyRequest(definitions, prune, job=self._job, **options)
        return self._run(services.apply, request)

    def scale(self, service, instances):
        return self._run(services.scale, services.ScaleRequest(service, instances))

    def command(self, verb, names, app=None):
        return self._run(services.control, services.ControlRequest(verb, names, app, job=self._job))

    def rollback(self, service, version=None):
        request = services.RollbackRequest(service, version, job=self._job)
        return self._run(services.rollback, request)

    def configure(self, texts):
        return self._run(settings.configure, settings.SettingsRequest(texts))

    def initialise(self, texts):
        return self._run(settings.configure, settings.SettingsRequest(texts, init=True))

    def cordon(self, host):
        return self._run(hosts.cordon, hosts.HostRequest(host))

    def uncordon(self, host):
        return self._run(hosts.uncordon, hosts.HostRequest(host))

    def drain(self, host, ignore_soft=False, dry_run=False, **options):
        request = moves.DrainRequest(host, ignore_soft, dry_run=dry_run, job=self._job, **options)
        return self._run(moves.drain, request)

    def reschedule(self, service, index, to="", dry_run=False, **options):
        request = moves.RescheduleRequest(
            service, index, to, dry_run=dry_run, job=self._job, **options
        )
        return self._run(moves.reschedule, request)

    def remove_host(self, host, force=False, dry_run=False):
        return self._run(hosts.remove_host, hosts.RemoveHostRequest(host, force, dry_run=dry_run))

    def declare_dead(self, host, dry_run=False):
        return self._run(hosts.declare_dead, hosts.HostRequest(host, dry_run=dry_run))

    def release_brake(self, pool=None, dry_run=False):
        return self._run(brake.release_brake, brake.ReleaseBrakeRequest(pool, dry_run=dry_run))

    def rebalance(self, max_moves=None, **options):
        request = rebalance.RebalanceRequest(max_moves, job=self._job, **options)
        return self._run(rebalance.rebalance, request)

    def cancel(self, job):
        return self._run(jobs.cancel, jobs.JobRequest(job))

    def reprioritise(self, job, priority):
        return self._run(jobs.reprioritise, jobs.PriorityRequest(job, priority))

    def add_filter(self, rule):
        fields = rule.action, rule.when, rule.limit, rule.priority, rule.reason
        return self._run(job_filters.add_filter, job_filters.AddFilterRequest(*fields))

    def remove_filter(self, filter_id):
        return self._run(job_filters.remove_filter, job_filters.RemoveFilterRequest(filter_id))

    def set_grant(self, app, parts):
        return self._run(grants.set_grant, grants.SetGrantRequest(app, parts))

    def remove_grant(self, app):
        return self._run(grants.remove_grant, grants.GrantRequest(app))

    def add_schedule(self, *arguments, **options):
        request = schedules.AddScheduleRequest(*arguments, **options)
        return self._run(schedules.add_schedule, request)

    def remove_schedule(self, name):
        return self._run(schedules.remove_schedule, schedules.RemoveScheduleRequest(name))

    def create_token(self, name, role, apps=(), expires=None):
        return self._run(tokens.create_token, tokens.CreateTokenRequest(name, role, apps, expires))

    def revoke_token(self, name):
        return self._run(tokens.revoke_token, tokens.RevokeTokenRequest(name))

    def set_secret(self, keyring, app, name, value, force=False):
        request = secrets.SetSecretRequest(app, name, value, force)
        return self._with_keys(keyring)._run(secrets.set_secret, request)

    def rekey_secrets(self, keyring):
        return self._with_keys(keyring)._run(secrets.rekey_secrets, CommandRequest())

    def remove_secret(self, app, name):
        return self._run(secrets.remove_secret, secrets.SecretRequest(app, name))

    def start_run(self, service):
        return self._run(runs.start_run, runs.StartRunRequest(service))

    def start_one_off(self, service):
        return self._run(runs.start_one_off, runs.OneOffRequest(service, detach=True))

    def cancel_run(self, run):
        return self._run(runs.cancel_run, runs.ChangeRunRequest(run))

    def adopt_volume(self, name, host=None, old=False, slot=None, location=None):
        request = volumes.VolumesRequest(name, host=host, old=old, slot=slot, location=location)
        return self._run(volumes.adopt_volume, request)

    def remove_volume(self, name, host=None, slot=None, dry_run=False, old=False, location=None):
        request = volumes.VolumesRequest(
            name, host=host, slot=slot, old=old, location=location, dry_run=dry_run
        )
        return self._run(volumes.remove_volume, request)

    def _run(self, operation, request):
        return self.run(operation, request, self._token)

    def _with_keys(self, keyring):
        return self._copy_with(_agent=dataclasses.replace(self._agent, keyring=keyring))

    def _copy_with(self, **attributes):
        other = copy(self)
        vars(other).update(attributes)
        return other
