"""Answers questions that need a search: previews, the solver, rebalancing, `check`, `capacity`.

These searches work on a snapshot and change nothing in the cluster. Unlike the planner, they may be
slow and may read the clock.
"""
