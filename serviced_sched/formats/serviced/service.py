"""Translates a definition to a service, with its scheduling fields."""

from typing import Literal, get_args

from serviced_sched.formats.native.service import default_state
from serviced_sched.formats.native.values import parse_strategy
from serviced_sched.formats.serviced.actions import translate_actions
from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.endpoints import Exports
from serviced_sched.formats.serviced.json_fields import Fields
from serviced_sched.formats.serviced.task import translate_task
from serviced_sched.formats.serviced.warnings import Topic
from serviced_sched.model.service import FILE_UPDATE, ChangeOption, Service
from serviced_sched.model.supervision import ImageCheck
from serviced_sched.model.task import revision_of
from serviced_sched.model.units import MILLICORES

_MAX_START_LEVEL = 1_000_000
_LAUNCH_MODES: tuple[Literal["auto", "manual"], ...] = ("auto", "manual")
_CHANGE_OPTIONS: tuple[ChangeOption, ...] = get_args(ChangeOption)


def translate_service(definition: Definition, app: str, name: str, exports: Exports) -> Service:
    fields = definition.fields
    task, unexpanded = translate_task(definition, exports)
    strategy = parse_strategy(fields.text("HostPolicy").strip())
    launch = fields.choice("Launch", _LAUNCH_MODES) or "auto"
    if not definition.counts.initial and fields.section("Instances").get("Min") is None:
        fields.warnings.add(Topic.NO_INSTANCES, name)
    return Service(
        name=name,
        app=app,
        task=task,
        revision=revision_of(task),
        instances=definition.counts.initial,
        min_instances=definition.counts.minimum,
        max_instances=definition.counts.maximum,
        cpu=definition.core_percent * MILLICORES // 100,
        memory=definition.memory,
        strategy=strategy,
        oversubscribe=True,
        update_config=FILE_UPDATE,
        image_check=ImageCheck() if task.image and not task.healthcheck else None,
        restart_unhealthy=bool(task.image or task.healthcheck),
        launch=launch,
        start_level=fields.whole_number("StartLevel", _MAX_START_LEVEL),
        change_options=_read_change_options(fields, strategy),
        unexpanded=unexpanded,
        actions=translate_actions(definition),
        state=default_state(launch),
    )


def _read_change_options(fields: Fields, strategy: str) -> tuple[ChangeOption, ...]:
    chosen = (
        fields.choice(key, _CHANGE_OPTIONS, text) for key, text in fields.texts("ChangeOptions")
    )
    options = tuple(dict.fromkeys(option for option in chosen if option))
    if "restartAllOnInstanceChanged" in options and strategy == "require-separate":
        raise fields.error(
            "ChangeOptions",
            "restartAllOnInstanceChanged cannot go with REQUIRE_SEPARATE, since too few hosts "
            "would restart the service for ever; remove it, or use PREFER_SEPARATE",
        )
    return options
