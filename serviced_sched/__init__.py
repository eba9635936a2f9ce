"""A container scheduler for Docker hosts.

The public Python interface is `serviced_sched.placement` (for strategies) and
`serviced_sched.client` (for scripts). Every other module may change.
"""

__version__ = "0.2.0"
