"""The routes for access."""

from serviced_sched.api.routing import operator_router

router = operator_router()
