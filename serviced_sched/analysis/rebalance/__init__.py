"""Scores how well the running instances are placed, and searches for moves that improve it.

Start with `rebalance.py`, which runs the searches. `score.py` defines the score, and every search
tries its moves on the `TrialPlan` in `trial_plan.py`.
"""
