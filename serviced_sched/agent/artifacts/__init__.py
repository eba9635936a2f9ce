"""Keeps built images and bundles of files on enough hosts, and brings them to the workers."""
