"""The routes for secret."""

from serviced_sched.api.routing import operator_router

router = operator_router()
