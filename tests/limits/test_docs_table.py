"""The table in docs/limits.md states the limits that the code has."""

import re
from pathlib import Path

from serviced_sched.api import parameters
from serviced_sched.formats.native import devices, mounts, networks, ports, yaml_text
from serviced_sched.formats.serviced import definition, template_expansion, template_syntax
from serviced_sched.model import (
    cron_text,
    host,
    imports,
    job,
    limits,
    named_resources,
    names,
    run,
    secret,
    service,
    units,
)
from serviced_sched.model.expressions import grammar
from serviced_sched.model.units import format_size
from serviced_sched.operations import job_filters, schedules

ROWS = {
    "A layer": limits.BLOB_SIZE,
    "Layers of an image": limits.IMAGE_LAYERS,
    "An image's config": limits.IMAGE_CONFIG_SIZE,
    "What one app keeps on a host": limits.APP_BLOBS_SIZE,
    "Layers and bundles of one app on a host": limits.APP_BLOBS,
    "Bytes that one command reads": limits.INPUT_SIZE,
    "Token, key or agent settings file": limits.SMALL_FILE_SIZE,
    "Backup": limits.BACKUP_SIZE,
    "Request body": limits.REQUEST_SIZE,
    "Request to join or renew": limits.JOIN_REQUEST_SIZE,
    "Request path and query": limits.QUERY_SIZE,
    "Keys of an object in a request": limits.BODY_KEYS,
    "Items of a list or map in a request": limits.BODY_ITEMS,
    "Lines": limits.LINES,
    "Values": limits.VALUES,
    "Maps and lists": limits.CONTAINERS,
    "Nesting": limits.DEPTH,
    "What YAML aliases add": yaml_text.MAX_EXPANSION,
    "Characters in one text": limits.TEXT_LENGTH,
    "Entries": limits.ENTRIES,
    "Values in one entry": limits.ENTRY_VALUES,
    "Published ports in all": limits.PORTS,
    "Devices in all": limits.DEVICES,
    "Characters of expressions in all": limits.EXPRESSION_TEXT,
    "Instances": limits.INSTANCES,
    "Services": limits.SERVICES,
    "Hosts in a file": limits.HOSTS,
    "Pools": limits.POOLS,
    "Datastores": limits.DATASTORES,
    "Schedules": schedules.MAX_SCHEDULES,
    "Schedules of one app": schedules.MAX_PER_APP,
    "Job filters": job_filters._MAX_FILTERS,
    "Characters in a name": names.MAX_NAME_LENGTH,
    "Characters in an expression": grammar.MAX_LENGTH,
    "Nesting of an expression": grammar.MAX_DEPTH,
    "Instances of a service": service.MAX_INSTANCES,
    "Instances on a host": host.MAX_INSTANCES_PER_HOST,
    "Ports of a service": ports.MAX_PORTS,
    "Imports of a service": imports.MAX_IMPORTS,
    "Networks of a service": networks.MAX_NETWORKS,
    "Aliases of a service": networks.MAX_ALIASES,
    "Devices of a host": devices.MAX_DEVICES,
    "Named resources of a host or a service": named_resources.MAX_NAMES,
    "Moves of a job": job.MAX_MOVES,
    "Cores": units.MAX_CORES,
    "Memory or disk": format_size(units.MAX_BYTES),
    "Days in a duration": units.MAX_SECONDS // 86400,
    "Revision": format_size(mounts.MAX_TASK_BYTES),
    "Service, pool, datastore or host": limits.RECORD_SIZE,
    "Placements of a saved plan": limits.PROPOSAL_SIZE,
    "Mounted file or folder that is sent": limits.PROJECT_FILES_SIZE,
    "Files and folders in it": limits.PROJECT_FILES,
    "Secret": format_size(secret.MAX_SECRET_BYTES),
    "Characters in a reason": job.MAX_REASON,
    "Jobs that a job comes after": parameters.MAX_AFTER,
    "Tasks of a run": run.MAX_COMPLETIONS,
    "Tasks of a run at once": run.MAX_PARALLELISM,
    "Open runs of a service": run.MAX_OPEN_RUNS,
    "Services named by a schedule": parameters.MAX_SCHEDULED,
    "Characters in a cron expression": cron_text.MAX_CRON,
    "Names in a list of a grant or token": parameters.MAX_NAMES,
    "Files and directories in a tree": limits.TREE_FILES,
    "Definitions": limits.DEFINITIONS,
    "Characters in a definition's name": definition.MAX_NAME_LENGTH,
    "Keys of a `Context`": limits.CONTEXT_KEYS,
    "Steps of one template": template_expansion.MAX_STEPS,
    "Characters that one template adds": template_expansion.MAX_OUTPUT,
    "Nesting of a template": template_syntax.MAX_NESTING,
    "Steps to match all imports": limits.MATCH_STEPS,
    "Steps of all templates": limits.TEMPLATE_STEPS,
    "Characters of all templates": limits.TEMPLATE_TEXT,
    "Files read": limits.COMPOSE_FILES,
    "Values in Compose files": limits.COMPOSE_VALUES,
    "What variables, `extends` and configs add": limits.COMPOSE_TEXT,
    "Characters in a line": limits.GANETI_LINE,
    "`htools:` cluster tags": limits.GANETI_PREFIXES,
}


def format_limit(limit):
    return f"{limit:,}" if isinstance(limit, int) else getattr(limit, "shown", limit)


def test_the_manual_states_the_limits_that_the_code_has():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    stated = re.findall(r"^\| (.+?) \| (\d\S*) \|", page.partition("\n## ")[0], re.MULTILINE)
    assert dict(stated) == {what: format_limit(limit) for what, limit in ROWS.items()}


def test_no_general_limit_is_left_out():
    defined = {value for value in vars(limits).values() if isinstance(value, limits.Limit)}
    assert defined <= set(ROWS.values())
