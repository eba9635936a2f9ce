"""The helper: a program that is confined to one volume, and runs tools in it for the agent.

It runs in a container or in namespaces of its own, where there is nothing but the volume and the
files that `helper_files.py` lists. So it imports only the standard library, and only at its start.
"""
