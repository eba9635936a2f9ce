"""Searches for a placement on the fewest hosts, which is vector bin packing.

Start with `search.py`, which runs the greedy packings of `greedy.py` and improves them with
`exchange.py`. Those work on the arrays of `problem.py`, and know nothing about services.
`from_ledger.py` fills the arrays, and asks the rules about whatever the arrays cannot say.

`vacancies.py` uses the search for pending instances. `rebalance/repack.py` uses it for running
instances, with the order of moves from `moves.py`.
"""
