"""Estimates the work that each part of a search takes. One unit is about ten microseconds.

The searches count these units instead of reading the clock, so the same cluster always gets the
same moves.
"""

RULE_QUERY = 10  # Asking the rules about one instance.
PER_LINK = 2  # Added to a query for each level of spread, and for each related service.
PER_SKEW_LIMIT = 6  # Added to a query for each level of spread that has a `max_skew`.
PER_AFFINITY = 12  # Added to a query for each affinity term.
LOOKUPS_PER_UNIT = 2  # The assignments that can be looked up, without a query, in one unit.
MOVE = 80  # Trying one move, not counting the queries that follow it.
REDUNDANCY_GUARD = 100  # Added to a move in a pool that requires redundancy.
# Added for each movable instance in the cluster, each time the guard has to search a loss.
LOSS_SEARCH_PER_INSTANCE = 10
ANNEALING_BATCH = 80  # One batch of random moves in simulated annealing.
ARRAY_OPERATION = 8  # Rating several moves at once with arrays.
CELLS_PER_UNIT = 200  # The cells of such arrays that take one more unit.
PACKING = 400_000  # The limit of the packing search, when consolidating.
SAVING_MOVES = 100_000  # The limit for making its result need fewer moves.

_PER_INSTANCE = 600
# The number of instances is kept within this range when the limit is computed.
_MIN_INSTANCES, _MAX_INSTANCES = 1000, 4000


def work_limit_for(instances: int) -> int:
    """Returns the units of work that a search over so many instances may use."""
    return _PER_INSTANCE * min(max(instances, _MIN_INSTANCES), _MAX_INSTANCES)
