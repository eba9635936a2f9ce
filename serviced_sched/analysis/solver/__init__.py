"""Searches for the best hosts for many instances at once, by solving an integer program.

`problem.py` makes the variables, `constraints.py` turns the rules into constraints, and
`objectives.py` says what to minimise. `solve.py` runs them through `integer_program.py`, which
calls the HiGHS solver.
"""
