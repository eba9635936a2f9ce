"""The routes for grant."""

from serviced_sched.api.routing import operator_router

router = operator_router()
