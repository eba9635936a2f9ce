"""`doctor`, which checks a host and its cluster.

`probes` gathers facts, the `*_checks` modules turn them into findings, and `runner` calls both.
"""
