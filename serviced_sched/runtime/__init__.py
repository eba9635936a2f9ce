"""The runtimes, Docker and plain processes, which run instances on one host.

In this package and in the worker, a "copy" is the container or process that carries out one
assignment.
"""
