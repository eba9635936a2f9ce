"""The native format: serviced-sched's own YAML and JSON files."""
