"""The routes that copy the store."""

from serviced_sched.api.routing import operator_router

router = operator_router()
