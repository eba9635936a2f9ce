"""Every command and query, written once for the API, `--cluster FILE` and schedules."""
