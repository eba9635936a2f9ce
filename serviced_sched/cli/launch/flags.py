"""The flags of `agent`. Help pages import this module, so it imports nothing heavy."""

DEFAULT_ROOT = "/serviced-sched"
